"""Losses for successes and failures."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._checks import finite, require
from jlrs._linalg import eps
from jlrs._types import AnyArray, Numbers
from jlrs.losses._links import Canonical, binary, sigmoid


def _proportion(key: Array, z: Array, trials: Array | int, weights: Array) -> Array:
    """The mean of `weights` binomial outcomes."""
    total = trials * weights
    rule = "a weight stands for that many outcomes averaged, so it must make a whole number of trials"
    require("weights", weights, jnp.abs(total - jnp.round(total)) <= 4 * eps(z) * total, rule)
    return jax.random.binomial(key, jnp.round(total), sigmoid(z)).astype(z.dtype) / weights


class Logistic(Canonical):
    """`log(1 + exp(z)) - y z`, for outcomes 0 and 1."""

    outcomes = "0 or 1 (recode -1/+1 as (y + 1) / 2; for counts use jlrs.losses.Binomial(trials))"

    def __call__(self, z: Array, y: Array) -> Array:
        return binary(z, y, 1 - y)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y == 0) | (y == 1)

    def mean(self, z: Array) -> Array:
        return sigmoid(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return jax.random.bernoulli(key, sigmoid(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        return _proportion(key, z, 1, weights)


class Binomial(Canonical):
    """`trials log(1 + exp(z)) - y z`, for y successes. `trials` is a number, or one for each measurement.

    Its mean is the probability of one success, so that it is defined for new measurements.
    """

    trials: Array
    outcomes = "numbers of successes, from 0 to the number of trials"

    def __init__(self, trials: Numbers) -> None:
        self.trials = finite("trials", trials)
        require("trials", self.trials, self.trials >= 0, "it cannot be negative")

    def __call__(self, z: Array, y: Array) -> Array:
        return binary(z, y, self.trials - y)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y >= 0) & (y <= self.trials)

    def mean(self, z: Array) -> Array:
        return sigmoid(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return jax.random.binomial(key, self.trials, sigmoid(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        return _proportion(key, z, self.trials, weights)
