"""One column of a caller's data, from any library, as numbers or as labels."""

import datetime
import numbers
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jlrs._jax.imports import nw, pd


class Values(NamedTuple):
    """One column. `kind` is "numbers", "booleans", "ordered", "text", or in words what else it holds."""

    name: Hashable
    kind: str
    values: Shaped[np.ndarray, " rows"]  # floats for numbers, and otherwise Python objects
    seen: Bool[np.ndarray, " rows"]
    order: tuple[Hashable, ...] = ()  # a categorical's own levels

    def at(self, lines: np.ndarray) -> "Values":
        return self._replace(values=self.values[lines], seen=self.seen[lines])


class Categories(NamedTuple):
    """A column of labels: the different ones in order, and each line's place among them, or -1 if it has none."""

    levels: list[Hashable]
    codes: Int[np.ndarray, " rows"]
    ordered: bool  # whether the column itself says that this order has a meaning


def is_xarray(thing: object) -> bool:
    return type(thing).__module__.startswith("xarray.")


def is_series(thing: object) -> bool:
    """Of pandas, polars or pyarrow."""
    arrow = hasattr(thing, "__arrow_c_array__") and hasattr(thing, "type")
    return hasattr(thing, "to_numpy") and (arrow or nw.dependencies.is_into_series(thing))


def native(array: np.ndarray) -> np.ndarray:
    """In this machine's byte order, which a FITS file's is not, and in no more than double precision."""
    dtype = {np.longdouble: float, np.clongdouble: complex}.get(
        array.dtype.type, array.dtype.newbyteorder("=")
    )
    return array.astype(dtype, copy=False)


def kind_of_objects(objects: np.ndarray) -> str:
    found = set(map(type, objects))
    for kind, types in (
        ("booleans", bool | np.bool_),
        ("durations", datetime.timedelta | np.timedelta64),
        ("numbers", numbers.Number | np.bool_),
        ("text", str),
        ("dates or times", datetime.date | datetime.time | np.datetime64),
    ):
        if all(issubclass(each, types) for each in found):
            return kind
    return "other objects"


def in_order(labels: Iterable[Hashable]) -> list[Hashable]:
    """Sorted, or as they come if they are of kinds that cannot be compared."""
    labels = list(labels)
    try:
        return sorted(labels)  # type: ignore[type-var]
    except TypeError:
        return labels


def _plain_arrow(column: Any) -> Any:
    """As a chunked array, in a type that Arrow has kernels for."""
    import pyarrow as pa
    import pyarrow.compute

    column = column if hasattr(column, "chunks") else pa.chunked_array([column])
    if pa.types.is_run_end_encoded(column.type):
        return _plain_arrow(pyarrow.compute.run_end_decode(column))
    plain = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
    }
    if pa.types.is_dictionary(column.type) and (values := plain.get(column.type.value_type)):
        return column.cast(pa.dictionary(pa.int32(), values, column.type.ordered))
    return column.cast(plain.get(column.type, column.type))


def wrapped(column: Any) -> "nw.Series":
    """A series of any library; or a list or a vector, which pandas interprets."""
    if is_xarray(column):
        column = column.to_pandas()
    elif np.ma.isMaskedArray(column):
        column = pd.Series(column.tolist())
    elif not is_series(column):
        listed = isinstance(column, list | tuple | range) or hasattr(column, "categories")
        column = pd.Series(column if listed else np.asarray(column))
    elif hasattr(type(column), "type"):
        column = _plain_arrow(column)
    series = nw.from_native(column, series_only=True)
    given = series.to_native()
    if series.implementation.is_pyarrow():
        return nw.from_native(_plain_arrow(given), series_only=True).alias(series.name)
    if hasattr(given.dtype, "pyarrow_dtype") and series.dtype in (nw.Categorical, nw.Unknown):
        return wrapped(given.array.__arrow_array__()).alias(series.name)
    if isinstance(given.dtype, np.dtype) and given.dtype.kind in "iufc":
        return nw.from_native(pd.Series(native(given.to_numpy()), name=given.name), series_only=True)
    return series


def is_wide_integer(series: "nw.Series") -> bool:
    """Whether it has 128 bits, which NumPy has no type for."""
    return series.dtype.is_integer() and str(series.dtype).endswith("128")


