"""A float32 logarithm and log-gamma that round as JAX's did up to version 0.11.

At a mean of 100,000 the last place of a Poisson log-probability is worth a tenth,
and so decides which draws are kept.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

_NATIVE = jax.__version_info__ < (0, 12)
# Moshier's polynomial for log(1 + x), from x^11 down to x^3, and log 2 in two parts.
_SERIES = (
    *(7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1, -1.2420140846e-1, 1.4249322787e-1),
    *(-1.6668057665e-1, 2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1),
)
_LOG_2 = (0.693359375, -2.12194440e-4)
# Lanczos's coefficients for g = 7.
_LANCZOS = (
    *(676.5203681218851, -1259.1392167224028, 771.3234287776531, -176.6150291621406),
    *(12.507343278686905, -0.13857109526572012, 9.984369578019572e-6, 1.5056327351493116e-7),
)
_SHIFT = 7.5


def log(values: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Of positive, finite values."""
    if _NATIVE:
        return jnp.log(values)
    mantissa, exponent = jnp.frexp(values)
    low = mantissa < 0.5**0.5
    x, power = jnp.where(low, 2 * mantissa, mantissa) - 1, (exponent - low).astype(values.dtype)
    tail = jnp.polyval(jnp.array(_SERIES, values.dtype), x) * x**3
    return (x - x * x / 2) + (tail + _LOG_2[1] * power) + _LOG_2[0] * power


def _multiply_add(a: Array, b: Array, c: float) -> Array:
    """As if rounded once, whether or not the compiler fuses it: products of halves are exact."""
    a_high, b_high = (lax.reduce_precision(each, 8, 11) for each in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high + ((a_high * b_low + a_low * b_high) + (a_low * b_low + c))


def log_factorial(counts: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Of counts that are not negative."""
    if _NATIVE:
        return lax.lgamma(counts + 1)
    series = sum((each / (counts + i) for i, each in enumerate(_LANCZOS, 1)), jnp.ones_like(counts))
    logarithm = math.log(_SHIFT) + log(counts / _SHIFT + 1)
    rest = counts + 0.5 - (counts + _SHIFT) / logarithm
    return _multiply_add(rest, logarithm, math.log(2 * math.pi) / 2) + log(series)
