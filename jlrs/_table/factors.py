"""The common factors of a table: a factor analysis of the correlations of z, under each draw and on average."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from jaxtyping import Array, Float, Int

from jlrs._engines.sampler.copula import rows
from jlrs._engines.sampler.copula.model import Cells, Scores
from jlrs._engines.sampler.copula.posterior import Posterior
from jlrs._engines.sampler.copula.sample import Moments, leading_root
from jlrs._jax.host import in_numpy
from jlrs._model.mixing import DRIFTING, effective_size, share_between_batches
from jlrs._table import rotation as rotations
from jlrs._table.rotation import Loadings

Root: TypeAlias = Float[np.ndarray, "*draws variables components"]

_LEAST_NOISE = 0.005  # of a variable's variance
_STEPS, _SETTLED = 500, 1e-4
_MOST_COLUMNS = 1500  # of the draws' roots that a wide table's mean correlations are taken from


def _noise_of(loadings: Loadings) -> Float[np.ndarray, "*draws variables"]:
    """The share of each variable's variance that the factors leave."""
    return np.maximum(1 - np.sum(loadings**2, axis=-1), _LEAST_NOISE)


def _times(root: Root, vectors: Loadings) -> Loadings:
    """The product with the correlation matrix."""
    return root @ (root.mT @ vectors) + (1 - np.sum(root**2, axis=-1, keepdims=True)) * vectors


def _weights(loadings: Loadings, noise: np.ndarray) -> Loadings:
    """Of the scores' regression on the variables."""
    scaled = loadings / noise[..., None]
    return scaled @ np.linalg.inv(np.eye(loadings.shape[-1]) + loadings.mT @ scaled)


def _analysed(root: Root, loadings: Loadings) -> Loadings:
    """The likeliest loadings near these, by Liu, Rubin and Wu's steps, which also fit the scores' covariance."""
    for _ in range(_STEPS):
        cross = _times(root, weights := _weights(loadings, _noise_of(loadings)))
        values, axes = np.linalg.eigh(np.eye(loadings.shape[-1]) + weights.mT @ (cross - loadings))
        loadings, last = cross @ (axes * values[..., None, :] ** -0.5) @ axes.mT, loadings
        if np.abs(loadings - last).max(initial=0) < _SETTLED:
            break
    return loadings


def _proven(roots: Root, rows: float, most: int) -> Loadings:
    """Factors are added while the next stands out from what so many rows would show by chance."""
    (count, p, width), k = roots.shape, 0
    some = roots[:: 1 if p < _MOST_COLUMNS else -(-count * width // _MOST_COLUMNS)]
    root, loadings = leading_root(np.hstack([*some]) / len(some) ** 0.5, 2 * width), np.zeros((p, 0))
    # Beyond Ledermann's bound the correlations do not determine the loadings.
    while k < min(most, p - 1, root.shape[1]) and (k == 0 or (p - k - 1) ** 2 >= p + k + 1):
        basis = np.linalg.qr(root / (deviations := _noise_of(loadings)[:, None] ** 0.5))[0] / deviations
        values, axes = np.linalg.eigh(basis.T @ _times(root, basis))
        direction = basis @ axes[:, -k - 1, None]
        # Coarse values say less than their number would, which shows in the draws.
        shown = 2 / (
            np.var(np.sum(direction * _times(roots, direction), axis=(1, 2))) / values[-k - 1] ** 2 + 1e-300
        )
        if values[-k - 1] < (1 + ((p - k) / min(rows, shown)) ** 0.5) ** 2:
            break
        k += 1
        loadings = _analysed(root, basis * deviations**2 @ axes[:, -k:] * (values[-k:] - 1) ** 0.5)
    return loadings


class Factors(NamedTuple):
    """A line of loadings for each variable that has a z, and for each unordered level."""

    names: Sequence[Hashable]
    loadings: Loadings
    draws: Float[np.ndarray, "draws lines rank"]
    places: Int[np.ndarray, " variables"]  # the lines of the variables
    pivots: Int[np.ndarray, " pivots"]  # those that decide a rotation
    units: Float[np.ndarray, " variables"]  # what divides each one's loadings into correlations

    @classmethod
    def of(
        cls, names: Sequence[Hashable], places: np.ndarray, moments: Moments, rows: float, most: int
    ) -> "Factors":
        """`rows` is how many have both of a typical pair of variables."""
        own, others = _proven(moments.root, rows, most), np.setdiff1d(np.arange(len(names)), places)
        # Each starts with other lengths, which stay where the correlations do not fix them, as for a mere pair.
        lengths = np.random.default_rng(0).uniform(0.1, 1, (*moments.root.shape[:2], 1)) ** 0.5
        drawn = _analysed(moments.root, own * lengths / (np.linalg.norm(own, axis=1, keepdims=True) + 0.01))
        loadings, draws = (
            np.zeros((len(names), own.shape[1])),
            np.zeros((len(drawn), len(names), own.shape[1])),
        )
        loadings[places], loadings[others] = own, moments.levels.mean(0) @ _weights(own, _noise_of(own))
        draws[:, places], draws[:, others] = drawn, moments.levels @ _weights(drawn, _noise_of(drawn))
        return cls(names, loadings, draws, places, places, np.ones(len(places)))

    def turned(self, rotation: str | None) -> "Factors":
        """Each draw is turned by its own rotation, so that the errors include that of the rotation."""
        if not self.loadings.shape[1]:
            return self
        turn, turns = rotations.turns(self.loadings[self.pivots], self.draws[:, self.pivots], rotation)
        return self._replace(loadings=self.loadings @ turn, draws=self.draws @ turns)

    @in_numpy
    def stderr(self) -> Loadings:
        """With an allowance for the Monte Carlo error. It is infinite where the draws only drift."""
        shares = share_between_batches(cast(Array, self.draws.reshape(len(self.draws), -1)))
        allowance = np.where(shares > DRIFTING, np.inf, 1 + 2 / effective_size(shares)).reshape(
            self.loadings.shape
        )
        return np.sqrt(np.mean((self.draws - self.loadings) ** 2, axis=0) * allowance)

    def noise(self) -> Float[np.ndarray, " variables"]:
        return _noise_of(self.loadings[self.places] / self.units[:, None])

    @in_numpy
    def scores(self, posterior: Posterior, cells: Cells) -> tuple[Scores, Scores]:
        """Their means and their standard errors, from the variables that each row has."""
        members, numbers = posterior.averaged(), rows.RowNumbers(np.random.default_rng(0), shared=True)
        mean, square = np.zeros((2, self.loadings.shape[1], len(cells.seen)))
        for member, visit in zip(members, posterior.visits(cells, members, 1, numbers), strict=True):
            loadings = self.draws[member, self.places] / self.units[:, None]
            z = cells.z(visit.draw.knots, visit.rows.positions) - posterior.centres[member] * cells.seen
            scales = _noise_of(loadings)[:, None] ** -0.5
            precision = rows.of_rows(cells, visit.draw._replace(loadings=loadings * scales))
            pulls = z / posterior.deviations[member] @ (loadings * scales**2)
            found = precision.colour(precision.whiten(pulls)).T
            mean += found / len(members)
            square += (found**2 + np.sum(precision.inverse**2, axis=0)) / len(members)
        return mean.T, np.sqrt(square - mean**2).T
