"""A caller's containers, of any library that narwhals knows: their shapes, their labels and their columns."""

import itertools
import re
from collections.abc import Collection, Hashable, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union, cast

import numpy as np

from jlrs._data.columns import Values, is_series, is_wide_integer, is_xarray, read, wrapped
from jlrs._jax.imports import nw, pd

if TYPE_CHECKING:
    from narwhals.stable.v2.typing import IntoDataFrame

FrameLike: TypeAlias = Union["IntoDataFrame", np.ndarray]


class Axes(NamedTuple):
    """The labels of a container's lines and of its columns, where it has any."""

    index: "pd.Index | None" = None  # type: ignore[assignment]
    columns: "pd.Index | None" = None

    @property
    def names(self) -> list[Hashable]:
        return [None if axis is None else axis.name for axis in self]


def is_frame(thing: object) -> bool:
    return hasattr(type(thing), "columns") and nw.dependencies.is_into_dataframe(thing)


def _all_columns(frame: Any) -> list[tuple[Hashable, Any]]:
    if hasattr(frame, "iloc"):
        return list(frame.items())

    return [(each.name, each.to_native()) for each in nw.from_native(frame).iter_columns()]


def _noted_by_pandas(frame: Any) -> list[str | dict[str, Any]]:
    """What an Arrow table says of the index that it came with: the names of columns, or a range."""
    noted = getattr(frame.schema, "pandas_metadata", None) if hasattr(type(frame), "schema") else None
    return noted["index_columns"] if noted else []


def index_columns(frame: Any) -> list[Hashable]:
    """The columns in which pandas left its index, in an Arrow table, a Parquet file or a CSV file."""
    if not is_frame(frame):
        return []
    names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    headless = re.compile(r"(Unnamed: [\d.]+|_duplicated_\d+)?")
    leading = itertools.takewhile(lambda name: headless.fullmatch(str(name)), names)
    known = [*leading, *_noted_by_pandas(frame), "Unnamed: 0"]
    found = [name for name in names if name in known or str(name).startswith("__index_level_")]
    return found if len(found) < len(names) else []


def columns_of(frame: object) -> list[tuple[Hashable, Any]]:
    """A frame's columns of data with their names, which pandas allows to repeat."""
    index = index_columns(frame)
    return [(name, column) for name, column in _all_columns(frame) if name not in index]


def shape_of(values: Any) -> tuple[int, ...]:
    """Without reading the values, where the container knows it. That of a ragged list is its length."""
    if is_frame(values):
        return values.shape[0], values.shape[1] - len(index_columns(values))
    if hasattr(values, "shape"):
        return tuple(values.shape)
    if isinstance(values, list | tuple):
        return (len(values), *(shape_of(values[0]) if values else ()))
    return (len(values),) if isinstance(values, Sized) and not isinstance(values, str) else ()


def _stored_index(frame: Any) -> "pd.Index | None":
    for noted in _noted_by_pandas(frame):
        if isinstance(noted, dict):  # a default one says nothing, and outlives a change of order
            counted = pd.RangeIndex(noted["start"], noted["stop"], noted["step"], name=noted["name"])
            said = counted.name is not None or (counted.start, counted.step) != (0, 1)
            return counted if said and len(counted) == len(frame) else None
    names = index_columns(frame)
    stored = [read(column, exact=True) for name, column in _all_columns(frame) if name in names]
    levels = [
        pd.Index(each.values.tolist(), name=each.name if each.name in _noted_by_pandas(frame) else None)
        for each in stored
        if each.seen.any()
    ]
    return pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0] if levels else None


def line_labels(values: Any) -> "pd.Index | None":
    """The index of a series or of a long frame."""
    if hasattr(values, "iloc"):
        return values.index
    if is_xarray(values):
        return values.indexes.get(values.dims[0]) if hasattr(values, "variable") and values.ndim else None
    return _stored_index(values) if is_frame(values) else None


def axes(values: Any) -> Axes:
    """Of a matrix or a wide frame, whose rows a stored index labels; or the index of a series."""
    if is_xarray(values) and hasattr(values, "variable") and values.ndim > 1:
        return Axes(*map(values.get_index, values.dims[:2]))
    if not is_frame(values):
        return Axes(line_labels(values))

    index = _stored_index(values)
    if hasattr(values, "iloc"):
        return Axes(values.index if index is None else index, values.columns.drop(index_columns(values)))
    return Axes(index, pd.Index([name for name, _ in columns_of(values)]))


