"""The GEMM's forward and backward passes, as one device runs them."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from ..comm.collectives import run
from ..sharding.planner import GemmPlan
from .chunks import Piece
from .collective_matmul import GemmProduct
from .gemm_arrays import GemmArrays
from .gemm_schedule import GemmSchedule, whole_steps
from .products import Products


@dataclasses.dataclass(frozen=True)
class GemmPasses:
    plan: GemmPlan
    schedule: GemmSchedule
    products: Products

    def forward(self, local: GemmArrays) -> Array:
        products, product = self.products, self.schedule.y
        w = self._fetch(product, "w", local.w)
        early_bias, late_bias, dtype = products.output_form(self.plan.out, local.bias)

        def one_chunk(piece: Piece, *_: None) -> tuple[Array, None, None]:
            x = self._fetch(product, "x", piece.take(local.x))
            y = product.run(products.backend, x, w, dtype, bias=early_bias)[0]
            return products.output(self._settle(product, y), late_bias), None, None

        return self.schedule.chunks.run(one_chunk)[0]

    def backward(self, local: GemmArrays, dy: Array) -> GemmArrays:
        plan, products, backend = self.plan, self.products, self.products.backend
        for_x, for_w = self.schedule.dx, self.schedule.dw
        # Without the barrier XLA reuses the forward pass's gathers, and keeps their results alive.
        local, dy = lax.optimization_barrier((local, dy))
        dbias = None if local.bias is None else products.bias_gradient(plan.bias, dy, local.bias)
        w = self._fetch(for_x, "w", local.w)
        dx_type = products.types.of_result(plan.x.settle, local.x.dtype)
        dw_type = products.types.of_result(plan.w.settle, local.w.dtype)

        def one_chunk(piece: Piece, total: Array | None, _: None) -> tuple[Array, Array, None]:
            dout = self._fetch(for_x, "dy", piece.take_new(dy))
            dx, blocks = for_x.run(backend, dout, w, dx_type)
            if for_x.ring and for_x.traveller == "dy":
                dout = for_x.ring.assemble(blocks)
            x = self._fetch(for_w, "x", piece.take(local.x))
            dtype = dw_type if piece.index is None else jnp.dtype(jnp.float32)
            dw = for_w.run(backend, x, dout, dtype, total=total)[0]
            return self._settle(for_x, dx).astype(local.x.dtype), dw, None

        dx, dw, _ = self.schedule.chunks.run(one_chunk)
        return GemmArrays(dx, self._settle(for_w, dw.astype(dw_type)).astype(local.w.dtype), dbias)

    def _fetch(self, product: GemmProduct, name: str, array: Array) -> Array:
        return run(whole_steps(self.plan, product, name), array.astype(self.products.types.compute))

    def _settle(self, product: GemmProduct, result: Array) -> Array:
        return run(whole_steps(self.plan, product, product.names[2]), result)
