"""How arrays go to a GPU's kernel, in Mosaic GPU or in Triton, and come back."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import lax

from .problem import Parts, Problem, Written
from .reductions import launched_types
from .tiles import Tiles


class GpuLaunch:
    """The arguments of a GPU's kernel, and what it wrote.

    `[rows, 2, columns]` becomes `[rows, 2 * columns]`, which on a GPU moves no data.

    Attributes:
        operands: with refs for the arrays that the kernel overwrites.
        out_types: with no parts for an output that overwrites an input.
    """

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        def side_by_side[A](arrays: A, lead: int = 0) -> A:
            stacked = 3 + lead if problem.is_fused else None
            return jax.tree.map(lambda x: lax.collapse(x, -2) if x.ndim == stacked else x, arrays)

        self._aliases, self._types = problem.input_output_aliases, launched_types(problem, tiles)
        b, lead = problem.b_values, problem.b_lead
        if problem.spec.transpose_b:
            b = tuple(lax.collapse(x, lead, -1) for x in b)
        b = side_by_side(b, lead)
        aux_inputs, count = list(side_by_side(problem.aux_inputs)), len(problem.out_types)
        self.out_types = [*jax.eval_shape(side_by_side, self._types[:count]), *self._types[count:]]
        for aux, out in self._aliases.items():
            aux_inputs[aux], self.out_types[out] = jax.tree.map(jax.new_ref, aux_inputs[aux]), ()
        self.operands = dataclasses.replace(
            problem.with_values(problem.a.values, b), aux_inputs=tuple(aux_inputs)
        )

    def written(self, returned: Sequence[Parts]) -> Written:
        outs = list(returned)
        for aux, out in self._aliases.items():
            outs[out] = jax.tree.map(jax.freeze, self.operands.aux_inputs[aux])
        return jax.tree.map(lambda x, like: x.reshape(like.shape), tuple(outs), self._types)
