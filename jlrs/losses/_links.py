"""What the losses on the logit and the log link share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._linalg.arithmetic import resolution
from jlrs.losses._base import Loss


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


def poisson(key: Array, means: Array) -> Array:
    """Counts in the means' dtype. One whose mean is not finite is that mean."""
    finite = jnp.isfinite(means := jax.lax.stop_gradient(means))
    return jnp.where(finite, jax.random.poisson(key, jnp.where(finite, means, 0)).astype(means.dtype), means)


def flat_beside_zero(loss: Loss, z: Array, y: Array) -> Array:
    """`Loss._saturated` for the logit and log links, which bend most near z = 0."""
    slope, second = (jnp.abs(loss.derivative(z, y, order)) for order in (1, 2))
    return slope + second < resolution(z.dtype) * loss.derivative(jnp.zeros_like(z), y, 2)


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
