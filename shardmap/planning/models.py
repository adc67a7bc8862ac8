"""The sizes of a transformer, and its layers as calls on abstract arrays."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..kernels.hardware import Chip
from ..ops.arguments import Shaped
from ..ops.call import Arrays, Call, prepare
from ..ops.gemm_arrays import GemmArrays
from ..ops.mlp_arrays import MlpArrays
from ..ops.moe_arrays import MoeArrays
from ..ops.options import Options
from ..specs import AnySpecs, MlpSpecs, MoeSpecs
from .plans import abstract_mesh


@dataclasses.dataclass(frozen=True)
class ModelSizes:
    """Of a model's dense MLPs: D, F and how many there are."""

    width: int
    hidden: int
    layers: int = 1
    gated: bool = True

    @property
    def parameters(self) -> int:
        """In one layer."""
        return (2 + self.gated) * self.width * self.hidden

    def lengths(self, tokens: tuple[int, int]) -> dict[str, int]:
        return {"B": tokens[0], "S": tokens[1], "D": self.width, "F": self.hidden, "2": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertSizes(ModelSizes):
    """Of its layers of experts. `shared_hidden` is the F of the shared experts together."""

    experts: int
    top_k: int
    shared_hidden: int = 0

    @property
    def shared(self) -> ModelSizes:
        return ModelSizes(self.width, self.shared_hidden, self.layers, self.gated)

    def lengths(self, tokens: tuple[int, int]) -> dict[str, int]:
        return super().lengths(tokens) | {"E": self.experts, "k": self.top_k}


class Matrix(NamedTuple):
    """A weight. Tensor parallelism splits its `"columns"`, its `"rows"` or neither."""

    rows: int
    columns: int
    split: str | None


@dataclasses.dataclass(frozen=True)
class Attention:
    """The last three are those of multi-head latent attention, where `head_size` counts `rope`."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    query_rank: int = 0
    kv_rank: int = 0
    rope: int = 0

    @property
    def kv_width(self) -> int:
        return self.kv_heads * (self.head_size + self.value_size)

    def matrices(self, width: int) -> list[Matrix]:
        """The output's is the last."""
        found = [
            Matrix(width, self.query_rank, None),
            Matrix(self.query_rank or width, self.heads * self.head_size, "columns"),
            Matrix(width, self.kv_rank + self.rope, None),
            Matrix(self.kv_rank or width, self.kv_width - self.kv_heads * self.rope, "columns"),
            Matrix(self.heads * self.value_size, width, "rows"),
        ]
        return [matrix for matrix in found if matrix.columns]


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder. Each layer has attention, and then a dense MLP or experts.

    `tied` says whether the logits use the embedding. A `vocabulary` of 0 leaves both out.
    """

    dense: ModelSizes
    experts: ExpertSizes | None = None
    attention: Attention | None = None
    vocabulary: int = 0
    tied: bool = False

    @property
    def layers(self) -> int:
        return self.dense.layers + (self.experts.layers if self.experts else 0)

    @property
    def parameters(self) -> int:
        """Without norms and biases."""
        width, experts = self.dense.width, self.experts
        matrices = self.attention.matrices(width) if self.attention else []
        count = self.layers * sum(matrix.rows * matrix.columns for matrix in matrices)
        count += (
            self.dense.layers * self.dense.parameters + (2 - self.tied) * self.vocabulary * width
        )
        if experts:
            each = experts.experts * (experts.parameters + width) + experts.shared.parameters
            count += experts.layers * each
        return count

    def __str__(self) -> str:
        dense, experts = self.dense, self.experts
        kinds = [f"{dense.layers} dense with F={dense.hidden}"] * (dense.layers > 0)
        if experts:
            routed = f"top {experts.top_k} of {experts.experts} experts with F={experts.hidden}"
            kinds.append(f"{experts.layers} of the {routed}")
        return (
            f"{self.parameters / 1e9:.3g} billion parameters, in layers of D={dense.width}: "
            f"{' and '.join(kinds)}"
        )


def abstract_layer(
    specs: AnySpecs,
    mesh: dict[str, int],
    chip: Chip,
    sizes: ModelSizes,
    tokens: tuple[int, int],
    options: Options,
) -> tuple[Call[Any, Any], Arrays, dict[str, str]]:
    """The call, its arrays, and the dimensions of each of the specs' arrays, as letters."""
    lengths = sizes.lengths(tokens)

    def array(dims: str, dtype: Any = options.dtype) -> Any:
        return Shaped(tuple(lengths[dim] for dim in dims), jnp.dtype(dtype))

    arrays: Arrays
    if isinstance(specs, MlpSpecs | MoeSpecs):
        e = "E" * isinstance(specs, MoeSpecs)
        fused = sizes.gated and (len(specs.wi) == 4 if e else len(specs.wi) != 2)
        dims = {"x": "BSD", "wi": e + ("D2F" if fused else "DF")}
        dims |= {"hidden": "EF" if e else "BSF", "wo": e + "FD"}
        wi = (array(dims["wi"]),) * 2 if sizes.gated and not fused else array(dims["wi"])
        given = array("BSD"), wi, array(dims["wo"])
        if e:
            arrays = MoeArrays.parse(
                *given, array("BSk", "int32"), array("BSk", "float32"), None, None
            )
        else:
            arrays = MlpArrays.parse(*given, None, None, None)
    else:
        dims = {"x": "BSD", "w": "DF", "out": "BSF"}
        arrays = GemmArrays.parse(array("BSD"), array("DF"), None, 1)
    return prepare(arrays, specs, abstract_mesh(mesh, chip.name), options), arrays, dims
