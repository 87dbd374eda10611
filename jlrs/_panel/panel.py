"""`fit_panel`, and its result."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable

import numpy as np
from jaxtyping import Float

from jlrs._data.checks import confidence_level, generator, one_of, warn, whole
from jlrs._data.frames import FrameLike
from jlrs._display import reports
from jlrs._display.progress import status_line
from jlrs._inference.doubts import MOST_FAILURES, Doubt, announce
from jlrs._inference.results import Interval, interval_of
from jlrs._io import panels
from jlrs._jax.imports import pd
from jlrs._jax.tracing import in_float64
from jlrs._jax.types import Path, Seed
from jlrs._panel import reading
from jlrs._panel.analysis import LIMITS, Analysis, analyse
from jlrs._panel.design import GROUPINGS
from jlrs._panel.effects import Effects, fewest_placebos
from jlrs._panel.reading import Columns, Data

_NO_WIDTH = 1e-6  # of the outcomes' standard deviation: rounding error, with a margin
_NO_CHECK = "it takes two periods before treatment, noise in the outcomes, and a refit that converges"


class Panel(reports.Shown):
    """A fitted panel: what the treated units would have done untreated, and how far that may be off."""

    def __init__(self, data: Data, analysis: Analysis) -> None:
        self._data, self._analysis = data, analysis

    @property
    def columns(self) -> Columns:
        """The frame's names for the `unit`, `time`, `outcome` and `treated`."""
        return self._data.columns

    @property
    def times(self) -> tuple[Hashable, ...]:
        """The periods that have an outcome, in order."""
        return self._data.times

    @property
    def effective_rank(self) -> int:
        """How many factors the data support, beside the unit and time effects and the persistent noise."""
        return self._analysis.rank

    @property
    def converged(self) -> bool:
        """Whether the fit of the factors settled. If not, no interval is finite."""
        return self._analysis.converged

    @property
    def method(self) -> str:
        """Where the overall effect's error comes from: "placebo", or "bootstrap" for resampling whole units."""
        return "placebo" if self._analysis.effects.errors.resampled is None else "bootstrap"

    @property
    def failed_refits(self) -> int:
        """How many refits gave no error, because they did not converge or left a period without controls."""
        return int(self._analysis.effects.errors.failed.sum())

    @property
    def placebos(self) -> Float[np.ndarray, " placebos"]:
        """The overall effects found for controls that took the treated units' place, on those units' scale."""
        found = self._analysis.effects.errors.placebos[:, 0]
        return found[np.isfinite(found)]

    @functools.cached_property
    def _fails_check(self) -> bool:
        return self._analysis.held_out is not None and self._analysis.held_out.differs_from_zero()

    def _too_few_controls(self, effects: Effects, by: str | None, level: float) -> str:
        design, part, failed = effects.design, effects.groups.slices[by], effects.errors.failed
        if effects.errors.resampled is not None and effects.groups.effective_treated[part].max() > 1.5:
            period = design.cells[1][np.argmin(design.untreated.sum(axis=0)[design.cells[1]])]
            if design.untreated[:, period].sum() > 1:
                return f"There are too few refits to resample: {np.sum(~failed)} succeeded. Raise refits."
            cell = self._data.cell(design.treated[:, period].argmax(), period)
            return f"There are too few controls to resample: {cell} has one, and needs two."
        count = int(effects.distinct_placebos[part].max())
        needed = fewest_placebos(level)
        controls = len(design.controls)
        reach = f"ask for a level of at most {int(1000 * count / (count + 1)) / 1000:g}, or " * (count > 0)
        together = round(effects.groups.effective_treated[part].min())
        enough = next(
            n for n in itertools.count(len(design.treated_units) + 1) if math.comb(n, together) >= needed
        )
        if controls >= enough and needed > len(failed):
            return f"There are too few refits for level={level:g}, which needs {needed}: {reach}raise refits."
        first = self._data.cell(design.treated_units[0], design.onsets[0])
        others = " and the other treated units" * (len(design.treated_units) > 1)
        return (
            f"There are too few controls for level={level:g}: it needs {needed} placebos, and {first}{others} "
            f"can have {count}. That takes {enough} never-treated units with outcomes then, and the panel has "
            f"{controls} in all: {reach}add controls."
        )

    def _interval(self, effects: Effects, by: str | None, level: float, doubted: bool) -> Interval | None:
        """None if no group has enough controls."""
        part, keys = effects.groups.slices[by], effects.groups.keys[by].tolist()
        stderr, half, df, resampled = (each[part] for each in effects.limits(level))
        if not self.converged:
            half = np.full_like(half, np.inf)
        elif np.isinf(half).all():
            return None
        failed, estimate = effects.errors.failed, effects.estimates[part]
        doubts = Doubt.NO_HELD_OUT_FIT.where(doubted) | Doubt.FAILED_REFITS.where(
            failed.sum() > MOST_FAILURES * len(failed)
        )
        doubts |= Doubt.TOO_FEW_CONTROLS.where(self.converged and np.isinf(half).any())
        spread = np.std(self._data.outcomes[self._data.design.seen])
        doubts |= Doubt.NO_SPREAD.where(np.any(half <= _NO_WIDTH * spread))
        labels = {"time": self._data.times, "unit": self._data.units}.get(str(by))
        index = reports.Names(tuple(labels[key] if labels else key for key in keys), by) if by else None
        arrays = (estimate, np.where(np.isinf(half), np.inf, stderr), estimate - half, estimate + half, df)
        estimate, stderr, *limits, df = (np.asarray(each if by else each[0]) for each in arrays)
        method = " and ".join(sorted({"bootstrap" if each else "placebo" for each in resampled}))
        return interval_of(estimate, stderr, level, index, method, limits=limits, df=df, doubts=doubts)

    def _asked(self, effects: Effects, by: str | None, level: float, doubted: bool) -> Interval:
        one_of("by", by, GROUPINGS)
        if (
            found := self._interval(effects, by, level := float(confidence_level(level, float)), doubted)
        ) is None:
            raise ValueError(self._too_few_controls(effects, by, level))
        announce(found._doubts)
        if (
            by == "event_time"
            and (times := np.array(self.times)).dtype.kind in "if"
            and np.ptp(steps := np.diff(times)) > np.abs(steps).min() / 2
        ):
            warn(f"The values of {self.columns.time!r} are unevenly spaced, but each counts as one period.")
        return found

    def effect(self, by: str | None = None, level: float = 0.95) -> Interval:
        """The mean over treated cells of the outcome less its counterfactual.

        Args:
            by: None for one number, or "time", "event_time" or "unit" for one for each. Event time counts the
                panel's periods since the treatment began or resumed, from 0.
            level: the confidence level. Placebos reach it if there are `level / (1 - level)` of them.
        """
        return self._asked(self._analysis.effects, by, level, self._fails_check)

    def held_out(self, by: str | None = None, level: float = 0.95) -> Interval:
        """The same for the last periods before treatment, from a fit that did not see them. It should be near 0.

        They are a quarter of a unit's periods before treatment, and no more than its treated ones.
        """
        if self._analysis.held_out is None:
            raise ValueError(f"There is no check on held-out periods: {_NO_CHECK}.")
        return self._asked(self._analysis.held_out, by, level, False)

    def to_frame(self) -> "pd.DataFrame":
        """A line for each cell with an outcome. An untreated one is predicted from the unit's others."""
        data, (rows, cols) = self._data, np.nonzero(self._data.design.seen)
        observed, counterfactual = data.outcomes[rows, cols], self._analysis.counterfactual[rows, cols]
        return pd.DataFrame(
            {
                "unit": pd.Index(data.units, tupleize_cols=False)[rows],
                "time": pd.Index(data.times, tupleize_cols=False)[cols],
                "treated": data.design.treated[rows, cols],
                "observed": observed,
                "counterfactual": counterfactual,
                "gap": observed - counterfactual,
            }
        )

    def _in_words(self, effects: Effects, level: float) -> str:
        if (found := self._interval(effects, None, level, False)) is None:
            return f"{effects.estimates[0]:.4g}, with too few controls for a {100 * level:g}% interval"
        return (
            f"{found.estimate:.4g} (standard error {found.stderr:.3g}; {100 * level:g}% interval "
            f"{found.lower:.4g} to {found.upper:.4g})"
        )

    def summary(self, level: float = 0.95) -> reports.Report:
        """The effect, where its error comes from, and how the fit and its check went."""
        data, analysis, level = self._data, self._analysis, float(confidence_level(level, float))
        design, effects, held, noise = data.design, analysis.effects, analysis.held_out, analysis.noise
        source = (
            "placebo assignments"
            if self.method == "placebo"
            else "resampling whole units (half-sample bootstrap)"
        )
        found = self._interval(effects, None, level, self._fails_check)
        verdict = "missed" if self._fails_check else "no sign of a miss"
        check = (
            f"{verdict}, with a mean gap of {self._in_words(held, level)}" if held else f"none: {_NO_CHECK}"
        )
        counts = design.treated.sum(), design.untreated.sum(), (~design.seen).sum()
        facts = {
            "effect": self._in_words(effects, level),
            "errors": f"from {source}; {self.failed_refits} of {len(effects.errors.failed)} refits failed",
            "held-out check": check,
            "units": f"{len(design.treated_units):,} treated, {len(design.controls):,} never treated",
            "periods": f"{len(data.times):,}, from {data.times[0]} to {data.times[-1]}",
            "cells": "{:,} treated, {:,} untreated, {:,} absent".format(*counts),
            "factors": f"{analysis.rank}{'' if self.converged else ', not converged'}",
        }
        if noise.shock:
            facts["noise"] = (
                f"shocks of s.d. {noise.shock**0.5:.3g} that persist by {noise.persistence:.3g} a period, "
                f"passing ones of {noise.nugget**0.5:.3g}, and trends of {noise.slope**0.5:.3g} over the panel"
            )
        if data.names:
            pairs = zip(data.names, analysis.coefficients, strict=True)
            facts["coefficients"] = ", ".join(f"{name} {value:.4g}" for name, value in pairs)
        notes = (
            [f"In doubt: {reason}." for reason in found.doubts]
            if found
            else [self._too_few_controls(effects, None, level)]
        )
        return reports.Report.of(f"Effect of {data.columns.treated} on {data.columns.outcome}", facts, *notes)

    def save(self, path: Path) -> None:
        """Write the panel, with its data and its refits' errors, to one file, which `jlrs.load` reads."""
        panels.save(self._data, self._analysis, path)


