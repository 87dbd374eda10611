"""A caller's data frame or series, of any library that narwhals knows, read column by column."""

import datetime
import numbers
from collections.abc import Callable, Collection, Hashable, Iterable, Sized
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union, cast

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    import pandas as pd
    import xarray as xr
    from narwhals.stable.v2.typing import IntoDataFrame

FrameLike: TypeAlias = Union["IntoDataFrame", np.ndarray]


class Values(NamedTuple):
    """One column. `sort` is "numbers", "booleans", "ordered", "text", or in words what else it holds."""

    name: Hashable
    sort: str
    values: Shaped[np.ndarray, " rows"]  # floats for numbers, and otherwise Python objects
    seen: Bool[np.ndarray, " rows"]
    order: tuple[Hashable, ...] = ()  # a categorical's own levels


class Categories(NamedTuple):
    """A column of labels: the different ones in order, and each line's place among them, or -1 if it has none."""

    levels: list[Hashable]
    codes: Int[np.ndarray, " rows"]
    ordered: bool  # whether the column itself says that this order has a meaning


def is_frame(thing: object) -> bool:
    from narwhals.dependencies import is_into_dataframe

    return not isinstance(thing, np.ndarray) and is_into_dataframe(thing)


def is_series(thing: object) -> bool:
    from narwhals.dependencies import is_into_series

    if is_xarray(thing):  # one of plain numbers is an array like any other
        return len(shape_of(thing)) == 1 and not holds_numbers(thing)
    return _is_arrow_array(thing) or (not isinstance(thing, np.ndarray) and is_into_series(thing))


def _is_arrow_array(thing: object) -> bool:
    return hasattr(thing, "__arrow_c_array__") and hasattr(thing, "type")


def is_xarray(thing: object) -> bool:
    return type(thing).__module__.startswith("xarray.")


def native(array: np.ndarray) -> np.ndarray:
    """In this machine's byte order, which a FITS file's is not, and in no more than double precision."""
    dtype = {np.longdouble: float, np.clongdouble: complex}.get(
        array.dtype.type, array.dtype.newbyteorder("=")
    )
    return array.astype(dtype, copy=False)


def _stored_index(frame: object) -> list[str]:
    """The columns in which pandas left its index, in an Arrow table or a Parquet file."""
    names = getattr(frame.schema, "names", ()) if hasattr(type(frame), "schema") else ()  # type: ignore[attr-defined]
    return [name for name in (names() if callable(names) else names) if name.startswith("__index_level_")]


def shape_of(values: object) -> tuple[int, ...]:
    """Without reading the values, where the container knows it. That of a ragged list is its length."""
    if hasattr(values, "shape"):
        stored = len(_stored_index(values))
        return (values.shape[0], values.shape[1] - stored) if stored else tuple(values.shape)
    if isinstance(values, list | tuple):
        return (len(values), *(shape_of(values[0]) if values else ()))
    return (len(values),) if isinstance(values, Sized) and not isinstance(values, str) else ()


def is_typed(values: object) -> bool:
    """Whether it is a frame with dates, categories or a stored index, which NumPy might take for values."""
    if hasattr(values, "iloc"):
        return getattr(values, "ndim", 1) == 2 and any(
            dtype == "category" for dtype in cast("pd.DataFrame", values).dtypes
        )
    if not (hasattr(type(values), "schema") and is_frame(values)):
        return False
    dtypes = Frame(cast(FrameLike, values)).wrapped().schema.values()
    return bool(_stored_index(values)) or any(dtype.is_temporal() for dtype in dtypes)


def items(frame: object) -> list[tuple[Hashable, object]]:
    """A frame's columns with their names, which pandas allows to repeat."""
    if hasattr(frame, "iloc"):
        return list(cast("pd.DataFrame", frame).items())
    columns = Frame(cast(FrameLike, frame)).wrapped().drop(_stored_index(frame))
    return [(series.name, series.to_native()) for series in columns.iter_columns()]


class Axes(NamedTuple):
    """The labels of a container's lines and of its columns, where it has any."""

    index: "pd.Index | None" = None  # type: ignore[assignment]
    columns: "pd.Index | None" = None

    @property
    def names(self) -> list[Hashable]:
        return [None if axis is None else axis.name for axis in self]


def axes(values: object) -> Axes:
    if hasattr(values, "iloc"):
        return Axes(*cast("pd.DataFrame", values).axes)
    if is_xarray(values) and hasattr(values, "variable"):
        array = cast("xr.DataArray", values)
        return Axes(*map(array.get_index, array.dims[:2]))
    if not (hasattr(type(values), "schema") and is_frame(values)):
        return Axes()
    import pandas as pd

    levels = [Frame(cast(FrameLike, values))[name].to_list() for name in _stored_index(values)]
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0]) if levels else None
    return Axes(index, pd.Index([name for name, _ in items(values)]))


