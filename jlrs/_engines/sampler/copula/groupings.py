"""Variables of unordered levels: each level's effect on z, and its chance."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float, Int

from jlrs._engines.sampler.copula.loadings import Loadings
from jlrs._engines.sampler.copula.model import Codes, Grid, Grouping, Parents, PerRow, Scores
from jlrs._engines.sampler.copula.rows import Precisions

_MOST_CHANCES = 50_000  # of one grouping, which each draw keeps
_PLAIN = 1.0  # the log evidence that a parent needs
_CONCENTRATIONS = 4.0 ** np.arange(-3, 6)  # equally likely


def _counts(
    codes: Codes, sizes: Sequence[int], c: int, parents: Sequence[int]
) -> Int[np.ndarray, "parents levels"]:
    """Of the rows that have them all."""
    at = [*parents, c]
    shape, known = [sizes[each] for each in at], codes[np.all(codes[:, at] >= 0, axis=1)]
    return np.bincount(np.ravel_multi_index(known.T[at], shape), minlength=np.prod(shape)).reshape(
        -1, sizes[c]
    )


def _evidence(
    counts: np.ndarray,
) -> tuple[Float[np.ndarray, " concentrations"], Float[np.ndarray, " levels"]]:
    """For chances that are Dirichlet about the overall ones, against their being the same; and those chances."""
    shares, gammaln = (counts.sum(0) + 0.5) / (counts.sum() + counts.shape[1] / 2), scipy.special.gammaln
    at, strength = np.nonzero(counts), _CONCENTRATIONS[:, None]
    cells = gammaln(strength * shares[at[1]] + counts[at]) - gammaln(strength * shares[at[1]])
    totals = gammaln(strength + counts.sum(1)) - gammaln(strength)
    return cells.sum(1) - totals.sum(1) - counts.sum(0) @ np.log(shares), shares


def parents_of(codes: Codes, sizes: Sequence[int]) -> Parents:
    """The grouping that an earlier one best explains comes next, with each earlier one that adds to that."""

    def gain(c: int, parents: tuple[int, ...], other: int) -> float:
        if np.prod([sizes[each] for each in (c, other, *parents)]) > _MOST_CHANCES:
            return 0
        known = codes[codes[:, other] >= 0]
        before = _evidence(_counts(known, sizes, c, parents))[0].max() if parents else 0
        return _evidence(_counts(known, sizes, c, (*parents, other)))[0].max() - before

    found: dict[int, tuple[int, ...]] = {}
    best, left = np.zeros(len(sizes)), np.argsort(sizes, stable=True)[::-1].tolist()
    while left:
        left.remove(c := max(left, key=best.__getitem__))
        parents: tuple[int, ...] = ()
        while gains := {
            other: own
            for other in found
            if other not in parents and (own := gain(c, parents, other)) > _PLAIN
        }:
            parents = (*parents, max(gains, key=gains.__getitem__))
        found[c] = tuple(sorted(parents, reverse=True))
        best[left] = np.maximum(best[left], [gain(other, (), c) for other in left])
    return [found[c] for c in range(len(sizes))]


def chances(
    codes: Codes, sizes: Sequence[int], c: int, parents: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """With parents they are shrunk to the overall shares, which are estimated and not drawn."""
    shapes = (counts := _counts(codes, sizes, c, parents)) + 0.5
    if parents:
        evidence, shares = _evidence(counts)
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
