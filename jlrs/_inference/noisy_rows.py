"""Rows so noisy that a fit with equal weights takes their noise for a component."""

from jlrs._inference.doubts import has_weak_component
from jlrs._jax.host import xp
from jlrs._jax.types import Directions, Flag, PerMeasurement
from jlrs._linalg.arithmetic import ratio, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._model.solution import Solution

_NOISY = 2.5  # times the noise of which a component must stand clear, that one row may have
_OWNED = 0.7  # the share of a component in one row, beyond which its residuals hardly show its noise
_FEWEST = 10  # measurements of such a row for each component, and rows on its side


def one_row_owns_a_component(solution: Solution) -> Flag:
    """Whether a component lies nearly all in one row of entries, whose noise then leaves no trace."""
    problem, parameters = solution.problem, solution.parameters
    if parameters.rank == 0 or problem.X._cells() is None:
        return xp.array(False)
    counts, theta = problem.row_totals(problem.observations.used()), parameters.theta(solution.estimate.x)
    found = xp.array(False)
    for side in parameters.structure.sides:
        rows = theta[side] * root(counts[side])[:, None]
        if len(rows) >= _FEWEST * parameters.rank:
            leverage = xp.sum(rows @ sweep_inverse(rows.T @ rows) * rows, axis=1)
            found = found | xp.any((leverage > _OWNED) & (counts[side] >= _FEWEST))
    return found


def may_have_fitted_noise(solution: Solution, directions: Directions, variances: PerMeasurement) -> Flag:
    """Whether one row's noise rivals a component, or has become one, given the slopes' uneven variances."""
    problem = solution.problem
    if solution.parameters.rank == 0 or problem.X._cells() is None:
        return xp.array(False)
    w = xp.abs(solution.information_weights())
    excess = xp.max(ratio(problem.row_totals(variances), problem.row_totals(w))) / _NOISY
    rivalled = (excess > 1) & has_weak_component(solution, directions * root(excess))
    return rivalled | one_row_owns_a_component(solution)
