"""Further attempts at a problem whose first minimiser is suspect. The lowest objective wins.

An attempt is a few legs, each a minimisation that starts where the last ended. All but the last are rough and
have an extra ridge, which keeps thin rows from running off. The attempts are, in order:

- for entries, one that spreads over the design (see `spreading`);
- random starts, by turns as they are and under a falling ridge;
- from a start that the user gave, only a nudge, which leaves a saddle and returns to a minimiser.

Every leg has the shapes of the first, so the solver is compiled once.
"""

import functools
import math
from typing import NamedTuple, cast

import jax
import numpy as np

from jlrs._engines.minimiser.running import HOST_STEPS, run_stages
from jlrs._engines.minimiser.spreading import can_spread, first_rows, next_rows, poorly_connected
from jlrs._engines.minimiser.stages import Minimised, Task
from jlrs._engines.minimiser.verdict import is_exact
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import select, when, while_loop
from jlrs._jax.programs import portable
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import as_array, eager, replace, zeros_of
from jlrs._jax.types import ComponentMask, Count, Flag, Flat, PerMeasurement, PerRow, RowMask, Scalar
from jlrs._linalg.arithmetic import probe, ratio, root
from jlrs._model import statuses
from jlrs._model.objective import Norms, Point
from jlrs._model.penalty import Penalty
from jlrs._model.problem import Problem
from jlrs.losses import Loss
from jlrs.solvers._history import Recorder
from jlrs.solvers._loop import Solver

_RESTARTS = 4  # on real networks each finds a better minimum, if there is one, about a third of the time
_MOST_LEGS = 256  # of a spreading attempt, each of which passes over all the data
_SPREADING_RIDGE = 0.01  # of the ridge at which the factor vanishes, as are those that follow
_FALLING_RIDGES = (1 / 2, 1 / 8, 1 / 32, 1 / 128)
_LEG_SLACK, _LEG_STEPS = 0.02, 30  # a rough leg need only settle in its basin
_LAST_LEG_STEPS = 100  # an attempt that is going to win converges in tens
_START_SIZE, _NUDGE = 0.1, 1e-3  # of the factor's expected size
_FIRST, _SPREAD = 0, 1  # the numbers of those attempts; random starts follow


class _Leg(NamedTuple):
    """One minimisation to run."""

    x: Flat
    weights: PerMeasurement | None
    counts: PerRow
    penalty: Penalty
    loss: Loss
    task: Task


class _Search(NamedTuple):
    best: Minimised
    leg: _Leg
    attempt: Count
    legs: Count  # that this attempt has run
    rows: RowMask  # those whose entries the leg uses
    last: Flag  # whether the leg is its attempt's last
    more: Flag


def _scales(problem: Problem, point: Point) -> tuple[Scalar, Scalar]:
    """About the ridge at which the factor vanishes, and the size of the factor's entries.

    Both come from the fitted values, which stay finite where the factor runs off.
    """
    (rows, columns), parameters = problem.X.shape, problem.parameters
    per_cell = xp.sum(problem.row_totals(problem.likelihood.safe_curvatures(point.z))) / (rows * columns)
    top = point.norms.signal * root(per_cell / parameters.rank)
    return top, root(ratio(top, per_cell) / parameters.structure.height)


def _wins(problem: Problem, found: Minimised, best: Minimised, tol: Scalar) -> Flag:
    """Whether an attempt reached a finite minimiser that is lower by more than the solvers' error."""
    point, problem = found.run.point, problem.with_loss(found.loss)
    margin = 10 * point.rounding + (10 * point.norms.goal(tol)) ** 2
    margin = xp.where(best.run.status == statuses.CONVERGED, margin, -margin)
    running_off = xp.any(problem.likelihood.saturated(point.z)) & problem.invariances.factor
    return (
        (found.run.status == statuses.CONVERGED)
        & (point.value < best.run.point.value - margin)
        & ~running_off
    )


