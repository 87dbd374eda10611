"""The likelihood of a table: a loss for each column, with its own parameters and noise."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.tracing import replace
from jlrs._jax.types import PerMeasurement
from jlrs._linalg.arithmetic import ratio
from jlrs.losses import Loss

T = TypeVar("T")
_BORROWED = (
    4  # residuals of the pooled variance that join each column's own, which could otherwise fall to zero
)
_LEAST_NOISE = 1e-6  # of a column's variance; sweeps crawl as the noise vanishes


class ByColumn(Loss):
    """For measurements of every cell, column after column, with a weight of 0 in the gaps.

    Neighbouring columns whose losses differ only in their numbers form a group, which is evaluated at once.
    """

    groups: tuple[Loss, ...]  # each stacked over its columns
    variances: Float[Array, " columns"]  # of the noise; 1 for a loss that has none
    sizes: tuple[int, ...] = eqx.field(static=True)
    name = "by column"
    likelihood = True

    def __init__(self, losses: Sequence[Loss]) -> None:
        runs = [list(run) for _, run in itertools.groupby(losses, jax.tree.structure)]
        self.groups = tuple(
            jax.tree.map(lambda *leaves: jax.device_put(np.array(leaves)), *run) for run in runs
        )
        self.sizes, self.variances = tuple(map(len, runs)), jax.device_put(np.ones(len(losses)))

    @property
    def concordance(self) -> float:  # type: ignore[override]
        return max(group.concordance or 0.0 for group in self.groups)

    @property
    def is_normal(self) -> bool:
        return all(group.concordance == 0 for group in self.groups)

    def of_column(self, column: int) -> Loss:
        """Its loss, before that is divided by its variance."""
        ends = np.cumsum(self.sizes)
        group = int(np.searchsorted(ends, column, side="right"))
        return jax.tree.map(lambda leaf: leaf[column - ends[group]], self.groups[group])

    def _by_group(self, function: Callable[..., T], *arrays: PerMeasurement) -> list[T]:
        """`function(loss, variance, *arrays)` for each column."""
        grids = [self.variances, *(array.reshape(len(self.variances), -1) for array in arrays)]
        return [
            jax.vmap(function)(group, *(grid[end - size : end] for grid in grids))
            for group, size, end in zip(self.groups, self.sizes, np.cumsum(self.sizes), strict=True)
        ]

    def _for_each(self, function: Callable[..., T], *arrays: PerMeasurement) -> T:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts).ravel(), *self._by_group(function, *arrays))

    def __call__(self, z: Array, y: Array) -> Array:
        return self._for_each(lambda loss, variance, z, y: loss(z, y) / variance, z, y)

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return self._for_each(lambda loss, variance, z, y: loss.safe_curvature(z, y) / variance, z, y)

    def _expected(self, z: Array, variance: Array, y: Array) -> tuple[Array, Array, Array]:
        def expected(loss: Loss, noise: Array, *arrays: Array) -> tuple[Array, Array, Array]:
            return jax.tree.map(lambda each: each / noise, loss._expected(*arrays))

        return self._for_each(expected, z, variance, y)

    def _normaliser(self, y: Array, weights: Array) -> Array:
        return self._for_each(
            lambda loss, variance, y, w: loss._normaliser(y, w) + jnp.log(variance) / 2, y, weights
        )

    def _saturated(self, z: Array, y: Array) -> Array:
        return jnp.zeros(z.shape, bool)  # every parameter has a prior

    def refit(self, z: Array, y: Array, weights: Array, freedom: Array) -> Loss:
        return self._refit_in_expectation(z, jnp.zeros_like(z), y, weights, freedom)

    def _refit_in_expectation(
        self, z: Array, variance: Array, y: Array, weights: Array, freedom: Array
    ) -> Loss:
        return self.with_parameters(z, variance, y, weights).with_noise(z, variance, y, weights)

    def with_parameters(self, z: Array, variance: Array, y: Array, weights: Array) -> "ByColumn":
        """With the losses' own refitted, for a normal z."""

        def refitted(loss: Loss, _: Array, z: Array, variance: Array, y: Array, weights: Array) -> Loss:
            adaptive = getattr(loss, "adaptive", True)
            return loss._refit_in_expectation(z, variance, y, weights, jnp.sum(weights)) if adaptive else loss

        return replace(self, groups=tuple(self._by_group(refitted, z, variance, y, weights)))

    def with_noise(self, z: Array, variance: Array, y: Array, weights: Array) -> "ByColumn":
        """With each variance refitted: the slopes' mean square over the mean curvature."""

        def sums(loss: Loss, _: Array, z: Array, variance: Array, y: Array, weights: Array) -> Array:
            if not loss.estimates_dispersion:
                return jnp.zeros(2, z.dtype)
            _, slopes, curvatures = loss._expected(z, variance, y)
            return jnp.stack([slopes**2 + curvatures**2 * variance, curvatures]) @ weights

        squares, counts = jnp.concatenate(self._by_group(sums, z, variance, y, weights)).T
        shrunk = (squares + _BORROWED * ratio(jnp.sum(squares), jnp.sum(counts))) / (counts + _BORROWED)
        return replace(self, variances=jnp.where(counts > 0, jnp.maximum(shrunk, _LEAST_NOISE), 1))
