"""From a long frame to a checked grid of units by periods."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, SupportsIndex, cast

import numpy as np
from jaxtyping import Bool, Float, Int

from jlrs._data.columns import Categories, Values, as_floats, categories
from jlrs._data.columns import read as read_column
from jlrs._data.covariates import Term, coded, names_of
from jlrs._data.frames import Frame, FrameLike, columns_of, is_frame
from jlrs._data.labels import warn_of_variants
from jlrs._data.times import in_time_order, steps_of
from jlrs._jax.memory import require_memory
from jlrs._panel import estimable
from jlrs._panel.design import GROUPINGS, Design, Grid, Trait

COHORT = "cohort"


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
    steps: Int[np.ndarray, " periods"]  # since the first time
    event_times: Grid  # of the treated cells, in steps; NaN where the start of a spell is not known
    weights: Grid  # of the treated cells
    traits: Mapping[Hashable, Trait]  # the cohort, and each column that is fixed within the treated units
    left_out: tuple[str, ...]
    outcomes: Grid
    covariates: Float[np.ndarray, "units periods coefficients"]
    names: tuple[str, ...]  # of the coefficients

    def cell(self, unit: SupportsIndex, period: SupportsIndex) -> str:
        return f"{self.columns.unit} {self.units[unit]!r} at {self.columns.time} {self.times[period]}"


def _in_use(
    labels: Categories, lines: Bool[np.ndarray, " lines"]
) -> tuple[tuple[Hashable, ...], Int[np.ndarray, " kept"]]:
    used, codes = np.unique(labels.codes[lines], return_inverse=True)
    return tuple(labels.levels[j] for j in used), codes


def _traits(
    frame: FrameLike, columns: Columns, lines: np.ndarray, rows: np.ndarray, count: int
) -> dict[Hashable, Trait]:
    """The columns that have one value in each treated unit, given those units' lines and their rows."""
    found = {}
    for name, column in columns_of(frame) if is_frame(frame) else ():
        if name in columns or name in (*GROUPINGS, COHORT):
            continue
        with contextlib.suppress(ValueError):  # lists are no labels
            labels, codes = categories(column), np.full(count, -1)
            np.maximum.at(codes, rows, own := labels.codes[lines])
            if np.all((own == codes[rows]) | (own < 0)):
                used = np.unique(codes[codes >= 0])
                found[name] = Trait(
                    [labels.levels[j] for j in used], np.where(codes < 0, -1, np.searchsorted(used, codes))
                )
    return found


def _estimable(data: Data) -> Data:
    """Without the cells that have no comparison, and the covariates that add nothing."""
    design, (unit, time, _, treated) = data.design, data.columns
    if not design.treated.any():
        raise ValueError(
            f"No line with an outcome is treated: {treated!r} must be 1 where the treatment acts."
        )
    names = [f"{unit} {each!r}" for each in data.units], [f"{time} {each}" for each in data.times]
    lost, reasons = estimable.without_comparison(design, *names)
    if not np.any(data.weights[design.treated & ~lost] > 0):
        raise ValueError(
            f"No treated cell has a comparison: {'; '.join(reasons)}. Set {treated!r} to 1 only once "
            "treatment has begun, or add controls."
            if lost.any()
            else "Every treated cell has a weight of 0."
        )
    rows, cols = (np.flatnonzero((design.seen & ~lost).any(axis)) for axis in (1, 0))
    at = np.ix_(rows, cols)
    design = Design((design.seen & ~lost)[at], (design.treated & ~lost)[at])
    kept, idle = estimable.needed(
        covariates := data.covariates[at] * design.seen[..., None], design, data.names
    )
    return Data(
        data.columns,
        tuple(data.units[i] for i in rows),
        tuple(data.times[t] for t in cols),
        design,
        data.steps[cols],
        data.event_times[at],
        data.weights[at],
        {name: own._replace(codes=own.codes[rows]) for name, own in data.traits.items()},
        (*reasons, *idle),
        data.outcomes[at] * design.seen,
        covariates[..., kept],
        tuple(itertools.compress(data.names, kept)),
    )


def _named(columns: tuple[Hashable, ...], covariates: Hashable | Iterable[Hashable] | None) -> list[Hashable]:
    """The covariates' columns, if all the names are names and differ."""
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
    return extra