def _plan(problem: Problem, task: Task, given_start: bool, reached: Flat, search: _Search) -> _Search:
    """Set up the next leg of the current attempt. `reached` is where the last leg ended."""
    best, attempt, fresh = search.best, search.attempt, search.legs == 0
    problem, parameters, dtype = problem.with_loss(best.loss), problem.parameters, problem.dtype
    top, size = _scales(problem, best.run.point)
    theta = parameters.theta(best.run.point.x)
    noise = size * xp.roll(probe(theta.shape, dtype), attempt, axis=0) * task.components
    falling = xp.array([*_FALLING_RIDGES, 0], dtype)[xp.minimum(search.legs, len(_FALLING_RIDGES))]
    theta = theta + _NUDGE * noise if given_start else _START_SIZE * noise
    start = parameters.with_theta(best.run.point.x, parameters.structure.constrain(theta))
    extra = xp.where(
        (attempt % 2 == 1) & (not given_start and not parameters.structure.constrained), falling, 0
    )
    rows, weights, counts = search.rows, search.leg.weights, search.leg.counts
    if can_spread(problem) and not given_start:
        spreading = attempt == _SPREAD
        start = xp.where(spreading, 0, start)
        extra = xp.where(spreading, _SPREADING_RIDGE * (fresh | ~xp.all(rows)).astype(dtype), extra)
        rows = (
            xp.where(fresh, first_rows(problem), next_rows(problem, rows))
            | ~spreading
            | (search.legs >= _MOST_LEGS)
        )
        observations = problem.observations.reweighted(~problem.predictor.touching(~rows, dtype))
        weights, counts = observations.weights, problem.with_observations(observations).count_rows()
    last = extra == 0
    leg_task = task._replace(
        limit=xp.minimum(
            task.limit, xp.where(last, task.limit if given_start else _LAST_LEG_STEPS, _LEG_STEPS)
        ).astype(xp.int32),
        slack=xp.where(last, task.slack, _LEG_SLACK),
        refit=xp.array(False),  # objectives compare only under one loss
    )
    leg = _Leg(
        xp.where(fresh, start, reached),
        weights,
        counts,
        problem.penalty.plus_ridge(top * extra),
        best.loss,
        leg_task,
    )
    return search._replace(leg=leg, rows=rows, last=last)


@portable("given_start", "restarts")
def _take_in(
    problem: Problem, task: Task, search: _Search, found: Minimised, given_start: bool, restarts: int
) -> _Search:
    """Take in a leg's result, and plan the next."""
    first, refitting = search.attempt == _FIRST, search.leg.task.refit
    won = search.last & ~refitting & _wins(problem, found, search.best, task.tol)
    adopted = first | won | (refitting & (found.run.status == statuses.CONVERGED))
    best = select(adopted, found, search.best)
    # A winner's loss is estimated anew, in one more leg, before the search goes on.
    refit = won & ~first & problem.likelihood.adaptive & task.refit
    ended = search.last & ~refit
    spreads = can_spread(problem) and not given_start
    attempt = search.attempt + ended + (ended & first & (not spreads))
    attempts = _SPREAD + (1 if given_start else restarts)
    more = ~ended | ((attempt <= attempts) & suspect(problem, best, task, given_start, restarts > 0, first))
    search = search._replace(best=best, attempt=attempt, legs=xp.where(ended, 0, search.legs + 1), more=more)
    search = when(
        more & ~refit, functools.partial(_plan, problem, task, given_start, found.run.point.x), search
    )
    return search._replace(leg=select(refit, search.leg._replace(x=found.run.point.x, task=task), search.leg))


def best_minimiser(
    problem: Problem,
    solver: Solver,
    x: Flat,
    task: Task,
    recorder: Recorder | None,
    *,
    given_start: bool,
    restart: bool,
) -> Minimised:
    """Minimise a prepared problem from x, and search on while the result is suspect."""
    parameters, zero = problem.parameters, as_array(0, np.int32)
    restarts = _RESTARTS if restart and is_small(problem) else 0
    hopeful = can_spread(problem) or (restarts and (not problem.oversampled or _may_have_holes(problem)))
    if parameters.rank == 0 or not (given_start or (solver.builds_start and hopeful)):
        return run_stages(problem, solver, x, task, recorder)

    now, steps = eager(problem, solver, x, task), list[int]()

    def run(leg: _Leg) -> Minimised:
        current = problem.with_observations(replace(problem.observations, weights=leg.weights))
        current = replace(current.with_loss(leg.loss), penalty=leg.penalty, counts=leg.counts)
        current = replace(current, repeated=problem.repeated or sum(steps) > HOST_STEPS)
        found = run_stages(current, solver, leg.x, leg.task, recorder)
        if on_host():
            steps.append(int(found.run.steps))
        return found

    def advance(search: _Search, found: Minimised) -> _Search:
        return _take_in(problem, task, search, found, given_start, restarts)

    weights = problem.observations.weights
    if weights is None and can_spread(problem) and not given_start:
        weights = (
            as_array(np.ones(len(problem.X), bool), problem.dtype)
            if eager(problem) and not sharded(problem)
            else problem.observations.precisions()
        )
    penalty = problem.penalty.plus_ridge(as_array(0, problem.dtype))
    leg = _Leg(x, weights, cast(PerRow, problem.counts), penalty, problem.likelihood.loss, task)
    yes, rows = as_array(True, bool), as_array(np.ones(parameters.structure.height), bool)
    if now:  # most fits end here, and never compile the rest
        found = run(leg)
        if not suspect(problem, found, task, given_start, restarts > 0, yes):
            return found
        search = advance(_Search(found, leg, zero, zero, rows, yes, yes), found)
    else:
        blank = zeros_of(jax.eval_shape(run, leg))
        search = _Search(blank, leg, zero, zero, rows, yes, yes)
    return while_loop(lambda s: s.more, lambda s: advance(s, run(s.leg)), search, now).best


