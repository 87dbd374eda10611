"""What the losses on the logit and the log link share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._linalg.arithmetic import resolution
from jlrs.losses._base import Loss

_NORMAL = 1000  # the variance of a count from which an expansion about the normal draws it


# Autodiff through the usual softplus gives 1 - sigmoid(z), which is zero beyond z = 37. These rules keep
# every derivative a product of accurate factors. JAX may drop them inside a scan, so at zero the branches
# side with `abs`.
@jax.custom_jvp
def _bell(z: Array) -> Array:
    tail = jnp.exp(-jnp.abs(z))
    return tail / (1 + tail) ** 2


@jax.custom_jvp
def _sigmoids(z: Array) -> tuple[Array, Array]:
    """Of z and of -z, which share their exponential."""
    tail = jnp.exp(-jnp.abs(z))
    return jnp.where(z >= 0, 1, tail) / (1 + tail), jnp.where(z >= 0, tail, 1) / (1 + tail)


@jax.custom_jvp
def softpluses(z: Array) -> tuple[Array, Array]:
    """Of z and of -z."""
    rest = jnp.log1p(jnp.exp(-jnp.abs(z)))
    return jnp.where(z >= 0, z, 0) + rest, jnp.where(z >= 0, 0, -z) + rest


softpluses.defjvps(lambda dz, _, z: (_sigmoids(z)[0] * dz, -_sigmoids(z)[1] * dz))
_sigmoids.defjvps(lambda dz, _, z: (_bell(z) * dz, -_bell(z) * dz))
_bell.defjvps(lambda dz, bell, z: -bell * jnp.tanh(z / 2) * dz)


def sigmoid(z: Array) -> Array:
    return _sigmoids(z)[0]


def binary(z: Array, successes: ArrayLike, failures: ArrayLike) -> Array:
    up, down = softpluses(jnp.asarray(z, jnp.result_type(z, 1.0)))
    return successes * down + failures * up


def counts(
    key: Array, draw: Callable[[Array], Array], mean: Array, variance: Array, skew: ArrayLike
) -> Array:
    """Counts in the mean's dtype, whose third cumulant is `skew * variance`.

    JAX's samplers lose a large count's distribution to rounding. Cornish and Fisher's expansion is then exact to
    within a part in the variance. `draw` is told which counts are left to it.
    """
    normal, small = jax.random.normal(jax.random.fold_in(key, 1), mean.shape, mean.dtype), variance < _NORMAL
    large = jnp.round(mean + jnp.sqrt(variance) * normal + skew * (normal**2 - 1) / 6)
    return jnp.where(small, draw(small).astype(mean.dtype), jnp.where(jnp.isfinite(mean), large, mean))


def poisson(key: Array, means: Array) -> Array:
    """One whose mean is not finite is that mean."""
    means = jax.lax.stop_gradient(means)
    return counts(key, lambda small: jax.random.poisson(key, jnp.where(small, means, 0)), means, means, 1)


def binomial(key: Array, trials: Array, z: Array) -> Array:
    """Successes, at these logits."""
    trials, z = jax.lax.stop_gradient(jnp.broadcast_arrays(jnp.asarray(trials, z.dtype), z))
    rare = sigmoid(-jnp.abs(z))

    def draw(small: Array) -> Array:
        # Among very many trials a rare outcome is a Poisson count.
        many = trials > _NORMAL**2
        exact = jax.random.binomial(key, jnp.where(small & ~many, trials, 0), rare)
        return jnp.where(many, jax.random.poisson(key, jnp.where(small & many, trials * rare, 0)), exact)

    found = counts(key, draw, trials * rare, trials * rare * (1 - rare), 1 - 2 * rare)
    return jnp.where(z > 0, trials - found, found)


def flat_beside_zero(loss: Loss, z: Array, y: Array) -> Array:
    """`Loss._saturated` for the logit and log links, which bend most near z = 0.

    Only an outcome at an end of its range has a tail, on which its slope and curvature are far below one count's.
    """
    slope, second = (jnp.abs(loss.derivative(z, y, order)) for order in (1, 2))
    flat = slope + second < resolution(z.dtype) * jnp.minimum(loss.derivative(jnp.zeros_like(z), y, 2), 1)
    return flat & loss._at_an_end(y)


class Canonical(Loss):
    """A likelihood on its canonical link: its curvature is positive and free of y."""

    concordance = 1.0
    likelihood = True

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return self.derivative(z, y, 2)

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        return self.derivative(z, y, 3)

    def _saturated(self, z: Array, y: Array) -> Array:
        return flat_beside_zero(self, z, y)
