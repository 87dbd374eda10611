"""Normal random numbers, which are much of the cost of a study with a fresh design."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def normals(key: Array, shape: tuple[int, ...]) -> Array:
    """`jax.random.normal` in float32, which is exact enough for a design and faster than float64.

    On a CPU, JAX runs the rounds of its Threefry generator as a loop over whole arrays. Written out as
    here they fuse into one vectorised pass, which gives the same numbers several times sooner.
    """
    if jax.default_backend() != "cpu" or str(jax.random.key_impl(key)) != "threefry2x32":
        return jax.random.normal(key, shape, jnp.float32)
    first, second = jax.random.key_data(key)
    keys = (first, second, first ^ second ^ np.uint32(0x1BD11BDA))
    a, b = first, lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + second
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + np.uint32(group))
    unit = lax.bitcast_convert_type(((a ^ b) >> 9) | np.uint32(0x3F800000), jnp.float32) - 1
    lowest = np.nextafter(np.float32(-1), np.float32(0))
    return np.float32(2**0.5) * lax.erf_inv(unit * (1 - lowest) + lowest)
