"""Arguments with a value for each measurement: in their order, on their frame's lines, or as a matrix."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from jlrs import _frames
from jlrs._checks import numbers
from jlrs._lines import Lines
from jlrs._measurements import Entries, Labels, Measurements
from jlrs._measurements.labels import plain
from jlrs._tracing import concrete
from jlrs._types import Numbers

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

T = TypeVar("T")


def same_order(**arguments: object) -> None:
    """Refuse pandas objects that list the same lines in different orders, since they are paired by position."""
    indexes = {
        name: cast("pd.Series", value).index for name, value in arguments.items() if hasattr(value, "iloc")
    }
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise ValueError(
                f"{first} and {second} have the same index in different orders, and lines are paired by "
                "position: put both in the order of the measurements, with .loc."
            )


def _places(
    name: str, side: str, own: Sequence[Hashable] | None, wanted: Sequence[Hashable] | None, size: int
) -> np.ndarray:
    """Where the matrix's rows or columns stand in an argument: by label, if both have labels."""
    places = {plain(label): place for place, label in enumerate(own or ())}
    if wanted is None and set(places) == set(range(size)):
        wanted = range(size)
    if own is None or wanted is None or (list(own) == list(range(size)) and set(wanted) != set(own)):
        return np.arange(size)
    for label in wanted:
        if label not in places:
            raise ValueError(
                f"{name} has the matrix's shape, but no {side} {label!r}: give it the data's labels."
            )
    return np.array([places[label] for label in wanted])


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Some measurements, with what is known of where they came from."""

    count: int
    cells: Entries | None
    labels: Labels | None
    lines: Lines | None

    @classmethod
    def of(cls, X: Measurements, y: object = None) -> "Pairing":
        cells = X if isinstance(X, Entries) else None
        return cls(len(X), cells, getattr(X, "labels", None), Lines.of(X) or Lines.of(y))

    def is_matrix(self, values: object) -> bool:
        return self.cells is not None and _frames.shape_of(values)[:2] == self.cells.shape

    def _places(self, name: str, matrix: object) -> list[np.ndarray]:
        assert self.cells is not None
        sides = zip(
            ("row", "column"),
            _frames.axis_labels(matrix),
            self.labels or (None, None),
            self.cells.shape,
            strict=True,
        )
        return [_places(name, *side) for side in sides]

    def _at_cells(self, name: str, matrix: Numbers) -> Numbers:
        assert (X := self.cells) is not None
        if hasattr(matrix, "tocsr"):
            return np.asarray(
                cast("sparse.sparray", matrix).tocsr()[np.asarray(X.rows), np.asarray(X.cols)]
            ).ravel()
        xp, (down, across) = np if concrete(X, matrix) else jnp, self._places(name, matrix)
        return xp.asarray(numbers(name, matrix, real=False))[
            xp.asarray(down)[X.rows], xp.asarray(across)[X.cols]
        ]

    def column_of(self, name: str, matrix: object) -> object:
        """The measured cells of a matrix as one series, in which text, categories and dates stay what they are."""
        import pandas as pd

        assert (X := self.cells) is not None
        if hasattr(matrix, "tocsr") or isinstance(matrix, np.ma.MaskedArray):
            return self._at_cells(name, cast(Numbers, matrix))
        down, across = self._places(name, matrix)
        rows, cols = down[np.asarray(X.rows)], across[np.asarray(X.cols)]
        if not hasattr(matrix, "iloc"):
            return np.asarray(matrix)[rows, cols]
        columns = [column for _, column in cast("pd.DataFrame", matrix).items()]
        if all(column.dtype == "category" for column in columns):
            return pd.api.types.union_categoricals(columns, ignore_order=True)[cols * X.shape[0] + rows]
        return pd.concat(columns).array[cols * X.shape[0] + rows].to_numpy()

    def positions(self, name: str, length: int, own: Lines | None) -> np.ndarray | None:
        """Which lines of an argument to take; None for all."""
        return None if self.lines is None else self.lines.positions(name, length, own, self.count)

    def paired(self, name: str, values: T) -> "T | Numbers":
        """The argument with one value for each measurement, or else as it was, for the caller to refuse."""
        if values is None or not (shape := _frames.shape_of(values)):
            return values
        if self.is_matrix(values):
            return self._at_cells(name, cast(Numbers, values))
        kept = self.positions(name, shape[0], Lines.of(values))
        return values if kept is None else numbers(name, cast(Numbers, values), real=False)[kept]
