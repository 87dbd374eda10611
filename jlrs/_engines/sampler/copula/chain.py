"""A table's chain: its start, and one sweep."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from jaxtyping import Array, Int

from jlrs._engines.sampler import factors
from jlrs._engines.sampler.copula import groupings, knots, rows
from jlrs._engines.sampler.copula.loadings import Components, Horseshoe
from jlrs._engines.sampler.copula.margins import Margin
from jlrs._engines.sampler.copula.model import Cells, Draw, Grid, Grouping, Rows, shifts
from jlrs._engines.sampler.variates import HostVariates

_LEVELS_A_COMPONENT = 4
_CLUSTERING_STEPS = 5
_LEAST_NOISE = 0.005  # of a variable's spread. With none, its scale would grow without end


def _clusters(z: Grid, seen: Grid, count: int, rng: np.random.Generator) -> Int[np.ndarray, " rows"]:
    """By k-means, as a start for hidden classes."""
    centres = z[rng.choice(len(z), count)]
    for _ in range(_CLUSTERING_STEPS):
        members = np.eye(count)[codes := np.argmin(seen @ centres.T**2 - 2 * z @ centres.T, axis=1)]
        centres = members.T @ z / (members.T @ seen + 0.1)
    return codes


class Chain:
    """Its methods run on the host, and change it in place."""

    def __init__(
        self,
        margins: Sequence[Margin],
        cells: Cells,
        sizes: Sequence[int],
        rank: int,
        rng: np.random.Generator,
    ) -> None:
        self.cells, self.sizes, self.rng, self.layout = cells, sizes, rng, knots.Layout.of(margins, cells)
        (n, p), self.parents = cells.seen.shape, groupings.parents_of(cells.codes, sizes)
        self.counts, self.roughness = cells.seen.sum(1), np.ones(p)
        self.evidence = factors.evidence(self.counts)
        z, codes = cells.z(self.layout.first, cells.positions), cells.codes.copy()
        self.components, self.between, found = Components.of(z, rank, rng), [], []
        for own, size in zip(codes.T, sizes, strict=True):
            if np.all(own < 0):
                own[:] = _clusters(z, cells.seen, size, rng)
            sums, counts = np.zeros((2, size + 1, p))
            np.add.at(sums, own, z)
            np.add.at(counts, own, cells.seen)
            effects = (sums / (counts + 1))[:-1]
            between = Components.of(effects, min(rank, size // _LEVELS_A_COMPONENT), rng)
            self.between.append((between, Horseshoe(np.ones(p))))
            found.append(Grouping(effects / len(sizes), np.ones(p), between.loadings, np.ones((1, size))))
            own[own < 0] = rng.choice(own[own >= 0], np.sum(own < 0))
        self.rows = Rows(cells.positions.copy(), codes, np.zeros((n, rank)), np.ones(n))
        self.draw = Draw(self.layout.first, self.components.loadings, factors.SHAPES[-1], tuple(found))

    def _update_rows(self) -> Grid:
        """It gives what the effects leave of z."""
        cells, own, numbers = self.cells, self.rows, rows.RowNumbers(self.rng)
        found = [
            each._replace(chances=groupings.chances(own.codes, self.sizes, c, parent, self.rng))
            for c, (each, parent) in enumerate(zip(self.draw.groupings, self.parents, strict=True))
        ]
        draw = self.draw._replace(groupings=tuple(found))
        residuals = rows.update_levels(
            cells, draw, self.parents, own, precision := rows.of_rows(cells, draw), numbers
        )[0]
        whitened, distances = rows.explain(residuals, draw, precision)
        drawn = factors.draw(self.counts, cast(Array, distances), self.evidence, HostVariates(self.rng))
        own.weights, shape = map(np.asarray, drawn)
        rows.update_scores(own, whitened, precision, numbers)
        self.draw = draw._replace(shape=shape)
        return residuals

    def _update_grouping(self, c: int, rest: Grid, weights: Grid) -> Grid:
        """`rest` is z less the effects, before and after."""
        (between, prior), old, own, rng = self.between[c], self.draw.groupings[c], self.rows, self.rng
        rest, codes = rest + old.effects[own.codes[:, c]], own.codes[:, c]
        given = rest - own.scores @ self.draw.loadings.T, weights, own.scores, own.weights
        effects, scores, own.scores = groupings.draw_effects(old, codes, given, self.draw.loadings, rng)
        scores = between.reshape(scores, np.ones(len(scores)), rng)
        centres = (
            between.regress(scores, effects / old.scales, np.ones_like(effects), None, rng)[1] * old.scales
        )
        # The scales move with their loadings' products, and so leave the effects as they are.
        units = (effects - centres) / old.scales - scores @ between.loadings.T
        squares = np.sum(units**2, 0) + between.weights * np.sum((between.loadings / between.scales) ** 2, 1)
        stretch = prior.stretches(old.scales, squares, len(effects) + len(between.scales), rng)
        between.loadings = between.loadings / stretch[:, None]
        prior.update(scales := old.scales * stretch, rng)
        new = Grouping(effects - centres, scales, between.loadings, old.chances)
        found = tuple(new if each is old else each for each in self.draw.groupings)
        self.draw = self.draw._replace(knots=self.draw.knots - centres[:, None], groupings=found)
        return rest - effects[codes]

    def sweep(self, searching: bool) -> None:
        cells, own, rng, rest = self.cells, self.rows, self.rng, self._update_rows()
        weights, freedom = cells.seen * own.weights[:, None], self.layout.freedom
        squares = _LEAST_NOISE**2 * np.sum(cells.z(self.draw.knots, own.positions) ** 2, axis=0)
        for c, (_, prior) in enumerate(self.between):
            rest = self._update_grouping(c, rest, weights)
            freedom, squares = freedom + 1, squares + self.draw.groupings[c].scales ** 2 / prior.spreads

        total = own.weights.sum()
        centre = rng.normal(own.weights @ own.scores / total, total**-0.5)
        own.scores = self.components.reshape(own.scores - centre, own.weights, rng)
        by, intercepts = self.components.regress(own.scores, rest, weights, (freedom, squares), rng)
        found = tuple(
            each._replace(effects=each.effects * by, scales=each.scales * by) for each in self.draw.groupings
        )
        draw = Draw(
            self.draw.knots * by[:, None] - intercepts[:, None],
            self.components.loadings,
            self.draw.shape,
            found,
        )

        means = own.scores @ draw.loadings.T + shifts(draw, own.codes)
        rows.update_ties(cells, draw, own, means, rows.RowNumbers(rng))
        moved, self.roughness = knots.update(
            self.layout, cells, draw.knots, self.roughness, (own.positions, means, weights), searching, rng
        )
        self.draw = draw._replace(knots=moved)
