"""What a solver may ask of the function that it minimises."""

import abc
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PyTree

from jlrs._linalg import resolution, row_dot, sweep_inverse
from jlrs._model.parameters import Invariances, Parameters
from jlrs._types import Directions, Flag, Flat, Operator, Scalar, Square

ROUNDINGS = 8  # rounding units in a sum of losses: a few for each term, and a few for the pairwise sum


class Point(NamedTuple):
    """Parameters with their objective value, its rounding error, and what the gradient will reuse."""

    x: Flat
    value: Scalar
    rounding: Scalar
    z: PyTree[Array]


class Norms(NamedTuple):
    """Sizes in the information metric, beside which an error is judged."""

    signal: Scalar  # of the fitted values, less their linear terms
    residual: Scalar
    rounding: Scalar  # of the error that the linear terms leave in the fitted values

    def goal(self, tol: Scalar) -> Scalar:
        """The error that a tolerance allows. A finer one than the default allows less for rounding too."""
        return (
            tol * (self.signal + self.residual) + jnp.minimum(tol / resolution(tol.dtype), 1) * self.rounding
        )


class Metric(eqx.Module):
    """The blocks on the information's diagonal: one for each row of the embedding, one for the coefficients."""

    rows: Float[Array, "height width width"]
    coef: Float[Array, "coefficients coefficients"]

    @classmethod
    def blank(cls, parameters: Parameters, dtype: DTypeLike) -> "Metric":
        """Zeros, for a state that has yet to measure one."""
        rows, coef = (
            (parameters.structure.height, parameters.width, parameters.width),
            parameters.size - parameters.embedding_size,
        )
        return cls(jnp.zeros(rows, dtype), jnp.zeros((coef, coef), dtype))

    def inverse(self) -> "Metric":
        return Metric(sweep_inverse(self.rows), sweep_inverse(self.coef))

    def diagonal(self) -> Flat:
        return jnp.concatenate([jnp.diagonal(self.rows, axis1=1, axis2=2).ravel(), jnp.diagonal(self.coef)])

    def __call__(self, v: Flat) -> Flat:
        height, width, _ = self.rows.shape
        embedding = row_dot(self.rows, v[: height * width].reshape(height, 1, width))
        return jnp.concatenate([embedding.ravel(), self.coef @ v[height * width :]])


class Curvature(abc.ABC):
    """The Hessian at a point in two parts: Gauss-Newton with the penalty, and the term in the residuals."""

    @abc.abstractmethod
    def gradient(self) -> Flat:
        """The gradient at the same point, which shares its work."""

    @abc.abstractmethod
    def operator(self, share: ArrayLike) -> Operator:
        """Multiplication by the first part plus `share` times the second."""

    @abc.abstractmethod
    def matrices(self) -> tuple[Square, Square]:
        """Both parts in full."""

    @abc.abstractmethod
    def metric(self) -> Metric:
        """Approximate diagonal blocks of the first part."""


class Objective(eqx.Module):
    """A smooth function of the flat parameters that is constant along the gauge directions."""

    if TYPE_CHECKING:

        @property
        def parameters(self) -> Parameters: ...

    else:
        parameters: eqx.AbstractVar[Parameters]

    @abc.abstractmethod
    def evaluate(self, x: Flat) -> Point: ...

    @abc.abstractmethod
    def gradient(self, point: Point) -> Flat: ...

    @abc.abstractmethod
    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> Curvature:
        """The Hessian. `caution`, from 0 to 1, moves the loss's curvature toward a safe positive one."""

    @abc.abstractmethod
    def norms(self, point: Point) -> Norms: ...

    @property
    def invariances(self) -> Invariances:
        """What any penalty leaves free."""
        return Invariances(True, True, True)

    def gauge(self, x: Flat) -> Directions:
        """The flat directions, one a row."""
        return self.parameters.gauge(x, self.invariances)

    @property
    def fits_in_full(self) -> bool:
        """Whether the Hessian's matrices can be formed in modest memory, given few parameters."""
        return True

    @property
    def well_sampled(self) -> bool:
        """Whether a few Hessian products are likely to solve a step, for less than the Hessian's own cost."""
        return False

    def retract(self, x: Flat) -> Flat:
        """An equivalent of x that is at least as good and better conditioned."""
        return x

    def settled(self, before: Point, after: Point, tol: Scalar) -> Flag:
        """False if a step that the solver thinks small still moved something that matters."""
        return jnp.array(True)

    def moved_far(self, before: Point, after: Point) -> Flag:
        """Whether a step has outdated the blocks that precondition, by moving a column a tenth of its norm."""
        old, new = self.parameters.theta(before.x), self.parameters.theta(after.x)
        return jnp.any(jnp.sum((new - old) ** 2, axis=0) > 0.01 * jnp.sum(new**2, axis=0))

    def escaped(self, before: Point, after: Point, tol: Scalar, overdue: Flag) -> Flag:
        """True once it is plain that the infimum lies at infinity. `overdue`: a finite one takes fewer steps."""
        return jnp.array(False)
