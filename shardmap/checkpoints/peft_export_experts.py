"""Puts the adapters of one layer of experts where PEFT has them in its base model."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..layers.base import Shape
from ..layers.moe_config import ROUTER, SHARED, SHARED_GATE
from . import peft_stacks as stacks
from .errors import CheckpointError
from .hf_experts import StoredMoe
from .hf_layouts import FAMILIES, OURS
from .names import vocabulary
from .peft_experts import BaseLayer
from .peft_format import Pair, Target, side_by_side

# transformers renames these types' layers of experts as it loads them, in ways that PEFT does not
# follow, or follows twice. PEFT would skip the adapters.
_LOST_IN_PEFT = vocabulary("""
    deepseek_ocr2 deepseek_v4 dots3_note laguna minimax_m3_vl minimax_m3_vl_text nemotron_h step3p5
    step3p7 unlimited_ocr
""")


def expert_targets(base: BaseLayer, pairs: Mapping[str, Pair], stack: bool) -> Iterator[Target]:
    """`pairs` go by the layer's names for them, as in `lora_targets`."""
    stored, name, model_type = base.stored, base.stored.prefix, base.model_type
    if model_type in _LOST_IN_PEFT:
        raise CheckpointError(
            f"PEFT would not find the experts' adapters in a {model_type}, whose modules "
            "transformers renames. Add the adapters to their weights, and export those with to_hf."
        )
    _expect_sizes(name, pairs, base.shapes())
    routed = {ours: pair for ours, pair in pairs.items() if ours in (*OURS, "wi")}
    if routed and stack:
        yield from _stacked(stored, routed, model_type)
    elif routed:
        yield from _one_by_one(stored, routed)
    # A family's last name for each part is the one that transformers 5 has in memory.
    for ours, pair in pairs.items():
        if ours == ROUTER and stack:  # There, most routers are not linear modules.
            router = f"{name}.{stored.family.router[-1].removesuffix('.weight')}"
            yield Target(router, pair, parameter="weight")
        elif ours == ROUTER:
            yield Target(stored.router.removesuffix(".weight"), pair, by_last_name=True)
        elif ours == SHARED_GATE:
            yield Target(f"{name}.{SHARED_GATE}", pair)
        elif ours not in routed:
            projection = FAMILIES["llama"][_part(ours.removeprefix(f"{SHARED}/"))]
            yield Target(f"{name}.{stored.family.shared[-1]}.{projection}", pair)


def _part(ours: str) -> int:
    """Its place among gate, up and down, from the end, as an ungated MLP has no gate."""
    return OURS.index("wi_1" if ours == "wi" else ours) - len(OURS)


def _expect_sizes(name: str, pairs: Mapping[str, Pair], wanted: Mapping[str, Shape]) -> None:
    for ours, (a, b) in pairs.items():
        if (shape := (*a.shape[:-1], b.shape[-1])) != wanted.get(ours):
            raise CheckpointError(
                f"{name} adapts a {ours} of shape {shape}, where the base model has "
                f"{wanted.get(ours, 'none')}. Pass the model that the layer was loaded from."
            )


def _stacked(stored: StoredMoe, routed: Mapping[str, Pair], model_type: object) -> Iterator[Target]:
    found = {stacks.UP: routed["wi"]} if "wi" in routed else {}
    if like := routed.get("wi_0") or routed.get("wi_1"):
        idle = like[0], np.zeros_like(like[1])
        a, b = side_by_side(routed.get("wi_0", idle), routed.get("wi_1", idle))
        columns = stacks.gate_up_columns(b.shape[-1] // 2, stored.layout.interleaved)
        found[stacks.GATE_UP] = a, b[..., np.argsort(columns.ravel())]
    if "wo" in routed:
        found[stacks.DOWN] = routed["wo"]
    for parameter, module in stacks.modules_for(f"{stored.prefix}.experts", list(found)).items():
        pair = (
            stacks.flipped(found[parameter]) if model_type in stacks.FLIPPED else found[parameter]
        )
        yield Target(module, stacks.stacked(pair), parameter, experts=len(pair[0]))


def _one_by_one(stored: StoredMoe, routed: Mapping[str, Pair]) -> Iterator[Target]:
    if stored.layout.stacked:
        raise CheckpointError(
            f"The base model stacks the experts of {stored.prefix}. Leave stack_experts on."
        )
    if routed.keys() - {"wo"} and routed.keys() != set(OURS):
        raise CheckpointError(
            f"{stored.prefix} adapts only {', '.join(routed)}, which PEFT cannot load one by one "
            "on transformers 5. Leave stack_experts on."
        )
    for ours, (a, b) in routed.items():
        for expert, pair in enumerate(zip(a, b, strict=True)):
            module = stored.name(expert, _part(ours)).removesuffix(".weight")
            yield Target(module, pair, by_last_name=True)
