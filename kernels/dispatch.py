"""The one table of backends, and how a matmul reaches the one that is chosen for it."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax import lax

from . import groups
from .backend import Backend
from .hardware import Device
from .problem import Problem, Results, UnsupportedError
from .tiles import Tiles

# Each is imported when it is first used.
BACKENDS = {
    "xla": "xla:XlaBackend",
    "pallas_gpu": "fused_mlp_pallas:HopperBackend",
    "pallas_tpu": "fused_mlp_pallas:TpuBackend",
    "triton": "triton.backend:TritonBackend",
}
_ON_BLACKWELL = {"pallas_gpu": "blackwell.backend:BlackwellBackend"}
KERNELS = tuple(name for name in BACKENDS if name != "xla")
NAMES = ("auto", *BACKENDS)

type Basis = Literal["fixed", "checked", "tuned", "static rule"]


class Key(NamedTuple):
    """A problem's name in a tuning file. `shape` is its M, K and N."""

    device_kind: str
    operation: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_grouped(self) -> bool:
        return self.operation.startswith("grouped_")


class Choice(NamedTuple):
    """A backend by name, its tiles, and why it was chosen. No tiles mean its default ones."""

    backend: str
    tiles: Tiles | None = None
    reason: str = ""
    basis: Basis = "fixed"

    @property
    def label(self) -> str:
        return f"{self.backend} {describe(self.tiles)}".strip()


XLA = Choice("xla")


def backend_type(name: str, device: Device | None = None) -> type[Backend[Any]]:
    """A name's tiles are of one type on every device."""
    table = BACKENDS | _ON_BLACKWELL if device and device.has_tmem else BACKENDS
    return pkgutil.resolve_name(f"{__package__}.{table[name]}")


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
    """Gives each problem to the named backend.

    Its fields are those of `Backend`, and the precision of every problem. Under the name `"auto"`
    it stands for a CPU, or for no chip at all, and takes XLA.
    """

    name: str
    device: Device | None
    precision: lax.PrecisionLike = None
    interpret: bool = False
    overlapped: bool = False

    @property
    def for_gpu(self) -> bool:
        """Whether a GPU's kernels may run, which quantise their outputs."""
        if self.name in BACKENDS:
            return backend_type(self.name, self.device).quantizes
        return self.device is not None and self.device.sm is not None

    @property
    def for_blackwell(self) -> bool:
        """Whether Blackwell's kernels may run, which alone write MXFP8."""
        is_there = self.device is not None and self.device.has_tmem
        return is_there and self.name in ("auto", "pallas_gpu")

    @property
    def for_tpu(self) -> bool:
        return self.name == "pallas_tpu" or (self.device and self.device.platform) == "tpu"

    def __call__(self, problem: Problem) -> Results:
        return self.bind(problem)()

    def bind(self, problem: Problem) -> Callable[[], Results]:
        """The call that runs `problem` on the backend that is chosen for it."""
        choice, precise = self.choose(problem), problem.with_spec(precision=self.precision)
        return self.backend(choice.backend).bind(precise, choice.tiles)

    def run(self, choice: Choice, problem: Problem) -> Results:
        return self.backend(choice.backend).bind(problem, choice.tiles)()

    def backend(self, name: str) -> Backend[Any]:
        kind = backend_type(name, self.device)
        return kind(device=self.device, interpret=self.interpret, overlapped=self.overlapped)

    def block_rows(self, rows_each: float) -> int:
        """To what multiple groups of about this many rows are padded."""
        if self.name in BACKENDS:
            return self.backend(self.name).block_rows(rows_each)
        return groups.block_rows(self.device.platform if self.device else "gpu", rows_each)

    def choose(self, problem: Problem) -> Choice:
        if self.name not in BACKENDS:
            why = "a CPU has no kernels" if self.device else "no chip is named"
            return XLA._replace(reason=why)
        if refusal := self.backend(self.name).unsupported(problem):
            raise UnsupportedError(f"backend={self.name!r} {refusal}")
        return self.fitted(Choice(self.name, reason=f"backend={self.name!r}"), problem)

    def fitted(self, choice: Choice, problem: Problem) -> Choice:
        """With its tiles as they are launched. Raises `UnsupportedError` if they do not fit."""
        backend = self.backend(choice.backend)
        tiles = backend.fit(problem, choice.tiles) if choice.tiles else backend.configs(problem)[0]
        return choice._replace(tiles=tiles)

    def kernels(self, problem: Problem, each: int | None = None) -> list[Choice]:
        """Every kernel backend that `auto` could take, with the first `each` of its tiles."""
        usable = (name for name in KERNELS if not self.refusal(name, problem))
        return [
            Choice(name, tiles)
            for name in usable
            for tiles in self.backend(name).configs(problem)[:each]
        ]

    def refusal(self, name: str, problem: Problem) -> str | None:
        """Why `auto` cannot have this backend, without the advice for those who name it."""
        backend = self.backend(name)
        why = backend.unavailable(problem) or backend.unsupported(problem)
        return why and f"{name} {why.split('. ')[0]}"


def describe(tiles: Tiles | None) -> str:
    """Tiles on one line, without the fields that are off."""
    sizes = dataclasses.asdict(tiles).items() if tiles else ()
    return " ".join(name if size is True else f"{name}={size}" for name, size in sizes if size)
