"""Mean gaps between outcomes and their counterfactuals, with limits from the refits' errors."""

import dataclasses
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from jlrs._inference.results import TestResult
from jlrs._panel.design import Design, Groups, PerCell, PerGroup
from jlrs._panel.refits import MANY, SEVERAL, Errors

_ALARM = 0.99  # the level at which held-out periods must miss, so that a sound model is seldom doubted
_MOST_CONTRASTS, _UNITS_A_CONTRAST = 3, 4  # in the joint test, whose covariance comes from those units
_FEWEST_REFITS = 10  # for a standard deviation


class Limits(NamedTuple):
    """They are infinite where the refits cannot reach the level."""

    stderr: PerGroup
    half_width: PerGroup
    df: PerGroup
    resampled: Bool[np.ndarray, " groups"]


def fewest_placebos(level: float) -> int:
    """The treated unit's error is the largest of so many and itself with a chance of at most 1 - level."""
    return math.ceil(level / (1 - level) - 1e-9)


def _added_up(values: np.ndarray, part: slice) -> np.ndarray:
    found = values.copy()
    found[..., part] = np.cumsum(values[..., part], axis=-1)
    return found


@dataclasses.dataclass(frozen=True)
class Effects:
    """Of the treatment, or of the held-out periods that stand in for it."""

    groups: Groups
    gaps: PerCell
    errors: Errors
    running: slice | None = None  # the groups that are added up

    @property
    def design(self) -> Design:
        return self.groups.design

    @property
    def estimates(self) -> PerGroup:
        found = self.groups.means(self.gaps)
        return found if self.running is None else _added_up(found, self.running)

    def cumulative(self, by: Hashable) -> "Effects":
        """With each of these groups' effects, and its errors, added to those before it."""
        part, (placebos, resampled, failed) = self.groups.slices[by], self.errors
        errors = Errors(
            _added_up(placebos, part), None if resampled is None else _added_up(resampled, part), failed
        )
        return Effects(self.groups, self.gaps, errors, part)

    @property
    def resampled(self) -> bool:
        """Whether the overall effect's error comes from resampling."""
        return bool(self.limits(0.95).resampled[0])

    def _draws(self) -> Float[np.ndarray, "refits groups"]:
        return (
            self.errors.resampled
            if self.errors.resampled is not None and self.resampled
            else self.errors.placebos
        )

    @property
    def overall_errors(self) -> Float[np.ndarray, " refits"]:
        """Those that the overall effect's interval comes from."""
        found = self._draws()[:, 0]
        return found[np.isfinite(found)]

    @property
    def distinct_placebos(self) -> Int[np.ndarray, " groups"]:
        controls, counts = len(self.design.controls), np.isfinite(self.errors.placebos).sum(axis=0)
        sets = [min(math.comb(controls, round(units)), 2**30) for units in self.groups.effective_treated]
        return np.minimum(counts, sets)

    def _by_placebos(self, level: float) -> Limits:
        stderr, half = np.full((2, self.groups.count), np.inf)
        counts, tail = self.distinct_placebos, (1 + level) / 2
        df = np.maximum(np.minimum(counts, len(self.design.controls) - 1), 1.0)
        for group in np.flatnonzero(counts):
            sizes = np.abs(self.errors.placebos[:, group])
            sizes = sizes[np.isfinite(sizes)]
            stderr[group] = np.sqrt(np.mean(sizes**2))
            if counts[group] >= fewest_placebos(level):
                half[group] = np.quantile(sizes, level, method="weibull")
        # Controls then serve many times, and their own spread is uncertain.
        if len(self.design.treated_units) > 1:
            student = scipy.special.stdtrit(max(len(self.design.controls) - 1, 1), tail)
            half *= student / scipy.special.ndtri(tail)
        return Limits(stderr, half, df, np.zeros(len(half), bool))

    def limits(self, level: float) -> Limits:
        """From resampling for the groups that have many treated units, and otherwise from placebos."""
        placebos, draws = self._by_placebos(level), self.errors.resampled
        if draws is None:
            return placebos
        units = self.groups.effective_treated
        controls = self.groups.effective_untreated
        counts = np.isfinite(draws).sum(axis=0)
        chosen = (units > MANY - 0.5) | np.isinf(placebos.half_width)
        chosen[0] |= units[0] > SEVERAL - 0.5 or np.ptp(self.groups.weights) == 0
        able = (units > 1.5) & (controls > 1.5) & (counts >= _FEWEST_REFITS)
        stderr, df = np.full(len(units), np.inf), np.ones(len(units))
        stderr[able], m, n = np.sqrt(np.nanmean(draws[:, able] ** 2, axis=0)), units[able], controls[able]
        # Welch's degrees of freedom for equal variances, less what the finite number of refits costs.
        welch = (1 / m + 1 / n) ** 2 / (1 / (m**2 * (m - 1)) + 1 / (n**2 * (n - 1)))
        df[able] = 1 / (1 / welch + 1 / (counts[able] - 1))
        resampled = Limits(stderr, stderr * scipy.special.stdtrit(df, (1 + level) / 2), df, chosen)
        return Limits(*(np.where(chosen, a, b) for a, b in zip(resampled, placebos, strict=True)))

    def differs_from_zero(self) -> bool:
        """Whether the mean of all the gaps is beyond doubt: by its standard error, and by the placebos' tail."""
        stderr, half, df, _ = (each[0] for each in self.limits(0.95))
        bar = max(stderr * scipy.special.stdtrit(df, (1 + _ALARM) / 2), half if np.isfinite(half) else 0)
        return bool(abs(self.estimates[0]) > bar)

    def joint_test(self) -> TestResult | None:
        """That the effect is 0 at every event time; None if the refits cannot tell. Neighbours are averaged."""
        part, resampled = self.groups.slices["event_time"], self.resampled
        draws, limits = self._draws()[:, part], self.limits(0.5)
        df, sizes = limits.df[0], self.groups.sizes[part]
        if not (count := min(len(sizes), _MOST_CONTRASTS, max(int(df) // _UNITS_A_CONTRAST, 1))):
            return None
        bins = np.unique(
            ((np.cumsum(sizes) - sizes / 2) / sizes.sum() * count).astype(int), return_inverse=True
        )[1]
        averages = np.eye(count := bins.max() + 1)[bins] * sizes[:, None]
        values = np.vstack([self.estimates[part], draws[np.isfinite(draws).all(axis=1)]]) @ averages
        if np.isinf(limits.half_width[0]) or len(values) <= count + 2:
            return None
        # Among placebos the estimate is one more, so it has a part in their covariance too.
        spread = values[1:] - values[1:].mean(axis=0) if resampled else values
        statistics = np.sum(values @ np.linalg.pinv(spread.T @ spread / len(spread)) * values, axis=1)
        if resampled:  # Hotelling's
            pvalue = scipy.stats.f.sf(statistics[0] * (df - count + 1) / (df * count), count, df - count + 1)
        else:
            others = np.append(0, np.sort(statistics[1:]))
            pvalue = np.interp(statistics[0], others, 1 - np.arange(len(others)) / len(others))
        return TestResult(float(statistics[0]), int(count), float(pvalue))
