"""New loadings and their prior, given the scores. The same moves serve the rows and each grouping's effects."""

import dataclasses
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from jlrs._engines.sampler.copula.model import Grid, PerRow, PerVariable, Scores
from jlrs._linalg.blocks import from_triangles, outer_triangles

Loadings: TypeAlias = Float[np.ndarray, "variables rank"]

_WIDEST = 1e4  # of a prior variance, over the noise's; that of a variable which others determine has no end
_TAILS = 1.5  # the shape of the gamma distribution of the variables' weights


@dataclasses.dataclass
class Horseshoe:
    """The variances of some normal scales, which make each a Cauchy of a common scale that is a Cauchy too."""

    spreads: Float[np.ndarray, " scales"]
    common: float = 1.0

    def update(self, scales: np.ndarray, rng: np.random.Generator) -> None:
        self.spreads = np.clip(
            (scales**2 + self.common) / rng.chisquare(2, len(scales)), 1 / _WIDEST**2, _WIDEST
        )
        above = (self.common + 1) / rng.chisquare(2)
        self.common = rng.chisquare(len(scales) + 1) / (np.sum(1 / self.spreads) + 1 / above)

    def stretches(
        self, scales: np.ndarray, squares: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """By how much each scale grows, as `count` standard normals with this sum of squares shrink."""
        stretch = squares / rng.chisquare(max(count - 1, 1), len(scales))
        rise = scales**2 / self.spreads * (stretch - 1) / 2 - (count == 1) * np.log(stretch) / 2
        return np.where(rng.exponential(size=len(scales)) > rise, stretch**0.5, 1)


def normal_draws(
    precisions: np.ndarray, pulls: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The means of normals that have these natural parameters, and a draw of the error about each."""
    shakes = np.linalg.cholesky(precisions) @ rng.standard_normal((*pulls.shape, 1))
    both = np.linalg.solve(precisions, np.concatenate([pulls[..., None], shakes], -1))
    return both[..., 0], both[..., 1]


@dataclasses.dataclass
class Components:
    """Loadings that are normal, with a variance of `scales**2 / weights` by component and by variable."""

    loadings: Loadings
    scales: Float[np.ndarray, " rank"]
    weights: PerVariable
    prior: Horseshoe

    @classmethod
    def of(cls, z: Grid, rank: int, rng: np.random.Generator) -> "Components":
        """A start, along the leading directions of z."""
        basis = rng.standard_normal((z.shape[1], rank))
        for _ in range(4):
            basis = np.linalg.qr(z.T @ (z @ basis))[0]
        scales = np.sqrt(np.mean((z @ basis) ** 2, axis=0) / max(z.shape[1], 1)) + 0.01
        return cls(basis * scales * z.shape[1] ** 0.5, scales, np.ones(z.shape[1]), Horseshoe(np.ones(rank)))

    def reshape(self, scores: Scores, row_weights: PerRow, rng: np.random.Generator) -> Scores:
        """Stretches and shears that leave `scores @ loadings.T` as it is. Given each other, both hardly move."""
        rank = len(self.scales)
        gram = (scores.T * row_weights) @ scores
        stretch = self.prior.stretches(self.scales, np.diag(gram), len(scores), rng)
        self.scales, self.loadings, gram = (
            self.scales * stretch,
            self.loadings * stretch,
            gram / np.outer(stretch, stretch),
        )
        a, b = np.split(rng.permutation(rank), [rank // 2])
        cross, shear = (self.loadings.T * self.weights) @ self.loadings, np.zeros((rank, rank))
        values, axes = np.linalg.eigh(cross[a][:, a])
        precisions = gram[b][:, b] + np.maximum(values, 0)[:, None, None] * np.diag(self.scales[b] ** -2.0)
        pulls = axes.T @ (cross[a][:, b] / self.scales[b] ** 2 - gram[a][:, b])
        shear[np.ix_(a, b)] = axes @ np.add(*normal_draws(precisions, pulls, rng))
        self.loadings = self.loadings - self.loadings @ shear
        return scores @ ((np.eye(rank) + shear.T) / stretch[:, None])

    def regress(
        self,
        scores: Scores,
        z: Grid,
        weights: Grid,
        rescaling: tuple[PerVariable, PerVariable] | None,
        rng: np.random.Generator,
    ) -> tuple[PerVariable, PerVariable]:
        """Draw the loadings, with a factor and an intercept such that `factor * z - intercept` has a noise of 1.

        `rescaling` has the count and the sum of squares of whatever else the factor multiplies; with None it is 1.
        """
        features, (count, rank) = np.pad(scores, ((0, 0), (0, 1)), constant_values=1), self.loadings.shape
        grams, pulls = from_triangles(weights.T @ outer_triangles(features)), (weights * z).T @ features
        prior = np.pad(self.weights[:, None] / self.scales**2, ((0, 0), (0, 1)))
        means, errors = normal_draws(grams + prior[:, None] * np.eye(rank + 1), pulls, rng)
        factors = np.ones(count)
        if rescaling is not None:
            squares = np.einsum("ij,ij,ij->j", weights, z, z)
            squares = np.maximum(squares - np.sum(means * pulls, 1), 1e-12 * squares) + rescaling[1]
            factors = np.sqrt(rng.chisquare(rescaling[0]) / squares)
        drawn = factors[:, None] * means + errors
        units, intercepts = drawn[:, :-1] / self.scales, drawn[:, -1]

        # The scales, first given the loadings in their own units, and then given the loadings themselves.
        precision = np.einsum("ja,jab,jb->ab", units, grams[:, :-1, :-1], units) + np.diag(
            1 / self.prior.spreads
        )
        pull = np.sum(units * (factors[:, None] * pulls - grams[:, -1] * intercepts[:, None])[:, :-1], 0)
        scales = np.add(*normal_draws(precision, pull, rng))
        self.loadings = units * scales
        self.scales = np.abs(scales) * self.prior.stretches(scales, self.weights @ units**2, count, rng)
        squares = np.sum((self.loadings / self.scales) ** 2, 1)
        self.weights = np.maximum(
            rng.chisquare(2 * _TAILS + rank, count) / (2 * _TAILS + squares), 1 / _WIDEST
        )
        self.prior.update(self.scales, rng)
        return factors, intercepts
