"""The linear predictor z, as a function of the flat parameters."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jlrs._jax.host import Module, xp
from jlrs._jax.loops import at_once
from jlrs._jax.padding import pad
from jlrs._jax.sharding import sharded
from jlrs._jax.types import Directions, Flat, MeasurementMask, PerMeasurement, Positions, RowMask, Scalar
from jlrs._measurements import Measurements
from jlrs._model.parameters import Parameters
from jlrs.manifold._structures import Indefinite, Psd, Rectangular


class Predictor(Module):
    """`offset + intercept + effects + covariates @ coef + <X, M>` for some measurements."""

    X: Measurements
    parameters: Parameters = eqx.field(static=True)
    covariates: Float[Array, "n covariates"] | None = None
    offset: PerMeasurement | Scalar | None = None
    origin: Float[Array, " covariates"] | None = None  # what has been taken off the caller's covariates
    totals: PerMeasurement | None = None  # of the weights, where each measurement combines a fit's entries

    @property
    def _portable(self) -> bool:
        return self.X._portable and type(self.parameters.structure) in (Psd, Rectangular, Indefinite)

    def regressors(self, dtype: DTypeLike) -> Float[Array, "coefficients n"]:
        """What multiplies each coefficient, one a row."""
        ones = xp.ones((int(self.parameters.intercept), len(self.X)), dtype)
        ones = ones if self.totals is None else ones * self.totals
        return ones if self.covariates is None else xp.vstack([ones, self.covariates.T])

    def _with_coefficients(self, z: PerMeasurement, x: Flat) -> PerMeasurement:
        coefficients = self.parameters.split(x)[1]
        return z + coefficients @ self.regressors(x.dtype) if len(coefficients) else z

    def __call__(self, x: Flat) -> PerMeasurement:
        z = self._with_coefficients(self.X.apply(*self.parameters.factors(x)), x)
        return z if self.offset is None else z + self.offset

    def linear_terms(self, x: Flat) -> tuple[PerMeasurement, PerMeasurement]:
        """What z holds besides M, and the sum of the sizes of those terms."""
        parameters, regressors = self.parameters, self.regressors(x.dtype)
        coefficients = parameters.split(x)[1]
        offset = xp.zeros((), x.dtype) if self.offset is None else self.offset
        terms = coefficients @ regressors + offset
        size = xp.abs(coefficients) @ xp.abs(regressors) + xp.abs(offset)
        if not parameters.effects:
            return terms, size
        effects = self.X.apply(*(side[:, parameters.rank :] for side in parameters.factors(x)))
        return terms + effects, size + xp.abs(effects)

    def change(self, x: Flat, v: Flat) -> PerMeasurement:
        """`J @ v`, for the Jacobian J at x."""
        dz = self.X.tangent(*self.parameters.factors(x), *self.parameters.pushforward(x, v))
        return self._with_coefficients(dz, v)

    def second_order_change(self, x: Flat, directions: Directions) -> PerMeasurement:
        """Half the second derivative of z, summed over the directions."""
        parameters = self.parameters
        change = self.X.apply_sum(*at_once(functools.partial(parameters.pushforward, x), directions))
        if parameters.structure.constrained:
            change = change + self.X.tangent(
                *parameters.factors(x), *parameters.second_order_change(x, directions)
            )
        return change

    def jacobian(self, x: Flat) -> Float[Array, "size n"]:
        """`J.T` in full."""
        parameters = self.parameters
        pushforward = functools.partial(parameters.pushforward, x)
        embedding = self.X.jacobian(*parameters.factors(x), pushforward, parameters.embedding_size)
        return xp.vstack([embedding, self.regressors(x.dtype)])

    def transpose(self, x: Flat, w: PerMeasurement) -> Flat:
        """`J.T @ w`, for the Jacobian J at x."""
        embedding = self.parameters.pullback(x, *self.X.adjoint(w)(*self.parameters.factors(x)))
        return xp.concatenate([embedding, self.regressors(x.dtype) @ w])

    def touching(self, rows: RowMask, dtype: DTypeLike) -> MeasurementMask:
        """Which entries lie in the given rows of the embedding."""
        left, right = self.parameters.structure.split(rows.astype(dtype)[:, None])
        return self.X.tangent(xp.ones_like(left), xp.ones_like(right), left, right) > 0

    def at(self, positions: Positions) -> "Predictor":
        """For some of the measurements."""
        return self._with(self.X._at(positions), lambda a: a[positions])

    def padded(self) -> "Predictor | None":
        """At its capacity; None if the measurements cannot be padded."""
        if sharded(self) or (X := self.X._padded()) is None:
            return None
        return self._with(X, pad)

    def _with(self, X: Measurements, change: Callable[[Array], Array]) -> "Predictor":
        covariates, offset, totals = jax.tree.map(
            lambda a: change(a) if a.ndim else a, (self.covariates, self.offset, self.totals)
        )
        return Predictor(X, self.parameters, covariates, offset, self.origin, totals)
