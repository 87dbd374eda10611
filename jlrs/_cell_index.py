"""What the index of a series says of the cells that its values belong to.

An index that names every measured cell is read by label. One that names other cells, rows or columns is refused.
Whole numbers may be a frame's line numbers that only happen to be labels too, so those get a warning at most.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from jaxtyping import Int

from jlrs._lines import out_of_line
from jlrs._measurements import Entries
from jlrs._measurements.labels import Labels, Sides
from jlrs._spelling import spelling

if TYPE_CHECKING:
    import pandas as pd

Places: TypeAlias = Int[np.ndarray, " n"]


def _as_index(labels: Sequence[Hashable]) -> "pd.Index":
    import pandas as pd

    return pd.Index(list(labels), tupleize_cols=False)


def _found(side: "pd.Index", labels: "pd.Index") -> Places:
    """Each label's place on a side, or -1."""
    return side.get_indexer(labels.to_flat_index()) if side.is_unique else np.full(len(labels), -1)


def found_by_spelling(side: "pd.Index", labels: "pd.Index") -> Places:
    """`_found`, but if none is there as it stands, "2007" finds 2007 and "A" finds "a"."""
    places = _found(side, labels)
    if (places >= 0).any() or "string" not in (side.inferred_type, labels.inferred_type):
        return places
    codes, distinct = labels.to_flat_index().factorize(use_na_sentinel=False)
    return _found(*(_as_index(list(map(spelling, each))) for each in (side, distinct)))[codes]


class CellIndex:
    """An argument's index beside some entries. If it has their frame's lines, those that were `kept` are given."""

    def __init__(
        self,
        name: str,
        index: "pd.Index",
        X: Entries,
        labels: Labels | None,
        sides: Sides,
        kept: Places | None,
    ) -> None:
        self.name, self.index, self.width, self.sides = name, index, X.shape[1], sides
        self.cells, self.labelled = np.array([X.rows, X.cols], np.int64), labels is not None
        self.labels = [_as_index(side) for side in labels or map(range, X.shape)]
        self.lines = np.arange(len(index)) if kept is None else kept
        self.levels = [index.get_level_values(level) for level in range(index.nlevels)]

    def _keys(self, cells: np.ndarray, folded: bool = False) -> Places:
        rows, cols = np.sort(cells, axis=0) if folded else cells
        return np.where((rows < 0) | (cols < 0), -1, rows * self.width + cols)

    def _object(self, what: str, sure: bool) -> None:
        out_of_line(
            f"{self.name}, labelled {self.index[:2].tolist()} and so on,", "the measurements", what, sure
        )

    def _by_cell(self) -> Places | None:
        """For an index of (row, column) pairs, or of (column, row) pairs."""
        import pandas as pd

        names, folded = self.index.names, self.sides.unordered
        steps = [-1] if self.sides.reversed_in(names) else [1] if self.sides.straight_in(names) else [1, -1]
        readings = [np.array(list(map(_found, self.labels, self.levels[::step]))) for step in steps]
        wanted = self._keys(self.cells, folded)
        if any(np.array_equal(self._keys(cells, folded)[self.lines], wanted) for cells in readings):
            return self.lines
        for cells in readings:
            if not np.isin(wanted, own := self._keys(cells, folded)).all():
                continue
            if not self.labelled and len(self.lines) == len(wanted):
                self._object("the same positions in different orders", sure=False)
                return self.lines
            known = np.flatnonzero(own >= 0)
            if not (listed := pd.Index(own[known])).is_unique:
                what = (
                    "pairs without an order, some listed twice"
                    if folded
                    else "the same cells in different orders"
                )
                self._object(what, sure=True)
            return known[listed.get_indexer(wanted)]
        return None

    def _check_rows_and_columns(self) -> None:
        """Any level that is of the matrix's rows or columns must have those of the measurements."""
        levels = self.levels + [self.index] * (len(self.levels) > 1)
        found = {
            (level, axis): found_by_spelling(side, labels[self.lines])
            for level, labels in enumerate(levels)
            for axis, side in enumerate(self.labels)
        }
        agreed = [
            (level, axis)
            for (level, axis), own in found.items()
            if np.all((own == self.cells[axis]) | (self.sides.unordered & (own == self.cells[1 - axis])))
        ]
        for (level, axis), own in found.items():
            if any(level == other or axis == side for other, side in agreed):
                continue
            side, whole, what = self.labels[axis], levels[level].dtype.kind in "iu", ("rows", "columns")[axis]
            counting = whole and side.dtype.kind in "iu" and side.min() <= 1  # as line numbers do
            if np.array_equal(np.sort(own), np.sort(self.cells[axis])):
                self._object(f"the same {what} in different orders", sure=not whole)
            elif 2 * np.sum(own >= 0) >= len(own) and not counting:
                self._object(f"different {what}", sure=not whole)

    def places(self) -> Places | None:
        """Which line belongs to each measurement; None if the index does not say."""
        if len(self.levels) == 2 and (found := self._by_cell()) is not None:
            return found
        if self.labelled and len(self.lines) == self.cells.shape[1]:
            self._check_rows_and_columns()
        return None
