"""Minimise from any start, in stages that grow the rank and estimate the loss's own parameters.

One spectral start misses weak directions, since the strong ones' sampling noise hides them; they show once the
strong ones are fitted. So each stage fills some empty components and runs the solver. Zeros are a valid start.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jlrs._engines.minimiser.growth import grow
from jlrs._engines.minimiser.starts import seeded
from jlrs._jax.host import xp
from jlrs._jax.loops import select, when
from jlrs._jax.programs import portable
from jlrs._jax.tracing import as_array
from jlrs._jax.types import ComponentMask, Count, Flag, Flat, Scalar
from jlrs._linalg.arithmetic import negligible
from jlrs._model import statuses
from jlrs._model.objective import Point
from jlrs._model.problem import Problem
from jlrs.losses import Loss
from jlrs.solvers._history import Recorder
from jlrs.solvers._loop import Run, Stopping, begin

_ROUGH_SLACK = 0.2  # a stage short of the full rank stops at this fraction of the residuals
_ROUGH_STEPS = 15  # by then it is crawling, and the next component will help more
_REFITS = 50  # a smooth estimate settles in a few; a median may cycle for ever
# A loss's estimate depends on the rank, and the rank that a penalty leaves depends on the loss, so the two can
# chase each other. After this many stages, each change of rank halves the share of a refit that is taken. That
# closes in on the loss at which the rank changes, until the share is too small to matter.
_PATIENCE, _LEAST_SHARE = 10, 1 / 32


class Task(NamedTuple):
    """What a minimisation is asked for. All are arrays, so that one program serves every use."""

    tol: Scalar
    limit: Count
    slack: Scalar  # as in `Stopping`, for the last stage
    components: ComponentMask  # those that may be filled
    refit: Flag  # whether the loss's own parameters are estimated
    finish: Flag  # False stops as soon as the components are filled

    @classmethod
    def of(cls, problem: Problem, tol: ArrayLike, limit: ArrayLike, slack: float = 0.0) -> "Task":
        """To use every component and estimate everything."""
        dtype, components = problem.dtype, np.ones(problem.parameters.rank, bool)
        numbers = (as_array(tol, dtype), as_array(limit, np.int32), as_array(slack, dtype))
        return cls(*numbers, as_array(components, bool), as_array(True, bool), as_array(True, bool))


class Minimised(NamedTuple):
    """A run in canonical form, with the loss as estimated and the components that stayed at zero.

    Its status is `CONVERGED` only if the last stage converged and left nothing to be done.
    """

    run: Run
    loss: Loss
    empty: ComponentMask


class _Stage(NamedTuple):
    number: Count
    fills: Count  # the stages so far that began by filling a component, with no change of loss to cause it
    rough: Flag
    exhausted: Flag  # whether it began with a thorough look, at a minimiser, that found no component to fill
    refitted: Flag  # whether it ended by changing the loss


class State(NamedTuple):
    """Where the stages have got to."""

    minimised: Minimised
    stage: _Stage
    share: Scalar  # of a refit that is taken
    largest: Scalar  # the largest singular value so far, beside which a component counts as zero
    done: Flag


def _growth_stages(problem: Problem) -> int:
    """Enough to fill each component twice. One that is still found and lost after that is negligible."""
    return 2 * problem.parameters.rank + 2


def _with_refitted_loss(problem: Problem, point: Point, rank: Count, tol: Scalar) -> tuple[Loss, Flag]:
    return problem.likelihood.refitted(point.z, problem.residual_df(point.x, point.z, rank), tol)


def _part_way(share: Scalar, old: Array, new: Array) -> Array:
    return xp.where(share < 1, share * new + (1 - share) * old, new).astype(xp.result_type(new))


@portable()
def start(problem: Problem, x: Flat, task: Task, recorder: Recorder | None) -> State:
    """Before the first stage."""
    x = seeded(problem, x, task.components, task.tol)
    point, no = problem.evaluate(x), xp.array(False)
    if problem.likelihood.adaptive:
        loss = _with_refitted_loss(problem, point, xp.int32(0), task.tol)[0]
        problem = problem.with_loss(select(task.refit, loss, problem.likelihood.loss))
        point = problem.point(x, point.z)
    run = Run.start(point, recorder)._replace(status=xp.int32(statuses.MAX_STEPS))
    empty = xp.all(problem.parameters.theta(x) == 0, axis=0)
    stage = _Stage(xp.int32(0), xp.int32(0), no, no, no)
    return State(
        Minimised(run, problem.likelihood.loss, empty),
        stage,
        xp.ones_like(point.value),
        xp.zeros_like(point.value),
        task.limit < 0,
    )


@portable()
def open_stage(problem: Problem, task: Task, state: State) -> tuple[State, Stopping]:
    """Fill what can be filled, and set the solver going."""
    problem = problem.with_single()
    (run, loss, empty), parameters, number = state.minimised, problem.parameters, state.stage.number
    wanted, at_minimiser = empty & task.components, (run.status == statuses.CONVERGED) & ~state.stage.rough
    # From nothing, the linear terms come first: their residuals are what the factor has to explain.
    waits = (number == 0) & xp.all(empty) & parameters.has_linear_terms & xp.any(wanted)
    point, filled = run.point, xp.zeros_like(empty)
    if parameters.rank:
        looks = xp.any(wanted) & ~waits & (state.stage.fills < _growth_stages(problem))
        point, filled = when(
            looks, lambda s: grow(problem, s[0], wanted, task.tol, at_minimiser), (point, filled)
        )
    rough = waits | (xp.any(filled) & xp.any(wanted & ~filled))
    stop = xp.where(
        rough,
        xp.minimum(task.limit, run.steps + _ROUGH_STEPS),
        xp.where(task.finish, task.limit, run.steps),
    )
    exhausted = at_minimiser & ~xp.any(filled)
    started = begin(problem, run._replace(point=point), stop)
    # If looking for a component was all that was left to do, the last stage's result stands.
    started = select(exhausted & ~state.stage.refitted, run, started)
    largest = xp.maximum(state.largest, xp.max(xp.sum(parameters.theta(point.x) ** 2, axis=0), initial=0))
    stage = _Stage(
        number,
        state.stage.fills + (xp.any(filled) & ~state.stage.refitted),
        rough,
        exhausted,
        xp.array(False),
    )
    stopping = Stopping(task.tol, stop, xp.where(rough, _ROUGH_SLACK, task.slack))
    return State(Minimised(started, loss, empty), stage, state.share, largest, state.done), stopping


@portable()
def close_stage(problem: Problem, task: Task, state: State) -> State:
    """Put the solver's result in canonical form, refit the loss, and see what is left to do."""
    (run, loss, before), parameters, stage = state.minimised, problem.parameters, state.stage
    x, strengths = problem.canonical(run.point.x)
    largest = xp.maximum(state.largest, xp.max(strengths, initial=0))
    empty = negligible(strengths, largest)
    point = run.point._replace(x=parameters.with_theta(x, xp.where(empty, 0, parameters.theta(x))))
    converged, refitted = (run.status == statuses.CONVERGED) & ~stage.rough, xp.array(False)
    # A component that stayed empty or collapsed may have a direction to take.
    unexplored = xp.any(empty & task.components) & ~(stage.exhausted & xp.all(empty == before))
    share = state.share
    if problem.likelihood.adaptive:
        chasing = (stage.number - stage.fills > _PATIENCE) & xp.any(empty != before)
        share = xp.where(chasing, share / 2, share)
        accuracy = xp.maximum(task.tol**0.75, 10 * task.slack)
        estimated, refitted = _with_refitted_loss(problem, point, xp.sum(~empty), accuracy)
        # A refit that is not followed by a stage would leave x a minimiser of some other loss.
        allowed = task.refit & (stage.number < _growth_stages(problem) + _REFITS) & (share >= _LEAST_SHARE)
        moved = jax.tree.map(functools.partial(_part_way, share), loss, estimated)
        loss, refitted = select(allowed, moved, loss), refitted & allowed
        point = problem.with_loss(loss).evaluate(point.x)
    unfinished = stage.rough | (converged & (unexplored | refitted))
    # At the step limit one more stage may still look for a component, since that takes no step.
    blocked = (run.status == statuses.NON_FINITE) | ((run.steps >= task.limit) & (stage.rough | refitted))
    status = xp.where(
        unfinished & blocked & (run.status == statuses.CONVERGED), statuses.MAX_STEPS, run.status
    )
    minimised = Minimised(run._replace(point=point, status=status), loss, empty)
    stage = stage._replace(number=stage.number + 1, refitted=refitted)
    return State(minimised, stage, share, largest, ~unfinished | blocked)
