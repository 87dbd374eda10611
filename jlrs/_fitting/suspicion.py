"""Signs that a minimiser is not the best one, and so that a search is worth its cost."""

import jax.numpy as jnp
import numpy as np

from jlrs import _status
from jlrs._fitting.spreading import poorly_connected
from jlrs._fitting.stages import Minimised, Task
from jlrs._fitting.verdict import is_exact
from jlrs._linalg import ratio, root
from jlrs._model.objective import Norms
from jlrs._model.problem import Problem
from jlrs._padding import capacity
from jlrs._tracing import compiled_quickly, when
from jlrs._types import ColumnMask, Flag, Flat, PerMeasurement, Scalar

# A row's squared residuals, in standard deviations above their expectation. Noise gives up to about 6 over
# a hundred rows. Where two parts of a fit disagree by a rotation, the rows on the seam often give 20 to 80.
_CONCENTRATED = 10
_SMALL = 2**17  # measurements times columns
_LONG_RUN = 60  # Newton steps; a run that fails sooner was cut short, and one that fails later is lost
_UNDERSAMPLED = 5  # dense measurements for each parameter, below which spurious minima are common
_MISFIT = 0.1  # of the signal; a spurious minimum of dense measurements leaves larger residuals
_AT_ONCE = 2  # steps; a start from which a solver converges so soon was a critical point, and may be a saddle


def is_small(problem: Problem) -> bool:
    """Whether a whole search takes less time than compiling the fit does."""
    return capacity(len(problem.X)) * problem.parameters.width <= _SMALL


def _concentration(problem: Problem, z: PerMeasurement) -> Scalar:
    """How far the worst row's residuals stand above the rest."""
    likelihood = problem.likelihood
    squares, w = likelihood.slopes(z) ** 2, likelihood.safe_curvatures(z)
    expected = w * ratio(jnp.sum(squares), jnp.sum(w))
    # The square of a rare count varies far more than that of a normal residual.
    variances = 2 * expected**2 + (0 if likelihood.loss._has_noise else expected)
    return jnp.max(ratio(problem.row_totals(squares - expected), root(problem.row_totals(variances))))


def _has_weak_column(problem: Problem, x: Flat, columns: ColumnMask, norms: Norms) -> Flag:
    """Whether the weakest column is so like one fitted to the residuals that they may swap."""
    strengths = jnp.sum(problem.parameters.theta(x) ** 2, axis=0)
    weakest = norms.signal**2 * ratio(
        jnp.min(strengths, initial=jnp.inf, where=columns) ** 2, strengths @ strengths
    )
    return weakest < 2 * sum(problem.X.shape) * norms.residual**2 / problem.observations.size()


@compiled_quickly("given_start", "restart")
def suspect(
    problem: Problem, minimised: Minimised, task: Task, given_start: bool, restart: bool, first: Flag
) -> Flag:
    """Whether to look for a better minimiser. From a given start, only whether this is one at all.

    A `first` minimiser on a poorly connected design is always suspect, since noise can hide a seam.
    Without `restart` the only attempt is to spread, which can help on no other design.
    """
    problem, (run, _, empty) = problem.with_loss(minimised.loss), minimised
    norms, converged = problem.norms(run.point), run.status == _status.CONVERGED
    inexact = ~is_exact(norms, task.tol) & jnp.any(task.columns)
    if given_start:
        return converged & inexact & (run.steps <= _AT_ONCE)
    penalised, signs = ~jnp.asarray(problem.invariances.factor), np.array(problem.parameters.structure.signs)
    if problem.X.cellwise:
        misfit = when(inexact, lambda _: _concentration(problem, run.point.z) > _CONCENTRATED, inexact)
        if is_small(problem):
            misfit = when(first & inexact & ~misfit, lambda _: poorly_connected(problem), misfit)
    else:
        few = problem.observations.size() < _UNDERSAMPLED * problem.parameters.size
        misfit = few & (norms.residual > _MISFIT * norms.signal)
    misfit |= penalised & _has_weak_column(problem, run.point.x, task.columns, norms)
    # With a column of each sign to spare, and no use for it, the minimiser is that of a convex problem.
    spare = jnp.all(jnp.array([jnp.any(empty & task.columns & (signs == sign)) for sign in set(signs)]))
    # An unpenalised run that gave up with saturated outcomes has no minimiser to find.
    gave_up = run.gave_up & (penalised | ~jnp.any(problem.likelihood.saturated(run.point.z)))
    found = inexact & ((converged & misfit & ~spare) | (gave_up & (run.steps >= _LONG_RUN)))
    return found if restart else when(found, lambda _: poorly_connected(problem), found)