def is_numbered(index: "pd.Index") -> bool:
    """Whether it only counts the lines, as an index does that was never set."""
    import pandas as pd

    return index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))


def holds_numbers(values: object) -> bool:
    """Whether NumPy reads it as the numbers that it holds."""
    dtype = getattr(values, "dtype", None)
    if hasattr(dtype, "categories") or is_typed(values):
        return False
    try:
        return (dtype if isinstance(dtype, np.dtype) else np.asarray(values).dtype).kind in "biufc"
    except ValueError:  # ragged, which `numbers` will say
        return True


def cell_reader(matrix: object) -> Callable[..., object]:
    """A function from rows and columns to a series of their cells, which keeps categories and time zones."""
    import pandas as pd

    if not hasattr(matrix, "iloc"):
        return lambda rows, cols: np.asanyarray(matrix)[rows, cols]
    columns = [column for _, column in cast("pd.DataFrame", matrix).items()]
    if all(column.dtype == "category" for column in columns):
        stacked = pd.api.types.union_categoricals(columns, ignore_order=True)
    else:
        stacked = pd.concat(columns).to_numpy()
    return lambda rows, cols: stacked[cols * len(columns[0]) + rows]


def sort_of_objects(objects: np.ndarray) -> str:
    found = set(map(type, objects))
    for sort, kinds in (
        ("booleans", bool | np.bool_),
        ("durations", datetime.timedelta | np.timedelta64),
        ("numbers", numbers.Number | np.bool_),
        ("text", str),
        ("dates or times", datetime.date | datetime.time | np.datetime64),
    ):
        if all(issubclass(kind, kinds) for kind in found):
            return sort
    return "other objects"


def in_order(labels: Iterable[Hashable]) -> list[Hashable]:
    """Sorted, or as they come if they are of kinds that cannot be compared."""
    labels = list(labels)
    try:
        return sorted(labels)  # type: ignore[type-var]
    except TypeError:
        return labels


def _vector(values: object) -> object:
    if isinstance(values, np.ma.MaskedArray):
        return values.tolist()
    return (
        values
        if isinstance(values, list | tuple | range) or hasattr(values, "categories")
        else np.asarray(values)
    )


def _wrapped(series: object) -> "nw.Series":
    """A series of any library; or a list or a vector, which pandas interprets."""
    import narwhals.stable.v2 as nw
    import pandas as pd

    if _is_arrow_array(series):
        import pyarrow as pa

        series = pa.chunked_array([series])
    elif is_xarray(series):
        series = cast("xr.DataArray", series).to_pandas()
    elif not is_series(series):
        series = pd.Series(_vector(series))
    if isinstance(series, pd.Series) and isinstance(series.dtype, np.dtype) and series.dtype.kind in "iufc":
        series = pd.Series(native(series.to_numpy()), name=series.name)
    return nw.from_native(series, series_only=True)  # type: ignore[call-overload]


def _categories(series: "nw.Series") -> tuple[tuple[Hashable, ...], bool]:
    """The levels that the column's type lists, and whether they are ordered."""
    import narwhals.stable.v2 as nw

    in_arrow = hasattr(getattr(series.to_native(), "dtype", None), "pyarrow_dtype")
    if in_arrow and series.dtype == nw.Categorical:
        series = _wrapped(series.to_arrow())  # narwhals takes it for one of pandas' own
    if isinstance(series.dtype, nw.Enum):
        return tuple(series.dtype.categories), True
    if series.dtype == nw.Categorical and not series.implementation.is_polars():
        ordered = nw.is_ordered_categorical(series)
        if ordered or hasattr(series.to_native(), "cat"):  # the rest list them as they happen to come
            return tuple(series.cat.get_categories().to_list()), ordered
    return (), False


def _objects(series: "nw.Series") -> np.ndarray:
    import pandas as pd

    values = series.to_list()
    if getattr(series.dtype, "time_zone", None):  # Python's own take the hour that the clocks repeat for one
        values = list(map(pd.Timestamp, values))
    return np.fromiter(values, object, len(series))


def read(column: object) -> Values:
    """A series, a list or a vector."""
    import narwhals.stable.v2 as nw

    series = _wrapped(column)
    name, dtype, seen = series.name, series.dtype, ~series.is_null().to_numpy()
    if dtype.is_nested():
        return Values(name, "other objects", _objects(series), seen)
    if dtype.is_numeric() and dtype != nw.Decimal:
        values = np.asarray(series.cast(nw.Float64).to_numpy(), float)
        return Values(name, "numbers", values, seen & ~np.isnan(values))
    values, (order, ordered) = _objects(series), _categories(series)
    if order or dtype == nw.Categorical:
        return Values(name, "ordered" if ordered else "text", values, seen, order)
    if dtype.is_temporal():
        return Values(name, "durations" if dtype == nw.Duration else "dates or times", values, seen)
    if seen.any() and all(hasattr(value, "start_time") for value in values[seen]):  # pandas' periods
        values[seen] = [value.start_time for value in values[seen]]
    if (sort := sort_of_objects(values[seen])) == "numbers":
        parts = np.where(seen, values, np.nan).astype(complex)
        return (
            Values(name, "complex numbers", parts, seen)
            if parts.imag.any()
            else Values(name, sort, parts.real, seen)
        )
    return Values(name, sort, values, seen)


