"""Reads meshes, layouts, chips and numbers from the text of command-line flags."""

import argparse
import ast
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec as P

from ..auditing.hlo_text import MAX_DEVICES
from ..kernels.hardware import CHIPS, Chip, chip_of
from ..kernels.spec import FLOATS
from ..ops.recipes import RECIPES
from ..planning.models import Model
from ..planning.search import specs_for
from ..planning.steps import LayerSpecs
from ..specs import AnySpecs, GemmSpecs, MlpSpecs, MoeSpecs

# Each role, and the other axis names that stand for it.
ROLES = {
    "data": ("dp", "batch", "replica"),
    "fsdp": ("fsdp_transpose",),
    "tensor": ("tp", "model"),
    "tensor_sequence": ("sp",),
    "context": ("cp",),
    "expert": ("ep",),
}
_MAX_AXES = 24
_SPECS: dict[str, Any] = {"MlpSpecs": MlpSpecs, "MoeSpecs": MoeSpecs, "GemmSpecs": GemmSpecs}
_CHIP_NAMES = {"v5litepod": "v5e", "trillium": "v6e", "ironwood": "7x", "v7x": "7x"}
_TWO_CORES = ("v4", "v5p")  # A slice of these is named for its cores, and each chip has two.


def _dtype_name(text: str) -> str:
    return re.sub(r"^(b?)fp?(?=\d)", r"\1float", text.strip().lower())


# The keywords of a flag that takes a type, as bfloat16 or as bf16.
DTYPE: dict[str, Any] = {"type": _dtype_name, "choices": [dtype.name for dtype in FLOATS]}
QUANT: dict[str, Any] = {"type": str.lower, "choices": list(RECIPES), "help": "multiply in 8 bits"}


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**40:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2**40")
    return int(text)


def positive_number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number over 0, such as 1.25")
    return float(text)


def parse_chip(text: str) -> tuple[Chip, int | None]:
    """The chip, and the number of devices if the name gives one, as `v5p-128` does."""
    name = re.sub(r"^(tpu|nvidia)[-_ ]?", "", text.strip().lower()).removesuffix("-80gb")
    sized = re.fullmatch(r"(.+)[-x]([1-9][0-9]{0,5})", name)
    name, count = (sized[1], int(sized[2])) if sized else (name, None)
    if not (chip := CHIPS.get(_CHIP_NAMES.get(name, name)) or chip_of(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is unknown. Use one of {', '.join(CHIPS)}")
    return chip, max(count // 2, 1) if count and chip.name in _TWO_CORES else count


def parse_mesh(texts: Sequence[str], devices: int | None = None) -> dict[str, int]:
    """Of every `--mesh`. One size may be -1, for as many as make up `devices`."""
    pairs = _pairs("--mesh", ",".join(texts), "data=2,fsdp=4")
    for axis, size in pairs.items():
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}|-1", size):
            raise ValueError(
                f"--mesh gives {axis} the size {size!r}. Use a whole number from 1 up, or -1."
            )
    mesh = {axis: int(size) for axis, size in pairs.items()}
    rest = [axis for axis, size in mesh.items() if size < 0]
    given = abs(math.prod(mesh.values()))
    if len(rest) > 1:
        raise ValueError(f"--mesh has -1 for {' and '.join(rest)}. Give all but one a size.")
    for axis in rest:
        if devices is None:
            raise ValueError(f"--mesh has {axis}=-1, but no device count. Pass --devices.")
        if devices % given:
            raise ValueError(
                f"--mesh has {axis}=-1, but its other axes have {given} devices, which do not "
                f"divide {devices}. Change their sizes."
            )
        mesh[axis] = devices // given
    if math.prod(mesh.values()) > MAX_DEVICES or len(mesh) > _MAX_AXES:
        raise ValueError(
            f"--mesh is too large. Use {_MAX_AXES} axes and {MAX_DEVICES} devices at most."
        )
    return mesh


def parse_share(text: str) -> float:
    """`5%` or `0.05`."""
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)? ?%|0?\.[0-9]+|0", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share. Write it as 5% or 0.05")
    return float(text.rstrip("% ")) / (100 if text.endswith("%") else 1)


def parse_layout(text: str | None, mesh: dict[str, int], model: Model) -> LayerSpecs | GemmSpecs:
    """Roles as for `MlpSpecs.from_axes`, or specs as they print. None goes by the axes' names."""
    if text is not None and "(" in text:
        specs = _parse_specs(text.strip())
        if isinstance(specs, MoeSpecs) != bool(model.experts):
            fix = "MoeSpecs(...) or roles" if model.experts else "--experts and --top-k"
            raise ValueError(
                f"--layout is a {type(specs).__name__}, but the model has "
                f"{'' if model.experts else 'no '}experts. Pass {fix}."
            )
        if isinstance(specs, MoeSpecs):
            return LayerSpecs(specs.dense(fused=model.dense.gated), specs)
        return LayerSpecs(specs) if isinstance(specs, MlpSpecs) else specs
    options: dict[str, Any] = {}
    if text is None:
        for axis in (axis for axis, size in mesh.items() if size > 1):
            role = next((r for r, others in ROLES.items() if axis.lower() in (r, *others)), None)
            if role is None:
                raise ValueError(
                    f"--mesh has axis {axis!r}, whose name does not tell its role. Pass --layout, "
                    f"as in --layout fsdp={axis}. The roles are {', '.join(ROLES)}."
                )
            options.setdefault(role, []).append(axis)
    else:
        for role, value in _pairs("--layout", text, "fsdp=fsdp+expert,tensor=tp").items():
            if role not in (*ROLES, "fsdp_dim"):
                raise ValueError(
                    f"--layout has {role!r}, which is no role. Use {', '.join(ROLES)} or fsdp_dim."
                )
            options[role] = value if role == "fsdp_dim" else value.split("+")
    return specs_for(model, options)


def _pairs(flag: str, text: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    spaced = " ".join(text.replace(",", " ").split())
    for item in re.sub(r" ?([=+]) ?", r"\1", spaced).split(" "):
        name, _, value = item.partition("=")
        if not name or not value:
            raise ValueError(f"{flag} has {item!r}, not name=value. Write it as in {example}.")
        if name in found:
            raise ValueError(f"{flag} has {name!r} twice. Give each name once, as in {example}.")
        found[name] = value
    return found


def _parse_specs(text: str) -> AnySpecs:
    """Only literals are evaluated."""
    try:
        call = ast.parse(text, mode="eval").body
        kind = _SPECS[_callee(call)]
        assert isinstance(call, ast.Call)
        names = (field.name for field in dataclasses.fields(kind))
        given = [*zip(names, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
        return kind(**{str(name): _parse_spec(node) for name, node in given})
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"--layout {text[:200]!r} cannot be read as specs. Write them as they print, as in "
            "\"GemmSpecs(x=P('a'), w=P('a', None), out=P('a'))\"."
        ) from error


def _callee(node: ast.expr) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _parse_spec(node: ast.expr) -> P:
    if (
        _callee(node) not in ("P", "PartitionSpec")
        or not isinstance(node, ast.Call)
        or node.keywords
    ):
        raise ValueError("not a PartitionSpec")
    return P(*map(ast.literal_eval, node.args))