def holds_numbers(values: Any) -> bool:
    """Whether NumPy reads it as the numbers that it holds, as it does not dates, categories or a stored index."""
    if is_frame(values):
        return not index_columns(values) and all(holds_numbers(each) for _, each in _all_columns(values))
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biufc"
    if is_series(values):
        series = wrapped(values)
        if not series.dtype.is_numeric() or is_wide_integer(series):
            return False
    try:
        return not hasattr(dtype, "categories") and np.asarray(values).dtype.kind in "biufc"
    except ValueError:  # ragged, which `numbers` will say
        return True


def cells_of(matrix: Any, rows: np.ndarray, cols: np.ndarray) -> object:
    """Some cells as one series, which keeps categories and time zones."""
    if not is_frame(matrix):
        return (np.array(matrix, object) if isinstance(matrix, list) else np.asanyarray(matrix))[rows, cols]
    columns = [column for _, column in columns_of(matrix)]
    if not hasattr(matrix, "iloc"):
        stacked = np.concatenate(
            [np.where((each := read(column)).seen, each.values, np.array(None)) for column in columns]
        )
    elif all(column.dtype == "category" for column in columns):
        stacked = pd.api.types.union_categoricals(columns, ignore_order=True)
    else:
        stacked = pd.concat(columns).to_numpy()
    return stacked[cols * len(matrix) + rows]


def _with_columns(frame: "pd.DataFrame", names: Collection[Hashable]) -> "pd.DataFrame":
    """Only the named columns of a pandas frame, which may be levels of its index."""
    levels = [name for name in frame.index.names if name in names and name not in frame.columns]
    chosen = [column for name, column in frame.items() if name in names]
    chosen += [frame.index.get_level_values(name).to_series(frame.index) for name in levels]
    return pd.concat(chosen, axis=1) if chosen else frame


class Frame:
    """A pandas, polars or pyarrow table, or a matrix with NaN in its gaps. It is copied, and never changed.

    With `names`, it must have those columns, and the others do not matter.
    """

    def __init__(self, frame: Any, names: Collection[Hashable] = ()) -> None:
        self.is_matrix, self.array = False, None
        if is_xarray(frame):
            self.array = frame if not names and hasattr(frame, "variable") and frame.ndim == 2 else None
            frame = frame.to_dataframe() if self.array is None else frame.to_pandas()
        elif isinstance(frame, np.ndarray):
            self.is_matrix = not frame.dtype.names
            if self.is_matrix and names:
                raise ValueError("frame must be a long table, not ndarray; for a matrix use jlrs.observed.")
            if self.is_matrix and frame.ndim != 2:
                raise ValueError(f"frame must have rows and columns, not shape {frame.shape}.")
            frame = pd.DataFrame(frame)
        chosen = _with_columns(frame, names) if names and isinstance(frame, pd.DataFrame) else frame
        try:
            found = nw.from_native(chosen, eager_only=True)
        except TypeError:
            mend = ": call its collect()" * hasattr(frame, "collect")
            raise ValueError(
                f"frame must be a pandas, polars or pyarrow table{' or a NumPy matrix' * (not names)}, "
                f"not {type(frame).__name__}{mend}."
            ) from None
        except nw.exceptions.DuplicateError as error:
            raise ValueError(
                f"The table has more than one column of a name, and their names must differ. {error}"
            ) from None
        for name in names:
            if name not in found.columns:
                listed = [name for name, _ in _all_columns(frame)]
                raise ValueError(f"The table has no column {name!r}; its columns are {listed}.")
        self.native = found.clone().to_native()

    def wrapped(self) -> "nw.DataFrame":
        return nw.from_native(self.native, eager_only=True)

    def __len__(self) -> int:
        return len(self.wrapped())

    def __getitem__(self, name: Hashable) -> "nw.Series":
        return wrapped(self.wrapped().get_column(cast(str, name)))

    @property
    def index(self) -> tuple[Hashable, ...]:
        """The rows' labels."""
        index = axes(self.native).index
        return tuple(range(len(self)) if index is None else index)

    def columns(self) -> dict[Hashable, Values]:
        return {series.name: read(series) for series in self.wrapped().iter_columns()}