@in_float64
def fit_panel(
    frame: FrameLike,
    *,
    unit: Hashable,
    time: Hashable,
    outcome: Hashable,
    treated: Hashable,
    covariates: Hashable | Iterable[Hashable] | None = None,
    rank: int | None = None,
    refits: int = 200,
    key: Seed = 0,
    progress: bool | None = None,
) -> Panel:
    """Estimate what treated units would have done untreated, from the untreated cells of a long frame.

    The model has unit and time effects, covariates, factors under learned priors, and noise that persists over
    time and differs in size between units. It works in float64, and not under `jit` or `vmap`.

    Args:
        frame: a pandas, polars or pyarrow table, with a line for each unit and time. Lines may be absent.
        unit, time, outcome: columns. Times are numbers, dates or an ordered category.
        treated: the column that is 1 or True where the treatment acts. It may switch on and off.
        covariates: columns that the treatment does not affect: numbers, categories, text or dates.
        rank: the most factors to keep. By default the data decide. At 0 the model is plain two-way fixed
            effects, with independent noise of one size.
        refits: the most placebo assignments or resamples. The held-out check adds up to 50.
        key: the seed or random key that draws them.
        progress: by default a terminal or notebook counts the refits after ten seconds. True does so at once, and
            False never.
    """
    limit, count = None if rank is None else whole("rank", rank, 0), whole("refits", refits)
    rng = generator(key)
    data = reading.read(frame, Columns(unit, time, outcome, treated), covariates)
    with status_line(progress) as show:
        analysis = analyse(data, limit, count, rng, show)
    if not analysis.converged:
        warn("The fit of the factors did not converge, so no interval is finite: give a lower rank.")
    elif rank is None and analysis.rank == LIMITS[-1]:
        warn(
            f"The fit filled all {LIMITS[-1]} factors that it tried, and there may be more: give a higher rank."
        )
    return Panel(data, analysis)
