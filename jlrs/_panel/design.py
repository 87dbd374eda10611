"""Which cells of a panel are seen and which are treated, and all that follows from that alone."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

Mask: TypeAlias = Bool[np.ndarray, "units periods"]
Grid: TypeAlias = Float[np.ndarray, "units periods"]
PerCell: TypeAlias = Float[np.ndarray, " treated_cells"]
PerGroup: TypeAlias = Float[np.ndarray, " groups"]
GROUPINGS = (None, "time", "event_time", "unit")  # that every panel has
_HELD_OUT_SHARE = 1 / 4  # of the periods before treatment; the rest must still place the unit on the factors


def comparable(visible: Mask) -> Mask:
    """The cells whose unit and period a chain of visible cells joins, so that their effects are known."""
    if visible.all(axis=1).any():
        return np.broadcast_to(visible.any(axis=1, keepdims=True), visible.shape)
    (rows, cols), (units, periods) = np.nonzero(visible), visible.shape
    links = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, units + cols)), (units + periods,) * 2)
    parts = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return parts[:units, None] == parts[units:]


class Trait(NamedTuple):
    """Something that is fixed within each treated unit."""

    levels: Sequence[Hashable]
    codes: Int[np.ndarray, " units"]  # -1 where it is not known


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

    @functools.cached_property
    def spells(self) -> Mask:
        """The treated cells, and the unseen ones that follow one."""
        last_seen = np.maximum.accumulate(self.seen * np.arange(self.seen.shape[1]), axis=1)
        return np.take_along_axis(self.treated, last_seen, axis=1)

    def starts(self) -> Int[np.ndarray, "units periods"]:
        """The period in which each cell's spell began; -1 unless the one before that is seen to be untreated."""
        periods = np.arange(self.seen.shape[1])
        before = np.maximum.accumulate(np.where(self.spells, -1, periods), axis=1)
        return np.where(
            self.spells & (before >= 0) & np.take_along_axis(self.seen, before, axis=1), before + 1, -1
        )

    def held_out(self) -> "Design":
        """The design in which the last periods before treatment stand in for it."""
        periods, onsets = np.arange(self.seen.shape[1]), np.full(len(self.seen), self.seen.shape[1])
        onsets[self.treated_units] = self.onsets
        before = self.seen & (periods < onsets[:, None])
        count = np.minimum(np.ceil(_HELD_OUT_SHARE * before.sum(axis=1)), self.treated.sum(axis=1))
        held = before & (np.cumsum(before[:, ::-1], axis=1)[:, ::-1] <= count[:, None])
        held &= before.sum(axis=1, keepdims=True) > 1
        visible = before & ~held
        held &= comparable(visible)
        return Design(visible | held, held)


class Groups:
    """Sets of treated cells to average: all of them, and then those of each time, event time, unit and trait.

    A cell with no weight is in none, and one whose event time or trait is not known is in none of those.
    """

    def __init__(
        self, design: Design, event_times: PerCell, weights: PerCell, traits: Mapping[Hashable, Trait]
    ) -> None:
        self.design, self.event_times, self.weights, self.traits = design, event_times, weights, traits
        units, periods = design.cells
        values = dict[Hashable, np.ndarray](
            zip(GROUPINGS, (0 * units, periods, event_times, units), strict=True)
        )
        values |= {name: np.where(own.codes < 0, np.nan, own.codes)[units] for name, own in traits.items()}
        self.keys: dict[
            Hashable, Int[np.ndarray, " own"]
        ] = {}  # the period, event time, unit or code of each group
        self.slices: dict[Hashable, slice] = {}
        self.members, self.count = (
            np.full((len(values), len(units)), -1),
            0,
        )  # each cell's group in each grouping
        for (by, own), members in zip(values.items(), self.members, strict=True):
            keys, places = np.unique(own[known := (weights > 0) & ~np.isnan(own)], return_inverse=True)
            self.keys[by], members[known] = keys.astype(int), self.count + places
            self.slices[by] = slice(self.count, self.count + len(keys))
            self.count += len(keys)
        self.sizes = self.sums(np.ones(len(units)))
        # Kish's effective number of treated units. Only an event time can repeat within one, and seldom does.
        own = np.bincount(units, weights)[units]
        shares = [weights if by in ("time", "event_time") else own for by in values]
        self.effective_treated = self.sizes**2 / self.sums(np.stack(shares))
        self.effective_untreated = 1 / self.means(1 / design.untreated.sum(axis=0)[periods])

    def sums(self, values: Float[np.ndarray, "*groupings treated_cells"]) -> PerGroup:
        """With the cells' weights."""
        terms = np.broadcast_to(values * self.weights, self.members.shape)
        return np.bincount(self.members.ravel() + 1, terms.ravel(), self.count + 1)[1:]

    def means(self, values: PerCell) -> PerGroup:
        """Of the values that are not NaN; NaN if there are none."""
        with np.errstate(invalid="ignore"):
            return self.sums(np.nan_to_num(values)) / self.sums(~np.isnan(values))

    def units(self) -> Int[np.ndarray, " groups"]:
        """How many each group has."""
        pairs = np.unique((self.members + 1) * (count := len(self.design.seen)) + self.design.cells[0])
        return np.bincount(pairs // count, minlength=self.count + 1)[1:]
