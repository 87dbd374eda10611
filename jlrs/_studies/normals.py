"""Normal random numbers, which are much of the cost of a study with a fresh design."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._jax.tracing import platform

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def normals(key: Array, shape: tuple[int, ...], transposed: bool = False) -> Array:
    """`jax.random.normal` in float32, which is exact enough for a design and faster than float64.

    On a CPU, JAX runs the rounds of its Threefry generator as a loop over whole arrays. Written out as
    here they fuse into one vectorised pass, which gives the same numbers twice as soon.
    benchmarks/plumbing.py measures the gain on a whole study.
    """
    if platform() != "cpu" or str(jax.random.key_impl(key)) != "threefry2x32":
        drawn = jax.random.normal(key, shape, jnp.float32)
        return drawn.T if transposed else drawn
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if transposed:
        shape, strides = shape[::-1], strides[::-1]

    def fenced(kernel: Callable[[Array], Array], data: Array) -> Array:
        # The condition always holds. Behind it, XLA cannot repeat the draw in each of its uses.
        blank = jnp.zeros((*data.shape[:-1], *shape), jnp.float32)
        return lax.cond(data.ravel()[0] | 1 > 0, kernel, lambda _: blank, data)

    kernel = functools.partial(_fused, shape=shape, strides=strides)
    draw = jax.custom_batching.custom_vmap(lambda data: fenced(kernel, data))
    draw.def_vmap(lambda size, batched, data: (fenced(jax.vmap(kernel), data), True))
    return draw(jax.random.key_data(key))


def _fused(data: Array, shape: tuple[int, ...], strides: list[int]) -> Array:
    first, second = data
    keys = (first, second, first ^ second ^ np.uint32(0x1BD11BDA))
    counts = (lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(s) for axis, s in enumerate(strides))
    a, b = first, sum(counts, second)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + np.uint32(group))
    unit = lax.bitcast_convert_type(((a ^ b) >> 9) | np.uint32(0x3F800000), jnp.float32) - 1
    lowest = np.nextafter(np.float32(-1), np.float32(0))
    return np.float32(2**0.5) * lax.erf_inv(unit * (1 - lowest) + lowest)
