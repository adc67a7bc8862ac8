"""What `backend="auto"` takes for each matmul on an accelerator."""

import configparser
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

import jax
from jax import export

from ..kernels import dispatch, tuning_file
from ..kernels.backend import lacks_type
from ..kernels.dispatch import XLA, Choice, Dispatcher
from ..kernels.files import FileError
from ..kernels.hardware import Device
from ..kernels.interpret.jax_private import backends_have_started
from ..kernels.problem import Problem, Results, UnsupportedError
from . import deferred, first_use, hosts, static_rule

SWITCH = "SHARDMAP_AUTOTUNE"


def may_time() -> bool:
    value = os.environ.get(SWITCH, "").strip().lower() or "1"
    if (is_on := configparser.ConfigParser.BOOLEAN_STATES.get(value)) is None:
        raise ValueError(f"{SWITCH} is {value!r}. Set it to 0 to time nothing, or else unset it.")
    return is_on


def check_settings() -> None:
    named = os.environ.get(tuning_file.VARIABLE)
    if not may_time() and named and not tuning_file.path().exists():
        raise FileError(
            f"{tuning_file.VARIABLE} names {named}, which does not exist, and with {SWITCH}=0 "
            "nothing will write it. Write it with `shardmap tune`, or unset either variable."
        )


def _family(platform: str) -> str:
    return "gpu" if platform in ("cuda", "rocm") else platform


def of_this_kind(device: Device, devices: Sequence[jax.Device]) -> list[jax.Device]:
    return [each for each in devices if each.device_kind == device.kind]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoDispatcher(Dispatcher):
    """Chooses when a program is lowered, from a check on the device if there is one."""

    name: str = "auto"
    device: Device

    def bind(self, problem: Problem) -> Callable[[], Results]:
        problem = problem.with_spec(precision=self.precision)
        if self._settled(problem):
            return self.backend(XLA.backend).bind(problem)
        return functools.partial(deferred.run, self, problem)

    def on_xla(self, problem: Problem) -> Results:
        return self.run(XLA, problem)

    def choose(self, problem: Problem) -> Choice:
        """What is known without timing anything, for `plan`."""
        problem = problem.with_spec(precision=self.precision)
        return self._settled(problem) or self._untimed(self._case(problem), self._is_here())

    def for_lowering(
        self, problem: Problem, platforms: Sequence[str], devices: Sequence[jax.Device]
    ) -> Callable[[Problem], Results]:
        if {_family(each) for each in platforms} != {_family(self.device.platform)}:
            return self.on_xla  # It is for another platform than its trace supposed, or several.
        devices = of_this_kind(self.device, devices)
        case = self._case(problem)
        kernels = self._candidates(case) if devices and may_time() else []
        if kernels:
            return functools.partial(self.run, first_use.choose(case, kernels, devices))
        own = tuning_file.Check(self._untimed(case, bool(devices)), {}, {}, lasting=False)
        agreed = hosts.agree_on_check(case.name if devices else f"{case.name}/offline", own)
        return functools.partial(self.run, agreed.choice)

    def block_rows(self, rows_each: float) -> int:
        """On a TPU, groups are padded only if a kernel may run, since XLA needs no padding."""
        block = super().block_rows(rows_each)
        if self.device.platform != "tpu":
            return block
        # In smaller groups most of a block would be padding, which XLA would pay for if it won.
        will_try = rows_each >= block and may_time() and self._is_here()
        pads = will_try or tuning_file.current().has_grouped_kernel(
            self.device.kind, not may_time()
        )
        pads = hosts.agree(f"pads/{self.device.kind}/{rows_each}", str(pads)) == str(True)
        return block if pads else 1

    def _is_here(self) -> bool:
        return backends_have_started() and bool(of_this_kind(self.device, jax.local_devices()))

    def _settled(self, problem: Problem) -> Choice | None:
        """XLA, where no kernel could be tried. Raises if the chip lacks the operands' type."""
        if why := lacks_type(self.device, problem):
            raise UnsupportedError(f"backend='auto' {why}")
        if any(map(export.is_symbolic_dim, problem.sizes)):
            return XLA._replace(reason="a size is symbolic")
        return XLA._replace(reason="it is empty") if 0 in problem.sizes else None

    def _case(self, problem: Problem) -> first_use.Case:
        keys, entries = dispatch.keys(problem, self.device), tuning_file.current().entries
        tuned = next((entries[key] for key in keys if key in entries), None)
        return first_use.Case(self, problem, keys[0], tuned)

    def _tuned(self, case: first_use.Case) -> Choice | None:
        """The file's entry, if it suits this call. It was tuned with SiLU, and no bias or mask."""
        if case.tuned is None or self.refusal(case.tuned.backend, case.problem):
            return None
        try:
            return self.fitted(case.tuned._replace(reason="tuned", basis="tuned"), case.problem)
        except UnsupportedError:
            return None

    def _candidates(self, case: first_use.Case) -> list[Choice]:
        """The kernels to try. `shardmap tune` has tried more, so its choice is the only one."""
        if tuned := self._tuned(case):
            return [] if tuned.backend == XLA.backend else [tuned]
        return self.kernels(case.problem, each=1)

    def _untimed(self, case: first_use.Case, is_here: bool) -> Choice:
        """An earlier check, or else the tuned entry, or else XLA or a guess."""
        if check := first_use.remembered(case):
            return check.choice
        if tuned := self._tuned(case):
            return tuned
        if is_here and not may_time():
            return XLA._replace(reason=f"{SWITCH}=0, and the tuning file has no entry")
        guess = static_rule.guess(self, self.device, case.problem)
        if is_here and not self.kernels(case.problem, each=1):
            return XLA._replace(reason=f"no kernel can run it here: {guess.reason}")
        misfit = "; the tuned choice does not suit this call" if case.tuned else ""
        return guess._replace(reason=guess.reason + misfit, basis="static rule")
