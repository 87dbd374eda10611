"""What a table's chain holds fixed, and what it draws.

Each variable's z is in units of its own noise: `z = loadings @ scores + the effects of the row's levels + noise`.
Its margin's knots carry its location and its scale.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jlrs._engines.sampler.copula.margins import Margin

Grid: TypeAlias = Float[np.ndarray, "rows variables"]
Codes: TypeAlias = Int[np.ndarray, "rows groupings"]
Scores: TypeAlias = Float[np.ndarray, "rows rank"]
PerRow: TypeAlias = Float[np.ndarray, " rows"]
PerVariable: TypeAlias = Float[np.ndarray, " variables"]
Parents: TypeAlias = Sequence[Sequence[int]]  # the groupings that each one's chances depend on, last first
AllKnots: TypeAlias = Float[np.ndarray, "*draws variables knots"]  # padded to one length


class Cells(NamedTuple):
    """Some rows of a table."""

    seen: Grid  # 1 or 0
    starts: Int[np.ndarray, "rows variables"]  # the flat place of the knot where each cell's segment begins
    positions: Grid  # in that segment
    tied: Int[np.ndarray, " ties"]  # the flat places of the cells at atoms, whose positions are not known
    unbounded: Bool[np.ndarray, "2 ties"]  # whether each has no lower bound, and no upper one
    codes: Codes  # -1 for a gap
    patterns: Float[np.ndarray, "patterns variables"]  # the different rows of `seen`
    pattern_of: Int[np.ndarray, " rows"]

    @classmethod
    def of(cls, margins: Sequence[Margin], y: Grid, codes: Codes) -> "Cells":
        seen, width = ~np.isnan(y), knot_count(margins)
        segments, positions, tied = np.zeros(y.shape, int), np.zeros(y.shape), np.zeros(y.shape, bool)
        for j, (margin, at) in enumerate(zip(margins, seen.T, strict=True)):
            segments[at, j], positions[at, j] = margin.place(y[at, j])
            tied[:, j] = at & margin.atoms[segments[:, j]]
        ends = np.stack([segments == 0, segments == [len(margin.low) - 1 for margin in margins]])
        _, first, pattern_of = np.unique(np.packbits(seen, 1), True, True, axis=0)
        starts, ties = segments + width * np.arange(len(margins)), np.flatnonzero(tied)
        return cls(
            1.0 * seen, starts, positions, ties, ends[:, tied], codes, 1.0 * seen[first], pattern_of.ravel()
        )

    def z(self, knots: AllKnots, positions: Grid) -> Grid:
        """It is 0 in the gaps."""
        flat = knots.ravel()
        return (flat[self.starts] + positions * np.diff(flat)[self.starts]) * self.seen


def knot_count(margins: Sequence[Margin]) -> int:
    return max((len(margin.low) for margin in margins), default=1) + 1


class Grouping(NamedTuple):
    """A variable of unordered levels, the caller's groups, or the hidden classes, which are all gaps.

    The levels' effects on z, over `scales`, are a factor model with a noise of 1.
    """

    effects: Float[np.ndarray, "*draws levels variables"]
    scales: Float[np.ndarray, "*draws variables"]
    loadings: Float[np.ndarray, "*draws variables between"]
    chances: Float[np.ndarray, "*draws parents levels"]  # for each combination of its parents' levels


class Draw(NamedTuple):
    """All that the rows have in common: of one sweep, or stacked."""

    knots: AllKnots
    loadings: Float[np.ndarray, "*draws variables rank"]
    shape: Float[np.ndarray, "*draws"]  # of the gamma distribution of the rows' weights
    groupings: tuple[Grouping, ...]


@dataclasses.dataclass
class Rows:
    """What is drawn for each row. A sweep changes it in place."""

    positions: Grid
    codes: Codes
    scores: Scores
    weights: PerRow  # the precision of its scores and of its noise, which makes z a Student's t


def shifts(draw: Draw, codes: Codes) -> Grid | float:
    """The sum of the effects of each row's levels."""
    return sum((each.effects[own] for each, own in zip(draw.groupings, codes.T, strict=True)), 0.0)
