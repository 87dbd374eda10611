"""The information and the Hessian of a sum of losses, as products, in full and by blocks."""

import functools

import jax
from jaxtyping import ArrayLike

from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import each, when
from jlrs._jax.programs import needs_jax
from jlrs._jax.types import Flat, Operator, PerMeasurement, Products, Square
from jlrs._linalg.blocks import from_triangles, outer_triangles
from jlrs._measurements.base import products
from jlrs._measurements.single_precision import SinglePrecision
from jlrs._model.objective import Curvature, Metric
from jlrs._model.predictor import Predictor


class Information:
    """`J.T @ diag(w) @ J + diag(prior)`, for the Jacobian J of z at x."""

    def __init__(
        self,
        predictor: Predictor,
        x: Flat,
        w: PerMeasurement,
        prior: Flat | None = None,
        single: SinglePrecision | None = None,
    ) -> None:
        self.predictor, self.X, self.parameters = predictor, predictor.X, predictor.parameters
        self.x, self.w = x, w
        self.prior, self.single = xp.zeros_like(x) if prior is None else prior, single
        self.L, self.R = self.parameters.factors(x)
        self.pushforward = jax.tree_util.Partial(self.parameters.pushforward, x)
        self.pullback = functools.partial(self.parameters.pullback, x)
        # The coefficients' rows of the matrix, formed once so that products need no pass for them.
        self.regressors = predictor.regressors(x.dtype)
        self.border = (
            each(lambda regressor: predictor.transpose(x, w * regressor), self.regressors)
            if len(self.regressors)
            else xp.zeros((0, len(x)), x.dtype)
        )

    def operator(self) -> Operator:
        size = self.parameters.embedding_size
        gauss_newton = (self.X if self.single is None else self.single).curvature(self.w, self.L, self.R)

        def multiply(v: Flat) -> Flat:
            embedding = self.pullback(*gauss_newton(*self.pushforward(v))) + v[size:] @ self.border[:, :size]
            return xp.concatenate([embedding, self.border @ v]) + self.prior * v

        return multiply

    def matrix(self) -> Square:
        if on_host():
            return _matrix(self.predictor, self.x, self.w, self.prior)
        size = self.parameters.embedding_size
        gram = self.X.gram(self.w, self.L, self.R, self.pushforward, size) if size else self.border[:0, :0]
        return xp.vstack([xp.hstack([gram, self.border[:, :size].T]), self.border]) + xp.diag(self.prior)

    def metric(self) -> Metric:
        parameters, width = self.parameters, self.parameters.width
        coefficients = self.border[:, parameters.embedding_size :]
        if width == 0:
            return Metric(Metric.blank(parameters, self.x.dtype).rows, coefficients)
        squares = map(outer_triangles, parameters.jacobian_rows(self.x))
        blocks = from_triangles(parameters.structure.join(*self.X.squared(xp.abs(self.w))(*squares)))
        prior = parameters.split(self.prior)[0][:, :, None] * xp.eye(width, dtype=blocks.dtype)
        return Metric(blocks + prior, coefficients)


class Hessian(Curvature):
    """The information, and the term in the losses' slopes that completes the Hessian."""

    def __init__(self, information: Information, slopes: PerMeasurement, penalty_gradient: Flat) -> None:
        self.information, self.slopes, self.penalty_gradient = information, slopes, penalty_gradient
        self.residual = information.X.adjoint(slopes)

    def gradient(self) -> Flat:
        at = self.information
        embedding = at.pullback(*self.residual(at.L, at.R))
        return xp.concatenate([embedding, at.regressors @ self.slopes]) + self.penalty_gradient

    def _residual_term(self, residual: Products, v: Flat) -> Flat:
        at, parameters = self.information, self.information.parameters
        term = at.pullback(*residual(*at.pushforward(v)))
        if parameters.structure.constrained:
            gradient = residual(at.L, at.R)
            term = term + jax.jvp(lambda x: parameters.pullback(x, *gradient), (at.x,), (v,))[1]
        return xp.pad(term, (0, len(v) - len(term)))

    def operator(self, share: ArrayLike = 0.0) -> Operator:
        gauss_newton, wanted = self.information.operator(), xp.asarray(share) > 0
        return lambda v: when(
            wanted, lambda image: image + share * self._residual_term(self.residual, v), gauss_newton(v)
        )

    def matrices(self) -> tuple[Square, Square]:
        if on_host():
            at = self.information
            return _matrices(at.predictor, at.x, at.w, at.prior, self.slopes)
        x, rows, columns = self.information.x, len(self.information.L), len(self.information.R)
        if self.information.parameters.rank == 0:  # z is linear, and M may be too large to form
            return self.information.matrix(), xp.zeros((len(x), len(x)), x.dtype)
        G = self.residual(xp.zeros((rows, columns), x.dtype), xp.eye(columns, dtype=x.dtype))[0]
        second = jax.vmap(lambda v: self._residual_term(products(G), v))(xp.eye(len(x), dtype=x.dtype))
        return self.information.matrix(), second

    def metric(self) -> Metric:
        return self.information.metric()


@needs_jax
def _matrix(predictor: Predictor, x: Flat, w: PerMeasurement, prior: Flat) -> Square:
    return Information(predictor, x, w, prior).matrix()


@needs_jax
def _matrices(
    predictor: Predictor, x: Flat, w: PerMeasurement, prior: Flat, slopes: PerMeasurement
) -> tuple[Square, Square]:
    return Hessian(Information(predictor, x, w, prior), slopes, prior).matrices()
