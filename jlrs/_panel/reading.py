"""From a long frame to a checked grid of units by periods."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, SupportsIndex, cast

import numpy as np
from jaxtyping import Bool, Float, Int

from jlrs import _frames
from jlrs._checks import require_memory
from jlrs._coding import Term, coded, names_of
from jlrs._frames import Factor, Frame, FrameLike
from jlrs._panel.design import Design, Grid, comparable
from jlrs._spelling import warn_of_variants


class Columns(NamedTuple):
    """The frame's names for what a panel needs."""

    unit: Hashable
    time: Hashable
    outcome: Hashable
    treated: Hashable


@dataclasses.dataclass(frozen=True)
class Data:
    """A panel, with its units and times in order. Outcomes and covariates are 0 where nothing was seen."""

    columns: Columns
    units: tuple[Hashable, ...]
    times: tuple[Hashable, ...]
    design: Design
    event_times: Int[np.ndarray, "units periods"]  # of the treated cells
    outcomes: Grid
    covariates: Float[np.ndarray, "units periods coefficients"]
    names: tuple[str, ...]  # of the coefficients

    def cell(self, unit: SupportsIndex, period: SupportsIndex) -> str:
        return f"{self.columns.unit} {self.units[unit]!r} at {self.columns.time} {self.times[period]}"


def _as_numbers(texts: list[str]) -> Sequence[object] | None:
    """What puts times that are text in order, if they show it: "10" follows "9", but "Feb" could be anything."""
    if all(re.fullmatch(r"-?\d+\.\d+|-?\d+", text) for text in texts) and not any(
        re.match(r"0\d{4}", t) for t in texts
    ):
        return list(map(float, texts))
    if len({re.sub(r"\d+", "0", text) for text in texts}) > 1:
        return None
    parts = [tuple(map(int, re.findall(r"\d+", text))) for text in texts]
    if all(re.fullmatch(r"\D*[12]\d{3}(\D.*)?", text) for text in texts):  # the year comes first
        return parts
    # A count of waves has no sign, and no leap such as that from 03 to 96.
    counted = all(re.fullmatch(r"(\D*[^\d-])?\d+\D*", text) for text in texts)
    return parts if counted and np.ptp(parts) < 2 * len(parts) else None


def _in_time_order(name: Hashable, times: Factor) -> Factor:
    levels = times.levels
    keys: Sequence[object] | None = levels
    if times.ordered:
        return times
    if all(isinstance(level, str) for level in levels):
        keys = _as_numbers([str(level).strip() for level in levels])
    if keys is None:
        raise ValueError(
            f"The times in column {name!r} are text whose order is unclear, such as {levels[-1]!r}: convert them "
            "to numbers, dates or an ordered category."
        )
    if len(set(keys)) < len(keys):
        twins = [level for level, key in zip(levels, keys, strict=True) if keys.count(key) > 1]
        raise ValueError(f"Column {name!r} spells one time in different ways: {twins[:4]}.")
    try:
        order = sorted(range(len(levels)), key=keys.__getitem__)  # type: ignore[arg-type]
    except TypeError as error:
        raise ValueError(f"The times in column {name!r} cannot be put in order ({error}).") from None
    return Factor([levels[j] for j in order], np.argsort(order)[times.codes], True)


def _in_use(
    labels: Factor, lines: Bool[np.ndarray, " lines"]
) -> tuple[tuple[Hashable, ...], Int[np.ndarray, " kept"]]:
    used, codes = np.unique(labels.codes[lines], return_inverse=True)
    return tuple(labels.levels[j] for j in used), codes


def _check_design(data: Data) -> None:
    design, (unit, time, _, treated) = data.design, data.columns
    if not design.treated.any():
        raise ValueError(
            f"No line with an outcome is treated: {treated!r} must be 1 where the treatment acts."
        )
    for i in np.flatnonzero(~design.untreated.any(axis=1))[:1]:
        first, last = np.flatnonzero(design.seen[i])[[0, -1]]
        raise ValueError(
            f"{unit} {data.units[i]!r} is always treated, from {time} {data.times[first]} to {data.times[last]}, "
            f"so nothing shows its own level: drop it, or set {treated!r} to 1 only once treatment has begun."
        )
    if len(bare := np.flatnonzero(~design.untreated.any(axis=0))):
        more = f", nor at {len(bare) - 1} more, up to {data.times[bare[-1]]}" * (len(bare) > 1)
        raise ValueError(
            f"No unit is untreated at {time} {data.times[bare[0]]}{more}, so there is nothing to compare {unit} "
            f"{data.units[design.treated[:, bare[0]].argmax()]!r} with: drop such periods, or add controls."
        )
    for cell in np.argwhere(design.treated & ~comparable(design.untreated))[:1]:
        raise ValueError(
            f"There is no comparison for {data.cell(*cell)}: the units that are untreated then share no untreated "
            "period with it, even through other units."
        )


