"""Arguments with a value for each measurement: in their order, on their frame's lines, by cell, or as a matrix."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jlrs import _frames
from jlrs._checks import numbers
from jlrs._frames import Axes
from jlrs._lines import Lines, Sides, axes_of, out_of_line
from jlrs._measurements import Entries, Labels, Measurements
from jlrs._measurements.labels import plain
from jlrs._tracing import concrete
from jlrs._types import AnyArray, Numbers

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

T = TypeVar("T")
Places: TypeAlias = Int[np.ndarray, " n"]
Reader: TypeAlias = Callable[[AnyArray, AnyArray], T]  # of cells, from their rows and columns


def _reordered(a: "pd.Index", b: "pd.Index") -> bool:
    if a.nlevels > 1 and len(set(a.names)) == a.nlevels and set(a.names) == set(b.names):
        b = cast("pd.MultiIndex", b).reorder_levels(a.names)
    if len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    return bool(a.isin(b).all() and b.isin(a).all())


def same_order(**arguments: object) -> None:
    """Refuse containers that list the same lines in different orders, since they are paired by position."""
    indexes = {
        name: index for name, value in arguments.items() if (index := axes_of(value).index) is not None
    }
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if _reordered(a, b):
            out_of_line(first, second, "the same index in different orders")


def _on_axis(
    name: str, side: str, axis: "pd.Index | None", wanted: Sequence[Hashable] | None, size: int
) -> Places:
    """Where the matrix's rows or columns stand in an argument: by label, if both have labels."""
    own, counted = [] if axis is None else list(map(plain, axis)), list(range(size))
    wanted = list(wanted or (counted if set(own) == set(counted) else own))
    if own in ([], wanted) or (own == counted and set(wanted) != set(own)):
        return np.arange(size)
    places = {label: place for place, label in enumerate(own)}
    for label in wanted:
        if label not in places:
            raise ValueError(
                f"{name} has the matrix's shape, but no {side} {label!r}: give it the data's labels."
            )
    return np.array([places[label] for label in wanted])


