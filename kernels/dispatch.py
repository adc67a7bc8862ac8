"""The one table of backends, and the choice among them.

Nothing is timed here, so the same tuning file and shapes always lower the same program.
"""

import dataclasses
import functools
import pkgutil
from typing import Any, NamedTuple

import jax
from jax import export, lax

from . import groups
from .backend import Backend, Outputs, UnsupportedError, lacks_type
from .hardware import Device
from .spec import Problem
from .triton.backend import has_jax_triton

# Each is imported when it is first used.
BACKENDS = {
    "xla": "xla:XlaBackend",
    "pallas_gpu": "fused_mlp_pallas:HopperBackend",
    "pallas_tpu": "fused_mlp_pallas:TpuBackend",
    "triton": "triton.backend:TritonBackend",
}
NAMES = ("auto", *BACKENDS)
KERNELS = tuple(name for name in BACKENDS if name != "xla")

DECODE_ROWS = 256  # Up to here, a matmul takes as long as reading its weights, whoever runs it.
_UNTUNED = {90: "pallas_gpu", 80: "triton"}  # What fuses an epilogue, by compute capability.


class Key(NamedTuple):
    """A problem's name in a tuning file. `shape` is its M, K and N."""

    device_kind: str
    operation: str
    shape: tuple[int, ...]
    dtype: str


class Choice(NamedTuple):
    """A backend by name, its tiles, and why it was chosen. No tiles mean its default ones."""

    backend: str
    tiles: Any = None
    reason: str = ""


def backend_type(name: str) -> type[Backend]:
    return pkgutil.resolve_name(f"{__package__}.{BACKENDS[name]}")


def keys(problem: Problem, device: Device) -> list[Key]:
    """Its own key. For a pair, that of the same work on `[D, 2, F]` comes next."""
    spec, (m, k, n) = problem.spec, problem.sizes
    if problem.groups:  # How many rows there are matters less than how many a group has.
        m, k = (problem.block, k) if problem.by_rows else (m, problem.block)
    key = Key(device.kind, spec.operation, (m, k, n), problem.dtype.name)
    if spec.paired:
        return [key, key._replace(shape=(m, 2 * k, n) if spec.transpose_b else (m, k, 2 * n))]
    if 2 in map(len, (problem.b, *problem.aux_inputs)):
        return [key._replace(operation=f"{spec.operation}_pair"), key]
    return [key]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatcher:
    """Runs each problem on the named backend, or on the one that `"auto"` takes for it.

    `tuned` holds a tuning file's entries. The other fields are those of `Backend`, and the
    precision of every problem.
    """

    name: str
    device: Device | None
    precision: lax.PrecisionLike = None
    interpret: bool = False
    overlapped: bool = False
    tuned: frozenset[tuple[Key, Choice]] = frozenset()

    def __call__(self, problem: Problem) -> Outputs:
        choice = self.choose(problem)
        problem = problem.with_spec(precision=self.precision)
        return _traced_once(self.backend(choice.backend), problem, choice.tiles)

    def backend(self, name: str) -> Backend:
        kind = backend_type(name)
        return kind(device=self.device, interpret=self.interpret, overlapped=self.overlapped)

    def block_rows(self, rows_each: float) -> int:
        """To what multiple groups of about this many rows are padded. A TPU's XLA needs none."""
        kernels = {choice.backend for key, choice in self.tuned if "grouped" in key.operation}
        if (
            self.device
            and self.device.platform == "tpu"
            and {self.name, *kernels} <= {"auto", "xla"}
        ):
            return 1
        if self.name == "pallas_tpu":  # It may be interpreted on another device.
            return groups.block_rows("tpu", rows_each)
        return groups.block_rows(self.device.platform if self.device else "gpu", rows_each)

    def choose(self, problem: Problem) -> Choice:
        if self.name != "auto":
            if why := self.backend(self.name).unsupported(problem):
                raise UnsupportedError(f"backend={self.name!r} {why}")
            return self._choice(self.name, problem, f"backend={self.name!r}")
        if self.device is None or self.device.platform == "cpu":
            return Choice(
                "xla", reason="a CPU has no kernels" if self.device else "no chip is named"
            )
        if why := lacks_type(self.device.chip, problem):
            raise UnsupportedError(f"backend='auto' {why}")
        if any(map(export.is_symbolic_dim, problem.sizes)):
            return Choice("xla", reason="a size is symbolic")
        entries = dict(self.tuned)
        tuned = next((entries[key] for key in keys(problem, self.device) if key in entries), None)
        if tuned is None:
            return self._untuned(problem, self.device)
        # Entries are tuned without biases or masks, and with an activation that all can compile.
        try:
            if not (why := self.refusal(tuned.backend, problem)):
                return self._choice(tuned.backend, problem, "tuned", tuned.tiles)
        except UnsupportedError:
            why = f"{tuned.backend} tiles do not fit this call"
        choice = self._untuned(problem, self.device)
        return choice._replace(reason=f"{choice.reason}; the tuned {why}")

    def _untuned(self, problem: Problem, device: Device) -> Choice:
        """Kernels where there is an epilogue to fuse and nothing to lose by it. Otherwise XLA."""
        name = _UNTUNED.get(device.sm or 0)
        if device.platform == "tpu":
            why = "pallas_tpu is taken only where it is tuned"
        elif problem.groups:
            return self._grouped(problem)
        elif name is None:
            why = "kernels are taken on this chip only where they are tuned"
        elif not (problem.is_fused or problem.is_scaled):
            why = "there is no epilogue to fuse"
        elif problem.dtype.itemsize > 2:
            why = f"{name} gains little in float32"
        elif problem.sizes.m <= DECODE_ROWS:
            why = f"{name} gains nothing at {DECODE_ROWS} rows or fewer"
        elif refusal := self.refusal(name, problem):
            why = refusal
        elif drawback := self.backend(name).drawback(problem):
            why = f"{name} {drawback}"
        else:
            fused = "epilogue" if problem.is_fused else "scales"
            return self._choice(name, problem, f"it fuses the {fused}")
        return Choice("xla", reason=why)

    def _grouped(self, problem: Problem) -> Choice:
        """On a GPU, whichever kernel can run it."""
        reasons = []
        for name in ("pallas_gpu", "triton"):
            why = self.refusal(name, problem)
            if not why and (drawback := self.backend(name).drawback(problem)):
                why = f"{name} {drawback}"
            if not why:
                return self._choice(name, problem, "XLA has no grouped matmul on a GPU")
            reasons.append(why)
        return Choice("xla", reason="; ".join(reasons))

    def refusal(self, name: str, problem: Problem) -> str | None:
        """Why `auto` cannot have this backend, without the advice for those who name it."""
        if name == "triton" and not self.interpret and not has_jax_triton():
            return "triton needs jax-triton, from shardmap's triton extra"
        why = self.backend(name).unsupported(problem)
        return why and f"{name} {why.split('. ')[0]}"

    def _choice(self, name: str, problem: Problem, reason: str, tiles: Any = None) -> Choice:
        backend = self.backend(name)
        fitted = backend.fit(problem, tiles) if tiles else backend.configs(problem)[0]
        return Choice(name, fitted, reason)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _traced_once(backend: Backend, problem: Problem, tiles: Any) -> Outputs:
    """Every step of a ring calls the same kernel, and `jit` traces and lowers it only once."""
    return backend(problem, tiles)


def describe(tiles: Any) -> str:
    """Tiles on one line, without the fields that are off."""
    sizes = dataclasses.asdict(tiles).items() if tiles else ()
    return " ".join(name if size is True else f"{name}={size}" for name, size in sizes if size)
