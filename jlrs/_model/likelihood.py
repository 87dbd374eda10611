"""A loss together with the observations that it is taken over."""

import equinox as eqx
import jax
import jax.numpy as jnp

from jlrs._jax.padding import pad
from jlrs._jax.tracing import replace
from jlrs._jax.types import Flag, Key, MeasurementMask, PerMeasurement, Positions, Scalar
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._model.observations import Observations
from jlrs.losses import Loss


class Likelihood(eqx.Module):
    """The weighted losses as functions of z. It owns the loss's own parameters and the dispersion.

    A weight is a precision: it multiplies the information, and so divides the variance of the loss's slope.
    """

    loss: Loss
    observations: Observations
    tilt: PerMeasurement | None = None  # a term linear in z, which `resampled` adds

    def _weigh(self, values: PerMeasurement) -> PerMeasurement:
        return self.observations.weigh(values, finite=self.loss._stays_finite)

    def losses(self, z: PerMeasurement) -> PerMeasurement:
        values = self._weigh(self.loss(z, self.observations.y))
        return values if self.tilt is None else values + self.tilt * z

    def slopes(self, z: PerMeasurement) -> PerMeasurement:
        values = self._weigh(self.loss.derivative(z, self.observations.y))
        return values if self.tilt is None else values + self.tilt

    def curvatures(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self.loss.derivative(z, self.observations.y, 2))

    def safe_curvatures(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self.loss.safe_curvature(z, self.observations.y))

    def information(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self.loss.information(z, self.observations.y))

    def skewness(self, z: PerMeasurement, dispersion: Scalar) -> PerMeasurement:
        return self._weigh(self.loss.skewness(z, self.observations.y, dispersion))

    def held_out(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self.loss.held_out(z, self.observations.y))

    def expected(self, z: PerMeasurement, variance: PerMeasurement) -> tuple[PerMeasurement, ...]:
        """The means of the losses, slopes and curvatures, when z is normal with this variance."""
        y = self.observations.y
        value, slope, curvature = self.loss._expected(z, variance, y)
        sure = variance <= (100 * eps(z) * z) ** 2  # too narrow for a quadrature to see a curvature
        curvature = jnp.where(sure, self.loss.safe_curvature(z, y), curvature)
        return tuple(map(self._weigh, (value, slope, curvature)))

    def normalisers(self, dispersion: Scalar) -> PerMeasurement:
        """What the losses over the dispersion lack of a negative log-likelihood, as far as a fit can change it."""
        used = self.observations.used() > 0
        weights = jnp.where(used, self.observations.precisions(), 1)
        terms = self.loss._normaliser(self.observations.y, weights)
        if self.loss.estimates_dispersion:
            terms += jnp.log(2 * jnp.pi * dispersion / weights) / 2
        return jnp.where(used, terms, 0)

    def saturated(self, z: PerMeasurement) -> MeasurementMask:
        """Which measurements sit where the loss has flattened out, as it does at a separated outcome."""
        flat = self.loss._saturated(z, self.observations.y) & (self.observations.used() > 0)
        return flat if self.tilt is None else flat & (self.tilt == 0)

    def residual_norm(self, z: PerMeasurement) -> Scalar:
        """About the distance from z to a perfect fit, in the information metric."""
        slopes, curvature = self.slopes(z), jnp.sum(self.safe_curvatures(z))
        return root(ratio(slopes @ slopes, curvature) * self.observations.size())

    def score_ratio(self, z: PerMeasurement, df: Scalar) -> Scalar:
        """The variance of the loss's slope over its curvature: 1 for a true likelihood."""
        observations = self.observations
        shares = self.loss._score_weights(z)
        squares = jnp.sum(observations.weigh(shares * self.loss.derivative(z, observations.y) ** 2))
        curvature = observations.mean(shares * self.loss.information(z, observations.y))
        return ratio(squares, (df > 0.5) * curvature * df, jnp.inf)

    def dispersion(self, score_ratio: Scalar) -> Scalar:
        """The noise variance, estimated or given, where the loss has one; else 1."""
        return (
            score_ratio
            if self.loss.estimates_dispersion
            else jnp.full_like(score_ratio, self.loss._dispersion)
        )

    def noise_variance(self, z: PerMeasurement) -> Scalar:
        """For a loss that estimates it, the variance of the residuals at a weight of 1."""
        return self.loss._noise_variance(z, self.observations.y, self.observations.precisions())

    @property
    def adaptive(self) -> bool:
        """Whether the loss has parameters of its own to estimate."""
        return type(self.loss).refit is not Loss.refit and getattr(self.loss, "adaptive", True)

    def refitted(self, z: PerMeasurement, df: Scalar, tol: Scalar) -> tuple[Loss, Flag]:
        """The loss with its parameters estimated, and whether any moved by more than `tol` of itself."""
        loss = self.loss.refit(z, self.observations.y, self.observations.precisions(), df)
        pairs = zip(jax.tree.leaves(loss), jax.tree.leaves(self.loss), strict=True)
        return loss, jnp.any(jnp.array([jnp.any(jnp.abs(a - b) > tol * jnp.abs(b)) for a, b in pairs]))

    def refitted_in_expectation(self, z: PerMeasurement, variance: PerMeasurement, df: Scalar) -> Loss:
        """The loss with its parameters estimated, when z is normal with this variance."""
        if not self.adaptive:
            return self.loss
        return self.loss._refit_in_expectation(
            z, variance, self.observations.y, self.observations.precisions(), df
        )

    def resampled(self, key: Key, z: PerMeasurement, dispersion: Scalar) -> "Likelihood":
        """With outcomes drawn from the model at z, as precise as their weights promise.

        Where the family cannot draw at a weight w, it draws at some v, and the weighted slope would have w / v
        times the promised variance. The tilt takes out that excess.
        """
        loss, weights = self.loss, self.observations.weights
        if weights is None or loss._has_noise:
            y = loss.sample(key, z, root(ratio(dispersion, self.observations.precisions())))
            return replace(self, observations=replace(self.observations, y=y))
        y, drawn_at = loss._sample_weighted(key, z, jnp.where(weights > 0, weights, 1))
        excess = jnp.where(drawn_at == weights, 0, root(weights * drawn_at) - weights)
        tilt = jnp.where(excess != 0, excess * loss.derivative(z, y), 0)
        return Likelihood(loss, replace(self.observations, y=y), tilt)

    def valid(self) -> Flag:
        drawn = self.tilt is not None  # such an outcome may be a mean of several
        return self.observations.valid() & (drawn | jnp.all(self.loss.accepts(self.observations.y)))

    def at(self, positions: Positions) -> "Likelihood":
        """For some of the measurements. Any array of the loss with a value for each measurement goes along."""
        shape = self.observations.y.shape
        return jax.tree.map(lambda leaf: leaf[positions] if jnp.shape(leaf)[:1] == shape else leaf, self)

    def padded(self) -> "Likelihood":
        shape = self.observations.y.shape
        loss = jax.tree.map(lambda leaf: pad(leaf) if leaf.shape == shape else leaf, self.loss)
        return Likelihood(loss, self.observations.padded())