# A row's squared residuals, in standard deviations above their expectation. Noise gives up to about 6 over
# a hundred rows. Where two parts of a fit disagree by a rotation, the rows on the seam often give 20 to 80.
_CONCENTRATED = 10
_HOLES = 0.1  # a share of the cells
_SMALL = 2**17  # measurements times components
_LONG_RUN = 60  # Newton steps; a run that fails sooner was cut short, and one that fails later is lost
_UNDERSAMPLED = 5  # dense measurements for each parameter, below which spurious minima are common
_MISFIT = 0.1  # of the signal; a spurious minimum of dense measurements leaves larger residuals
_AT_ONCE = 2  # steps; a start from which a solver converges so soon was a critical point, and may be a saddle


def is_small(problem: Problem) -> bool:
    """Whether a whole search takes less time than compiling the fit does."""
    return problem.observations.nominal * problem.parameters.width <= _SMALL


def _concentration(problem: Problem, z: PerMeasurement) -> Scalar:
    """How far the worst row's residuals stand above the rest."""
    likelihood = problem.likelihood
    squares, w = likelihood.slopes(z) ** 2, likelihood.safe_curvatures(z)
    expected = w * ratio(xp.sum(squares), xp.sum(w))
    # The square of a rare count varies far more than that of a normal residual.
    variances = 2 * expected**2 + (0 if likelihood.loss._has_noise else expected)
    return xp.max(ratio(problem.row_totals(squares - expected), root(problem.row_totals(variances))))


def _may_have_holes(problem: Problem) -> bool:
    """For a real matrix that is too small for a fit to spread, or whose measurements are not entries."""
    small = math.prod(problem.X.shape) <= _SMALL and problem.parameters.structure.parts == 1
    return small and not (can_spread(problem) or problem.unique)


def _has_holes(problem: Problem) -> Flag:
    """Whether many cells are in no measurement. However often the rest are measured, there may be a seam."""
    (rows, columns), dtype, used = problem.X.shape, problem.dtype, problem.observations.used()
    sums = problem.X.adjoint(used * (1 + xp.arange(len(used), dtype=dtype)) ** 0.5)
    G = sums(xp.zeros((rows, columns), dtype), xp.eye(columns, dtype=dtype))[0]
    return xp.mean((G + G.T if problem.parameters.structure.symmetric else G) == 0) > _HOLES


def _has_weak_component(problem: Problem, x: Flat, components: ComponentMask, norms: Norms) -> Flag:
    """Whether the weakest component is so like one fitted to the residuals that they may swap."""
    strengths = xp.sum(problem.parameters.theta(x) ** 2, axis=0)
    weakest = norms.signal**2 * ratio(
        xp.min(strengths, initial=xp.inf, where=components) ** 2, strengths @ strengths
    )
    return weakest < 2 * sum(problem.X.shape) * norms.residual**2 / problem.observations.size()


@portable("given_start", "restart")
def suspect(
    problem: Problem, minimised: Minimised, task: Task, given_start: bool, restart: bool, first: Flag
) -> Flag:
    """Whether to look for a better minimiser. From a given start, only whether this is one at all.

    A `first` minimiser on a poorly connected design is always suspect, since noise can hide a seam.
    Without `restart` the only attempt is to spread, which can help on no other design.
    """
    problem, (run, _, empty) = problem.with_loss(minimised.loss), minimised
    norms, converged = run.point.norms, run.status == statuses.CONVERGED
    inexact = ~is_exact(norms, task.tol) & xp.any(task.components)
    if given_start:
        return converged & inexact & (run.steps <= _AT_ONCE)
    penalised, signs = ~xp.asarray(problem.invariances.factor), np.array(problem.parameters.structure.signs)
    if problem.X.cellwise:
        misfit = when(inexact, lambda _: _concentration(problem, run.point.z) > _CONCENTRATED, inexact)
        if is_small(problem):
            misfit = when(first & inexact & ~misfit, lambda _: poorly_connected(problem), misfit)
    else:
        few = problem.observations.size() < _UNDERSAMPLED * problem.parameters.size
        misfit = few & (norms.residual > _MISFIT * norms.signal)
    if restart and _may_have_holes(problem):
        misfit = misfit | _has_holes(problem)
    misfit = misfit | (penalised & _has_weak_component(problem, run.point.x, task.components, norms))
    # With a component of each sign to spare, and no use for it, the minimiser is that of a convex problem.
    spare = xp.all(xp.array([xp.any(empty & task.components & (signs == sign)) for sign in set(signs)]))
    # An unpenalised run that gave up with saturated outcomes has no minimiser to find.
    gave_up = run.gave_up & (penalised | ~xp.any(problem.likelihood.saturated(run.point.z)))
    found = inexact & ((converged & misfit & ~spare) | (gave_up & (run.steps >= _LONG_RUN)))
    return found if restart else when(found, lambda _: poorly_connected(problem), found)
