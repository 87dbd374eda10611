"""Arguments with a value for each measurement: in their order, on their frame's lines, by cell, or as a matrix."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from jlrs import _frames
from jlrs._cell_index import CellIndex, Places
from jlrs._checks import numbers, warn
from jlrs._frames import Axes
from jlrs._lines import Lines, axes_of
from jlrs._measurements import Entries, Labels, Measurements
from jlrs._measurements.labels import Sides, plain
from jlrs._sharding import host_if_whole
from jlrs._tracing import concrete
from jlrs._types import AnyArray, Numbers

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

T = TypeVar("T")
Reader: TypeAlias = Callable[[AnyArray, AnyArray], T]  # of cells, from their rows and columns


def _on_axis(
    name: str, side: str, axis: "pd.Index | None", wanted: Sequence[Hashable] | None, size: int
) -> Places:
    """Where the matrix's rows or columns stand in an argument: by label, if both have labels."""
    own, counted = [] if axis is None else list(map(plain, axis)), list(range(size))
    if own in ([], list(wanted or counted)):
        return np.arange(size)
    if set(own) == set(counted) == set(wanted or counted) and (not wanted or own == counted):
        how = "label" if wanted else "position, since the data have no labels"
        warn(f"{name} and the data number their {side}s in different orders, and they are paired by {how}.")
    if not wanted or (own == counted and set(wanted) != set(own)):
        return np.arange(size)
    places = {label: place for place, label in enumerate(own)}
    for label in wanted:
        if label not in places:
            raise ValueError(
                f"{name} has the matrix's shape, but no {side} {label!r}: give it the data's labels."
            )
    return np.array([places[label] for label in wanted])


def by_name(name: str, values: T, names: Sequence[Hashable]) -> "T | Numbers":
    """A series with a value for each of some names, in their order. Anything else goes by position."""
    index = axes_of(values).index
    if index is None or _frames.is_numbered(index) or not set(index) & set(names) or len(index) != len(names):
        return values
    if missing := [each for each in names if each not in index]:
        raise ValueError(f"{name} is labelled, but has nothing for {missing[0]!r}.")
    return numbers(name, cast(Numbers, values), real=False)[index.get_indexer_for(list(names))]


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
        return cls(
            len(X), cells, getattr(X, "labels", None), Lines.of(X), Sides() if cells is None else cells._sides
        )

    def beside(self, y: object) -> "Pairing":
        """If the measurements have no lines of their own, they take those of outcomes that are in their order."""
        shape = _frames.shape_of(y)
        one_each = shape in ((self.count,), (self.count, 1))
        if self.lines or not one_each or self.positions("y", shape[0], y) is not None:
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
            if not concrete(X):
                raise ValueError(f"{name} is sparse, and X is traced: read it at X's cells beforehand.")
            stored = cast("sparse.sparray", matrix).tocsr()
            read = self._reader(name, axes, lambda rows, cols: np.asarray(stored[rows, cols]).ravel())
        else:
            array = (np if concrete(X, matrix) else jnp).asarray(numbers(name, matrix, real=False))
            read = self._reader(name, axes, lambda rows, cols: array[rows, cols])
        values = read(X.rows, X.cols)
        if self.sides.unordered and values.dtype.kind != "c":
            return _from_either_triangle(
                name, values, read(X.cols, X.rows), host_if_whole(X.rows) != host_if_whole(X.cols)
            )
        return values

    def column_of(self, name: str, matrix: object) -> object:
        """The measured cells of a matrix as one series, in which text, categories and dates stay what they are."""
        assert (X := self.cells) is not None
        if _frames.holds_numbers(matrix):
            return self._numbers_at_cells(name, cast(Numbers, matrix), axes_of(matrix))
        return self._reader(name, axes_of(matrix), _frames.cell_reader(matrix))(X.rows, X.cols)

    def positions(self, name: str, length: int, source: object) -> Places | None:
        """Which lines of an argument to take; None for all."""
        index, own, X = axes_of(source).index, Lines.of(source), self.cells
        if (
            X is not None
            and concrete(X)
            and X.rows.ndim == 1
            and index is not None
            and not _frames.is_numbered(index)
        ):
            vouched = self.lines is not None and self.lines.vouch_for(own)
            if not vouched or (index.nlevels == 2 and self.sides.reversed_in(index.names)):
                kept = self.lines.kept if self.lines and self.lines.total == length != self.count else None
                if (found := CellIndex(name, index, X, self.labels, self.sides, kept).places()) is not None:
                    return None if np.array_equal(found, np.arange(length)) else found
        return None if self.lines is None else self.lines.positions(name, length, own, self.count)

    def paired(self, name: str, values: T, source: object = None) -> "T | Numbers":
        """The argument with one value for each measurement, or else as it was, for the caller to refuse."""
        if values is None or not (shape := _frames.shape_of(values)):
            return values
        if self.is_matrix(values, source):
            return self._numbers_at_cells(name, cast(Numbers, values), axes_of(source or values))
        kept = self.positions(name, shape[0], source or values)
        return values if kept is None else numbers(name, cast(Numbers, values), real=False)[kept]
