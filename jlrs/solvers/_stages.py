"""Solve a problem from any start, growing the rank in stages and estimating the loss's own parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jlrs import _status
from jlrs._linalg import negligible
from jlrs._model.problem import Problem
from jlrs._tracing import replace, when
from jlrs.losses import Loss
from jlrs.solvers._growth import grow
from jlrs.solvers._loop import Run, Solver, iterate

_STAGE_SLACK = 0.2  # a stage short of the full rank stops at this fraction of the residuals
_STAGE_STEPS = 15
_REFITS = 50


class Staged(NamedTuple):
    """A run in canonical form, with the loss as estimated and the columns that stayed at zero."""

    run: Run
    loss: Loss
    empty: Array


class _Carry(NamedTuple):
    staged: Staged
    largest: Array  # the largest singular value so far, beside which a column counts as zero
    stage: Array
    more: Array


def solve_in_stages(
    problem: Problem,
    solver: Solver,
    run: Run,
    tol: Array,
    limit: Array,
    *,
    slack: ArrayLike = 0.0,
    may_grow: ArrayLike = True,
    finish: bool = True,
) -> Staged:
    """Alternate between filling empty columns and running the solver. Zeros are a valid start.

    One spectral start misses weak directions, since the strong ones' sampling noise hides them; they show
    once the strong ones are fitted. `may_grow` says which columns may be filled.
    With `finish=False` it stops as soon as every column is filled.
    """
    layout = problem.layout
    estimates_loss = type(problem.loss).refit is not Loss.refit and getattr(problem.loss, "adaptive", True)
    has_linear_terms = layout.size > layout.structure.height * layout.rank

    def tidy(problem: Problem, run: Run, largest: Array) -> tuple[Run, Array, Array]:
        x, strengths = problem.canonical(run.point.x)
        largest = jnp.maximum(largest, jnp.max(strengths))
        empty = negligible(strengths, largest)
        x = layout.with_theta(x, jnp.where(empty, 0, layout.theta(x)))
        return run._replace(point=run.point._replace(x=x)), empty, largest

    def advance(carry: _Carry) -> _Carry:
        (run, loss, empty), largest, stage, _ = carry
        current = replace(problem, loss=loss)
        # From nothing, the linear terms come first: their residuals are what the factor has to explain.
        waits = (stage == 0) & jnp.all(empty) & has_linear_terms
        point, filled = run.point, jnp.zeros_like(empty)
        if may_grow is not False:
            wanted = jnp.any(empty & may_grow) & ~waits
            point, filled = when(
                wanted, lambda state: grow(current, state[0], empty & may_grow, tol), (point, filled)
            )
        rough = (waits & jnp.any(may_grow)) | (jnp.any(filled) & jnp.any(empty & ~filled & may_grow))
        stop = jnp.where(rough, jnp.minimum(limit, run.steps + _STAGE_STEPS), limit if finish else run.steps)
        largest = jnp.maximum(largest, jnp.max(jnp.sum(layout.theta(point.x) ** 2, axis=0)))
        run = iterate(
            current, solver, run._replace(point=point), tol, stop, jnp.where(rough, _STAGE_SLACK, slack)
        )
        run, now_empty, largest = tidy(current, run, largest)

        # A column that collapsed may have a better direction to take.
        converged = run.status == _status.CONVERGED
        more = rough | (
            converged & jnp.any(now_empty & may_grow) & (jnp.any(filled) | ~jnp.any(empty & may_grow))
        )
        more &= stage < 2 * layout.rank + 2
        if estimates_loss:
            loss, changed = _refit(current, run, jnp.sum(~now_empty), jnp.maximum(tol**0.75, 10 * slack))
            run = run._replace(point=replace(current, loss=loss).evaluate(run.point.x))
            more |= changed & converged & (stage < 2 * layout.rank + _REFITS)
        more &= (run.steps < limit) & (run.status != _status.NON_FINITE)
        return _Carry(Staged(run, loss, now_empty), largest, stage + 1, more)

    if estimates_loss:
        problem = replace(problem, loss=_refit(problem, run, jnp.int32(0), tol)[0])
        run = run._replace(point=problem.evaluate(run.point.x))
    empty = jnp.all(layout.theta(run.point.x) == 0, axis=0)
    start = _Carry(Staged(run, problem.loss, empty), jnp.zeros_like(tol), jnp.int32(0), limit >= 0)
    return lax.while_loop(lambda carry: carry.more, advance, start).staged


def _refit(problem: Problem, run: Run, rank: Array, tol: Array) -> tuple[Loss, Array]:
    x, z = run.point.x, run.point.z
    loss = problem.loss.refit(z, problem.y, problem.weigh(jnp.ones_like(z)), problem.freedom(x, z, rank))
    pairs = zip(jax.tree.leaves(loss), jax.tree.leaves(problem.loss), strict=True)
    return loss, jnp.any(jnp.array([jnp.any(jnp.abs(new - old) > tol * jnp.abs(old)) for new, old in pairs]))
