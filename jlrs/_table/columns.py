"""How each kind of column is coded as numbers, and how its values are read back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from jlrs._data.checks import warn
from jlrs._data.columns import Values
from jlrs._engines.sampler.copula.margins import Margin, Vector

Coded: TypeAlias = Float[np.ndarray, "rows columns"]  # numbers, or the places of levels; NaN in the gaps

_WILD_SHARE, _WILD_GAP = 0.05, 3  # the most cells that are wild; their least distance, in ranges of the rest
_FEWEST_TO_JUDGE = 10


def numbers_of(values: Values) -> Vector:
    if values.kind not in ("numbers", "booleans") and values.seen.any():
        raise ValueError(f"Column {values.name!r} holds {values.kind}, but its loss needs numbers.")
    y = np.where(values.seen, values.values, np.nan).astype(float)
    if np.isinf(y).any():
        raise ValueError(
            f"Column {values.name!r} is infinite at position {np.argmax(np.isinf(y))}: make that a gap."
        )
    return y


def _fences(distinct: Vector) -> tuple[float, float]:
    """Beyond these a value is far from these ones both in their own units and on a scale that undoes any skew."""
    centre, span = np.median(distinct), np.ptp(distinct)
    scale = 1.5 * np.median(np.abs(distinct - centre))
    low, high = np.arcsinh((distinct[[0, -1]] - centre) / scale)
    below, above = centre + scale * np.sinh([low - (high - low) / 2, high + (high - low) / 2])
    return float(min(below, distinct[0] - _WILD_GAP * span)), float(
        max(above, distinct[-1] + _WILD_GAP * span)
    )


def fences_of(y: Vector) -> tuple[float, float]:
    """They hold all but a few values that lie far from the rest, such as 9999 for a gap."""
    # A heap, as of zeros, does not make the values that differ from it rare.
    ordered, trimmed = np.sort(y), max(int(_WILD_SHARE * (len(y) - np.unique_counts(y).counts.max())), 1)
    core = np.unique(ordered[trimmed:-trimmed] if len(y) >= _FEWEST_TO_JUDGE else y)
    distinct = np.unique(y)
    if len(core) < 2:
        core = distinct
    while True:
        low, high = _fences(core)
        if len(within := distinct[(low <= distinct) & (distinct <= high)]) <= len(core):
            return low, high
        core = within


class Numbers(NamedTuple):
    name: Hashable
    margin: Margin
    fences: tuple[float, float] = (-np.inf, np.inf)

    @property
    def lines(self) -> list[Hashable]:
        """The names of its loadings."""
        return [self.name]

    @property
    def kind(self) -> str:
        margin = self.margin
        if margin.atoms.all():
            return f"{len(margin.low)} values"
        limits = [
            f"{word} {limit:g}"
            for word, limit in (("from", margin.least), ("up to", margin.most))
            if np.isfinite(limit)
        ]
        return " ".join(["whole numbers" if margin.whole else "numbers", *limits])

    def wild(self, y: Vector) -> Bool[np.ndarray, " cells"]:
        return (y < self.fences[0]) | (y > self.fences[1])

    def encode(self, values: Values) -> Vector:
        """A wild cell counts as a gap."""
        if (wild := self.wild(y := numbers_of(values))).any():
            others = f", as are {wild.sum() - 1} more" * bool(wild.sum() > 1)
            warn(
                f"Column {self.name!r} is {y[wild][0]:g} at position {np.argmax(wild)}, far from its other "
                f"values{others}. It is kept, but nothing is learned from it; if it marks a gap, make it one."
            )
        return np.where(wild, np.nan, y)

    def decode(self, y: Vector) -> np.ndarray:
        return y


class Levels(NamedTuple):
    """Ordered ones are cuts of a variable's z, as any two are. Each of the others shifts every z."""

    name: Hashable
    levels: tuple[Hashable, ...]
    ordered: bool

    @property
    def margin(self) -> Margin | None:
        return Margin.of_levels(len(self.levels)) if self.ordered or len(self.levels) == 2 else None

    @property
    def lines(self) -> list[Hashable]:
        named = self.levels[1:] if len(self.levels) == 2 else self.levels
        return [self.name] if self.ordered else [f"{self.name}={level}" for level in named]

    @property
    def kind(self) -> str:
        return f"{len(self.levels)} {'ordered ' * (self.ordered and len(self.levels) > 2)}levels"

    def encode(self, values: Values) -> Vector:
        """A level that the fit never saw counts as a gap."""
        codes, y = {level: code for code, level in enumerate(self.levels)}, np.full(len(values.seen), np.nan)
        if values.kind not in ("numbers", "booleans", "ordered", "text") and values.seen.any():
            raise ValueError(f"Column {self.name!r} holds {values.kind}, but it was fitted as levels.")
        y[values.seen] = [codes.get(each, np.nan) for each in values.values[values.seen]]
        if (new := values.seen & np.isnan(y)).any():
            warn(
                f"Column {self.name!r} has the level {values.values[new][0]!r}, "
                "which the fit never saw: it is kept, and ignored."
            )
        return y

    def decode(self, y: Vector) -> np.ndarray:
        return np.fromiter(self.levels, object, len(self.levels))[y.astype(int)]


Column: TypeAlias = Numbers | Levels


def coded(columns: Sequence[Column], values: Mapping[Hashable, Values]) -> Coded:
    if lacking := [column.name for column in columns if column.name not in values]:
        raise ValueError(
            f"frame has no column {lacking[0]!r}: for one that is unknown, pass a column of gaps."
        )
    return np.column_stack([column.encode(values[column.name]) for column in columns])
