"""Checks that a model's tensors are those that a layer needs, and no others."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..layers.scales import BLOCK, ScalePer, blocks
from .errors import CheckpointError
from .hub import Model
from .towers import text_config
from .views import FLOATS

# After a weight's name: DeepSeek's, and compressed-tensors'. Both multiply the weight.
SCALE_INV, SCALE = "_scale_inv", "_scale"


class Scales(NamedTuple):
    """The scale of each of a layer's fp8 weights."""

    names: list[str]
    per: ScalePer

    def shape(self, ins: int, outs: int) -> tuple[int, int]:
        """That of the scale of an `[in, out]` matrix."""
        return (blocks(ins), blocks(outs)) if self.per == "block" else (1, outs)


def expect_tensor(model: Model, name: str, shape: tuple[int, ...]) -> None:
    if (found := model.shape(name)) != shape:
        raise CheckpointError(
            f"Tensor {name!r} has shape {found}, but the layer needs {shape}. Check that the files "
            "are all of one model."
        )


def expect_no_more(names: Iterable[str], known: Container[str], kind: str) -> None:
    """`names` are the tensors of one module."""
    for name in names:
        if name not in known:
            raise CheckpointError(
                f"Tensor {name!r} has no place in {kind}, and would be ignored. Read this "
                "module's tensors one by one, with array()."
            )


def scale_of(model: Model, weight: str) -> str | None:
    if weight + SCALE_INV in model.tensors:
        return weight + SCALE_INV
    if weight + SCALE in model.tensors and model.any_tensor(weight).dtype not in FLOATS:
        return weight + SCALE
    return None


def scales_of(model: Model, weights: Iterable[str], inputs_first: bool = False) -> Scales | None:
    """Those of these fp8 matrices, or stacks of them. None if they are all wider."""
    weights = list(weights)
    scaled = next(((name, scale) for name in weights if (scale := scale_of(model, name))), None)
    if scaled is None:
        return None
    _expect_usual_blocks(model.config)
    for name in weights:
        if (dtype := model.any_tensor(name).dtype) != "F8_E4M3":
            raise CheckpointError(
                f"Tensor {name!r} has type {dtype}, but its layer has scales. A layer's weights "
                "must be all F8_E4M3, or all without scales."
            )

    def wanted(weight: str, per: ScalePer) -> tuple[int, ...]:
        if len(shape := model.shape(weight)) < 2:
            raise CheckpointError(f"Tensor {weight!r} has shape {shape}, and is not a matrix.")
        *lead, rows, columns = shape
        if per == "block":
            return *lead, blocks(rows), blocks(columns)
        return (*lead, 1, columns) if inputs_first else (*lead, rows, 1)

    weight, scale = scaled
    shape, by_block = model.shape(scale), wanted(weight, "block")
    if shape not in (by_block, wanted(weight, "channel")):
        raise CheckpointError(
            f"Tensor {scale!r} has shape {shape}, but the layer needs {by_block}, a scale for each "
            f"{BLOCK}x{BLOCK} block, or {wanted(weight, 'channel')}, one for each output. Use the "
            "model's bf16 checkpoint."
        )
    per: ScalePer = "block" if shape == by_block else "channel"
    names = [name + scale.removeprefix(weight) for name in weights]
    for name, scale in zip(weights, names, strict=True):
        expect_tensor(model, scale, wanted(name, per))
    return Scales(names, per)


def quantization_configs(config: Mapping[str, object]) -> Iterator[dict[str, Any]]:
    """A multimodal model may keep it with its language model's settings."""
    for holder in (config, text_config(config)):
        if isinstance(settings := holder.get("quantization_config"), dict):
            yield settings


def _expect_usual_blocks(config: Mapping[str, object]) -> None:
    """A scale's shape does not tell the size of a block where the last one is short."""

    def check(settings: Mapping[str, object]) -> None:
        for key, value in settings.items():
            if isinstance(value, dict):
                check(value)
            elif key in ("weight_block_size", "block_structure") and value not in (None, usual):
                raise CheckpointError(f"config.json has {key}={value!r}. Only {usual} is read.")

    usual = [BLOCK, BLOCK]
    for settings in quantization_configs(config):
        check(settings)
