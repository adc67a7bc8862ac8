"""`adopt`, and its report."""

import weakref
from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from flax import nnx

from ..arguments.options import Options
from ..comm.meshes import AnyMesh, find_mesh
from ..specs import MlpSpecs, SpecError
from . import classes
from .calls import Settings
from .linears import describe
from .record import Block, MlpOptions, Record


class Adoption:
    """What `adopt` returns. It prints its `blocks`, which are added as they are first traced."""

    def __init__(self, record: Record, modules: Sequence[nnx.Module]) -> None:
        self._record, self.blocks = record, record.blocks
        self._modules = list(map(weakref.ref, modules))
        self._names = list(dict.fromkeys(map(describe, modules)))

    @property
    def left_alone(self) -> list[Block]:
        return [block for block in self.blocks if block.reason]

    def undo(self) -> None:
        """Gives the modules their own call back. Copies that were made since keep the new one."""
        for module in (reference() for reference in self._modules):
            settings = None if module is None else classes.settings_of(module)
            if module is not None and settings is not None and settings.record is self._record:
                classes.detach(module)

    def __str__(self) -> str:
        traced = {block.name for block in self.blocks}
        waiting = [f"{name} has not been called yet." for name in self._names if name not in traced]
        return "\n".join([*map(str, self.blocks), *waiting])


def adopt(
    model: nnx.Module,
    specs: MlpSpecs | None = None,
    *,
    strict: bool = False,
    mesh: AnyMesh | None = None,
    **options: Unpack[MlpOptions],
) -> Adoption:
    """In place, runs each gated MLP of three `nnx.Linear`s in `model` on `shardmap.mlp`.

    Parameters, their names and optimiser state stay as they are. Each call of such a module is
    traced and read. If `mlp` would compute something else, the module's own code runs, with a
    `LeftAloneWarning` that says why.

    Args:
        model: any NNX module.
        specs: the layouts of every MLP. By default, each one's come from its parameters' sharding.
        strict: raise `ValueError` in place of that warning.
        mesh: by default, that of `jax.set_mesh`, or else of the parameters.
        **options: `backend`, `interpret`, `overlap`, `save`, `chunks` and `reduce_dtype`, as for
            `shardmap.mlp`.

    Returns:
        A report, which fills as the modules are called.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass an instance of nnx.Module.")
    if not isinstance(specs, MlpSpecs | None):
        raise SpecError(f"specs is {specs!r}. Pass a shardmap.MlpSpecs, or leave it out.")
    known = MlpOptions.__annotations__
    if unknown := sorted(options.keys() - set(known)):
        raise TypeError(
            f"adopt has no option {unknown[0]!r}. Its options are strict, mesh, "
            f"{', '.join(known)}. Types, precision, adapters and quantisation come from the model "
            "and its Qwix rules."
        )
    Options(**options).resolved(jnp.float32)
    find_mesh(mesh)

    record, modules = Record(strict), []
    for _, module in nnx.iter_modules(model, graph=True):
        if (name := describe(module)) and callable(module):
            modules.append(module)
        elif name:
            record.note(Block(name, reason="it has no __call__, and no other method is read."))
    if not modules and not record.blocks:
        reason = "none of its modules has two nnx.Linears from D to F, and one from F."
        record.note(Block(type(model).__name__, reason=reason))
    settings = Settings(record, specs, mesh, Options(**options))
    for module in modules:
        classes.attach(module, settings.for_module(module))
    return Adoption(record, modules)
