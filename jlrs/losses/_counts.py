"""Losses for counts."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jlrs._data.checks import finite, one_of, require
from jlrs._data.frames import Axes, axes
from jlrs._jax.tracing import Untraced, replace
from jlrs._jax.types import AnyArray, Numbers
from jlrs._linalg.arithmetic import ratio
from jlrs.losses._base import Loss
from jlrs.losses._links import Canonical, binary, flat_beside_zero, poisson, sigmoid, softpluses


class Poisson(Canonical):
    """Counts with mean `exp(z)`, and so the loss `exp(z) - y z`.

    With `link="identity"` the mean is z itself, as for photon counts and intensities, and the loss is
    `z - y log(z)`. The measurements should then keep z positive, as `RankOne` does.
    """

    link: str = eqx.field(static=True, default="log", kw_only=True)
    outcomes = "counts, which are 0 or more"

    def __new__(cls, *args: object, **kwargs: object) -> "Poisson":
        from jlrs.losses._identity import IdentityPoisson

        return super().__new__(
            IdentityPoisson if cls is Poisson and kwargs.get("link") == "identity" else cls
        )

    def __check_init__(self) -> None:
        if type(self) is Poisson:
            one_of("link", self.link, ("log", "identity"))
        elif self.link == "identity" and type(self).__call__ is Poisson.__call__:
            raise ValueError(
                'A subclass of Poisson has the log link: subclass type(Poisson(link="identity")).'
            )

    def __call__(self, z: Array, y: Array) -> Array:
        return jnp.exp(z) - y * z

    def _in_numpy(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        return ((rate := np.exp(z)) - y * z, rate - y) if type(self) is Poisson else None

    @property
    def _stays_finite(self) -> bool:
        return False

    def safe_curvature(self, z: Array, y: Array) -> Array:
        # With exp(z) alone, a count far above its mean asks for a step of y / exp(z).
        return jnp.maximum(jnp.exp(z), (jnp.exp(z) + y) / 2)

    def accepts(self, y: AnyArray) -> AnyArray:
        return y >= 0

    def mean(self, z: Array) -> Array:
        return jnp.exp(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return poisson(key, jnp.exp(z))

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> tuple[Array, Array]:
        return self.sample(key, z + jnp.log(weights), 1.0) / weights, weights


def _secant_step(now: Array, slope_at: Callable[[Array], Array]) -> Array:
    """The next log dispersion. A fit alternates this with steps in z until neither moves."""
    slope, ahead = jax.vmap(slope_at)(jnp.stack([now, now + 0.05]))
    step = jnp.clip(ratio(-0.05 * slope, ahead - slope, -jnp.sign(slope)), -1.5, 1.5)
    return jnp.clip(now + step, -8, 8)


def _log_ways(size: Array, y: Array) -> Array:
    """Minus the log of the negative binomial coefficient. A difference of `lgamma` loses a large count."""
    return jax.scipy.special.betaln(size, y + 1) + jnp.log(y + size)


class NegativeBinomial(Loss):
    """Counts with mean `exp(z)` and variance `mean + dispersion * mean**2`.

    Without `dispersion`, a fit estimates it by likelihood, adjusted for the number of parameters;
    `fit.loss.dispersion` is the estimate. Its intervals take the dispersion as known.
    """

    dispersion: Array
    adaptive: bool = eqx.field(static=True)
    _axes: Untraced[Axes] = eqx.field(default=Untraced(), kw_only=True, repr=False)
    outcomes = Poisson.outcomes
    likelihood = True
    concordance = 1.0

    def __init__(self, dispersion: Numbers | None = None) -> None:
        self.adaptive, self._axes = dispersion is None, Untraced(axes(dispersion))
        self.dispersion = finite("dispersion", 1.0 if dispersion is None else dispersion)
        require("dispersion", self.dispersion, self.dispersion > 0, "it must be positive")

    def __call__(self, z: Array, y: Array) -> Array:
        return binary(z + jnp.log(self.dispersion), y, 1 / self.dispersion)

    def information(self, z: Array, y: Array) -> Array:
        return sigmoid(z + jnp.log(self.dispersion)) / self.dispersion

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        return self.information(z, y)

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return jnp.maximum(self.derivative(z, y, 2), jnp.abs(self.derivative(z, y)) / 2)

    def accepts(self, y: AnyArray) -> AnyArray:
        return y >= 0

    def held_out(self, z: Array, y: Array) -> Array:
        return self(z, y) + _log_ways(1 / self.dispersion, y)

    def refit(self, z: Array, y: Array, weights: Array, freedom: Array) -> Loss:
        if not self.adaptive:
            return self
        leverage = 1 - jnp.maximum(freedom, 0) / jnp.sum(weights > 0)

        def adjusted(logarithm: Array) -> Array:  # Cox and Reid's term, with equal leverages
            loss = replace(self, dispersion=jnp.exp(logarithm))
            terms = weights * loss.held_out(z, y) - leverage / 2 * softpluses(z + logarithm)[0]
            return jnp.sum(jnp.where(weights > 0, terms, 0))

        now = jnp.log(self.dispersion)
        return replace(self, dispersion=jnp.exp(_secant_step(now, jax.grad(adjusted))))

    def mean(self, z: Array) -> Array:
        return jnp.exp(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        for_rate, for_count = jax.random.split(key)
        rate = jax.random.gamma(for_rate, 1 / self.dispersion, z.shape, z.dtype) * self.dispersion
        return poisson(for_count, rate * jnp.exp(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> tuple[Array, Array]:
        total = replace(self, dispersion=self.dispersion / weights)
        return total.sample(key, z + jnp.log(weights), 1.0) / weights, weights

    def _saturated(self, z: Array, y: Array) -> Array:
        return flat_beside_zero(self, z, y)
