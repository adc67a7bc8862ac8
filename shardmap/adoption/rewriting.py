"""Puts a call of `mlp` in the place of each gated MLP in a graph."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..arguments.options import Options
from ..comm import meshes
from ..fused_mlp import mlp
from ..kernels.varying import vary
from ..layers.base import options_of
from ..specs import MlpSpecs
from .graphs import REMAT, Graph, Node, Value
from .layouts import Layouts
from .matching import GatedMlp, gated_mlps, product
from .record import UnsupportedError


class Operands[T](NamedTuple):
    """The arrays of a call of `mlp`. Weights and biases are the gate's, the up's and the down's."""

    x: T
    weights: list[T]
    biases: list[T | None]
    adapters: dict[str, tuple[T, T]]
    masks: list[T]


@dataclasses.dataclass(frozen=True)
class Replacement:
    """A gated MLP, and how `mlp` runs it."""

    found: GatedMlp
    specs: MlpSpecs
    mesh: meshes.AnyMesh
    options: Options

    def operands(self) -> Operands[Value]:
        found = self.found
        # `mlp` casts a shard before it sends it, and writes its gradient in the parameter's type.
        gate, up, down = (p.weight.bare(found.dtype) for p in found.projections)
        if gate.dtype != up.dtype:
            gate, up = found.gate.weight, found.up.weight
        named = zip(_NAMES, found.projections, strict=True)
        return Operands(
            found.x,
            [gate, up, down],
            [p.bias for p in found.projections],
            {name: (p.adapter.a, p.adapter.b) for name, p in named if p.adapter},
            [factor.value for factor in found.masks],
        )

    def __call__(self, *arrays: Array) -> list[Array]:
        """Takes the leaves of `operands`, and gives the down projection's result."""
        found = self.found
        given: Operands[Array] = jax.tree.unflatten(jax.tree.structure(self.operands()), arrays)
        *bi, bo = given.biases
        present = [bias for bias in bi if bias is not None]
        lora = {}
        for name, projection in zip(_NAMES, found.projections, strict=True):
            if projection.adapter:
                a, b = given.adapters[name]
                lora[name] = a, b.astype(jnp.float32) * projection.adapter.scale
        y = mlp(
            given.x,
            given.weights[:2],
            given.weights[2],
            self.specs,
            mesh=None if self.mesh.empty else self.mesh,
            activation=found.activation,
            bi=[_or_zeros(bias, present[0], found.dtype) for bias in bi] if present else None,
            bo=bo,
            hidden_mask=product(found.masks, given.masks) if found.masks else None,
            lora=lora or None,
            **options_of(Options, self.options, dtype=found.dtype, precision=found.down.precision),
        )
        wanted = found.down.out.aval
        y = meshes.pin(y.astype(wanted.dtype), wanted.sharding.spec, self.mesh)
        return [vary(y, wanted.manual_axis_type.varying)]


_NAMES = "wi_0", "wi_1", "wo"


def _or_zeros(bias: Array | None, like: Array, dtype: jnp.dtype) -> Array:
    return (jnp.zeros_like(like) if bias is None else bias).astype(dtype)


def rewrite(graph: Graph, layouts: Layouts, options: Options) -> list[Replacement]:
    """Edits `graph`, and the body of each `jax.checkpoint` in it.

    Raises:
        UnsupportedError: if `mlp` cannot take the place of a gated MLP.
        SpecError: if the specs do not fit one.
    """
    graph.prune()
    made = []
    for found in gated_mlps(graph):
        node = found.down.out.node
        assert node is not None
        with node.eqn.ctx.manager:
            made.append(Replacement(found, *layouts.resolve(graph, found), options))
    for replacement in made:
        node = replacement.found.down.out.node
        assert node is not None
        node.function, node.inputs = replacement, jax.tree.leaves(replacement.operands())
    graph.prune()
    matmuls = {p.matmul.node for each in made for p in each.found.projections}
    if any(node in matmuls and not node.function for node in graph.nodes):
        raise UnsupportedError(
            "its gate, up or hidden value has another use, such as being returned or summarised, "
            "and mlp does not give those out."
        )
    return [*made, *(each for node in graph.nodes for each in _in_remat(node, layouts, options))]


def _in_remat(node: Node, layouts: Layouts, options: Options) -> Iterator[Replacement]:
    params = node.eqn.params
    if node.primitive != REMAT or params["differentiated"]:
        return
    body = Graph.of(params["jaxpr"], [value.passed_in() for value in node.inputs])
    if made := rewrite(body, layouts, options):
        remat = functools.partial(jax.checkpoint, policy=params["policy"])
        node.function = remat(lambda *arrays: body.run(*arrays), prevent_cse=params["prevent_cse"])
    yield from made