def _from_either_triangle(name: str, upper: AnyArray, lower: AnyArray) -> AnyArray:
    """For pairs without an order. A triangle that was left out holds zeros or NaN."""
    xp = np if concrete(upper, lower) else jnp
    empty, other_empty = ((values == 0) | (values != values) for values in (upper, lower))
    if xp is np and np.any(differ := ~(empty | other_empty | np.isclose(upper, lower))):
        at = np.argmax(differ)
        raise ValueError(
            f"Pairs have no order in these data, but {name} has {upper.ravel()[at]:g} for one and "
            f"{lower.ravel()[at]:g} for its mirror image: make it symmetric, or keep one triangle."
        )
    return xp.where(empty & (lower == lower), lower, upper)


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Some measurements, with what is known of where they came from."""

    count: int
    cells: Entries | None
    labels: Labels | None
    lines: Lines | None
    sides: Sides

    @classmethod
    def of(cls, X: Measurements) -> "Pairing":
        cells = X if isinstance(X, Entries) else None
        return cls(len(X), cells, getattr(X, "labels", None), Lines.of(X), Sides.of(X))

    def beside(self, y: object) -> "Pairing":
        """If the measurements have no lines of their own, they take those of outcomes that are in their order."""
        shape = _frames.shape_of(y)
        if self.lines or shape != (self.count,) or self.positions("y", shape[0], y) is not None:
            return self
        return dataclasses.replace(self, lines=Lines.of(y))

    def _transposed(self, axes: Axes) -> bool:
        return axes.columns is not None and self.sides.reversed_in(axes.names)

    def is_matrix(self, values: object, source: object = None) -> bool:
        """Whether it has the shape of M. `source` is an object that remembers the container, if that is gone."""
        if self.cells is None or len(shape := _frames.shape_of(values)[:2]) < 2:
            return False
        return shape[:: -1 if self._transposed(axes_of(source or values)) else 1] == self.cells.shape

    def _reader(self, name: str, axes: Axes, take: Reader[T]) -> Reader[T]:
        """From a way to read an argument at its own positions, one to read it at those of M."""
        assert self.cells is not None
        step = -1 if self._transposed(axes) else 1
        sides = zip(
            ("row", "column"), axes[::step], self.labels or (None, None), self.cells.shape, strict=True
        )
        xp = np if concrete(self.cells) else jnp
        down, across = (xp.asarray(_on_axis(name, *side)) for side in sides)
        return lambda rows, cols: take(*(down[rows], across[cols])[::step])

    def _numbers_at_cells(self, name: str, matrix: Numbers, axes: Axes) -> AnyArray:
        assert (X := self.cells) is not None
        if hasattr(matrix, "tocsr"):
            stored = cast("sparse.sparray", matrix).tocsr()
            read = self._reader(name, axes, lambda rows, cols: np.asarray(stored[rows, cols]).ravel())
        else:
            array = (np if concrete(X, matrix) else jnp).asarray(numbers(name, matrix, real=False))
            read = self._reader(name, axes, lambda rows, cols: array[rows, cols])
        values = read(X.rows, X.cols)
        if self.sides.unordered and values.dtype.kind != "c":
            return _from_either_triangle(name, values, read(X.cols, X.rows))
        return values

    def column_of(self, name: str, matrix: object) -> object:
        """The measured cells of a matrix as one series, in which text, categories and dates stay what they are."""
        assert (X := self.cells) is not None
        if _frames.holds_numbers(matrix):
            return self._numbers_at_cells(name, cast(Numbers, matrix), axes_of(matrix))
        return self._reader(name, axes_of(matrix), _frames.cell_reader(matrix))(X.rows, X.cols)

    def _by_cell(self, name: str, index: "pd.MultiIndex") -> Places | None:
        """Where the measured cells stand in an index of (row, column) pairs, if that is what it is."""
        import pandas as pd

        assert (X := self.cells) is not None

        def keys(rows: AnyArray, cols: AnyArray, folded: bool = False) -> Places:
            rows, cols = np.sort([rows, cols], axis=0) if folded else np.asarray([rows, cols])
            return np.where((rows < 0) | (cols < 0), -1, rows.astype(np.int64) * X.shape[1] + cols)

        sides = [pd.Index(list(side), tupleize_cols=False) for side in self.labels or map(range, X.shape)]
        step, folded = -1 if self.sides.reversed_in(index.names) else 1, self.sides.unordered
        levels, wanted = [index.get_level_values(level) for level in (0, 1)], keys(X.rows, X.cols, folded)
        kept = self.lines.kept if self.lines and self.lines.total == len(index) else None
        for reading in (levels[::step], levels[::-step]):
            rows, cols = (side.get_indexer(level) for side, level in zip(sides, reading, strict=True))
            own = keys(rows, cols, folded)
            if np.array_equal(own if kept is None else own[kept], wanted):
                return np.arange(len(index)) if kept is None else kept
            if np.isin(wanted, own).all():
                known = np.flatnonzero(own >= 0)
                if not (listed := pd.Index(keys(rows, cols)[known])).is_unique:
                    out_of_line(name, "the measurements", "the same cells in different orders")
                found, mirrored = (
                    listed.get_indexer(keys(*at)) for at in ((X.rows, X.cols), (X.cols, X.rows))
                )
                return known[np.where(found < 0, mirrored, found)]
        return None

    def _check_one_side(self, name: str, index: "pd.Index") -> None:
        """Refuse an index of the matrix's rows, or of its columns, that are not those of the measurements."""
        import pandas as pd

        assert (X := self.cells) is not None
        sides = zip(("row", "column"), self.labels or map(range, X.shape), (X.rows, X.cols), strict=True)
        wanted = {
            (axis, side): pd.Index([side[place] for place in np.asarray(places)], tupleize_cols=False)
            for axis, side, places in sides
            if len(index) == self.count <= len(side)
        }
        if any(map(index.equals, wanted.values())):
            return
        for (axis, side), labels in wanted.items():
            # Whole numbers may be a frame's line numbers, which only happen to be labels too.
            others = index.dtype.kind not in "iu" and set(map(plain, index)) <= set(side)
            if labels.is_unique and (others or _reordered(index, labels)):
                what = (
                    "the same labels in different orders" if labels.isin(index).all() else "different labels"
                )
                out_of_line(f"{name}, labelled as the {axis}s {list(index[:3])},", "the measurements", what)

    def positions(self, name: str, length: int, source: object) -> Places | None:
        """Which lines of an argument to take; None for all."""
        index, own = axes_of(source).index, Lines.of(source)
        known = self.cells is not None and concrete(self.cells) and self.cells.rows.ndim == 1
        if known and index is not None and not _frames.is_numbered(index):
            pairs = index.nlevels == 2
            vouched = self.lines is not None and self.lines.vouch_for(own)
            if not vouched or (pairs and self.sides.reversed_in(index.names)):
                if pairs and (found := self._by_cell(name, cast("pd.MultiIndex", index))) is not None:
                    return None if np.array_equal(found, np.arange(length)) else found
                self._check_one_side(name, index)
        return None if self.lines is None else self.lines.positions(name, length, own, self.count)

    def paired(self, name: str, values: T, source: object = None) -> "T | Numbers":
        """The argument with one value for each measurement, or else as it was, for the caller to refuse."""
        if values is None or not (shape := _frames.shape_of(values)):
            return values
        if self.is_matrix(values, source):
            return self._numbers_at_cells(name, cast(Numbers, values), axes_of(source or values))
        kept = self.positions(name, shape[0], source or values)
        return values if kept is None else numbers(name, cast(Numbers, values), real=False)[kept]
