"""A solver that is compiled, run in slices between which Ctrl-C can act."""

import functools

from jlrs._jax.driver import in_slices
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.types import Count
from jlrs._model import statuses
from jlrs._model.problem import Problem
from jlrs.solvers._loop import Iteration, Run, Solver, Stopping, iterate

_NUMBERS_A_SLICE = 2**30  # what a CPU works through in about half a second
_FIRST_SLICE = 128  # passes at most, since a user's own loss or measurements may be of any speed


@compiled_quickly()
def _initial(problem: Problem, solver: Solver, run: Run) -> Iteration:
    return Iteration(run, solver.init(problem.with_single(), run.point))


@compiled_quickly()
def _slice(
    problem: Problem, solver: Solver, stopping: Stopping, iteration: Iteration, budget: Count
) -> Iteration:
    return iterate(problem.with_single(), solver, iteration, stopping, budget)[0]


def minimise(problem: Problem, solver: Solver, run: Run, stopping: Stopping) -> Run:
    """Take a run that has begun to its end."""

    def stopped(iteration: Iteration) -> bool:
        return int(iteration.run.status) != statuses.RUNNING

    advance = functools.partial(_slice, problem, solver, stopping)
    first = min(_NUMBERS_A_SLICE // problem.numbers, _FIRST_SLICE)
    return in_slices(advance, stopped, _initial(problem, solver, run), first).run
