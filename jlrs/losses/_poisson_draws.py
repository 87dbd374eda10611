"""Poisson draws that depend on the key alone.

They equal JAX's up to version 0.11. Its later ones differ, and would change a seeded study's data.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from jlrs._types import Key
from jlrs.losses._pinned_logs import log, log_factorial

_LARGE = 10  # the mean from which Hörmann's constants hold
_STAND_IN = 1e5  # for the smaller means, whose proposals still decide how many rounds there are


def _arrivals(key: Key, means: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """How many exponential waits end before each mean."""

    def wait(state: tuple[Key, Array, Array]) -> tuple[Key, Array, Array]:
        (key, own), clock = jax.random.split(state[0]), state[1]
        clock -= jnp.log(jax.random.uniform(own, means.shape, means.dtype))
        return key, clock, state[2] + (clock < means)

    zeros = jnp.zeros_like(means)
    return lax.while_loop(lambda state: jnp.any(state[1] < means), wait, (key, zeros, zeros))[2]


def _transformed_rejection(key: Key, means: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Hörmann's (1993) PTRS. Rounds go on until every count has been accepted, and each keeps its latest."""
    b = 0.931 + 2.53 * jnp.sqrt(means)
    a = -0.059 + 0.02483 * b
    height, squeeze = 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2)

    def propose(state: tuple[Key, Array]) -> tuple[Key, Array]:
        key, *own = jax.random.split(state[0], 3)
        u, v = (jax.random.uniform(each, means.shape, means.dtype) for each in own)
        margin = 0.5 - jnp.abs(u - 0.5)
        counts = jnp.floor((2 * a / margin + b) * (u - 0.5) + means + 0.43)
        log_chance = counts * log(means) - means - log_factorial(counts)
        below = jnp.log(v * height / (a / margin**2 + b)) <= log_chance
        possible = (counts >= 0) & ((margin >= 0.013) | (v <= margin))
        return key, jnp.where(((margin >= 0.07) & (v <= squeeze)) | (possible & below), counts, state[1])

    return lax.while_loop(lambda state: jnp.any(state[1] < 0), propose, (key, jnp.full_like(means, -1)))[1]


@jax.jit
def poisson(key: Key, means: Array) -> Array:
    """Counts in the means' dtype. One whose mean is not finite is that mean."""
    single = lax.stop_gradient(means).astype(jnp.float32)
    small, large = single < _LARGE, (single >= _LARGE) & (single < jnp.inf)
    few = _arrivals(key, jnp.where(small, single, 0))
    many = _transformed_rejection(key, jnp.where(large, single, _STAND_IN))
    return jnp.where(small, few, jnp.where(large, many, single)).astype(means.dtype)
