"""Ordered levels, by the cumulative logit."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jlrs._data.checks import finite, require, whole
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import replace
from jlrs._jax.types import AnyArray, Numbers
from jlrs._linalg.arithmetic import ratio
from jlrs._linalg.blocks import sweep_inverse
from jlrs.losses._base import Loss, mean_over
from jlrs.losses._links import flat_beside_zero, sigmoid, softpluses

_NEWTON_STEPS = 8  # from evenly likely levels; a fit goes on refitting until nothing moves
_UNSEEN = 0.1  # the weight of one made-up outcome, which keeps a level that never occurs possible


class Ordinal(Loss):
    """Outcomes 0 to `levels - 1`, with `P(y <= j) = sigmoid(thresholds[j] - z)`: the proportional odds model.

    Without `thresholds`, a fit learns them, and `fit.loss.thresholds` has them. With an intercept their mean is 0.
    Its mean is the expected level.
    """

    # exp(thresholds), one by one: an array would pass for one with a value for each outcome.
    _odds: tuple[Array, ...]
    adaptive: bool = eqx.field(static=True)
    _centred: bool = eqx.field(static=True)
    likelihood = True
    concordance = 1.0

    def __init__(self, levels: int, thresholds: Numbers | None = None) -> None:
        self.adaptive, self._centred, levels = thresholds is None, False, whole("levels", levels, 2)
        even = np.log(np.arange(1, levels) / np.arange(levels - 1, 0, -1))
        cuts = host_if_whole(finite("thresholds", even if thresholds is None else thresholds))
        if cuts.shape != (levels - 1,):
            raise ValueError(f"thresholds has shape {cuts.shape}, but {levels} levels need {levels - 1}.")
        require("thresholds", cuts[:-1], cuts[:-1] < cuts[1:], "each must be below the next")
        self._odds = tuple(cuts.__array_namespace__().exp(cuts))

    @property
    def levels(self) -> int:
        return len(self._odds) + 1

    @property
    def thresholds(self) -> Float[Array, " cuts"]:
        return jnp.log(jnp.stack(self._odds, axis=-1))

    @property
    def outcomes(self) -> str:  # type: ignore[override]
        return f"whole numbers from 0 to {self.levels - 1}"

    @property
    def _categorical(self) -> bool:
        return self._built_in

    def _around(self, y: Array) -> tuple[Array, Array]:
        """The thresholds below and above each outcome. At either end the missing one is the other."""
        level = jnp.asarray(y).astype(jnp.int32)
        return self.thresholds[jnp.maximum(level - 1, 0)], self.thresholds[
            jnp.minimum(level, self.levels - 2)
        ]

    def __call__(self, z: Array, y: Array) -> Array:
        (below, above), low, high, cuts = self._around(y), y > 0, y < self.levels - 1, self.thresholds
        gaps = jnp.pad(-jnp.log(-jnp.expm1(cuts[:-1] - cuts[1:])), 1)[jnp.asarray(y).astype(jnp.int32)]
        return low * softpluses(below - z)[0] + high * softpluses(z - above)[0] + gaps

    def _averaged(self, z: Array, function: Callable[[Array], Array]) -> Array:
        """The expectation of a function of the outcomes."""

        def term(level: Array) -> Array:
            y = jnp.full_like(z, level)
            return jnp.exp(-self(z, y)) * function(y)

        return jax.vmap(term)(jnp.arange(self.levels)).sum(0)

    def information(self, z: Array, y: Array) -> Array:
        return self._averaged(z, lambda y: self.derivative(z, y, 2))

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        def term(y: Array) -> Array:
            return self.derivative(z, y, 3) - 2 * self.derivative(z, y) * self.derivative(z, y, 2)

        return self._averaged(z, term)

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return self.derivative(z, y, 2)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y >= 0) & (y < self.levels) & (y == y.round())

    def mean(self, z: Array) -> Array:
        return sigmoid(jnp.asarray(z)[..., None] - self.thresholds).sum(-1)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        latent = z + jax.random.logistic(key, z.shape, z.dtype)
        return jnp.sum(latent[..., None] > self.thresholds, axis=-1, dtype=z.dtype)

    def _outcome_moments(self, z: Array) -> tuple[Array, Array]:
        return self.mean(z), self._averaged(z, lambda y: (y - self.mean(z)) ** 2)

    def _at_an_end(self, y: Array) -> Array:
        return y == y  # a middle level is flat too, once its thresholds have run apart

    def _saturated(self, z: Array, y: Array) -> Array:
        return flat_beside_zero(self, z, y)

    def _beside_an_intercept(self) -> Loss:
        return replace(self, _centred=True)

    def _free(self) -> Float[np.ndarray, "cuts cuts"]:
        """The projection on the changes in the thresholds that a fit may make."""
        return np.eye(self.levels - 1) - self._centred / (self.levels - 1)

    def _stepped(self, z: Array, y: Array, weights: Array) -> "Ordinal":
        """After a Newton step on the loss, cut short so that the thresholds keep their order."""
        levels, cuts = jnp.arange(self.levels, dtype=z.dtype), self.thresholds
        unseen = _UNSEEN * (weights @ (y[:, None] == levels) == 0)
        z = jnp.append(z, jnp.full_like(levels, jnp.nan_to_num(mean_over(weights, z))))
        y = jnp.append(y, levels)
        (below, above), members = self._around(y), jnp.append(weights, unseen) * (y == levels[:, None])

        up, down = sigmoid(below - z), sigmoid(z - above)
        found = jnp.stack([up, down, up * (1 - up), down * (1 - down), jnp.ones_like(z)])
        up, down, rises, falls, counts = found @ members.T
        push = counts[1:-1] / jnp.expm1(jnp.diff(cuts))
        differences = np.diff(np.eye(len(cuts), dtype=z.dtype), axis=0)
        gradient = up[1:] - down[:-1] - push @ differences
        hessian = (
            jnp.diag(rises[1:] + falls[:-1])
            + differences.T * (push * (1 + push / counts[1:-1])) @ differences
        )
        free = self._free().astype(z.dtype)
        step = -free @ sweep_inverse(free @ hessian @ free) @ free @ gradient
        excess = jnp.append(jnp.abs(step), ratio(-2 * jnp.diff(step), jnp.diff(cuts)))
        return replace(self, _odds=tuple(jnp.exp(free @ (cuts + step / jnp.max(excess, initial=1)))))

    def refit(self, z: Array, y: Array, weights: Array, freedom: Array) -> Loss:
        if not self.adaptive:
            return self
        return lax.fori_loop(0, _NEWTON_STEPS, lambda _, loss: loss._stepped(z, y, weights), self)

    def _refit_once(self, z: Array, y: Array, weights: Array, freedom: Array) -> Loss:
        return self._stepped(z, y, weights)

    def _own_information(self, z: Array, weights: Array) -> tuple[Array, Array] | None:
        if not self.adaptive:
            return None
        # The chance of a level is a difference of two of these, and each moves with its threshold less z.
        below = sigmoid(self.thresholds[:, None] - z)
        differences = np.diff(np.eye(self.levels + 1, dtype=z.dtype), axis=0)[:, 1:-1]
        slopes, chances = below * (1 - below), jnp.diff(below, axis=0, prepend=0, append=1)
        scaled, free = ratio(weights, chances), self._free().astype(z.dtype)
        cross = -slopes * (differences.T @ (scaled * (differences @ slopes)))
        own = jnp.einsum("la,lb,ln,an,bn->ab", differences, differences, scaled, slopes, slopes)
        return free @ cross, free @ own @ free
