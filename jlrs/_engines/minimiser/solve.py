"""From a problem to its solution: prepare, start, minimise, search, conclude."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._engines.minimiser.preparation import may_separate, prepare
from jlrs._engines.minimiser.running import run_stages
from jlrs._engines.minimiser.search import best_minimiser
from jlrs._engines.minimiser.stages import Task
from jlrs._engines.minimiser.verdict import conclude
from jlrs._jax.padding import trim
from jlrs._jax.programs import hosted
from jlrs._jax.tracing import as_array, eager, replace
from jlrs._jax.types import Flat
from jlrs._model.likelihood import Likelihood
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs.solvers._history import History, Recorder
from jlrs.solvers._loop import Solver
from jlrs.solvers._newton import Newton

Solved = TypeVar("Solved", bound=Solution)


def _spectral_start(problem: Problem, solver: Solver, task: Task) -> Flat:
    """Zeros, or for a solver that builds no start, the components filled with Newton steps between the stages."""
    zeros = as_array(np.zeros(problem.parameters.size), problem.dtype)
    if solver.builds_start:
        return zeros
    filling = Task.of(problem, task.tol, Newton.default_steps)._replace(
        components=task.components, finish=as_array(False, bool)
    )
    return run_stages(problem, Newton(), zeros, filling).run.point.x


@hosted
def solve(
    problem: Problem,
    solver: Solver,
    task: Task,
    start: Flat | None = None,
    recorder: Recorder | None = None,
    *,
    restart: bool = True,
) -> tuple[Solution, History | None]:
    """Minimise from the given start, or from the spectral one. Components of zeros are filled on the way.

    `restart` allows random starts, if the first minimiser is suspect.
    """
    preparation = prepare(problem)
    problem, x = preparation.applied_to(problem), start
    if not eager(preparation):  # an eager call has refused bad input already
        task = task._replace(limit=jnp.where(preparation.valid, task.limit, -1))
    x = _spectral_start(problem, solver, task) if x is None else x
    minimised = best_minimiser(
        problem, solver, x, task, recorder, given_start=start is not None, restart=restart
    )
    estimate = conclude(problem, minimised, task, preparation.infinite_effects, preparation.valid)
    recorded = minimised.run.recorder
    fitted = replace(problem.with_loss(minimised.loss), repeated=False)
    return Solution(fitted, estimate), recorded.history if recorded else None


def without_padding(solution: Solved, given: Problem) -> Solved:
    """The solution of a padded problem, in the shapes of the problem that was given."""
    fitted, observations, n = solution.problem, given.observations, len(given.observations)
    if not fitted.observations.is_padded:
        return solution
    if may_separate(given) and solution.is_minimiser:
        observations = replace(observations, weights=trim(fitted.observations.precisions(), n))
    loss = jax.tree.map(
        lambda new, old: new if new.shape == old.shape else trim(new, n), solution.loss, given.likelihood.loss
    )
    problem = replace(
        fitted,
        predictor=replace(given.predictor, parameters=fitted.parameters),
        likelihood=Likelihood(loss, observations),
    )
    return replace(
        solution, problem=problem, estimate=replace(solution.estimate, z=trim(solution.estimate.z, n))
    )
