"""What a solver may ask of the function that it minimises."""

import abc
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._linalg import Operator, row_dot, sweep_inverse
from jlrs._model.layout import Layout


class Point(NamedTuple):
    """Parameters with their objective value, its rounding error, and what the gradient will reuse."""

    x: Array
    value: Array
    rounding: Array
    z: Any


class Metric(eqx.Module):
    """The blocks on the information's diagonal: one for each row of the table, one for the coefficients."""

    rows: Array
    coef: Array

    @classmethod
    def blank(cls, layout: Layout, dtype: Any) -> "Metric":
        """Zeros, for a state that has yet to measure one."""
        rows, coef = (layout.structure.height, layout.width, layout.width), layout.size - layout.table_size
        return cls(jnp.zeros(rows, dtype), jnp.zeros((coef, coef), dtype))

    def inverse(self) -> "Metric":
        return Metric(sweep_inverse(self.rows), sweep_inverse(self.coef))

    def diagonal(self) -> Array:
        return jnp.concatenate([jnp.diagonal(self.rows, axis1=1, axis2=2).ravel(), jnp.diagonal(self.coef)])

    def __call__(self, v: Array) -> Array:
        height, width, _ = self.rows.shape
        table = row_dot(self.rows, v[: height * width].reshape(height, 1, width))
        return jnp.concatenate([table.ravel(), self.coef @ v[height * width :]])


class Curvature(abc.ABC):
    """The Hessian at a point in two parts: Gauss-Newton with the ridge, and the term in the residuals."""

    @abc.abstractmethod
    def gradient(self) -> Array:
        """The gradient at the same point, which shares its work."""

    @abc.abstractmethod
    def operator(self, share: ArrayLike) -> Operator:
        """Multiplication by the first part plus `share` times the second."""

    @abc.abstractmethod
    def matrices(self) -> tuple[Array, Array]:
        """Both parts in full."""

    @abc.abstractmethod
    def metric(self) -> Metric:
        """Approximate diagonal blocks of the first part."""


class Objective(eqx.Module):
    """A smooth function of the flat parameters that is constant along the gauge directions."""

    if TYPE_CHECKING:

        @property
        def layout(self) -> Layout: ...

    else:
        layout: eqx.AbstractVar[Layout]

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point: ...

    @abc.abstractmethod
    def gradient(self, point: Point) -> Array: ...

    @abc.abstractmethod
    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> Curvature:
        """The Hessian. `caution`, from 0 to 1, moves the loss's curvature toward a safe positive one."""

    @abc.abstractmethod
    def sizes(self, point: Point) -> tuple[Array, Array]:
        """The information norms of the fitted values, less their linear terms, and of the residuals."""

    @abc.abstractmethod
    def gauge(self, x: Array) -> Array:
        """The flat directions, one a row."""

    @property
    def fits_in_full(self) -> bool:
        """Whether the Hessian's matrices can be formed in modest memory, given few parameters."""
        return True

    @property
    def well_sampled(self) -> bool:
        """Whether a few Hessian products are likely to solve a step, for less than the Hessian's own cost."""
        return False

    def retract(self, x: Array) -> Array:
        """An equivalent of x that is at least as good and better conditioned."""
        return x

    def settled(self, before: Point, after: Point, tol: Array) -> Array:
        """False if a step that the solver thinks small still moved something that matters."""
        return jnp.array(True)

    def moved_far(self, before: Point, after: Point) -> Array:
        """Whether a step has outdated the blocks that precondition."""
        old, new = self.layout.theta(before.x), self.layout.theta(after.x)
        return jnp.any(jnp.sum((new - old) ** 2, axis=0) > 0.01 * jnp.sum(new**2, axis=0))

    def escaped(self, point: Point, overdue: Array) -> Array:
        """True once it is plain that the infimum lies at infinity. `overdue`: a finite one takes fewer steps."""
        return jnp.array(False)
