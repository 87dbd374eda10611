"""A table's posterior, and what it says of any rows: fitted and new ones are treated alike."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jlrs._engines.sampler.copula import groupings, rows
from jlrs._engines.sampler.copula.margins import Margin
from jlrs._engines.sampler.copula.model import Cells, Codes, Draw, Grid, Parents, Rows, shifts
from jlrs._engines.sampler.copula.rows import Precisions, RowNumbers
from jlrs._jax.host import in_numpy

_SETTLING, _APART = 20, 4  # sweeps of the rows under the first draw, and under each later one that imputes
_AVERAGED, _PAIRS = 50, 4  # the draws that a mean is taken over, and the antithetic pairs of z under each


class Visit(NamedTuple):
    """Some rows under one draw, given where their ties lie and what their levels are."""

    draw: Draw
    rows: Rows
    means: Grid  # of z
    precision: Precisions
    chances: list[Float[np.ndarray, "gaps levels"]]

    def errors(self, numbers: RowNumbers) -> Grid:
        """A draw of z in the gaps, less its mean."""
        scores = self.precision.colour(numbers.normal(*self.rows.scores.shape))
        return (scores @ self.draw.loadings.T + numbers.normal(*self.means.shape)) / self.rows.weights[
            :, None
        ] ** 0.5


class Posterior(NamedTuple):
    """If the last grouping has codes beyond its levels, those are new groups."""

    margins: Sequence[Margin]
    parents: Parents
    draws: Draw
    centres: Float[np.ndarray, "draws variables"]  # the mean of z over the rows
    deviations: Float[np.ndarray, "draws variables"]  # and its standard deviation
    status: int
    sweeps: int

    def member(self, number: int) -> Draw:
        return jax.tree.map(lambda each: each[number], self.draws)

    def _with_new_groups(self, draw: Draw, codes: Codes) -> Draw:
        """Each has no effect yet, and the chances of an average group."""
        if not self.parents or (new := codes[:, -1].max() + 1 - len(draw.groupings[-1].effects)) <= 0:
            return draw
        *others, last = draw.groupings
        for c, (each, parents) in enumerate(zip(others, self.parents, strict=False)):
            if len(others) in parents:
                chances = np.pad(each.chances.reshape(len(last.effects), -1), ((0, new), (0, 0)), "mean")
                others[c] = each._replace(chances=chances.reshape(-1, len(each.effects)))
        last = last._replace(
            effects=np.pad(last.effects, ((0, new), (0, 0))),
            chances=np.pad(last.chances, ((0, 0), (0, new)), "mean"),
        )
        return draw._replace(groupings=(*others, last))

    def _update_new_groups(self, cells: Cells, draw: Draw, own: Rows, rng: np.random.Generator) -> None:
        last, known = draw.groupings[-1], self.draws.groupings[-1].effects.shape[1]
        at, new = own.codes[:, -1] >= known, last._replace(effects=last.effects[known:])
        means = own.scores @ draw.loadings.T + shifts(draw, own.codes)
        residuals = cells.z(draw.knots, own.positions) - means + last.effects[own.codes[:, -1]]
        given = residuals[at], cells.seen[at] * own.weights[at, None], own.scores[at], own.weights[at]
        last.effects[known:] = groupings.draw_effects(
            new, own.codes[at, -1] - known, given, draw.loadings, rng
        )[0]

    def visits(
        self, cells: Cells, members: Iterable[int], sweeps: int, numbers: RowNumbers
    ) -> Iterator[Visit]:
        """Under each of these draws in turn, after so many sweeps of what is not known of the rows."""
        n, known = len(cells.seen), [each.effects.shape[1] for each in self.draws.groupings]
        own = Rows(
            cells.positions.copy(),
            np.maximum(cells.codes, 0),
            np.zeros((n, self.draws.loadings.shape[2])),
            np.ones(n),
        )
        new, counts = np.any(cells.codes >= np.array(known, int)), cells.seen.sum(1)
        has_ties = any(margin.atoms.any() for margin in self.margins)  # whichever rows these are
        for place, member in enumerate(members):
            draw = self._with_new_groups(self.member(member), cells.codes)
            precision = rows.of_rows(cells, draw)
            for left in reversed(range(_SETTLING if new or not place else sweeps)):
                residuals, chances = rows.update_levels(cells, draw, self.parents, own, precision, numbers)
                if has_ties:
                    residuals, _ = rows.update_levels(
                        cells, draw, self.parents, own, precision, numbers, carry=True
                    )
                whitened, distances = rows.explain(residuals, draw, precision)
                own.weights = numbers.gamma(draw.shape + counts / 2) / (draw.shape + distances / 2)
                whitened = rows.update_ties_in_turn(
                    cells, draw, own, (residuals, whitened, precision), numbers
                )
                if not left:
                    means = precision.colour(whitened) @ draw.loadings.T + shifts(draw, own.codes)
                    yield Visit(draw, own, means, precision, chances)
                if new:
                    rows.update_scores(own, whitened, precision, numbers)
                    self._update_new_groups(cells, draw, own, numbers.rng)

    def averaged(self) -> range:
        """The draws that a mean is taken over."""
        return range(0, count := len(self.draws.shape), max(count // _AVERAGED, 1))

    @in_numpy
    def expected(self, y: Grid, codes: Codes, likeliest: Sequence[bool]) -> tuple[Grid, Codes]:
        """With each gap's mean, or its likeliest value if the variable is so marked; and the likeliest levels."""
        numbers, gaps = (
            RowNumbers(np.random.default_rng(0), shared=True),
            [np.flatnonzero(at) for at in np.isnan(y).T],
        )
        sums, chances, count = (
            [np.zeros(())] * len(gaps),
            [np.zeros(())] * codes.shape[1],
            2 * _PAIRS * len(self.averaged()),
        )
        for visit in self.visits(Cells.of(self.margins, y, codes), self.averaged(), 1, numbers):
            errors = np.array([visit.errors(numbers) for _ in range(_PAIRS)])
            for j, (margin, at) in enumerate(zip(self.margins, gaps, strict=True)):
                z = visit.means[at, j] + np.vstack([errors[:, at, j], -errors[:, at, j]])
                values = margin.values(z, visit.draw.knots[j])
                sums[j] = sums[j] + np.sum(
                    values[..., None] == margin.low if likeliest[j] else values / count, axis=0
                )
            chances = list(map(np.add, chances, visit.chances))
        y, codes = y.copy(), codes.copy()
        for j, (margin, at) in enumerate(zip(self.margins, gaps, strict=True)):
            y[at, j] = (
                margin.low[np.argmax(sums[j], 1)]
                if likeliest[j]
                else np.clip(sums[j], margin.least, margin.most)
            )
        for own, each in zip(codes.T, chances, strict=True):
            own[own < 0] = np.argmax(each, 1)
        return y, codes

    @in_numpy
    def imputations(
        self, y: Grid, codes: Codes, count: int, rng: np.random.Generator
    ) -> list[tuple[Grid, Codes]]:
        """Each under a draw of its own, spread along the chain. The values are not yet rounded."""
        numbers, found, kept = RowNumbers(rng), [], len(self.draws.shape)
        members = rng.permutation(((np.arange(count) + rng.random()) * kept / count).astype(int))
        for visit in self.visits(Cells.of(self.margins, y, codes), members, _APART, numbers):
            z, drawn = visit.means + visit.errors(numbers), y.copy()
            for j, (margin, at) in enumerate(zip(self.margins, np.isnan(y).T, strict=True)):
                drawn[at, j] = margin.values(z[at, j], visit.draw.knots[j])
            found.append((drawn, visit.rows.codes.copy()))
        return found
