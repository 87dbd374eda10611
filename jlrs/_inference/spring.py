"""A problem with a spring that pulls one value of a target toward an anchor.

Its minimiser also minimises the problem among the parameters that give the target the same value. So moving the
anchor traces the target's profile, with no constraint to keep.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._jax.types import Count, Flag, Flat, Operator, Scalar, Square
from jlrs._linalg.arithmetic import eps
from jlrs._model.objective import ROUNDINGS, Curvature, Metric, Norms, Point, QuotientObjective
from jlrs._model.parameters import Invariances, Parameters
from jlrs._model.problem import Problem


class SpringObjective(QuotientObjective):
    """`problem(x) + stiffness / 2 * (target(x)[index] - anchor)**2`."""

    problem: Problem
    target: Callable[[Flat], Array]
    index: Count
    stiffness: Scalar
    anchor: Scalar

    @property
    def parameters(self) -> Parameters:
        return self.problem.parameters

    @property
    def invariances(self) -> Invariances:
        return self.problem.invariances

    @property
    def fits_in_full(self) -> bool:
        return self.problem.fits_in_full

    def reading(self, x: Flat) -> Scalar:
        """The value of the target that is pulled."""
        return self.target(x).ravel()[self.index]

    def _spring(self, x: Flat) -> Scalar:
        return self.stiffness / 2 * (self.reading(x) - self.anchor) ** 2

    def evaluate(self, x: Flat) -> Point:
        point, reading = self.problem.evaluate(x), self.reading(x)
        force = self.stiffness * (reading - self.anchor)
        rounding = ROUNDINGS * eps(x) * jnp.abs(force) * (jnp.abs(reading) + jnp.abs(self.anchor))
        return Point(x, point.value + force * (reading - self.anchor) / 2, point.rounding + rounding, point.z)

    def gradient(self, point: Point) -> Flat:
        return self.problem.gradient(point) + jax.grad(self._spring)(point.x)

    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> Curvature:
        return _WithSpring(
            self.problem.curvature(point, caution), *jax.linearize(jax.grad(self._spring), point.x)
        )

    def norms(self, point: Point) -> Norms:
        return self.problem.norms(point)

    def retract(self, x: Flat) -> Flat:
        return self.problem.retract(x)

    def moved_far(self, before: Point, after: Point) -> Flag:
        return self.problem.moved_far(before, after)


class _WithSpring(Curvature):
    """All of the spring's curvature is in the first part: near the edge of a target's range it is the larger."""

    def __init__(self, rest: Curvature, force: Flat, spring: Operator) -> None:
        self.rest, self.force, self.spring = rest, force, spring

    def gradient(self) -> Flat:
        return self.rest.gradient() + self.force

    def operator(self, share: ArrayLike) -> Operator:
        rest = self.rest.operator(share)
        return lambda v: rest(v) + self.spring(v)

    def matrices(self) -> tuple[Square, Square]:
        first, second = self.rest.matrices()
        return first + jax.vmap(self.spring)(jnp.eye(len(first), dtype=first.dtype)), second

    def metric(self) -> Metric:
        return self.rest.metric()
