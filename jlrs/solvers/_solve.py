"""From a problem to its estimate, in one compiled program."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jlrs import _status
from jlrs._linalg import eps, ratio
from jlrs._model.layout import Layout
from jlrs._model.problem import Problem
from jlrs._model.separation import prepare
from jlrs._model.solution import Estimate
from jlrs._tracing import compiled_quickly, replace
from jlrs.solvers._history import History, Recorder
from jlrs.solvers._loop import Run, Solver
from jlrs.solvers._newton import Newton
from jlrs.solvers._stages import solve_in_stages


def _valid(problem: Problem) -> Array:
    """The checks that raise on concrete input, for input that was traced."""
    y, weights = problem.y, problem.weights
    good = jnp.all(jnp.isfinite(y) & problem.loss.accepts(y)) & problem.X.valid()
    good &= jnp.isfinite(problem.ridge) & (problem.ridge >= 0)
    return (
        good
        if weights is None
        else good & jnp.all(jnp.isfinite(weights) & (weights >= 0)) & jnp.any(weights > 0)
    )


def fix_signs(layout: Layout, x: Array) -> Array:
    """Make positive the first entry of each column that is within 0.1% of its largest in size."""
    theta = layout.theta(x)
    first = jnp.argmax(jnp.abs(theta) >= 0.999 * jnp.max(jnp.abs(theta), axis=0), axis=0)
    return layout.with_theta(x, jnp.where(theta[first, jnp.arange(layout.rank)] < 0, -theta, theta))


def _verdict(problem: Problem, run: Run, rank: Array, tol: Array) -> Array:
    """The loop's status, unless the fit ran off or lost rank."""
    status, saturated = run.status, problem.saturated(run.point.z) & (problem.used() > 0)
    still_moving = jnp.any(saturated & (problem.motion(run.previous, run.point) > 0.3))
    gave_up = (status == _status.MAX_STEPS) | (status == _status.STALLED)
    ran_off = ((status == _status.CONVERGED) & still_moving) | (
        gave_up & jnp.any(saturated) & (problem.ridge == 0)
    )
    # A lower rank is the right answer if it fits exactly, or if a ridge chose it.
    signal, residual = problem.sizes(run.point)
    inexact = residual > jnp.maximum(100 * tol, 100 * eps(tol)) * signal
    collapsed = inexact & (rank < jnp.where(problem.ridge > 0, 1, problem.layout.rank))
    collapsed &= status == _status.CONVERGED
    return jnp.select([ran_off, collapsed], [_status.DIVERGED, _status.COLLAPSED], status)


@compiled_quickly()
def spectral_start(problem: Problem, x: Array, tol: Array) -> Array:
    """Fill the empty columns of x, with Newton steps between the stages but none after the last."""
    limit, problem = jnp.where(_valid(problem), Newton.default_steps, -1), prepare(problem)[0]
    return solve_in_stages(
        problem, Newton(), Run.start(problem.evaluate(x)), tol, limit, finish=False
    ).run.point.x


@compiled_quickly()
def solve(
    problem: Problem, solver: Solver, x: Array, tol: Array, limit: Array, recorder: Recorder | None = None
) -> tuple[Estimate, dict[str, Any], History | None]:
    """Minimise from x. A solver that builds its own start fills any columns of zeros.

    The dictionary holds the fields of the problem that changed, so that the data are not copied.
    """
    valid, (problem, push) = _valid(problem), prepare(problem)
    start = problem.evaluate(x)
    valid &= jnp.all(jnp.isfinite(start.z))
    run, loss, empty = solve_in_stages(
        problem,
        solver,
        Run.start(start, recorder),
        tol,
        jnp.where(valid, limit, -1),
        may_grow=solver.builds_start,
    )
    problem, rank = replace(problem, loss=loss), jnp.sum(~empty).astype(jnp.int32)

    x, z, used = run.point.x, run.point.z, problem.used()
    freedom = problem.freedom(x, z, rank)
    squares = jnp.sum(problem.weigh(loss.derivative(z, problem.y) ** 2))
    curvature = jnp.sum(jnp.where(used > 0, loss.information(z, problem.y), 0))
    if problem.layout.effects:
        table, coef = problem.layout.split(x)
        x = problem.layout.join(table.at[:, -1].add(push), coef)
    estimate = Estimate(
        x=jnp.where(valid, fix_signs(problem.layout, x), jnp.nan),
        z=z,
        value=run.point.value,
        steps=run.steps,
        status=jnp.where(valid, _verdict(problem, run, rank, tol), _status.BAD_INPUT).astype(jnp.int32),
        effective_rank=rank,
        separated=jnp.sign(push),
        freedom=freedom,
        score_ratio=ratio(squares, (freedom > 0.5) * curvature * freedom / jnp.sum(used), jnp.inf),
    )
    changes = {"loss": loss, "counts": problem.counts, "weights": problem.weights}
    return estimate, changes, run.recorder.history if run.recorder else None
