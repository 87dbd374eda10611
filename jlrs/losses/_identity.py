"""Counts whose mean is z itself."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._data.checks import one_of
from jlrs._linalg.arithmetic import eps, ratio, resolution
from jlrs.losses._base import Loss
from jlrs.losses._counts import Poisson
from jlrs.losses._gaussian import Gaussian
from jlrs.losses._links import poisson

_LEAST_SHARE = 1e-6  # of a count; no fit leaves a mean so far below it, so only a start meets the parabola
_NEARLY_NORMAL = 10  # the mean of a count that is as good as one normal measurement
_DARK = 1e-3  # of the mean count, below which a zero count adds no more to the solver's curvature


def _smallest(values: Array) -> Array:
    """What cannot be told from zero beside these means or counts."""
    typical = jax.lax.stop_gradient(jnp.mean(jnp.abs(values)))
    return resolution(values.dtype) * jnp.where(typical > 0, typical, 1)


class IdentityPoisson(Poisson):
    """What `Poisson(link="identity")` makes: `z - y log(z)`.

    Where z is about to leave its range the loss goes on as a steep parabola, so that any start can be mended.
    """

    name = "poisson (identity link)"
    concordance = None  # type: ignore[assignment]

    def __init__(self, link: str = "identity") -> None:
        one_of("link", link, ("identity",))
        self.link = link

    def __call__(self, z: Array, y: Array) -> Array:
        floor = jnp.where(y > 0, _LEAST_SHARE * y, _smallest(y))
        below = jnp.where(z < floor * (y > 0), z / floor - (y > 0), 0)
        logarithm = jnp.log(jnp.where(z < floor, floor, z)) + below
        return z - y * logarithm + jnp.where(y > 0, y, floor) * below**2 / 2

    @property
    def _stays_finite(self) -> bool:
        return True

    @property
    def _needs_positive_z(self) -> bool:
        return True

    @property
    def _for_a_start(self) -> Loss:
        return Gaussian()

    def information(self, z: Array, y: Array) -> Array:
        return 1 / jnp.maximum(z, _smallest(z) * eps(z) ** (1 / 3))

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(z)

    def safe_curvature(self, z: Array, y: Array) -> Array:
        scoring = ratio(1.0, jnp.maximum(z, jnp.where(y > 0, y, _DARK * jnp.mean(y))), 1.0)
        return jnp.maximum(self.derivative(z, y, 2), scoring)

    def mean(self, z: Array) -> Array:
        return z

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        counts = poisson(key, jnp.maximum(z, 0))
        return jnp.where(z < -10 * _smallest(z), jnp.nan, counts)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> tuple[Array, Array]:
        return self.sample(key, z * weights, 1.0) / weights, weights

    def _reach(self, z: Array) -> Array:
        return z

    def _effective_count(self, z: Array) -> Array:
        return (z / _NEARLY_NORMAL).clip(1)

    def _score_weights(self, z: Array) -> Array:
        return z.clip(0)  # Pearson's statistic; otherwise the darkest count would decide

    def _saturated(self, z: Array, y: Array) -> Array:
        return jnp.zeros(z.shape, bool)
