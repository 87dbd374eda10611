"""The loop over stages: in a trace, on the host, or compiled in slices between which Ctrl-C can act."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, PyTree

from jlrs._engines.minimiser.stages import Minimised, State, Task, close_stage, open_stage, start
from jlrs._jax.driver import in_slices
from jlrs._jax.host import xp
from jlrs._jax.loops import when, while_loop
from jlrs._jax.memo import memoised
from jlrs._jax.programs import compiled, compiled_quickly, hosted
from jlrs._jax.tracing import eager, replace
from jlrs._jax.types import Count, Flat, Scalar
from jlrs._measurements.base import LARGEST_COPY
from jlrs._measurements.single_precision import SinglePrecision
from jlrs._model import statuses
from jlrs._model.objective import Point, QuotientObjective
from jlrs._model.problem import Problem
from jlrs.solvers._history import Recorder
from jlrs.solvers._loop import Iteration, Run, Solver, Step, Stopping, in_one_go, iterate

HOST_STEPS = 150  # on the host, after which a run or a search is worth compiling
_NUMBERS_A_SLICE = 2**29  # of entries, which a CPU works through in about half a second
_FIRST_SLICE = 128  # passes at most, since a user's own loss or measurements may be of any speed
_PASSES_A_STAGE = 8  # to fill components, and to judge the result


class _Stay(Solver):
    """For a model with no parameters, whose loss may still have its own."""

    def init(self, objective: QuotientObjective, point: Point) -> None:
        return None

    def step(self, objective: QuotientObjective, point: Point, state: None, goal: Scalar) -> Step:
        return Step(point, None, xp.zeros_like(goal))


def _with_run(state: State, run: Run) -> State:
    return state._replace(minimised=state.minimised._replace(run=run))


def _stages(
    problem: Problem,
    solver: Solver,
    x: Flat,
    task: Task,
    recorder: Recorder | None,
    minimise: Callable[[Problem, Solver, Run, Stopping], Run] = in_one_go,
) -> Minimised:
    def stage(state: State) -> State:
        current = problem.with_loss(state.minimised.loss)
        state, stopping = open_stage(current, task, state)
        return close_stage(
            current, task, _with_run(state, minimise(current, solver, state.minimised.run, stopping))
        )

    first, now = start(problem, x, task, recorder), minimise is not in_one_go
    return while_loop(lambda state: not state.done if now else ~state.done, stage, first, now).minimised


@compiled()
def _traced(problem: Problem, solver: Solver, x: Flat, task: Task, recorder: Recorder | None) -> Minimised:
    return _stages(problem.with_single(), solver, x, task, recorder)


def _first_budget(problem: Problem) -> int:
    return min(_NUMBERS_A_SLICE // problem.numbers, _FIRST_SLICE)


@compiled_quickly()
def _initial(problem: Problem, solver: Solver, run: Run) -> Iteration:
    return Iteration(run, solver.init(problem.with_single(), run.point))


@compiled_quickly()
def _steps(
    problem: Problem, solver: Solver, stopping: Stopping, iteration: Iteration, budget: Count
) -> Iteration:
    return iterate(problem.with_single(), solver, iteration, stopping, budget)[0]


def _solver_in_slices(problem: Problem, solver: Solver, run: Run, stopping: Stopping) -> Run:
    """Where only the solver needs compiling."""

    def stopped(iteration: Iteration) -> bool:
        return int(iteration.run.status) != statuses.RUNNING

    advance = functools.partial(_steps, problem, solver, stopping)
    return in_slices(advance, stopped, _initial(problem, solver, run), _first_budget(problem)).run


class _Paused(NamedTuple):
    """Stages that can go on from within a run."""

    state: State
    stopping: Stopping
    inner: PyTree[Array]  # the solver's state


@compiled_quickly()
def _unstarted(problem: Problem, solver: Solver, x: Flat, task: Task, recorder: Recorder | None) -> _Paused:
    state = start(problem, x, task, recorder)
    inner = solver.init(problem.with_single(), state.minimised.run.point)
    return _Paused(state, Stopping(task.tol, task.limit, task.slack), inner)


@compiled_quickly()
def _slice(problem: Problem, solver: Solver, task: Task, paused: _Paused, budget: Count) -> _Paused:
    """As many stages as the budget allows, since each call pays to touch its working memory afresh."""
    problem = problem.with_single()

    def work(carry: tuple[_Paused, Count]) -> tuple[_Paused, Count]:
        paused, left = carry
        current = problem.with_loss(paused.state.minimised.loss)

        def opened(paused: _Paused) -> _Paused:
            state, stopping = open_stage(current, task, paused.state)
            return _Paused(state, stopping, solver.init(current, state.minimised.run.point))

        state, stopping, inner = when(paused.state.minimised.run.status != statuses.RUNNING, opened, paused)
        (run, inner), rest = iterate(current, solver, Iteration(state.minimised.run, inner), stopping, left)
        close = functools.partial(close_stage, current, task)
        state = when(run.status != statuses.RUNNING, close, _with_run(state, run))
        return _Paused(state, stopping, inner), xp.asarray(rest) - _PASSES_A_STAGE

    return while_loop(lambda carry: ~carry[0].state.done & (carry[1] > 0), work, (paused, budget))[0]


_single = memoised(most=1)(compiled("dtype")(SinglePrecision.of))


def _off_host(problem: Problem, solver: Solver, x: Flat, task: Task, recorder: Recorder | None) -> Minimised:
    if not eager(problem, solver, x, task, recorder):
        return _traced(problem, solver, x, task, recorder)
    # Each program converts a small design for itself. A large one takes as long as several steps.
    if problem.numbers > LARGEST_COPY and not problem.X.cellwise:
        problem = replace(problem, single=_single(problem.X, problem.dtype))
    if problem._portable:
        return _stages(problem, solver, x, task, recorder, _solver_in_slices)
    advance, first = (
        functools.partial(_slice, problem, solver, task),
        _unstarted(problem, solver, x, task, recorder),
    )
    return in_slices(advance, lambda paused: paused.state.done, first, _first_budget(problem)).state.minimised


def _on_host(problem: Problem, solver: Solver, x: Flat, task: Task, recorder: Recorder | None) -> Minimised:
    """A run that turns out to be long starts again, compiled, if that is quicker."""
    again = replace(problem, repeated=True)
    limit = task.limit if again._portable else xp.minimum(task.limit, HOST_STEPS)
    found = _stages(problem.with_single(), solver, x, task._replace(limit=limit), recorder)
    # A limit above the default also delays the verdict that a fit has run off.
    hasty = task.limit > solver.default_steps and found.run.status == statuses.DIVERGED
    cut_short = limit < task.limit and (found.run.steps >= limit or hasty)
    return run_stages(again, solver, x, task, recorder) if cut_short else found


def run_stages(
    problem: Problem, solver: Solver, x: Flat, task: Task, recorder: Recorder | None = None
) -> Minimised:
    """Minimise a prepared problem from x. A negative limit does nothing."""
    solver = solver if problem.parameters.size else _Stay()
    return hosted(_on_host, _off_host)(problem, solver, x, task, recorder)
