"""A fused MLP and a GEMM whose kernels run inside `shard_map`, with every collective stated.

Importing this package loads no Flax and touches no device. `shardmap.nnx`, `shardmap.linen` and
`shardmap.checkpoints` load on first use.
"""

import importlib
from types import ModuleType

from .auditing.programs import audit, audit_hlo
from .auditing.report import Audit, CompiledCollective, Finding
from .fsdp_gemm import gemm
from .fused_mlp import mlp
from .kernels.interpret.jax_private import keep_nnx_importable as _keep_nnx_importable
from .planning.plans import Collective, Plan, Product, plan
from .specs import GemmSpecs, MlpSpecs, SpecError

_keep_nnx_importable()

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "Collective",
    "CompiledCollective",
    "Finding",
    "GemmSpecs",
    "MlpSpecs",
    "Plan",
    "Product",
    "SpecError",
    "audit",
    "audit_hlo",
    "gemm",
    "mlp",
    "plan",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("checkpoints", "linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
