"""A loss together with the observations that it is taken over."""

from collections.abc import Callable

import jax
from jaxtyping import Array, ArrayLike

from jlrs._jax.arrays import largest, rough_sums
from jlrs._jax.host import Module, on_host, xp
from jlrs._jax.memo import memoised
from jlrs._jax.padding import pad
from jlrs._jax.programs import fused, needs_jax
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Flag, Key, MeasurementMask, PerMeasurement, Positions, Scalar
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._model.objective import Norms
from jlrs._model.observations import Observations
from jlrs.losses import Loss

_FALLING = 0.6  # on an exponential tail, a Newton step leaves 1 / e of the slope
_TERMS: dict[str, Callable[[Loss, PerMeasurement, PerMeasurement], PerMeasurement]] = {
    "loss": lambda loss, z, y: loss(z, y),
    "slope": lambda loss, z, y: loss.derivative(z, y),
    "curvature": lambda loss, z, y: loss.derivative(z, y, 2),
    "safe": lambda loss, z, y: loss.safe_curvature(z, y),
    "information": lambda loss, z, y: loss.information(z, y),
    "saturated": lambda loss, z, y: loss._saturated(z, y),
}


@memoised(most=4)
@needs_jax
def _all_terms(loss: Loss, z: PerMeasurement, y: PerMeasurement) -> dict[str, PerMeasurement]:
    """A loss is JAX's code. For a small fit on the host, this one program is all that is compiled."""
    return {name: term(loss, z, y) for name, term in _TERMS.items()}