def read(frame: FrameLike, columns: Columns, covariates: Hashable | Iterable[Hashable] | None) -> Data:
    """A line without an outcome counts as absent."""
    several = isinstance(covariates, Iterable) and not isinstance(covariates, str)
    extra = (
        [] if covariates is None else list(cast(Iterable[Hashable], covariates if several else [covariates]))
    )
    for name in (names := [*columns, *extra]):
        if not isinstance(name, Hashable):
            raise ValueError(f"Columns are given by name, not as a {type(name).__name__}.")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"Column {name!r} is named twice: unit, time, outcome, treated and covariates differ."
            )
    table = Frame(frame, names)
    outcome, status = _frames.read(table[columns.outcome]), _frames.read(table[columns.treated])
    if outcome.sort not in ("numbers", "booleans"):
        raise ValueError(f"The outcome {columns.outcome!r} holds {outcome.sort}: convert it to numbers.")
    if status.sort not in ("numbers", "booleans") and not set(status.values[status.seen]) <= {0, 1}:
        raise ValueError(
            f"The treatment {columns.treated!r} holds {status.sort}: convert it to 0 and 1, or to booleans."
        )
    if not (lines := outcome.seen).any():
        raise ValueError(f"No line has a value of the outcome {columns.outcome!r}.")
    unit, time = (_frames.factor(table[name]) for name in columns[:2])
    for name, labels, other, others in (
        (columns.unit, unit, columns.time, time),
        (columns.time, time, columns.unit, unit),
    ):
        for line in np.flatnonzero(lines & (labels.codes < 0))[:1]:
            beside = f", of {other} {others.levels[others.codes[line]]!r}," if others.codes[line] >= 0 else ""
            raise ValueError(f"Line {table.index[line]!r}{beside} has no {name}.")
    units, rows = _in_use(unit, lines)
    warn_of_variants(f"labels in {columns.unit!r}", units)
    # A line without an outcome can still date the start of a treatment.
    flags = np.where(status.seen, status.values, np.nan)
    dated = lines | (
        np.isin(unit.codes, unit.codes[lines]) & (time.codes >= 0) & ((flags == 0) | (flags == 1))
    )
    listed, steps = _in_use(time, dated)
    calendar = _in_time_order(columns.time, Factor(list(listed), steps, time.ordered))
    times, cols = _in_use(calendar, lines[dated])
    shape = len(units), len(times)

    given = [_frames.read(table[name]) for name in extra]
    given = [each._replace(values=each.values[lines], seen=each.seen[lines]) for each in given]
    terms = list(map(Term.of, given))
    count = len(names_of(terms))
    what = f"A panel of {shape[0]:,} units by {shape[1]:,} periods"
    require_memory(what, 8 * shape[0] * len(listed) * (150 + 6 * count), "use fewer or coarser periods")
    seen, treated = np.zeros((2, *shape), bool)
    known, on = np.zeros((2, len(units), len(listed)), bool)
    at = _in_use(unit, dated)[1], calendar.codes
    known[at], on[at] = True, flags[dated] == 1
    events = Design(known, on).event_times()[:, np.unique(calendar.codes[lines[dated]])]
    data = Data(
        columns,
        units,
        times,
        Design(seen, treated),
        events,
        np.zeros(shape),
        np.zeros((*shape, count)),
        names_of(terms),
    )

    def refuse(bad: Bool[np.ndarray, " kept"], name: Hashable, values: np.ndarray, rule: str) -> None:
        for line in np.flatnonzero(bad)[:1]:
            value = values[line : line + 1].tolist()[0]
            raise ValueError(f"{name!r} is {value!r} for {data.cell(rows[line], cols[line])}: {rule}.")

    cells = rows * shape[1] + cols
    for line in np.flatnonzero(np.bincount(cells)[cells] > 1)[:1]:
        raise ValueError(
            f"There are duplicate lines for {data.cell(rows[line], cols[line])}: keep one, or average them."
        )
    y, flags = outcome.values[lines].astype(float), flags[lines]
    refuse(np.isinf(y), columns.outcome, y, "mark a missing outcome with NaN")
    refuse((flags != 0) & (flags != 1), columns.treated, flags, "it must be 0 or 1, or False or True")
    seen[rows, cols], treated[rows, cols], data.outcomes[rows, cols] = True, flags == 1, y
    if terms:
        data.covariates[rows, cols] = matrix = coded(terms, given)
        for name, column in zip([term.name for term in terms for _ in term.names], matrix.T, strict=True):
            refuse(~np.isfinite(column), name, column, "fill the covariate in, or drop the line")
    _check_design(data)
    return data
