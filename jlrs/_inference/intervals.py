"""Standard errors and confidence intervals."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs import _status, _tables
from jlrs._inference.inverse import Inverse, invert
from jlrs._inference.targets import Target, generic_point, workspace
from jlrs._linalg import root, sweep_inverse
from jlrs._model.solution import Solution
from jlrs._tracing import compiled

if TYPE_CHECKING:
    import pandas as pd


class Interval(eqx.Module):
    """Confidence intervals, each array in the shape of the target.

    Where the data do not determine a value, or the fit did not converge, `stderr` is infinite and the
    interval is the whole line.
    """

    estimate: Array
    stderr: Array
    lower: Array
    upper: Array
    level: Array
    method: str = eqx.field(static=True)
    _index: Any = None

    def to_frame(self) -> "pd.DataFrame":
        """One row for each value, with the labels or positions of entries."""
        columns = {name: getattr(self, name) for name in ("estimate", "stderr", "lower", "upper")}
        return _tables.frame(columns, self._index)

    def __repr__(self) -> str:
        return f"{100 * float(self.level):g}% intervals ({self.method})\n{self.to_frame()}"


@compiled("separately")
def covariances(solution: Solution, inverse: Inverse, target: Target, separately: bool = False) -> Array:
    """The covariances along the last axis of a target of shape (groups, m).

    A value that is not determined has an infinite variance, and NaN for its covariances.
    """
    shaped = (lambda x: target(x).reshape(-1, 1)) if separately else target
    linear = jax.linearize(shaped, generic_point(solution))[1]
    covariance, determined = inverse.covariances(linear, workspace(target))
    determined &= (solution.estimate.status == _status.CONVERGED) & jnp.isfinite(solution.dispersion)
    unknown = jnp.where(jnp.eye(covariance.shape[-1], dtype=bool), jnp.inf, jnp.nan)
    return jnp.where(
        determined[:, :, None] & determined[:, None, :], solution.dispersion * covariance, unknown
    )


@compiled()
def wald(solution: Solution, inverse: Inverse, target: Target, level: Array) -> tuple[Array, ...]:
    """Estimates, standard errors and the ends of the normal intervals."""
    estimate = target(solution.estimate.x)
    stderr = root(covariances(solution, inverse, target, True)).reshape(estimate.shape)
    half = stderr * jax.scipy.special.ndtri((1 + level) / 2)
    return estimate, stderr, estimate - half, estimate + half


@compiled()
def absorbed(solution: Solution) -> Array:
    """Which coefficients have their variance inflated over 25 times by the factors and effects, ridge aside."""
    problem, x = solution.problem, solution.estimate.x
    layout, columns = problem.layout, problem.predictor.columns(x.dtype)
    w = problem.weigh(problem.loss.information(problem.predictor(x), problem.y))
    known = jnp.diagonal(sweep_inverse(columns * w @ columns.T))
    inverse = invert(solution, jnp.zeros_like(problem.ridge))
    variances, determined = inverse.covariances(lambda v: layout.split(v)[1][:, None], 0)
    return ~determined[:, 0] | (variances[:, 0, 0] > 25 * known)