class Likelihood(Module):
    """The weighted losses as functions of z. It owns the loss's own parameters and the dispersion.

    A weight is a precision: it multiplies the information, and so divides the variance of the loss's slope.
    """

    loss: Loss
    observations: Observations
    tilt: PerMeasurement | None = None  # a term linear in z, which `resampled` adds

    @property
    def _quadratic(self) -> bool:
        """Whether the curvatures are the weights, wherever z is."""
        return self.loss.concordance == 0 and self.loss._built_in

    def _term(self, name: str, z: PerMeasurement) -> PerMeasurement:
        arguments = (self.loss, z, self.observations.y)
        return _all_terms(*arguments)[name] if on_host() else _TERMS[name](*arguments)

    def _weigh(self, values: PerMeasurement) -> PerMeasurement:
        return self.observations.weigh(values, finite=self.loss._stays_finite)

    def losses(self, z: PerMeasurement) -> PerMeasurement:
        values = self._weigh(self._term("loss", z))
        return values if self.tilt is None else values + self.tilt * z

    @fused
    def slopes(self, z: PerMeasurement) -> PerMeasurement:
        values = self._weigh(self._term("slope", z))
        return values if self.tilt is None else values + self.tilt

    @fused
    def curvatures(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self._term("curvature", z))

    @fused
    def safe_curvatures(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self._term("safe", z))

    @fused
    def information(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self._term("information", z))

    @needs_jax
    def skewness(self, z: PerMeasurement, dispersion: Scalar) -> PerMeasurement:
        return self._weigh(self.loss.skewness(z, self.observations.y, dispersion))

    @needs_jax
    def held_out(self, z: PerMeasurement) -> PerMeasurement:
        return self._weigh(self.loss.held_out(z, self.observations.y))

    @fused
    def saturated(self, z: PerMeasurement) -> MeasurementMask:
        """Which measurements sit where the loss has flattened out, as it does at a separated outcome."""
        flat = self._term("saturated", z) & (self.observations.used() > 0)
        return flat if self.tilt is None else flat & (self.tilt == 0)

    @fused
    def totals(
        self, z: PerMeasurement, linear: tuple[PerMeasurement, PerMeasurement] | None
    ) -> tuple[Scalar, Scalar, Norms]:
        """The sum of the losses, the magnitude that its rounding error goes by, and the norms.

        `linear` is what z holds besides M, and the sum of the sizes of those terms.
        """
        losses, slopes, w = self.losses(z), self.slopes(z), self.safe_curvatures(z)
        # A large level, trend or effect must not hide M. It counts only as far as its rounding error does.
        parts = [z] if linear is None else [z - linear[0], xp.abs(z) + linear[1]]
        magnitude, squares, curvature, used, signal, *sizes = rough_sums(
            xp.abs(losses) + xp.abs(slopes * z),
            slopes * slopes,
            w,
            self.observations.used(),
            *(w * part * part for part in parts),
        )
        rounding = 4 * eps(z) * root(sizes[0]) if sizes else xp.zeros_like(signal)
        return (
            xp.sum(losses),
            magnitude,
            Norms(root(signal), root(ratio(squares, curvature) * used), rounding),
        )

    @fused
    def expansion(self, z: PerMeasurement, caution: ArrayLike) -> tuple[PerMeasurement, PerMeasurement]:
        """The slopes, and the curvatures moved by the share `caution` toward the safe ones."""
        exact = self.curvatures(z)
        if self._quadratic:
            return self.slopes(z), exact
        return self.slopes(z), exact + caution * (self.safe_curvatures(z) - exact)

    def motion(self, before: PerMeasurement, after: PerMeasurement) -> PerMeasurement:
        """How far each z that is in use moved."""
        return xp.abs(after - before) * self.observations.used()

    @fused
    def settled(self, before: PerMeasurement, z: PerMeasurement, residual: Scalar, tol: Scalar) -> Flag:
        """Whether no z moved much. The information metric hardly sees a small count beside a huge one."""
        moved = xp.where(self.saturated(z), 0, self.motion(before, z))
        unit = ratio(residual, root(*rough_sums(self.safe_curvatures(z))))
        return largest(moved) <= xp.sqrt(tol) * (largest(z * self.observations.used()) + unit)

    @fused
    def curves_otherwise(self, before: PerMeasurement, after: PerMeasurement) -> Flag:
        """Whether any curvature changed by a half."""
        if self._quadratic:
            return xp.array(False)
        old, new = self.safe_curvatures(before), self.safe_curvatures(after)
        return xp.any(xp.abs(new - old) > old / 2)

    @fused
    def saturation(self, before: PerMeasurement, z: PerMeasurement) -> tuple[Count, Flag]:
        """How many measurements are saturated, and whether the slope of any of them is still falling."""
        saturated = self.saturated(z)
        falling = xp.abs(self.slopes(z)) < _FALLING * xp.abs(self.slopes(before))
        return xp.sum(saturated, dtype=xp.int32), xp.any(saturated & falling)

    @fused
    def score_ratio(self, z: PerMeasurement, df: Scalar) -> Scalar:
        """The variance of the loss's slope over its curvature: 1 for a true likelihood."""
        observations = self.observations
        shares = self.loss._score_weights(z)
        squares = xp.sum(observations.weigh(shares * self._term("slope", z) ** 2))
        curvature = observations.mean(shares * self._term("information", z))
        return ratio(squares, (df > 0.5) * curvature * df, xp.inf)

    def dispersion(self, score_ratio: Scalar) -> Scalar:
        """The noise variance, estimated or given, where the loss has one; else 1."""
        return (
            score_ratio
            if self.loss.estimates_dispersion
            else xp.full_like(score_ratio, self.loss._dispersion)
        )

    @needs_jax
    def noise_variance(self, z: PerMeasurement) -> Scalar:
        """For a loss that estimates it, the variance of the residuals at a weight of 1."""
        return self.loss._noise_variance(z, self.observations.y, self.observations.precisions())

    def own_information(self, z: PerMeasurement) -> tuple[Array, Array] | None:
        """`Loss._own_information`."""
        return _own_information(self, z) if self.adaptive else None

    @property
    def adaptive(self) -> bool:
        """Whether the loss has parameters of its own to estimate."""
        return type(self.loss).refit is not Loss.refit and getattr(self.loss, "adaptive", True)

    @needs_jax
    def refitted(self, z: PerMeasurement, df: Scalar, tol: Scalar) -> tuple[Loss, Flag]:
        """The loss with its parameters estimated, and whether any moved by more than `tol` of itself."""
        loss = self.loss.refit(z, self.observations.y, self.observations.precisions(), df)
        pairs = zip(jax.tree.leaves(loss), jax.tree.leaves(self.loss), strict=True)
        return loss, xp.any(xp.array([xp.any(xp.abs(a - b) > tol * xp.abs(b)) for a, b in pairs]))

    def resampled(self, key: Key, z: PerMeasurement, dispersion: Scalar) -> "Likelihood":
        """With outcomes drawn from the model at z, as precise as their weights promise.

        Where the family cannot draw at a weight w, it draws at some v, and the weighted slope would have w / v
        times the promised variance. The tilt takes out that excess.
        """
        loss, weights = self.loss, self.observations.weights
        if weights is None or loss._has_noise:
            y = loss.sample(key, z, root(ratio(dispersion, self.observations.precisions())))
            return replace(self, observations=replace(self.observations, y=y))
        y, drawn_at = loss._sample_weighted(key, z, xp.where(weights > 0, weights, 1))
        excess = xp.where(drawn_at == weights, 0, root(weights * drawn_at) - weights)
        tilt = xp.where(excess != 0, excess * loss.derivative(z, y), 0)
        return Likelihood(loss, replace(self.observations, y=y), tilt)

    def valid(self) -> Flag:
        drawn = self.tilt is not None  # such an outcome may be a mean of several
        return self.observations.valid() & (drawn | xp.all(self.loss.accepts(self.observations.y)))

    def at(self, positions: Positions) -> "Likelihood":
        """For some of the measurements. Any array of the loss with a value for each measurement goes along."""
        shape = self.observations.y.shape
        return jax.tree.map(lambda leaf: leaf[positions] if xp.shape(leaf)[:1] == shape else leaf, self)

    def padded(self) -> "Likelihood":
        shape = self.observations.y.shape
        loss = jax.tree.map(lambda leaf: pad(leaf) if leaf.shape == shape else leaf, self.loss)
        return Likelihood(loss, self.observations.padded())


@needs_jax
def _own_information(likelihood: Likelihood, z: PerMeasurement) -> tuple[Array, Array] | None:
    return likelihood.loss._own_information(z, likelihood.observations.precisions())
