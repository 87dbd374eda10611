"""The map from a variable's z to its values. The data fix its segments, and a chain draws their ends in z."""

from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

Knots: TypeAlias = Float[np.ndarray, " segments+1"]  # in z
Vector: TypeAlias = Float[np.ndarray, " cells"]

_ATOM, _FEWEST = 0.04, 3  # the share of the cells that makes a value an atom; the cells of any segment
_MOST_LEVELS = 12  # different values that are taken to be the only possible ones, if they repeat
_CUTS = np.arange(-3.5, 4, 0.5)  # normal scores
_GROWTH, _REACH = (
    1.0,
    2,
)  # the most that a tail's slope grows, as a logarithm; its length, in ranges of the data


def _are_atoms(values: Vector, counts: Int[np.ndarray, " cells"], whole: bool) -> Bool[np.ndarray, " cells"]:
    """Which values have a chance of their own: those that are common, and a heap at either end."""
    n, distinct = counts.sum(), len(values)
    if (distinct <= _MOST_LEVELS and n >= _FEWEST * distinct) or (distinct == 2 and (whole or n > 2)):
        return np.ones(distinct, bool)
    atoms, ends = counts >= max(_ATOM * n, 2 * _FEWEST), [0, -1]
    inward = counts[1:-1][:_FEWEST].max(initial=1), counts[1:-1][-_FEWEST:].max(initial=1)
    atoms[ends] |= counts[ends] >= _FEWEST * np.where(values[ends] == 0, 1, np.add(inward, 1))
    return atoms


def _runs(
    atoms: Bool[np.ndarray, " cells"], counts: Int[np.ndarray, " cells"]
) -> Int[np.ndarray, " segments"]:
    """Where each segment begins: at an atom, after it, and at even steps of the normal score."""
    below, n = np.cumsum(counts) - counts, counts.sum()
    starts = {0, *np.flatnonzero(atoms), *np.flatnonzero(atoms[:-1]) + 1}
    for place in np.searchsorted(below, n * scipy.special.ndtr(_CUTS[np.argsort(abs(_CUTS), stable=True)])):
        if place < len(counts) and np.abs(below[place] - np.append(below[[*starts]], n)).min() >= _FEWEST:
            starts.add(place)
    return np.array(sorted(starts))


class Margin(NamedTuple):
    """Segments of z, each mapped to one value (an atom) or linearly to a range. An atom at an end has no bound."""

    low: Float[np.ndarray, " segments"]
    high: Float[np.ndarray, " segments"]
    least: float  # the natural limits
    most: float
    whole: bool

    @classmethod
    def of_levels(cls, count: int) -> "Margin":
        return cls(np.arange(float(count)), np.arange(float(count)), 0, count - 1, True)

    @classmethod
    def linear(cls, y: Vector) -> "Margin":
        return cls(y.min(keepdims=True), y.max(keepdims=True), -np.inf, np.inf, False)

    @classmethod
    def of(cls, y: Vector, most: float = np.inf) -> "Margin":
        """For these observed values, of which at least two differ."""
        (values, counts), whole = np.unique(y, return_counts=True), bool(np.all(y == y.round()))
        atoms, least = _are_atoms(values, counts, whole), 0 if values[0] >= 0 else -np.inf
        least = 1 if whole and values[0] == 1 else least
        if values[0] >= 0 and (values[-1] <= 1 or values[-1] == 100):
            most = 1 if values[-1] <= 1 else 100
        most, first = 0 if values[-1] <= 0 else most, _runs(atoms, counts)
        last, gaps = np.append(first[1:], len(values)) - 1, np.diff(values)
        # A range meets the next half way, and stops short of an atom by its own spacing.
        spacing = np.maximum((values[last] - values[first]) / np.maximum(last - first, 1), gaps.min())
        below, above = np.append(np.inf, gaps)[first], np.append(gaps, np.inf)[last]
        below = np.where(np.append(True, atoms)[first], np.minimum(below, spacing), below)
        above = np.where(np.append(atoms, True)[last + 1], np.minimum(above, spacing), above)
        low = np.maximum(values[first] - below / 2 * ~atoms[first], (least - whole + values[0]) / 2)
        high = np.minimum(values[last] + above / 2 * ~atoms[first], (most + whole + values[-1]) / 2)
        least, most = values[0] if atoms[0] else least, values[-1] if atoms[-1] else most
        return cls(low, high, float(least), float(most), whole)

    @property
    def atoms(self) -> Bool[np.ndarray, " segments"]:
        return self.low == self.high

    @property
    def two_valued(self) -> bool:
        return len(self.low) == 2 and bool(self.atoms.all())

    def place(self, y: Vector) -> tuple[Int[np.ndarray, " cells"], Vector]:
        """Each value's segment, and its position there, from 0 to 1. A new value may lie beyond the ends."""
        segments = np.searchsorted(self.high[:-1] / 2 + self.low[1:] / 2, y)
        widths = np.where(self.atoms, np.inf, self.high - self.low)[segments]
        found = (y - self.low[segments]) / widths + self.atoms[segments] / 2
        within = np.clip(found, 0, 1)
        beyond = (y < self.low[0]) | (y > self.high[-1])
        return segments, within + beyond * 2 * np.arcsinh((found - within) / 2)

    def _tail(self, excess: Vector, knots: Knots, end: int) -> Vector:
        """How far past an end the values lie. The slope keeps its trend, until a limit nears."""
        room = self.most - self.high[-1] if end else self.low[0] - self.least
        if self.atoms[end] or room <= 0:
            return 0 * excess
        widths, ranges = np.diff(knots[: len(self.low) + 1]), np.flatnonzero(~self.atoms)[:: 1 + 2 * end]
        spans, centres = self.high - self.low, np.cumsum(widths) - widths / 2
        # The last range alone has too few values for a slope.
        outer, inner = ranges[:2], ranges[2 : len(ranges) // 2 + 2] if len(ranges) > 3 else ranges[:2]
        slope, before = (spans[each].sum() / widths[each].sum() for each in (outer, inner))
        rate = np.log(slope / before) / (abs(centres[outer].mean() - centres[inner].mean()) or 1)
        far = slope * excess * np.exp(np.clip(rate * (excess + widths[outer].sum()) / 2, -_GROWTH, _GROWTH))
        if len(widths) > 1:
            # Uneven noise steepens a margin too, so a tail outruns a straight one only as far as the values lean.
            whole, middle = self.high[-1] - self.low[0], np.median(self.low + self.high)
            lean = max((self.high[-1] + self.low[0] - middle) * (1 if end else -1), 0)
            far = np.minimum(far, np.minimum(whole / widths.sum() * excess + _REACH * lean, _REACH * whole))
        return far / (1 + far / room)

    def values(self, z: Vector, knots: Knots) -> Vector:
        """Before any rounding."""
        count = len(self.low)
        at = np.searchsorted(knots[1:count], z)
        y = self.low[at] + (self.high - self.low)[at] * np.clip((z - knots[at]) / np.diff(knots)[at], 0, 1)
        for end, sign, excess in ((0, -1, knots[0] - z), (-1, 1, z - knots[count])):
            if (past := excess > 0).any():
                y[past] += sign * self._tail(excess[past], knots, end)
        return np.clip(y, self.least, self.most)

    def possible(self, y: Vector) -> Vector:
        """The nearest values that the variable can take."""
        if self.atoms.all():
            return self.low[self.place(y)[0]]
        return np.clip(y.round() if self.whole else y, self.least, self.most) + 0.0