def _outcome_and_status(table: Frame, columns: Columns) -> tuple[Values, Values]:
    outcome, status = read_column(table[columns.outcome]), read_column(table[columns.treated])
    if outcome.kind not in ("numbers", "booleans"):
        raise ValueError(f"The outcome {columns.outcome!r} holds {outcome.kind}: convert it to numbers.")
    if status.kind not in ("numbers", "booleans") and not set(status.values[status.seen]) <= {0, 1}:
        raise ValueError(
            f"The treatment {columns.treated!r} holds {status.kind}: convert it to 0 and 1, or to booleans."
        )
    if not outcome.seen.any():
        raise ValueError(f"No line has a value of the outcome {columns.outcome!r}.")
    return outcome, status


def _unit_and_time(
    table: Frame, columns: Columns, lines: Bool[np.ndarray, " lines"]
) -> tuple[Categories, Categories]:
    """The given lines must have both."""
    unit, time = (categories(table[name]) for name in columns[:2])
    for name, labels, other, others in (
        (columns.unit, unit, columns.time, time),
        (columns.time, time, columns.unit, unit),
    ):
        for line in np.flatnonzero(lines & (labels.codes < 0))[:1]:
            beside = f", of {other} {others.levels[others.codes[line]]!r}," if others.codes[line] >= 0 else ""
            raise ValueError(f"Line {table.index[line]!r}{beside} has no {name}.")
    return unit, time


def read(
    frame: FrameLike,
    columns: Columns,
    covariates: Hashable | Iterable[Hashable] | None,
    weights: Hashable | None,
) -> Data:
    """A line without an outcome counts as absent."""
    extra = _named(columns, covariates)
    table = Frame(frame, [*columns, *extra, *([] if weights is None else _named(columns[:0], [weights]))])
    outcome, status = _outcome_and_status(table, columns)
    unit, time = _unit_and_time(table, columns, lines := outcome.seen)
    units, rows = _in_use(unit, lines)
    warn_of_variants(f"labels in {columns.unit!r}", units)
    # A line without an outcome can still date the start of a treatment.
    flags = np.where(status.seen, status.values, np.nan)
    dated = lines | (
        np.isin(unit.codes, unit.codes[lines]) & (time.codes >= 0) & ((flags == 0) | (flags == 1))
    )
    listed, places = _in_use(time, dated)
    calendar = in_time_order(columns.time, Categories(list(listed), places, time.ordered))
    times, cols = _in_use(calendar, lines[dated])
    shape = len(units), len(times)

    given = [read_column(table[name]).at(lines) for name in extra]
    terms = list(map(Term.of, given))
    count = len(names_of(terms))
    what = f"A panel of {shape[0]:,} units by {shape[1]:,} periods"
    size = 8 * shape[0] * len(listed) * (150 + 6 * count)
    require_memory(what, size, "use fewer or coarser periods", host=True)
    seen, treated = np.zeros((2, *shape), bool)
    known, on = np.zeros((2, len(units), len(listed)), bool)
    at = _in_use(unit, dated)[1], calendar.codes
    known[at], on[at] = True, flags[dated] == 1
    starts, steps = Design(known, on).starts(), steps_of(calendar.levels)
    periods, ever = np.unique(calendar.codes[lines[dated]]), np.asarray(on.any(axis=1))
    events = np.where(starts < 0, np.nan, steps - steps[starts])[:, periods]
    traits: dict[Hashable, Trait] = {
        COHORT: Trait(calendar.levels, np.where(ever, starts[np.arange(len(on)), on.argmax(axis=1)], -1))
    }
    traits |= _traits(frame, columns, np.flatnonzero(lines)[ever[rows]], rows[ever[rows]], len(units))
    outcomes, regressors, design = np.zeros(shape), np.zeros((*shape, count)), Design(seen, treated)
    data = Data(
        columns,
        units,
        times,
        design,
        steps[periods],
        events,
        np.ones(shape),
        traits,
        (),
        outcomes,
        regressors,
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
    if weights is not None:
        if (given_weights := read_column(table[weights]).at(lines)).kind not in ("numbers", "booleans"):
            raise ValueError(f"The weights {weights!r} hold {given_weights.kind}: convert them to numbers.")
        own = np.where(flags == 1, as_floats(given_weights), 0)
        refuse(~(np.isfinite(own) & (own >= 0)), weights, own, "a treated cell's weight must be 0 or more")
        data.weights[rows, cols] = own / (own.max() or 1)
    return _estimable(data)
