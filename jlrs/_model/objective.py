"""What the built-in solvers and the fitting ask of the function that they minimise."""

import abc
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PyTree

from jlrs._jax.host import Module, xp
from jlrs._jax.loops import when
from jlrs._jax.types import Directions, Factor, Flag, Flat, Operator, Scalar, Square
from jlrs._linalg.arithmetic import resolution, root, row_dot
from jlrs._linalg.blocks import off_span, sweep_inverse
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._model.parameters import Invariances, Parameters

ROUNDINGS = 8  # rounding units in a sum of losses: a few for each term, and a few for the pairwise sum
CAUTION = 0.01  # enough of the safe curvature to keep a flat loss from giving an infinite step
_DECREMENT_ACCURACY, _DECREMENT_STEPS = 0.1, 50  # its square is then right to about a hundredth


class Norms(NamedTuple):
    """Sizes in the information metric, beside which an error is judged."""

    signal: Scalar  # of the fitted values, less their linear terms
    residual: Scalar  # about the distance to a perfect fit
    rounding: Scalar  # of the error that the linear terms leave in the fitted values

    def goal(self, tol: Scalar) -> Scalar:
        """The error that a tolerance allows. A finer one than the default allows less for rounding too."""
        return (
            tol * (self.signal + self.residual) + xp.minimum(tol / resolution(tol.dtype), 1) * self.rounding
        )


class Point(NamedTuple):
    """Parameters `x` with their `value` and its `rounding` error. `z` and `norms` are for the objective's use."""

    x: Flat
    value: Scalar
    rounding: Scalar
    z: PyTree[Array]
    norms: Norms


class Metric(Module):
    """The blocks on the information's diagonal: one for each row of the embedding, one for the coefficients."""

    rows: Float[Array, "height width width"]
    coef: Float[Array, "coefficients coefficients"]

    @classmethod
    def blank(cls, parameters: Parameters, dtype: DTypeLike) -> "Metric":
        """Zeros, for a state that has yet to measure one."""
        rows = (parameters.structure.height, parameters.width, parameters.width)
        coef = parameters.size - parameters.embedding_size
        return cls(xp.zeros(rows, dtype), xp.zeros((coef, coef), dtype))

    @classmethod
    def identity(cls, parameters: Parameters, dtype: DTypeLike) -> "Metric":
        return jax.tree.map(lambda a: a + xp.eye(a.shape[-1], dtype=dtype), cls.blank(parameters, dtype))

    def inverse(self) -> "Metric":
        return Metric(sweep_inverse(self.rows), sweep_inverse(self.coef))

    def diagonal(self) -> Flat:
        return xp.concatenate([xp.diagonal(self.rows, axis1=1, axis2=2).ravel(), xp.diagonal(self.coef)])

    def __call__(self, v: Flat) -> Flat:
        height, width, _ = self.rows.shape
        embedding = row_dot(self.rows, v[: height * width].reshape(height, 1, width))
        return xp.concatenate([embedding.ravel(), self.coef @ v[height * width :]])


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


class QuotientObjective(Module):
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

    def hessian(self, point: Point, gauss_newton: bool = False) -> Operator:
        return self.curvature(point).operator(0.0 if gauss_newton else 1.0)

    def preconditioner(self, point: Point) -> Operator:
        return self.curvature(point, CAUTION).metric().inverse()

    def horizontal(self, point: Point, v: Flat) -> Flat:
        return off_span(self.gauge(point.x))(v)

    def error(self, point: Point, goal: Scalar) -> Scalar:
        curvature = self.curvature(point, CAUTION)
        g, blocks = curvature.gradient(), curvature.metric().inverse()

        def newton_decrement(rough: Scalar) -> Scalar:
            step = conjugate_gradients(
                curvature.operator(0.0), g, blocks, _DECREMENT_ACCURACY, _DECREMENT_STEPS
            )
            # A gradient of pure rounding error is in no range, and the solve runs off.
            return xp.where(step.residual < 1, root(g @ step.x), rough)

        rough = root(g @ blocks(g))
        return when(rough <= goal, newton_decrement, rough)

    def factor(self, x: Flat) -> Factor:
        return self.parameters.theta(x)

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
        return xp.array(True)

    def moved_far(self, before: Point, after: Point) -> Flag:
        """Whether a step has outdated the blocks that precondition, by moving a component a tenth of its norm."""
        old, new = self.parameters.theta(before.x), self.parameters.theta(after.x)
        return xp.any(xp.sum((new - old) ** 2, axis=0) > 0.01 * xp.sum(new**2, axis=0))

    def escaped(self, before: Point, after: Point, tol: Scalar, overdue: Flag) -> Flag:
        """True once it is plain that the infimum lies at infinity. `overdue`: a finite one takes fewer steps."""
        return xp.array(False)
