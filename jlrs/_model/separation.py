"""Rows whose outcomes all lie at one end of the loss's range, so that their effect is infinite."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlrs._measurements.rough import Rough
from jlrs._model.problem import Predictor, Problem
from jlrs._tracing import compiled, replace

_INFINITY = 20.0  # what stands for an infinite effect: a probability or a rate of 2e-9


@compiled()
def prepare(problem: Problem) -> tuple[Problem, Array]:
    """The problem without those rows' measurements and with its rows counted, and what to add to each effect.

    In the limit such measurements cost nothing and say nothing about the rest. Removing them can make
    other rows one-sided, and the rows removed earlier get the larger effects.
    """
    layout, y = problem.layout, problem.y
    push = jnp.zeros(layout.structure.height, y.dtype)
    if layout.effects and layout.cellwise and not problem.loss.estimates_dispersion:
        ends = [problem.saturated(jnp.full_like(y, far)) for far in (40, -40)]

        def remove(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            weights, push, _ = state
            up, down = (problem.row_totals((weights > 0) * (1 - end.astype(y.dtype))) == 0 for end in ends)
            new = (up.astype(y.dtype) - down) * layout.has_effect
            weights = jnp.where(touching(problem.predictor, new != 0, y.dtype), 0, weights)
            return weights, push + _INFINITY * (new + jnp.any(new != 0) * jnp.sign(push)), jnp.any(new != 0)

        start = (problem.weigh(jnp.ones_like(y)), push, jnp.array(True))
        weights, push, _ = lax.while_loop(lambda state: state[2], remove, start)
        problem = replace(problem, weights=weights)
    return replace(problem, counts=problem.count_rows(), rough=Rough.of(problem.X, y.dtype)), push


def touching(predictor: Predictor, rows: Array, dtype: jnp.dtype) -> Array:
    """Which entries lie in the given rows of the table."""
    left, right = predictor.layout.structure.split(rows.astype(dtype)[:, None])
    return predictor.X.tangent(jnp.ones_like(left), jnp.ones_like(right), left, right) > 0
