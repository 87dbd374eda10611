"""Step sizes for first-order solvers, from the extreme eigenvalues of the horizontal Hessian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlrs._data.checks import finite, require
from jlrs._jax.loops import when
from jlrs._jax.types import Flat, Numbers, Scalar
from jlrs._linalg.arithmetic import eps, probe, ratio, root
from jlrs._linalg.blocks import off_span
from jlrs._linalg.krylov import ritz_pairs
from jlrs._linalg.lapack import eigh
from jlrs._model.objective import CAUTION, Metric, Point, QuotientObjective

_LANCZOS_STEPS = 24  # enough for the greatest eigenvalue to a few digits, and the least roughly
_OUTDATED = 0.3  # the relative change in those eigenvalues after which a tuning is measured again


def positive(name: str, value: Numbers | None) -> Scalar | None:
    """None, or a checked positive number."""
    if value is None:
        return None
    number = finite(name, value)
    require(name, number, number > 0, "it must be positive")
    return number


def extreme_curvatures(objective: QuotientObjective, point: Point) -> tuple[Array, Array]:
    """Lanczos estimates of the least positive and the greatest Gauss-Newton curvature off the gauge."""
    multiply = objective.curvature(point, CAUTION).operator(0.0)
    horizontal = off_span(objective.gauge(point.x))
    start = horizontal(probe(point.x.shape, point.x.dtype))
    middle = start @ multiply(start) / (start @ start)

    def operator(v: Array) -> Array:  # the gauge directions sit in mid-spectrum, out of the way
        u = horizontal(v)
        return horizontal(multiply(u)) + middle * (v - u)

    values = ritz_pairs(jax.vmap(operator, 1, 1), start[:, None], _LANCZOS_STEPS)[0]
    return jnp.min(jnp.where(values > 100 * eps(values) * values[0], values, values[0])), values[0]


class Tuning(NamedTuple):
    """What was measured, and the extreme eigenvalues of the factor's Gram matrix when it was."""

    eta: Scalar
    gamma: Scalar
    metric: Metric  # inverted
    measured_at: Array

    @classmethod
    def unmeasured(cls, objective: QuotientObjective, point: Point) -> "Tuning":
        one, metric = jnp.ones_like(point.value), Metric.blank(objective.parameters, point.x.dtype)
        return cls(one, one, metric, jnp.full(2, jnp.nan, one.dtype))

    def refreshed(
        self, objective: QuotientObjective, point: Point, eta: Scalar | None, gamma: Scalar | None
    ) -> "Tuning":
        """Measure again if the factor has changed much. An eta or gamma that is not None is kept."""
        theta = objective.parameters.theta(point.x)
        now = eigh(theta.T @ theta)[0][jnp.array([0, -1])] if theta.size else jnp.ones(2, theta.dtype)
        now = jnp.maximum(now, eps(now) ** 0.5 * now[1])

        def measure(_: Tuning) -> Tuning:
            least, most = (
                extreme_curvatures(objective, point) if eta is None or gamma is None else (gamma, gamma)
            )
            step = ratio(1.0, most, 1.0) if eta is None else eta
            modulus = jnp.minimum(least, 1 / step) if gamma is None else gamma
            return Tuning(step, modulus, objective.curvature(point, CAUTION).metric().inverse(), now)

        return when(~jnp.all(jnp.abs(now - self.measured_at) <= _OUTDATED * self.measured_at), measure, self)

    def error(self, gradient: Flat) -> Array:
        """About how far a point with this gradient is from the minimiser, in the information metric."""
        return root(gradient @ self.metric(gradient))


def descend(
    objective: QuotientObjective, point: Point, gradient: Flat, eta: Scalar, backtrack: bool
) -> tuple[Point, Array]:
    """A gradient step and its size. With `backtrack`, eta shrinks until the step does what 1/L would."""
    promised = gradient @ gradient

    def attempt(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        new, eta, tries = state
        eta = jnp.where(tries == 0, eta, eta * jnp.where(jnp.isfinite(new.value), 0.6, 0.1))
        return objective.evaluate(point.x - eta * gradient), eta, tries + 1

    def poor(state: tuple[Point, Array, Array]) -> Array:
        new, eta, tries = state
        enough = new.value <= point.value - 0.4 * eta * promised + point.rounding
        return (tries == 0) | (~enough & (tries < 60) & backtrack)

    return lax.while_loop(poor, attempt, (point, eta, jnp.int32(0)))[:2]
