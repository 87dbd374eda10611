"""Mean gaps between outcomes and their counterfactuals, with limits from the refits' errors."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Int

from jlrs._panel.design import Design, Groups, PerCell, PerGroup
from jlrs._panel.refits import MANY, Errors

_ALARM = 0.99  # the level at which held-out periods must miss, so that a sound model is seldom doubted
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


@dataclasses.dataclass(frozen=True)
class Effects:
    """Of the treatment, or of the held-out periods that stand in for it."""

    design: Design
    event_times: Int[np.ndarray, " treated_cells"]
    gaps: PerCell
    errors: Errors

    @functools.cached_property
    def groups(self) -> Groups:
        return Groups(self.design, self.event_times)

    @property
    def estimates(self) -> PerGroup:
        return self.groups.means(self.gaps)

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
        chosen[0] = True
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
