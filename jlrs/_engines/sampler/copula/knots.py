"""New knots for every margin, given the means of z. Each cell keeps its position in its segment.

The coordinates are a central knot and the logarithms of the segments' widths. From range to range, the logarithm
of a margin's slope is a random walk with a drift: a normal margin has neither, and a lognormal one only a drift.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import Float

from jlrs._engines.sampler.copula.margins import Margin
from jlrs._engines.sampler.copula.model import AllKnots, Cells, Grid, PerVariable, knot_count

Points: TypeAlias = Float[np.ndarray, "variables knots"]
Maps: TypeAlias = Float[np.ndarray, "variables knots knots"]

_ROUGHNESS, _DRIFT = (
    0.05,
    0.5,
)  # the least likely size of the walk's steps, and the drift's, for each normal score
_STEPS = np.array([1, 1, 0.5, 0.15])  # shares of a Newton step


def _times(maps: Maps, points: Points) -> Points:
    return (maps @ points[..., None])[..., 0]


class Layout(NamedTuple):
    counts: Points  # of each segment's cells, after a 0 for the central knot; 0 if its width means nothing
    sums: Maps  # from the central knot and the widths to the knots
    differences: Maps  # from the coordinates to the walk's steps, each over its standard deviation
    even: Points  # what those are for a linear margin
    drifts: Points  # and what a drift of 1 adds
    first: AllKnots  # normal scores
    freedom: PerVariable  # of its scale

    @classmethod
    def of(cls, margins: Sequence[Margin], cells: Cells) -> "Layout":
        shape = (len(margins), width := knot_count(margins))
        counts = np.roll(
            np.bincount(cells.starts.ravel(), cells.seen.ravel(), np.prod(shape)).reshape(shape), 1, 1
        )
        shares = (np.cumsum(counts, 1) + 0.5) / (counts.sum(1, keepdims=True) + 1)
        first = scipy.special.ndtri(shares) + np.cumsum(counts == 0, 1) - 1
        centres, places = np.abs(shares - 0.5).argmin(1)[:, None, None], np.arange(width)
        sums = 1.0 * (places <= places[:, None]) - (places <= centres) + (places == 0)
        freedom = cells.seen.sum(axis=0)
        differences, even, drifts = np.zeros((*shape, width)), np.zeros(shape), np.zeros(shape)
        for j, margin in enumerate(margins):
            ranges = np.flatnonzero(~margin.atoms)
            counts[j, [1, len(margin.low)]] *= ~margin.atoms[[0, -1]]
            # One degree of freedom less makes the location's prior flat in the values' own units.
            lost = counts[j, ranges + 1] / freedom[j]
            counts[j, ranges + 1], freedom[j] = counts[j, ranges + 1] - lost, freedom[j] - lost.sum()
            roots = np.diff(first[j, ranges] / 2 + first[j, ranges + 1] / 2) ** 0.5
            links = np.arange(len(roots))
            differences[j, links, ranges[1:] + 1], differences[j, links, ranges[:-1] + 1] = (
                1 / roots,
                -1 / roots,
            )
            even[j, links], drifts[j, links] = (
                np.diff(np.log((margin.high - margin.low)[ranges])) / roots,
                roots,
            )
        return cls(counts, sums, differences, even, drifts, first, freedom)


def _quadratic(
    cells: Cells, positions: Grid, means: Grid, weights: Grid, shape: tuple[int, ...]
) -> tuple[Maps, Points]:
    """A and b, where the cells' energy is `knots @ A @ knots / 2 - b @ knots`."""
    upper, pull = weights * positions, weights * means
    total, linear, square, both, high = (
        np.bincount(cells.starts.ravel(), each.ravel(), np.prod(shape)).reshape(shape)
        for each in (weights, upper, upper * positions, pull, pull * positions)
    )
    A, at = np.zeros((*shape, shape[1])), np.arange(shape[1])
    A[:, at, at] = total - 2 * linear + square + np.roll(square, 1, 1)
    A[:, at[:-1], at[1:]] = A[:, at[1:], at[:-1]] = (linear - square)[:, :-1]
    return A, both - high + np.roll(high, 1, 1)


def update(
    layout: Layout,
    cells: Cells,
    knots: AllKnots,
    roughness: PerVariable,
    given: tuple[Grid, Grid, Grid],
    searching: bool,
    rng: np.random.Generator,
) -> tuple[AllKnots, PerVariable]:
    """By a Metropolis-Newton step for each variable. `given` are the cells' positions, means and precisions."""
    A, b = _quadratic(cells, *given, knots.shape)
    A, b, central = (
        layout.sums.mT @ A @ layout.sums,
        _times(layout.sums.mT, b),
        np.arange(knots.shape[1]) == 0,
    )
    widths = np.diff(knots, prepend=knots[:, :1] - 1)
    x = np.where(central, knots[:, :1] - _times(layout.sums, widths * ~central)[:, :1], np.log(widths))

    steps, links = _times(layout.differences, x) - layout.even, layout.drifts
    precision = np.sum(links**2, 1) / roughness + _DRIFT**-2
    drift = np.sum(links * steps, 1) / roughness / precision + rng.normal(0, precision**-0.5)
    squares = np.sum((steps - drift[:, None] * links) ** 2, 1)
    roughness = (_ROUGHNESS**2 + squares) / rng.chisquare(1 + np.sum(links > 0, 1))
    walk = layout.differences / roughness[:, None, None] ** 0.5
    expected = (layout.even + drift[:, None] * links) / roughness[:, None] ** 0.5
    live = central | (layout.counts > 0)
    fixed = walk.mT @ walk + np.eye(len(central)) * np.maximum(layout.counts, 1e-3 + ~central)[:, None]

    def at(x: Points) -> tuple[PerVariable, Points, Maps, Points]:
        """The energy, the whitened gradient, the root of the metric, and the knots."""
        slopes = np.exp(x * ~central)
        v, steps = np.where(central, x, slopes), _times(walk, x) - expected
        pull, slopes = _times(A, v) - b, slopes * live
        metric = slopes[:, None] * A * slopes[..., None] + fixed
        root = np.linalg.cholesky(metric * (1 + 1e-12 * np.eye(len(central))))
        gradient = slopes * pull - layout.counts + _times(walk.mT, steps)
        energy = np.sum(v * (pull - b) / 2 - layout.counts * x + steps**2 / 2, 1)
        return energy, np.linalg.solve(root, gradient[..., None])[..., 0], root, _times(layout.sums, v)

    step, (energy, gradient, root, _) = rng.choice(_STEPS, (len(x), 1)), at(x)
    normals, spread = rng.standard_normal(x.shape) * live, np.sqrt(step * (2 - step))
    change = np.linalg.solve(root.mT, (spread * normals - step * gradient)[..., None])[..., 0]
    sane = np.abs(change * ~central).max(1, initial=0) < 5
    there, gradient, other, proposed = at(x + change * sane[:, None])
    back = (step * gradient - _times(other.mT, change)) / spread
    volume = np.log(np.diagonal(other, 0, 1, 2) / np.diagonal(root, 0, 1, 2)).sum(1)
    gain = energy - there + volume + np.sum(normals**2 - back**2, 1) / 2
    accepted = sane & ((rng.exponential(size=len(x)) > -gain) | (searching & (there < energy)))
    return np.where(accepted[:, None], proposed, knots), roughness
