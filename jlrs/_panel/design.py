"""Which cells of a panel are seen and which are treated, and all that follows from that alone."""

import dataclasses
import functools
from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

Mask: TypeAlias = Bool[np.ndarray, "units periods"]
Grid: TypeAlias = Float[np.ndarray, "units periods"]
PerCell: TypeAlias = Float[np.ndarray, " treated_cells"]
PerGroup: TypeAlias = Float[np.ndarray, " groups"]
GROUPINGS = (None, "time", "event_time", "unit")
_HELD_OUT_SHARE = 1 / 4  # of the periods before treatment; the rest must still place the unit on the factors


def comparable(visible: Mask) -> Mask:
    """The cells whose unit and period a chain of visible cells joins, so that their effects are known."""
    if visible.all(axis=1).any():
        return np.broadcast_to(visible.any(axis=1, keepdims=True), visible.shape)
    (rows, cols), (units, periods) = np.nonzero(visible), visible.shape
    links = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, units + cols)), (units + periods,) * 2)
    parts = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return parts[:units, None] == parts[units:]


@dataclasses.dataclass(frozen=True)
class Design:
    """Every treated cell is seen. Arrays over treated cells list them unit by unit."""

    seen: Mask
    treated: Mask

    @functools.cached_property
    def untreated(self) -> Mask:
        return self.seen & ~self.treated

    @functools.cached_property
    def cells(self) -> tuple[Int[np.ndarray, " treated_cells"], ...]:
        """The unit and the period of each treated cell."""
        return np.nonzero(self.treated)

    @functools.cached_property
    def treated_units(self) -> Int[np.ndarray, " treated_units"]:
        return np.flatnonzero(self.treated.any(axis=1))

    @functools.cached_property
    def controls(self) -> Int[np.ndarray, " controls"]:
        """The units that are never treated."""
        return np.flatnonzero(~self.treated.any(axis=1) & self.seen.any(axis=1))

    @functools.cached_property
    def onsets(self) -> Int[np.ndarray, " treated_units"]:
        """The first treated period of each treated unit."""
        return self.treated[self.treated_units].argmax(axis=1)

    def event_times(self) -> Int[np.ndarray, "units periods"]:
        """For a treated cell, how many periods ago its spell began. An unseen cell is as the one before it."""
        periods = np.arange(self.seen.shape[1])
        spells = np.take_along_axis(self.treated, np.maximum.accumulate(self.seen * periods, axis=1), axis=1)
        return periods - np.maximum.accumulate(np.where(spells, -1, periods), axis=1) - 1

    def held_out(self) -> tuple["Design", Int[np.ndarray, " held_cells"]]:
        """The design in which the last periods before treatment stand in for it, and their event times."""
        periods, onsets = np.arange(self.seen.shape[1]), np.full(len(self.seen), self.seen.shape[1])
        onsets[self.treated_units] = self.onsets
        before = self.seen & (periods < onsets[:, None])
        count = np.minimum(np.ceil(_HELD_OUT_SHARE * before.sum(axis=1)), self.treated.sum(axis=1))
        held = before & (np.cumsum(before[:, ::-1], axis=1)[:, ::-1] <= count[:, None])
        held &= before.sum(axis=1, keepdims=True) > 1
        visible = before & ~held
        held &= comparable(visible)
        return Design(visible | held, held), (periods - onsets[:, None])[held]


class Groups:
    """Sets of treated cells to average: all of them, and then those of each time, event time and unit."""

    def __init__(self, design: Design, event_times: Int[np.ndarray, " treated_cells"]) -> None:
        units, periods = design.cells
        self.keys: dict[str | None, np.ndarray] = {}  # the time, event time or unit of each group
        self.slices: dict[str | None, slice] = {}
        members, self.count = [], 0
        for by, values in zip(GROUPINGS, (0 * units, periods, event_times, units), strict=True):
            self.keys[by], places = np.unique(values, return_inverse=True)
            members.append(self.count + places)
            self.slices[by] = slice(self.count, self.count + len(self.keys[by]))
            self.count += len(self.keys[by])
        self.members = np.stack(members)  # for each grouping, the group of each cell
        self.sizes = self.sums(np.ones(len(units)))
        own = np.bincount(units)[units]
        # Kish's effective number of treated units. Only an event time can repeat within one, and seldom does.
        self.effective_treated = self.sizes**2 / self.sums(np.stack([own, 0 * own + 1, 0 * own + 1, own]))
        self.effective_untreated = 1 / self.means(1 / design.untreated.sum(axis=0)[periods])

    def sums(self, values: Float[np.ndarray, "*groupings treated_cells"]) -> PerGroup:
        return np.bincount(
            self.members.ravel(), np.broadcast_to(values, self.members.shape).ravel(), self.count
        )

    def means(self, values: PerCell) -> PerGroup:
        """Of the values that are not NaN; NaN if there are none."""
        with np.errstate(invalid="ignore"):
            return self.sums(np.nan_to_num(values)) / self.sums(~np.isnan(values))
