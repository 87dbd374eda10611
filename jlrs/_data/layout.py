"""What some measurements are called, and so which value of an argument belongs to each.

An argument may have a value for each measurement, for each line of the frame that they came from, or for each
cell of the matrix. Its index may name those lines, the cells, or the cells' rows or columns.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy

from jlrs._data.alignment import Lines, Places, as_index, find, is_numbered, lacking, on_axis, refusal
from jlrs._data.checks import numbers
from jlrs._data.frames import Axes, axes, cells_of, holds_numbers, line_labels, shape_of
from jlrs._data.labels import Labels, Sides
from jlrs._jax.imports import pd
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray


class Cells(NamedTuple):
    """The positions of some entries in a matrix."""

    rows: AnyArray
    cols: AnyArray
    shape: tuple[int, int]


def _ambiguous(name: str) -> ValueError:
    return refusal(name, "they are small whole numbers, which could as well be counting its lines")


def _from_either_triangle(name: str, given: AnyArray, mirrored: AnyArray, off_diagonal: AnyArray) -> AnyArray:
    """For pairs without an order, from a symmetric matrix or one with a triangle of zeros or NaN."""
    xp = np if concrete(given, mirrored) else jnp
    empty, other_empty = ((values == 0) | (values != values) for values in (given, mirrored))
    has_both = xp is np and np.any((~empty & ~other_empty)[off_diagonal])
    if has_both and np.any(differ := ~np.isclose(given, mirrored) & ~np.isnan(given + mirrored)):
        raise ValueError(
            f"Pairs have no order in these data, but {name} differs between measurement "
            f"{np.argwhere(differ)[0, 0]} and its mirror image: make it symmetric, or keep one triangle."
        )
    return xp.where(empty & (mirrored == mirrored), mirrored, given)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Of `count` measurements: the lines that they came from, and for entries their cells and labels."""

    count: int
    lines: Lines | None = None
    cells: Cells | None = None
    labels: Labels | None = None
    sides: Sides = Sides()

    @property
    def length(self) -> int:
        """Of a vector that goes by position."""
        return self.count

    def beside(self, y: object, *others: object) -> "Layout":
        """Where the measurements lack labels, those of y stand in, or else those that the others agree on."""
        given = self._with_labels_of(y)
        layout = functools.reduce(Layout._with_labels_of, others, given)
        if layout is not given and any(given._order(each) != layout._order(each) for each in others):
            raise ValueError(
                "The arguments have the same labels in different orders, and neither X nor y has labels to say "
                "which is theirs: put them in one order."
            )
        return layout

    def _with_labels_of(self, values: object) -> "Layout":
        if self.is_matrix(values):
            own = axes(values)
            if self.labels or any(axis is None or axis.dtype.kind in "iu" for axis in own):
                return self
            rows, columns = (() if axis is None else tuple(axis) for axis in own[:: self._step(own)])
            return dataclasses.replace(self, labels=Labels(rows, columns))
        if self._has_line_labels() or (lines := Lines.of(values)) is None:
            return self
        places = self._by_position(lines.total)
        if places is None or self._by_cell("An argument", lines.index, places) is not None:
            return self
        kept = None if lines.total == self.count else places
        return dataclasses.replace(self, lines=dataclasses.replace(lines, kept=kept))

    def _order(self, values: object) -> list[list[int]]:
        """Where each axis of an argument is read, if not in its own order."""
        found = []
        if self.is_matrix(values):
            found = self._on_axes("An argument", axes(values))
        elif (index := line_labels(values)) is not None:
            found = [self.places("An argument", len(index), index)]
        return [each.tolist() for each in found if each is not None and (np.diff(each) < 0).any()]

    def aligned(self, name: str, values: Any, own: Axes | None = None) -> Any:
        """An argument with one number for each measurement; or else as it was, for the caller to refuse.

        `own` has the labels of a container that has been turned into an array.
        """
        if values is None or not (shape := shape_of(values)):
            return values
        if self.is_matrix(values, own):
            return self.at_cells(name, values, own)
        places = self.places(name, shape[0], line_labels(values) if own is None else own.index)
        return values if places is None else numbers(name, values, real=False)[places]

    def _step(self, own: Axes) -> int:
        """-1 if the names of a matrix's axes say that it is transposed."""
        return -1 if own.columns is not None and self.sides.reversed_in(own.names) else 1

    def is_matrix(self, values: object, own: Axes | None = None) -> bool:
        """Whether it has the shape of M."""
        if self.cells is None or len(shape := shape_of(values)[:2]) < 2:
            return False
        return (
            sorted(shape) == sorted(self.cells.shape)
            and shape[:: self._step(own or axes(values))] == self.cells.shape
        )

    def _on_axes(self, name: str, own: Axes) -> list[Places | None]:
        sides = zip(("row", "column"), own[:: self._step(own)], self.labels or (None, None), strict=True)
        return [on_axis(name, *side) for side in sides]

    def at_cells(self, name: str, matrix: Any, own: Axes | None = None, *, as_numbers: bool = True) -> Any:
        """The measured cells of a matrix. Without `as_numbers`, text, categories and dates stay what they are."""
        assert (cells := self.cells) is not None
        own, xp = own or axes(matrix), np if concrete(cells, matrix) else jnp
        step, orders = self._step(own), self._on_axes(name, own)
        index = self.lines.index if self.lines else None
        if index is not None and set(getattr(matrix, "dims", ())[2:]) & set(index.names):
            raise ValueError(f"{name} has a value for each line of the data: pass its to_series().")

        def places(*pair: AnyArray) -> tuple[AnyArray, ...]:
            found = (
                at if order is None else xp.asarray(order)[at] for order, at in zip(orders, pair, strict=True)
            )
            return tuple(map(xp.asarray, found))[::step]

        if hasattr(matrix, "tocsr"):
            if xp is jnp:
                raise ValueError(f"{name} is sparse, and X is traced: read it at X's cells beforehand.")
            array = scipy.sparse.csr_array(matrix)
        elif as_numbers or holds_numbers(matrix):
            array = xp.asarray(numbers(name, matrix, real=False))
        else:
            return cells_of(matrix, *map(np.asarray, places(cells.rows, cells.cols)))
        values = array[places(cells.rows, cells.cols)]
        if not self.sides.unordered or values.dtype.kind == "c":
            return values
        off_diagonal = host_if_whole(cells.rows) != host_if_whole(cells.cols)
        return _from_either_triangle(name, values, array[places(cells.cols, cells.rows)], off_diagonal)

    def _has_line_labels(self) -> bool:
        """Whether every measurement has one, as the zeros for absent pairs do not."""
        return self.lines is not None and self.lines.index is not None and len(self.lines) == self.count

    def _by_position(self, length: int) -> Places | None:
        """None if nothing of that length can be paired."""
        if length == self.count:
            return np.arange(length)
        whole = self.lines is not None and length == self.lines.total and len(self.lines) == self.count
        return self.lines.kept if self.lines and whole else None

    def places(self, name: str, length: int, index: "pd.Index | None") -> Places | None:
        """Which of an argument's lines to take; None for all, as they are."""
        if index is None:
            return None if length == self.count else self._by_position(length)
        found = self._by_label(name, index, self._by_position(length))
        return None if found is None or np.array_equal(found, np.arange(length)) else found

    def _by_label(self, name: str, index: "pd.Index", by_position: Places | None) -> Places | None:
        lines, found = self.lines, None
        if (by_name := self._by_named_side(name, index)) is not None:
            return by_name
        if lines is not None and lines.index is not None:
            given = lines.comparable(index)
            if self._has_line_labels():
                if lines.kept is not None and given.equals(lines.index):  # its labels may repeat
                    return lines.kept
                if ((found := find(given, lines.labels())) >= 0).all():
                    if by_position is not None and (found != by_position).any() and lines.may_count(index):
                        raise _ambiguous(name)
                    return found
            elif given.equals(lines.index):
                raise ValueError(
                    f"{name} has the frame's lines, but the absent pairs that count as zeros have none: "
                    "give it in the matrix's shape."
                )
        if (by_cell := self._by_cell(name, index, by_position)) is not None:
            return by_cell
        if lines is not None and found is not None and not (is_numbered(index) and lines.are_names):
            raise lines.lacking(name, given, found)
        return by_position

    def _by_named_side(self, name: str, index: "pd.Index") -> Places | None:
        """For one value for each row, or for each column, under an index that has that side's name."""
        names, lines = list(self.sides[:2]), self.lines.index if self.lines else None
        if index.name is None or names.count(index.name) != 1 or self.sides.unordered or not index.is_unique:
            return None
        # A frame's index may be named as one of its columns.
        if lines is not None and lines.name == index.name:
            return None
        axis = names.index(index.name)
        if not (self.cells and self.labels and self.labels[axis] and concrete(self.cells)):
            return None
        wanted = as_index(self.labels[axis])[np.asarray(self.cells[axis])]
        if ((found := find(index, wanted)) < 0).any():
            raise lacking(name, ("row", "column")[axis], index, wanted, found)
        return found

    def _by_cell(self, name: str, index: "pd.Index", by_position: Places | None) -> Places | None:
        """None if the index says nothing of cells, rows or columns."""
        cells = self.cells
        if cells is None or not concrete(cells) or cells.rows.ndim > 1:
            return None
        if is_numbered(index) and len(index) > max(cells.shape):  # too long to name rows or columns
            return None
        measured = np.array([cells.rows, cells.cols], np.int64)
        sides = [as_index(side) for side in self.labels or map(range, cells.shape)]
        found = self._by_pair(name, index, by_position, measured, sides) if index.nlevels == 2 else None
        if found is not None:
            return found
        if self.labels is None or by_position is None:
            return None
        return self._by_side(name, index[by_position], by_position, measured, sides)

    def _by_pair(
        self,
        name: str,
        index: "pd.Index",
        by_position: Places | None,
        measured: np.ndarray,
        sides: list["pd.Index"],
    ) -> Places | None:
        """For an index of (row, column) pairs, or of (column, row) pairs."""

        def keys(pairs: np.ndarray) -> "pd.Index":
            rows, cols = np.sort(pairs, axis=0) if self.sides.unordered else pairs
            return pd.Index(np.where((rows < 0) | (cols < 0), -1, rows * len(sides[1]) + cols))

        levels, wanted = [index.get_level_values(level) for level in (0, 1)], keys(measured)
        steps = [1] if self.sides.straight_in(index.names) else [1, -1]
        steps = [-1] if self.sides.reversed_in(index.names) else steps
        readings = [keys(np.array(list(map(find, sides, levels[::step])))) for step in steps]
        if by_position is not None and any(own[by_position].equals(wanted) for own in readings):
            return by_position
        for own in readings:
            if not wanted.isin(own).all():
                continue
            if self.labels is None and by_position is not None:
                raise refusal(name, "its cells are numbered in another order, and the data have no labels")
            if ((found := find(own, wanted)) < 0).any():
                mend = ", as pairs have no order in these data" * self.sides.unordered
                raise refusal(name, f"the cell of measurement {np.argmin(found)} is listed twice{mend}")
            return found
        return None

    def _by_side(
        self, name: str, index: "pd.Index", by_position: Places, measured: np.ndarray, sides: list["pd.Index"]
    ) -> Places | None:
        """For an index with a level of the rows' or the columns' labels."""
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        levels += [index] * (index.nlevels > 1)
        found = {
            (level, axis): find(sides[axis], levels[level])
            for level, axis in itertools.product(range(len(levels)), (0, 1))
        }
        agreed = [
            (level, axis)
            for (level, axis), own in found.items()
            if np.all((own == measured[axis]) | (self.sides.unordered & (own == measured[1 - axis])))
        ]
        for (level, axis), own in found.items():
            if sides[axis].empty or any(level == other or axis == side for other, side in agreed):
                continue
            given, wanted = levels[level], sides[axis][measured[axis]]
            shuffled = np.array_equal(np.sort(own), np.sort(measured[axis]))
            if shuffled and given.is_unique:
                if given.dtype.kind in "iu" and sides[axis].dtype.kind in "iu" and sides[axis].min() <= 1:
                    raise _ambiguous(name)
                return by_position[find(given, wanted)]
            # Whole numbers may be a frame's line numbers, some of which happen to be labels too.
            if (
                shuffled
                or ((own >= 0).mean() > 0.5 and len(levels) > 1)
                or ((own >= 0).any() and given.dtype.kind not in "iu")
            ):
                what = ("row", "column")[axis]
                if ((places := find(given, wanted)) < 0).any():
                    raise lacking(name, what, given, wanted, places)
                raise refusal(name, f"it has other {what}s than the measurements")
        return by_position if agreed else None


def in_order_of(first: object, name: str, second: object) -> tuple[Places | None, Lines | None]:
    """Of two arguments with a line for each measurement: the order that aligns the second, and their lines."""
    lines, own = Lines.of(first), Lines.of(second)
    if lines is None or own is None or lines.total == 1 or own.total == 1:
        return None, max(lines, own, key=lambda each: len(each or ()))
    return Layout(lines.total, lines).places(name, own.total, own.index), lines