def as_floats(column: Values) -> Float[np.ndarray, " rows"]:
    """With NaN in the gaps. Durations count in days, and dates in days since 1970 began in Greenwich."""
    import pandas as pd

    if column.sort not in ("dates or times", "durations"):
        values = np.where(column.seen, column.values, np.nan)
        return values if values.dtype.kind == "c" else values.astype(float)
    given = pd.Series(column.values, dtype=object).where(column.seen, None)
    if column.sort == "durations":
        return np.asarray(pd.to_timedelta(given) / pd.Timedelta(days=1), float)
    return np.asarray(
        (pd.to_datetime(given, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds() / 86400,
        float,
    )


def categories(*columns: object) -> Categories:
    """The labels in some series, end to end. A categorical keeps its own levels, whether or not they occur."""
    import pandas as pd

    wrapped = list(map(_wrapped, columns))
    plain = all(each.dtype == wrapped[0].dtype and each.dtype.is_integer() for each in wrapped)
    plain = plain and not any(each.null_count() for each in wrapped)
    try:
        codes, found = pd.factorize(np.concatenate([e.to_numpy() if plain else _objects(e) for e in wrapped]))
    except TypeError as error:
        raise ValueError(f"Column {wrapped[0].name!r} cannot serve as labels ({error}).") from None
    (order, ordered), *others = map(_categories, wrapped)
    own = order and all(set(other) == set(order) for other, _ in others)
    levels = list(order) if own else in_order(found.tolist())
    places = {level: place for place, level in enumerate(levels)}
    return Categories(levels, np.array([*(places[label] for label in found.tolist()), -1])[codes], ordered)


def _with_columns(frame: "pd.DataFrame", names: Collection[Hashable]) -> "pd.DataFrame":
    """Only the named columns of a pandas frame, which may be levels of its index."""
    levels = {name: frame.index.get_level_values(name) for name in frame.index.names if name in names}
    chosen = frame.iloc[:, [j for j, name in enumerate(frame.columns) if name in names]].copy()
    for name in levels.keys() - set(frame.columns):
        chosen[name] = levels[name]
    return chosen


class Frame:
    """A pandas, polars or pyarrow table, or a matrix with NaN in its gaps. It is copied, and never changed.

    With `names`, it must have those columns, and the others do not matter.
    """

    def __init__(self, frame: FrameLike, names: Collection[Hashable] | None = None) -> None:
        import narwhals.stable.v2 as nw
        import pandas as pd

        self.is_matrix, self.array = isinstance(frame, np.ndarray) and not frame.dtype.names, None
        if is_xarray(frame):
            given = cast("xr.DataArray", frame)
            if not names and np.ndim(given.variable if hasattr(given, "variable") else 0) == 2:
                self.array, frame = given, given.to_pandas()
            else:
                frame = given.to_dataframe()
        if isinstance(frame, np.ndarray):
            if frame.ndim != 2 and not frame.dtype.names:
                raise ValueError(f"frame must have rows and columns, not shape {frame.shape}.")
            frame = pd.DataFrame(frame)
        chosen = _with_columns(frame, names) if names and isinstance(frame, pd.DataFrame) else frame
        try:
            found = nw.from_native(cast("IntoDataFrame", chosen), eager_only=True)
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
        for name in names or ():
            if name not in found.columns:
                listed = frame.columns if isinstance(frame, pd.DataFrame) else found.columns
                raise ValueError(f"The table has no column {name!r}; its columns are {list(listed)}.")
        self.native = found.clone().to_native()

    def wrapped(self) -> "nw.DataFrame":
        import narwhals.stable.v2 as nw

        return nw.from_native(self.native, eager_only=True)

    def __len__(self) -> int:
        return len(self.wrapped())

    def __getitem__(self, name: Hashable) -> "nw.Series":
        return self.wrapped().get_column(cast(str, name))

    @property
    def index(self) -> tuple[Hashable, ...]:
        """The rows' labels."""
        return tuple(getattr(self.native, "index", range(len(self))))

    def columns(self) -> dict[Hashable, Values]:
        return {series.name: read(series) for series in self.wrapped().iter_columns()}
