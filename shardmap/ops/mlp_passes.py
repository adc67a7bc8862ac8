"""The MLP's forward and backward passes, as one device runs them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..kernels.activations import Activation
from ..sharding.planner import MlpPlan
from .chunks import Piece
from .hidden_mask import MaskLayout
from .mlp_arrays import MlpArrays, join, unjoin
from .mlp_blocks import BlockWork
from .mlp_schedule import MlpSchedule
from .products import Products, add, rows

type Preacts = tuple[Array, ...]  # One for each block, with a leading axis if there are chunks.


class _Sums(NamedTuple):
    """One device's terms of the gradients that are summed over tokens."""

    wi: Array | None = None
    wo: Array | None = None
    bi: Array | None = None
    mask: Array | None = None


@dataclasses.dataclass(frozen=True)
class MlpPasses:
    """One device's work. T is the tokens of one block, and F its hidden columns."""

    plan: MlpPlan
    schedule: MlpSchedule
    activation: Activation
    products: Products

    def forward(self, local: MlpArrays, keep_preact: bool) -> tuple[Array, Preacts | None]:
        products, backend, route = self.products, self.products.backend, self.plan.x
        (wi, wo), bi = self._weights(local, wi_first=True), self._inner_bias(local)
        layout, mask = self._mask(local, len(wo))
        early_bias, late_bias, dtype = products.output_form(route, local.bo)

        def one_chunk(piece: Piece, *_: None) -> tuple[Array, None, Any]:
            preacts = []

            def gate_up(step: int, block: tuple[Array], _: None) -> tuple[Array, None]:
                spread = self._spread(layout, mask, piece, step)
                hidden, preact = backend.gate_up(
                    *block,
                    wi,
                    self.activation,
                    bias=bi,
                    mask=None if mask is None else spread(mask),
                    keep_preact=keep_preact,
                )
                preacts.append(preact)
                return hidden, None

            down = functools.partial(backend.matmul, bias=early_bias, out_dtype=dtype)
            blocks = BlockWork(route, self.schedule, gate_up, down, wo, 1)
            y = blocks.run((piece.take(rows(local.x)).astype(products.types.compute),), None)[0]
            return products.output(y, late_bias), None, tuple(preacts) if keep_preact else None

        y, _, preacts = self.schedule.chunks.run(one_chunk)
        # Without the barrier XLA keeps the hidden value alive, to reuse it in the backward pass.
        return y.reshape(local.x.shape), jax.tree.map(lax.optimization_barrier, preacts)

    def backward(
        self, local: MlpArrays, preacts: Preacts | None, dy: Array, for_mask: bool
    ) -> MlpArrays:
        plan, products, backend = self.plan, self.products, self.products.backend
        # Without the barrier XLA keeps the forward pass's gathers and products alive for reuse.
        # It costs a copy of preacts that `scan` stacked, so they join only to keep rings in turn.
        if self.schedule.ring:
            local, dy, preacts = lax.optimization_barrier((local, dy, preacts))
        else:
            local, dy = lax.optimization_barrier((local, dy))
        dbo = None if local.bo is None else products.bias_gradient(plan.bo, dy, local.bo)
        wi, wo = self._weights(local, wi_first=preacts is None)
        bi = self._inner_bias(local) if preacts is None else None
        (f, d), parts = wo.shape, self.activation.parts
        layout, mask = self._mask(local, f)
        dx_type = products.types.of_result(plan.x.settle, local.x.dtype)
        dwi_type = products.types.of_result(plan.wi.settle, local.wi[0].dtype)
        dwo_type = products.types.of_result(plan.wo.settle, local.wo.dtype)

        def one_chunk(piece: Piece, sums: Any, saved: Preacts | None) -> tuple[Array, _Sums, None]:
            def begin(step: int, block: tuple[Array, Array], sums: _Sums) -> tuple[Array, _Sums]:
                (dy, x), spread = block, self._spread(layout, mask, piece, step)
                preact = backend.matmul(x, wi, bias=bi) if saved is None else saved[step]
                dpreact, hidden = backend.gate_up_grad(
                    dy, wo, preact, self.activation, mask=None if mask is None else spread(mask)
                )
                # Sums stay in f32 until their last term is in.
                last = piece.index is None and step == self.schedule.blocks - 1
                types = (dwi_type, dwo_type) if last else (jnp.float32, jnp.float32)
                over_tokens = functools.partial(backend.matmul, transpose_a=True)
                dbi = None if local.bi is None else dpreact.sum(0, dtype=jnp.float32)
                dmask = self._mask_gradient(spread, mask, dy, wo, preact) if for_mask else None
                return dpreact, _Sums(
                    over_tokens(x, dpreact, accumulator=sums.wi, out_dtype=types[0]),
                    over_tokens(hidden, dy, accumulator=sums.wo, out_dtype=types[1]),
                    add(sums.bi, dbi),
                    add(sums.mask, dmask),
                )

            finish = functools.partial(backend.matmul, transpose_b=True, out_dtype=dx_type)
            arrays = piece.take_new(rows(dy)), piece.take(rows(local.x))
            cast = tuple(array.astype(products.types.compute) for array in arrays)
            dx, sums = BlockWork(plan.x, self.schedule, begin, finish, wi, 0).run(
                cast, sums or _Sums()
            )
            return dx.astype(local.x.dtype), sums, None

        dx, sums, _ = self.schedule.chunks.run(one_chunk, preacts)
        dwo = products.settle(plan.wo, sums.wo, local.wo.dtype)
        dwi = products.settle(plan.wi, sums.wi.reshape(d, parts, f), local.wi[0].dtype)
        if self.schedule.save == "nothing":
            # Memory comes first. A TPU would keep every layer's whole gradients, to sum them last.
            dx, dwi, dwo = lax.optimization_barrier((dx, dwi, dwo))
        dbi = dmask = None
        if local.bi is not None:
            summed = products.settle(plan.bi, sums.bi.reshape(parts, f), local.bi[0].dtype)
            dbi = unjoin(summed, local.bi)
        if for_mask and local.mask is not None:
            dmask = layout.settle(sums.mask, local.mask)
        return MlpArrays(dx.reshape(local.x.shape), unjoin(dwi, local.wi), dwo, dbi, dbo, dmask)

    def _weights(self, local: MlpArrays, wi_first: bool) -> tuple[Array, Array]:
        """`[D, PF]` and `[F, D]`."""
        plan, products = self.plan, self.products

        def fetch_wi(shard: Array) -> Array:
            return lax.collapse(products.fetch(plan.wi, shard), 1, 3)

        fetch_wo = functools.partial(products.fetch, plan.wo)
        wi, wo = (w.astype(products.types.compute) for w in (join(local.wi, 3), local.wo))
        if not self.schedule.stagger:
            return fetch_wi(wi), fetch_wo(wo)
        # The second gather starts when the first ends, so the first has the links to itself and
        # XLA cannot combine the two. The first product does not wait for the second.
        if wi_first:
            wi, wo = lax.optimization_barrier((fetch_wi(wi), wo))
            return wi, fetch_wo(wo)
        wi, wo = lax.optimization_barrier((wi, fetch_wo(wo)))
        return fetch_wi(wi), wo

    def _inner_bias(self, local: MlpArrays) -> Array | None:
        if local.bi is None:
            return None
        return self.products.fetch(self.plan.bi, join(local.bi, 2)).ravel()

    def _mask(self, local: MlpArrays, f: int) -> tuple[MaskLayout, Array | None]:
        layout = MaskLayout(self.plan, local.x.shape[:-1], f, self.products.types.compute)
        return layout, None if local.mask is None else layout.fetch(local.mask)

    def _spread(
        self, layout: MaskLayout, mask: Array | None, piece: Piece, step: int
    ) -> Callable[[Array], Array]:
        """From the fetched mask to the `[T, F]` of one block."""
        schedule, numbers = self.schedule, None
        if mask is not None and schedule.blocks * schedule.chunks.count > 1:
            numbers = piece.take(layout.row_numbers(mask))
            if schedule.tokens:
                numbers = schedule.tokens.pick(numbers, step)
            else:
                numbers = jnp.split(numbers, schedule.blocks)[step]
        return functools.partial(layout.spread, numbers=numbers)

    def _mask_gradient(
        self, spread: Callable[[Array], Array], mask: Any, dy: Array, wo: Array, preact: Array
    ) -> Array:
        """Costs a seventh product, so it runs only when the mask is differentiated."""
        dhidden = self.products.backend.matmul(dy, wo, transpose_b=True, out_dtype=jnp.float32)
        parts = jnp.split(preact.astype(jnp.float32), self.activation.parts, axis=1)
        _, pull_back = jax.vjp(spread, mask.astype(jnp.float32))
        return pull_back(dhidden * self.activation.hidden(parts))[0]
