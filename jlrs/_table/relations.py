"""What a table's own arithmetic settles: totals and their parts, and variables that are fixed within groups.

No smooth model reproduces these, so its fills and draws are reconciled with them afterwards.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jlrs._engines.sampler.copula.margins import Margin, Vector
from jlrs._table.columns import Coded

_SUSPECT = 0.5  # of a variable's variance that the others leave in an imputed table
_TIGHT, _EXACT = (
    0.02,
    1e-4,
)  # a relation's noise over its variable's spread, if rounding explains it and if not
_SPARE_ROWS, _MOST_MEMBERS, _MOST_ROWS = 10, 60, 1000
_FEWEST_REPEATS = 10  # of a value within its group
_CLIPPINGS = 3


def _regression(y: Coded, target: int, others: np.ndarray) -> tuple[Vector, Vector, float]:
    """On the rows that have them all: the coefficients with the constant last, their errors, and the noise."""
    rows = y[:, [*others, target]]
    rows = rows[~np.isnan(rows).any(axis=1)]
    design = np.pad(rows[:, :-1], ((0, 0), (0, 1)), constant_values=1)
    found = (inverse := np.linalg.pinv(design, 1e-9)) @ rows[:, -1]
    noise = np.linalg.norm(rows[:, -1] - design @ found) / (len(rows) - len(found)) ** 0.5
    return found, max(noise, 1e-9) * np.linalg.norm(inverse, axis=1), float(noise)


def _rounding(y: Vector) -> float:
    """The step of the last decimal place that the values use, or 0 if they have over nine digits."""
    y = y[~np.isnan(y)]
    steps = 10.0 ** (np.ceil(np.log10(np.abs(y).max())) - np.arange(10))
    return next((step for step in steps if np.allclose(y / step, np.round(y / step), 0, 1e-3)), 0.0)


class Relations(NamedTuple):
    """`(y / scales) @ weights.T + constants` is within `noise` of 0."""

    weights: Float[np.ndarray, "relations variables"]
    constants: Float[np.ndarray, " relations"]
    noise: Float[np.ndarray, " relations"]
    scales: Float[np.ndarray, " variables"]

    @classmethod
    def of(cls, y: Coded, imputed: Coded) -> "Relations":
        """An imputed table suggests each variable's partners, and the observed values alone must bear them out."""
        (n, p), centres = y.shape, np.nanmedian(y, axis=0)
        scales, found = np.nanmean(np.abs(y - centres), axis=0), []
        steps = np.array([_rounding(own) for own in y.T]) / scales
        y, imputed = (y - centres) / scales, (imputed - imputed.mean(0)) / np.where(scales > 0, scales, 1)
        suitable = 1 < p <= n - _SPARE_ROWS
        precision = np.linalg.inv(np.corrcoef(imputed.T) + 1e-4 * np.eye(p)) if suitable else np.zeros((0, 0))
        free = np.ones(p, bool)
        for j in np.flatnonzero(np.diag(precision) > 1 / _SUSPECT).tolist():
            others = np.argsort(-np.abs(precision[j]))
            others = others[free[others] & (others != j)][:_MOST_MEMBERS]
            complete = np.cumprod(~np.isnan(y[:, [j, *others]]), axis=1).sum(axis=0)[1:]
            others = others[complete >= 2 * np.arange(len(others)) + _SPARE_ROWS]
            rows = y[~np.isnan(y[:, [j, *others]]).any(axis=1)][:_MOST_ROWS]
            if not len(others) or not np.ptp(rows[:, j]):
                continue
            slopes, errors, noise = _regression(rows, j, others)
            if noise > 2 * _TIGHT or not len(others := others[np.abs(slopes[:-1]) > 4 * errors[:-1]]):
                continue
            slopes, _, noise = _regression(y, j, others)
            rounding = np.linalg.norm(np.append(slopes[:-1] * steps[others], steps[j])) / 2
            if noise < min(_TIGHT, max(rounding, _EXACT)):
                weights, free[j] = np.zeros(p), False
                weights[others], weights[j] = slopes[:-1], -1
                found.append([*weights, slopes[-1] - weights @ (centres / scales), noise])
        table = np.reshape(found, (len(found), p + 2))
        return cls(table[:, :p], table[:, p], table[:, p + 1], scales)

    def reconciled(
        self,
        y: Coded,
        gaps: np.ndarray,
        margins: Sequence[Margin],
        settle: Callable[[int, Vector], Vector],
        rng: np.random.Generator | None,
    ) -> Coded:
        """The gaps move as little as they can. Then each is settled on a value, and the rest make up for it."""
        y, members, gaps = y.copy(), np.flatnonzero(self.weights.any(axis=0)), gaps.copy()
        weights, least, most = (
            self.weights[:, members],
            *np.reshape([(each.least, each.most) for each in margins], (-1, 2)).T,
        )
        targets = -self.constants + (
            0 if rng is None else self.noise * rng.standard_normal((len(y), len(self.noise)))
        )
        targets = np.broadcast_to(targets, (len(y), len(self.noise)))

        def project(rows: np.ndarray) -> None:
            at = np.ix_(rows := np.flatnonzero(rows), members)
            free, errors = (
                weights * gaps[at][:, None],
                targets[rows] - y[at] / self.scales[members] @ weights.T,
            )
            pulls = np.linalg.solve(free @ weights.T + np.diag(self.noise**2 + 1e-12), errors[..., None])
            y[at] += np.sum(pulls * free, axis=1) * self.scales[members]

        project(np.asarray(gaps[:, members].any(axis=1)))
        for _ in range(_CLIPPINGS):
            outside = gaps & ((y < least) | (y > most))
            y[outside], gaps[outside] = np.clip(y, least, most)[outside], False
            project(outside.any(axis=1))
        for j in range(y.shape[1]):
            rows, gaps[:, j] = gaps[:, j].copy(), False
            y[rows, j] = settle(j, y[rows, j])
            if j in members:
                project(rows)
        return y


def _firsts(y: Vector, groups: Int[np.ndarray, " rows"]) -> Vector:
    """For each row, the first value that its group has."""
    found, (names, first) = (
        np.full(groups.max() + 1, np.nan),
        np.unique(groups[~np.isnan(y)], return_index=True),
    )
    found[names] = y[~np.isnan(y)][first]
    return found[groups]


def fixed_within(y: Coded, groups: Int[np.ndarray, " rows"]) -> list[int]:
    """The columns whose values repeat within groups, and never differ there."""
    return [
        j
        for j, (own, seen) in enumerate(zip(y.T, ~np.isnan(y).T, strict=True))
        if seen.sum() - len(set(groups[seen])) >= _FEWEST_REPEATS
        and np.all((own == _firsts(own, groups))[seen])
    ]


def carried_over(
    filled: Vector, groups: Int[np.ndarray, " rows"], known: Vector, known_groups: Int[np.ndarray, " known"]
) -> Vector:
    """Each row gets its group's known value or, if there is none, the fill of its first row."""
    return _firsts(np.append(known, filled), np.append(known_groups, groups))[len(known) :]
