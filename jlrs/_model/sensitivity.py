"""How a minimiser moves with its objective: solves with the Hessian, on the horizontal space."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jlrs._jax.derivatives import constant, implicit
from jlrs._jax.types import Directions, Flat, Operator
from jlrs._linalg.arithmetic import eps, probe, resolution, root
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._model.gauge import HorizontalProjection
from jlrs._model.objective import Metric, QuotientObjective

_STEPS = 2000  # of CG; a determined direction takes tens
_PROBES = 3  # of the null space, so that no value escapes them all by chance
_FINEST = 1e-8  # relative residual, which leaves six digits to a problem of moderate conditioning


def _raised(metric: Metric, rank: int, share: float) -> Metric:
    """The blocks made positive definite. A column of the factor gets a share of its row's mean curvature."""
    diagonal, coef = jnp.diagonal(metric.rows, axis1=1, axis2=2), jnp.abs(jnp.diagonal(metric.coef))
    level = jnp.abs(diagonal.at[:, :rank].set(jnp.sum(diagonal[:, :rank], 1, keepdims=True) / max(rank, 1)))
    typical = jnp.mean(level, axis=0)
    level = jnp.where(level > 0, share * level, jnp.where(typical > 0, typical, 1))
    return Metric(
        metric.rows + level[:, :, None] * jnp.eye(level.shape[1], dtype=level.dtype),
        metric.coef + jnp.diag(jnp.where(coef > 0, share * coef, 1)),
    )


class Sensitivity:
    """The Hessian at a minimiser, among the directions orthogonal to the gauge.

    A direction counts as free if its curvature is lost in rounding beside `share` of its row's.
    """

    def __init__(self, objective: QuotientObjective, x: Flat, share: float = 1e-3) -> None:
        objective, self.x = constant((objective, x))
        parameters, self.curvature = objective.parameters, objective.curvature(objective.evaluate(self.x))
        self.metric = _raised(self.curvature.metric(), parameters.rank, share)
        self.inverse, self.accuracy = self.metric.inverse(), max(resolution(x.dtype), _FINEST)
        self.project = HorizontalProjection(
            parameters, objective.invariances, self.x, Metric.identity(parameters, x.dtype)
        )

    def _precondition(self, r: Flat) -> Flat:
        return self.project(self.inverse(self.project(r)))

    def _solve(self, operator: Operator, b: Flat) -> Flat:
        # The shift keeps rounding error along a free direction from stalling the iteration.
        def shifted(v: Flat) -> Flat:
            return operator(v) + self.accuracy / 10 * self.metric(v)

        return conjugate_gradients(shifted, b, self._precondition, self.accuracy, _STEPS).x

    def solve(self, b: Flat) -> Flat:
        """The horizontal v with `Hessian @ v = b`, but for b's part along the gauge; NaN if there is none."""
        hessian, size = self.curvature.operator(1.0), jnp.max(jnp.abs(b), initial=0)
        b = b / jnp.where(size == 0, 1, size)
        v = self._solve(hessian, b)
        missed = self.project(hessian(v) - b)
        solved = missed @ self.inverse(missed) <= self.accuracy * (b @ self.inverse(b))
        return jnp.where(solved, size * v, jnp.nan)

    def minimiser(self, objective: QuotientObjective) -> Flat:
        """x as a function of the objective, which has the values that this was made from."""
        return implicit(lambda x: objective.gradient(objective.evaluate(x)), self.x, self.solve)

    def _probes(self, residuals: bool) -> tuple[Directions, Directions]:
        """Generic horizontal directions, and their parts that the curvature cannot see."""
        operator, scale = self.curvature.operator(float(residuals)), 1 / root(self.metric.diagonal())
        generic = jax.vmap(self.project)(scale * probe((_PROBES, len(self.x)), self.x.dtype))
        return generic, generic - jax.vmap(lambda v: self._solve(operator, operator(v)))(generic)

    def undetermined(self, linear: Operator, residuals: bool = False) -> Bool[Array, "..."]:
        """Which values of a linear map of the parameters move along a free direction.

        Without the Hessian's term in the `residuals`, the test does not depend on how well the fit converged.
        """
        whole, free = (jnp.sum(jax.vmap(linear)(each) ** 2, axis=0) for each in self._probes(residuals))
        # All that moves a value that is constant.
        rounding = (100 * eps(whole)) ** 2 * jnp.max(whole, initial=0)
        return ~(free <= self.accuracy * whole + rounding)
