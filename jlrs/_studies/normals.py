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
# The coefficients of Giles's single-precision approximation to the inverse error function.
_CENTRAL = (
    2.81022636e-08,
    3.43273939e-07,
    -3.5233877e-06,
    -4.39150654e-06,
    0.00021858087,
    -0.00125372503,
    -0.00417768164,
    0.246640727,
    1.50140941,
)
_TAIL = (
    -0.000200214257,
    0.000100950558,
    0.00134934322,
    -0.00367342844,
    0.00573950773,
    -0.0076224613,
    0.00943887047,
    1.00167406,
    2.83297682,
)


def normals(key: Array, shape: tuple[int, ...], transposed: bool = False) -> Array:
    """`jax.random.normal` in float32, which is exact enough for a design and faster than float64.

    On a CPU, JAX runs the rounds of its Threefry generator as a loop over whole arrays. Written out as
    here they fuse into one vectorised pass, which gives the same numbers several times sooner.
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
    x = unit * (1 - lowest) + lowest
    w = -jnp.log((1 - x) * (1 + x))  # lax.erf_inv uses log1p here, which is not always vectorised
    t, polynomial = jnp.where(w < 5, w - 2.5, jnp.sqrt(w) - 3), jnp.zeros_like(x)
    for central, tail in zip(*np.array([_CENTRAL, _TAIL], np.float32), strict=True):
        polynomial = polynomial * t + jnp.where(w < 5, central, tail)
    return np.float32(2**0.5) * polynomial * x
