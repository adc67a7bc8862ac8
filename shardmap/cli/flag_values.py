"""Reads a mesh and a layout from the text of command-line flags."""

import argparse
import ast
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec as P

from ..auditing.hlo_text import MAX_DEVICES
from ..specs import GemmSpecs, MlpSpecs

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
_SPECS: dict[str, Any] = {"MlpSpecs": MlpSpecs, "GemmSpecs": GemmSpecs}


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


def parse_layout(text: str | None, mesh: dict[str, int], gated: bool) -> MlpSpecs | GemmSpecs:
    """Roles as for `MlpSpecs.from_axes`, or specs as they print. None goes by the axes' names."""
    if text is not None and "(" in text:
        return _parse_specs(text.strip())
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
    return MlpSpecs.from_axes(**options, fused=gated)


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


def _parse_specs(text: str) -> MlpSpecs | GemmSpecs:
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