def _levels(series: "nw.Series") -> tuple[tuple[Hashable, ...], bool]:
    """The levels that the column's type lists, and whether they are ordered."""
    if isinstance(series.dtype, nw.Enum):
        return tuple(series.dtype.categories), True
    if series.dtype == nw.Categorical and not series.implementation.is_polars():
        ordered = nw.is_ordered_categorical(series)
        if ordered or series.implementation.is_pandas():  # the rest list them as they happen to come
            return tuple(series.cat.get_categories().to_list()), ordered
    return (), False


def _objects(series: "nw.Series") -> np.ndarray:
    """Times become pandas' own, since Python's lose nanoseconds, and the hour that the clocks repeat."""
    dtype, foreign = series.dtype, not series.implementation.is_pandas()
    if foreign and dtype in (nw.Datetime, nw.Duration):
        times, zone = pd.Index(series.to_numpy()), getattr(dtype, "time_zone", None)
        return np.asarray(times.tz_localize("UTC").tz_convert(zone) if zone else times, object)
    if (
        foreign
        and dtype == nw.Time
        and "time64[ns]" in str(getattr(series.to_native(), "type", "time64[ns]"))
    ):
        nanoseconds = series.cast(nw.Int64)
        if (nanoseconds.drop_nulls().to_numpy() % 1000).any():
            return _objects(nanoseconds.cast(nw.Duration("ns")))
    return np.fromiter(series.to_list(), object, len(series))


def read(column: object, *, exact: bool = False) -> Values:
    """A series, a list or a vector. With `exact` whole numbers stay so, as labels need."""
    series = wrapped(column)
    name, dtype, seen = series.name, series.dtype, ~series.is_null().to_numpy()
    if exact or dtype.is_nested():
        return Values(name, "other objects", _objects(series), seen)
    if dtype.is_numeric() and dtype != nw.Decimal:
        values = np.asarray(series.cast(nw.Float64).to_numpy(), float)
        return Values(name, "numbers", values, seen & ~np.isnan(values))
    values, (order, ordered) = _objects(series), _levels(series)
    if order or dtype == nw.Categorical:
        return Values(name, "ordered" if ordered else "text", values, seen, order)
    if dtype.is_temporal():
        return Values(name, "durations" if dtype == nw.Duration else "dates or times", values, seen)
    if seen.any() and all(hasattr(value, "start_time") for value in values[seen]):  # pandas' periods
        values[seen] = [value.start_time for value in values[seen]]
    if (kind := kind_of_objects(values[seen])) != "numbers":
        return Values(name, kind, values, seen)
    parts = np.where(seen, values, np.nan).astype(complex)
    if parts.imag.any():
        return Values(name, "complex numbers", parts, seen)
    return Values(name, kind, parts.real, seen & ~np.isnan(parts))


def as_floats(column: Values) -> Float[np.ndarray, " rows"]:
    """With NaN in the gaps. Durations count in days, and dates in days since 1970 began in Greenwich."""
    if column.kind not in ("dates or times", "durations"):
        values = np.where(column.seen, column.values, np.nan)
        return values if values.dtype.kind == "c" else values.astype(float)
    given = pd.Series(column.values, dtype=object).where(column.seen, None)
    if column.kind == "durations":
        return np.asarray(pd.to_timedelta(given) / pd.Timedelta(days=1), float)
    elapsed = pd.to_datetime(given, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return np.asarray(elapsed.dt.total_seconds() / 86400, float)


def categories(*columns: object) -> Categories:
    """The labels in some series, end to end. A categorical keeps its own levels, whether or not they occur."""
    series = list(map(wrapped, columns))
    dtype = series[0].dtype
    in_numpy = dtype.is_integer() and not is_wide_integer(series[0])
    in_numpy = in_numpy and all(each.dtype == dtype and not each.null_count() for each in series)
    try:
        codes, found = pd.factorize(
            np.concatenate([s.to_numpy() if in_numpy else _objects(s) for s in series])
        )
    except TypeError as error:
        raise ValueError(f"Column {series[0].name!r} cannot serve as labels ({error}).") from None
    (order, ordered), *others = map(_levels, series)
    own = order and all(set(other) == set(order) for other, _ in others)
    levels = list(order) if own else in_order(found.tolist())
    places = {level: place for place, level in enumerate(levels)}
    return Categories(levels, np.array([*(places[label] for label in found.tolist()), -1])[codes], ordered)
