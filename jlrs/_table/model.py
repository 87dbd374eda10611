"""A table's coded columns as the sampler's variables and groupings, and its answers as coded columns."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jlrs._engines.sampler.copula.margins import Margin, Vector
from jlrs._engines.sampler.copula.model import Cells, Codes, Grid, Scores
from jlrs._engines.sampler.copula.posterior import Posterior
from jlrs._engines.sampler.copula.sample import sample
from jlrs._table.columns import Coded, Column, Levels
from jlrs._table.factors import Factors
from jlrs._table.relations import Relations, carried_over, fixed_within

Groups = Int[np.ndarray, " rows"] | None  # from 0, and in new rows going on from the fitted ones

_FIRST_LIMIT, _LAST_LIMIT = 16, 64  # of the components; a sweep's cost grows with their square
_MOST_CLASSES, _ROWS_A_CLASS = 24, 16


def _have_margins(columns: Sequence[Column]) -> Bool[np.ndarray, " columns"]:
    return np.array([column.margin is not None for column in columns])


def margins_of(columns: Sequence[Column]) -> list[Margin]:
    return [column.margin for column in columns if column.margin is not None]


def _split(columns: Sequence[Column], y: Coded, classes: bool, groups: Groups) -> tuple[Grid, Codes]:
    """The groupings are the unordered variables, then any hidden classes, and then any groups."""
    own, hidden = _have_margins(columns), np.full((len(y), int(classes)), -1)
    codes = np.column_stack(
        [np.nan_to_num(y[:, ~own], nan=-1), hidden, *([] if groups is None else [groups])]
    )
    return np.ascontiguousarray(y[:, own]), codes.astype(int)


@dataclasses.dataclass(frozen=True)
class Model:
    columns: Sequence[Column]
    y: Coded
    groups: Groups
    posterior: Posterior
    relations: Relations
    factors: Factors

    @classmethod
    def of(
        cls,
        columns: Sequence[Column],
        y: Coded,
        groups: Groups,
        rank: int | None,
        rng: np.random.Generator,
        show: Callable[[str], None],
    ) -> "Model":
        """Without a rank, its limit doubles while the factors that the data prove fill it."""
        margins, own = margins_of(columns), _have_margins(columns)
        most = max(min(len(margins) - 1, len(y) - 1, _LAST_LIMIT if rank is None else rank), 0)
        classes = min(len(y) // _ROWS_A_CLASS, _MOST_CLASSES) * (most > 0)
        named = [len(each.levels) for each in columns if isinstance(each, Levels) and each.margin is None]
        sizes = named + [classes] * (classes > 1) + ([] if groups is None else [groups.max() + 1])
        values, codes = _split(columns, y, classes > 1, groups)
        names = [name for column in columns for name in column.lines]
        places = np.flatnonzero(np.repeat(own, [len(column.lines) for column in columns]))
        limit, rows = most if rank else min(most, _FIRST_LIMIT), len(y) * np.mean(~np.isnan(y)) ** 2
        while True:
            posterior, moments = sample(margins, values, codes, sizes, len(named), limit, rng, show)
            factors = Factors.of(names, places, moments, rows, limit)
            if limit == most or factors.loadings.shape[1] < limit:
                break
            limit = min(2 * limit, most)
        relations = Relations.of(values, posterior.imputations(values, codes, 1, rng)[0][0])
        return cls(columns, y, groups, posterior, relations, factors)

    def _parts(self, y: Coded, groups: Groups) -> tuple[Grid, Codes]:
        unordered = len(self.columns) - len(self.posterior.margins)
        return _split(self.columns, y, len(self.posterior.parents) > unordered + (groups is not None), groups)

    def _completed(
        self,
        y: Coded,
        groups: Groups,
        count: int,
        answer: Callable[[Grid, Codes], Sequence[tuple[Grid, Codes]]],
        settle: Callable[[int, Vector], Vector],
        rng: np.random.Generator | None,
    ) -> Iterator[Coded]:
        """The posterior's answers for the rows with gaps, reconciled with the table's relations."""
        own, at = _have_margins(self.columns), np.isnan(y).any(axis=1)
        if self.groups is not None and groups is not None:  # a new group is learned from all of its rows
            at |= groups > self.groups.max()
        if not at.any():
            yield from (y.copy() for _ in range(count))
            return
        fixed = [] if self.groups is None else fixed_within(self.y, self.groups)
        for values, codes in answer(*self._parts(y[at], None if groups is None else groups[at])):
            found, part = y.copy(), y[at]
            gaps, part[:, own], part[:, ~own] = np.isnan(part), values, codes[:, : np.sum(~own)]
            for j in fixed:
                assert self.groups is not None and groups is not None
                known = np.append(y[:, j], self.y[:, j]), np.append(groups, self.groups)
                part[:, j] = np.where(gaps[:, j], carried_over(part[:, j], groups[at], *known), part[:, j])
            part[:, own] = self.relations.reconciled(
                part[:, own], gaps[:, own], self.posterior.margins, settle, rng
            )
            found[at] = part
            yield found

    def filled(self, y: Coded, groups: Groups) -> Coded:
        """Levels and two-valued numbers get their likeliest value, and other numbers their mean."""
        margins = self.posterior.margins
        likeliest = [
            isinstance(each, Levels) or each.margin.two_valued
            for each in self.columns
            if each.margin is not None
        ]

        def settle(j: int, y: Vector) -> Vector:
            nearest = margins[j].possible(y)
            return np.where(
                likeliest[j] | np.isclose(y, nearest, 1e-10, 0),
                nearest,
                np.clip(y, margins[j].least, margins[j].most),
            )

        return next(
            self._completed(
                y,
                groups,
                1,
                lambda values, codes: [self.posterior.expected(values, codes, likeliest)],
                settle,
                None,
            )
        )

    def drawn(self, y: Coded, groups: Groups, count: int, rng: np.random.Generator) -> Iterator[Coded]:
        return self._completed(
            y,
            groups,
            count,
            lambda values, codes: self.posterior.imputations(values, codes, count, rng),
            lambda j, y: self.posterior.margins[j].possible(y),
            rng,
        )

    def scores(self, y: Coded, groups: Groups, rotation: str | None) -> tuple[Scores, Scores]:
        cells = Cells.of(self.posterior.margins, *self._parts(y, groups))
        return self.factors.turned(rotation).scores(self.posterior, cells)
