"""Losses for successes and failures."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jlrs._data.checks import FINITE, float_dtype, numbers, require
from jlrs._data.frames import Axes, axes
from jlrs._jax.tracing import Untraced, as_array
from jlrs._jax.types import AnyArray, Numbers
from jlrs._linalg.arithmetic import eps
from jlrs.losses._links import Canonical, binary, binomial, sigmoid


def _averaged(key: Array, z: Array, trials: Array | int, weights: Array) -> tuple[Array, Array]:
    """The mean of about `weights` binomial outcomes, and how many that was: the trials must be whole."""
    total = jnp.maximum(jnp.round(trials * weights), 1)
    whole = (jnp.abs(total - trials * weights) <= 4 * eps(z) * total) | (trials == 0)
    successes = binomial(key, total, z)
    return jnp.minimum(successes * trials / total, trials), jnp.where(whole, weights, total / trials)


class Logistic(Canonical):
    """`log(1 + exp(z)) - y z`, for outcomes 0 and 1."""

    outcomes = "0 or 1 (recode -1/+1 as (y + 1) / 2; for counts use jlrs.losses.Binomial(trials))"

    def __call__(self, z: Array, y: Array) -> Array:
        return binary(z, y, 1 - y)

    def _in_numpy(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if type(self) is not Logistic:
            return None
        odds = np.exp(-np.abs(z))
        return np.log1p(odds) + (np.maximum(z, 0) - y * z), np.where(z > 0, 1, odds) / (1 + odds) - y

    @property
    def _categorical(self) -> bool:
        return self._built_in

    def _at_an_end(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y == 0) | (y == 1)

    def mean(self, z: Array) -> Array:
        return sigmoid(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return jax.random.bernoulli(key, sigmoid(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> tuple[Array, Array]:
        y, drawn_at = _averaged(key, z, 1, weights)
        return jnp.where(drawn_at == 1, self.sample(key, z, 1.0), y), drawn_at


class Binomial(Canonical):
    """`trials log(1 + exp(z)) - y z`, for y successes. `trials` is a number, or one for each measurement.

    Its mean is the probability of one success, so that it is defined for new measurements.
    """

    trials: Array
    _axes: Untraced[Axes] = eqx.field(default=Untraced(), kw_only=True, repr=False)
    outcomes = "numbers of successes, from 0 to the number of trials"

    def __init__(self, trials: Numbers) -> None:
        self._axes = Untraced(axes(trials))
        given = numbers("trials", trials)
        gap = (given != given) & (given.ndim > 0)  # it may stand where there is no outcome either
        require("trials", given, gap | (given != jnp.inf), FINITE)
        require("trials", given, gap | (given >= 0), "it cannot be negative")
        self.trials = as_array(given, float_dtype(given))

    def __call__(self, z: Array, y: Array) -> Array:
        return binary(z, y, self.trials - y)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y >= 0) & (y <= self.trials)

    def mean(self, z: Array) -> Array:
        return sigmoid(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return binomial(key, self.trials, z)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> tuple[Array, Array]:
        return _averaged(key, z, self.trials, weights)

    def _at_an_end(self, y: Array) -> Array:
        return (y == 0) | (y == self.trials)

    def _outcome_moments(self, z: Array) -> tuple[Array, Array]:
        return self.trials * sigmoid(z), self.information(z, z)
