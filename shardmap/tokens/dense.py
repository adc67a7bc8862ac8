"""A dense MLP's tokens: gathered whole, or passed round a ring a block at a time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from ..arguments.checks import rows
from ..call import MlpCall
from ..comm.collectives import reshard
from ..comm.rings import Ring, add
from ..kernels.problem import Parts
from ..kernels.quantized import is_quantized
from ..passes import Preacts
from ..schedule.chunks import Chunk
from ..schedule.dense import MlpSchedule
from ..sharding.resharding import Resharding
from .flow import Block, Down, Halves, Inner, Mapped, Sums, Up, WeightGradients, Weights
from .hidden_mask import HiddenMask


@dataclasses.dataclass(frozen=True)
class DenseFlow:
    """A backward pass has `dy`, and `preacts` if they were kept."""

    call: MlpCall
    schedule: MlpSchedule
    weights: Weights
    x: Array
    mask: HiddenMask | None
    dy: Array | None = None
    preacts: Preacts | None = None

    def map(self, up: Up, down: Down, gradients: WeightGradients | None = None) -> Mapped:
        one_chunk = functools.partial(self._chunk, Halves(up, down, gradients))
        out, sums, preacts = self.schedule.chunks.over(one_chunk)(self.preacts)
        if self.dy is not None and self.weights.bo is not None:
            sums = sums._replace(bo=self.dy.sum(range(self.dy.ndim - 1), dtype=jnp.float32))
        of_flow = {}
        if self.mask and sums.mask is not None:
            of_flow["mask"] = self.mask.reduce(sums.mask)
        return Mapped(out.reshape(self.x.shape), sums, preacts, gradients=of_flow)

    def _chunk(
        self, layer: Halves, chunk: Chunk, sums: Sums | None, saved: Preacts | None
    ) -> tuple[Array, Sums, Preacts | None]:
        """One chunk's result, the sums with its terms, and what `up` kept of each of its blocks."""
        call, plan, ring = self.call, self.call.plan.x, self.schedule.token_ring
        tokens = {"x": chunk.take(rows(self.x)).astype(call.dtype)}
        if self.dy is None:
            early_bias, late_bias, dtype = call.output_form(plan, self.weights.bo)
        else:
            tokens = {"dy": chunk.take_new(rows(self.dy)).astype(call.dtype)} | tokens
            early_bias, late_bias, dtype = None, None, call.result_type(plan.reduce, self.x.dtype)
        weights = self.weights._replace(bo=early_bias)
        halves = _OnChunk(self, layer, weights, dtype, chunk, saved)

        if ring is None:
            gathered = _gather(plan.gather, list(tokens), list(tokens.values()))
            inner, sums = halves.up(0, gathered, sums or Sums())
            out = call.reduce(self._result, plan.reduce, halves.down(inner), dtype)
        else:
            around = self._around_rows if ring.dim == 0 else self._around_width
            total, sums = around(ring, halves, tokens, sums or Sums())
            # The reduction first undoes each gather. The rest sums over axes that do not shard x.
            out = reshard(self._result, plan.reduce.without_first(len(plan.gather.steps)), total)
        out = call.output(out, late_bias) if self.dy is None else out.astype(self.x.dtype)
        return out, sums, tuple(halves.kept) or None

    def _around_rows(
        self, ring: Ring, halves: "_OnChunk", tokens: Mapping[str, Array], sums: Sums
    ) -> tuple[Array, Sums]:
        """Each step brings another device's rows. Any shards of D are gathered for each."""
        plan = self.call.plan.x
        gathers = len(plan.gather.steps)
        gather_d, scatter_d = (
            dataclasses.replace(way, steps=tuple(step for step in way.steps[:gathers] if step.dim))
            for way in (plan.gather, plan.reduce)
        )

        def begin(step: int, held: Sequence[Array], sums: Sums) -> tuple[Inner, Sums]:
            return halves.up(step, _gather(gather_d, list(tokens), held), sums)

        def finish(inner: Inner) -> Array:
            return reshard(self._result, scatter_d, halves.down(inner))

        return ring.gather_and_sum(tokens, sums, begin, finish, self._result)

    def _around_width(
        self, ring: Ring, halves: "_OnChunk", tokens: Mapping[str, Array], sums: Sums
    ) -> tuple[Array, Sums]:
        """While one block of rows is summed, a stretch of D at a time, the next is gathered."""

        def term(inner: Inner, step: int) -> Array:
            return halves.down(inner, self._stretch_of_d(halves.weights, ring, step))

        pieces = (jnp.split(x, self.schedule.blocks) for x in tokens.values())
        first, *later = zip(*pieces, strict=True)
        held, totals = _gather(self.call.plan.x.gather, list(tokens), first), []
        for number, following in enumerate([*later, ()]):
            inner, sums = halves.up(number, held, sums)
            operands = dict(zip(tokens, following, strict=False))
            total, held = ring.sum_and_gather(self._result, term, inner, operands)
            totals.append(total)
        return jnp.concatenate(totals), sums

    def _stretch_of_d(self, weights: Weights, ring: Ring, step: int) -> Weights:
        """With those that `down` reads cut to this step's part of D."""

        def cut[T](arrays: T, dim: int) -> T:
            pick = functools.partial(ring.on(dim).pick_weight, step=step)
            return jax.tree.map(pick, arrays, is_leaf=is_quantized)

        lora = weights.lora
        if self.dy is None:
            lora = lora._replace(wo_b=cut(lora.wo_b, 1))
            return weights._replace(wo=cut(weights.wo, 1), lora=lora)
        return weights._replace(wi=cut(weights.wi, 0), lora=lora._replace(wi_a=cut(lora.wi_a, 0)))

    @property
    def _result(self) -> str:
        return "y" if self.dy is None else "dx"


@dataclasses.dataclass
class _OnChunk:
    """The layer's two halves, for the blocks of one chunk. `kept` gathers what `up` keeps."""

    flow: DenseFlow
    layer: Halves
    weights: Weights
    dtype: jnp.dtype
    chunk: Chunk
    saved: Preacts | None
    kept: list[Parts] = dataclasses.field(default_factory=list)

    def up(self, step: int, tokens: Sequence[Array], sums: Sums) -> tuple[Inner, Sums]:
        """`tokens` is x, after dy in a backward pass."""
        flow, chunk = self.flow, self.chunk
        block = Block(
            x=tokens[-1],
            dy=None if flow.dy is None else tokens[0],
            preact=self.saved[step] if self.saved else None,
            mask=flow.mask.of(chunk, step) if flow.mask else None,
            is_last=chunk.index is None and step == flow.schedule.blocks - 1,
        )
        halfway = self.layer.up(self.weights, block)
        if halfway.preact:
            self.kept.append(halfway.preact)
        for gradient in self.layer.gradients or ():
            sums = gradient(self.weights, [(block, halfway)], sums)
        if flow.mask and (dmask := halfway.dmask) is not None:
            sums = sums._replace(mask=add(sums.mask, flow.mask.gradient(chunk, step, dmask)))
        return halfway.inner, sums

    def down(self, inner: Inner, weights: Weights | None = None) -> Array:
        return self.layer.down(weights or self.weights, inner, self.dtype, None)


def _gather(way: Resharding, names: Sequence[str], tokens: Sequence[Array]) -> list[Array]:
    return [reshard(name, way, x) for name, x in zip(names, tokens, strict=True)]
