"""Variables of unordered levels: each level's effect on z, and its chance."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float, Int

from jlrs._engines.sampler.copula.loadings import Loadings
from jlrs._engines.sampler.copula.model import Codes, Grid, Grouping, PerRow, Scores
from jlrs._engines.sampler.copula.rows import Precisions

_MOST_PAIRS = 50_000  # of a parent's level and a child's, whose chances each draw keeps
_CONCENTRATIONS = 4.0 ** np.arange(-3, 6)  # equally likely


def _counts(
    parent: np.ndarray, child: np.ndarray, shape: tuple[int, int]
) -> Int[np.ndarray, "parents levels"]:
    both = (parent >= 0) & (child >= 0)
    return np.bincount((parent * shape[1] + child)[both], minlength=shape[0] * shape[1]).reshape(shape)


def _evidence(
    counts: np.ndarray,
) -> tuple[Float[np.ndarray, " concentrations"], Float[np.ndarray, " levels"]]:
    """For chances that are Dirichlet about the overall ones, against their being the same; and those chances."""
    shares, gammaln = (counts.sum(0) + 0.5) / (counts.sum() + counts.shape[1] / 2), scipy.special.gammaln
    at, strength = np.nonzero(counts), _CONCENTRATIONS[:, None]
    cells = gammaln(strength * shares[at[1]] + counts[at]) - gammaln(strength * shares[at[1]])
    totals = gammaln(strength + counts.sum(1)) - gammaln(strength)
    return cells.sum(1) - totals.sum(1) - counts.sum(0) @ np.log(shares), shares


def parents_of(codes: Codes, sizes: Sequence[int]) -> tuple[int, ...]:
    """The tree that best explains the groupings by each other, as Chow and Liu's does. A root's parent is -1."""
    parents, gains, left = [-1] * len(sizes), np.zeros(len(sizes)), list(np.argsort(sizes, stable=True)[::-1])
    while left:
        left.remove(parent := max(left, key=gains.__getitem__))
        for child in (child for child in left if sizes[parent] * sizes[child] <= _MOST_PAIRS):
            counts = _counts(codes[:, parent], codes[:, child], (sizes[parent], sizes[child]))
            if (gain := _evidence(counts)[0].max()) > gains[child]:
                parents[child], gains[child] = int(parent), gain
    return tuple(parents)


def chances(codes: Codes, sizes: Sequence[int], c: int, parent: int, rng: np.random.Generator) -> np.ndarray:
    if parent < 0:
        shapes = np.bincount(codes[:, c], minlength=sizes[c])[None] + 0.5
    else:
        evidence, shares = _evidence(
            counts := _counts(codes[:, parent], codes[:, c], (sizes[parent], sizes[c]))
        )
        shapes = counts + _CONCENTRATIONS[np.argmax(evidence + rng.gumbel(size=len(evidence)))] * shares
    gammas = rng.standard_gamma(shapes) + 1e-12
    return gammas / gammas.sum(1, keepdims=True)


def draw_effects(
    grouping: Grouping,
    codes: Int[np.ndarray, " rows"],
    given: tuple[Grid, Grid, Scores, PerRow],
    loadings: Loadings,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "levels variables"], Float[np.ndarray, "levels between"], Scores]:
    """The effects, the levels' own scores, and the rows' new ones.

    `given` are z less all but these effects, the cells' precisions, and the rows' scores and weights.
    """
    (residuals, weights, scores, row_weights), scales, count = given, grouping.scales, len(grouping.effects)
    members = scipy.sparse.csc_array(
        (np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (count, len(codes))
    )
    totals, sums = members @ weights * scales**2, members @ (weights * residuals) * scales
    precision = Precisions.of(totals / (1 + totals), grouping.loadings)
    whitened = precision.whiten(sums / (1 + totals) @ grouping.loadings)
    between = precision.colour(whitened + rng.standard_normal(whitened.shape))
    expected = between @ grouping.loadings.T
    own = rng.normal((sums + expected) / (1 + totals), (1 + totals) ** -0.5)

    # A level's effect and the mean of its rows' scores can stand in for each other, so they also move together.
    relative = loadings / scales[:, None]
    values, axes = np.linalg.eigh(relative.T @ relative)
    curvatures = (members @ row_weights)[:, None] + np.maximum(values, 1e-12)
    pulls = ((own - expected) @ relative - members @ (scores * row_weights[:, None])) @ axes
    moves = rng.normal(pulls / curvatures, curvatures**-0.5) @ axes.T
    return (own - moves @ relative.T) * scales, between, scores + moves[codes]
