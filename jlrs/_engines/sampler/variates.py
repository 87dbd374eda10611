"""The random numbers of one sweep."""

import math
from typing import cast

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, UInt32

from jlrs._jax.host import xp
from jlrs._jax.programs import always_compiled
from jlrs._jax.types import Count

TRIES = 2  # for a gamma variate. At a shape of 2, one in 3,000 fails both, and far fewer at larger ones


@always_compiled(2, 3)
def _block(seed: UInt32[Array, " 2"], number: Count, normals: int, uniforms: int) -> tuple[Array, Array]:
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), number)
    found = jax.random.uniform(key, (normals + uniforms,), np.float32, 2.0**-24)
    return 2**0.5 * jax.lax.erf_inv(2 * found[:normals] - 1), found[normals:]


class Variates:
    """Hands out one block of numbers, since each call of a generator is slow to compile."""

    def __init__(
        self, seed: UInt32[Array, " 2"], number: Count, normals: int, uniforms: int, dtype: DTypeLike
    ) -> None:
        self._blocks = [each.astype(dtype) for each in _block(seed, number, normals, uniforms)]
        self._used = [0, 0]

    def _take(self, kind: int, shape: tuple[int, ...]) -> Array:
        first = self._used[kind]
        self._used[kind] = first + math.prod(shape)
        return self._blocks[kind][first : self._used[kind]].reshape(shape)

    def normal(self, *shape: int) -> Array:
        return self._take(0, shape)

    def uniform(self, *shape: int) -> Array:
        return self._take(1, shape)

    def gamma(self, shape: Array) -> Array:
        """Of rate 1 and shapes of at least 1, by Marsaglia and Tsang's method with a fixed number of tries."""
        normals, d = self.normal(TRIES, *shape.shape), shape - 1 / 3
        change = xp.maximum(normals / xp.sqrt(9 * d), -0.9)
        excess = 3 * (xp.log1p(change) - change) - change * change * (3 + change)
        accepted = xp.log(self.uniform(*normals.shape)) < normals * normals / 2 + d * excess
        root = 1 + xp.where(accepted[0], change[0], change[1] * accepted[1])
        return d * root * root * root

    def choice(self, log_chances: Array) -> Array:
        return (log_chances - xp.log(-xp.log(self.uniform(len(log_chances))))).argmax()


class HostVariates(Variates):
    """From NumPy's generator, for a chain that is never compiled."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def _take(self, kind: int, shape: tuple[int, ...]) -> Array:
        return cast(Array, (self._rng.standard_normal, self._rng.random)[kind](shape))
