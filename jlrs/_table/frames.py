"""A caller's data frame, read column by column and written back in its own kind."""

import numbers
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union, cast

import numpy as np
from jaxtyping import Bool, Shaped

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    from narwhals.stable.v2.typing import IntoDataFrame

FrameLike: TypeAlias = Union["IntoDataFrame", np.ndarray]
_EXACT = 2**53  # the whole numbers that a float holds


class Values(NamedTuple):
    """One column. `sort` is "numbers", "booleans", "ordered", "text", or in words what else it holds."""

    name: Hashable
    sort: str
    values: Shaped[np.ndarray, " rows"]  # floats for numbers, and otherwise Python objects
    seen: Bool[np.ndarray, " rows"]
    order: tuple[Hashable, ...] = ()  # of ordered levels


def _sort_of_objects(objects: np.ndarray) -> str:
    for sort, kinds in (("booleans", bool | np.bool_), ("numbers", numbers.Number), ("text", str)):
        if all(isinstance(each, kinds) for each in objects):
            return sort
    return "other objects"


def _read(series: "nw.Series") -> Values:
    import narwhals.stable.v2 as nw

    dtype, seen = series.dtype, ~series.is_null().to_numpy()
    if dtype.is_temporal() or dtype.is_nested():
        return Values(
            series.name, "dates or times" if dtype.is_temporal() else "other objects", np.empty(0), seen
        )
    if dtype.is_numeric() and dtype != nw.Decimal:
        values = np.asarray(series.cast(nw.Float64).to_numpy(), float)
        return Values(series.name, "numbers", values, seen & ~np.isnan(values))
    values = np.fromiter(series.to_list(), object, len(series))
    if isinstance(dtype, nw.Enum):
        return Values(series.name, "ordered", values, seen, tuple(dtype.categories))
    if dtype == nw.Categorical:
        order = tuple(series.cat.get_categories().to_list()) if nw.is_ordered_categorical(series) else ()
        return Values(series.name, "ordered" if order else "text", values, seen, order)
    if (sort := _sort_of_objects(values[seen])) == "numbers":
        values = np.where(seen, values, np.nan).astype(complex)
        return Values(series.name, "other objects" if values.imag.any() else sort, values.real, seen)
    return Values(series.name, sort, values, seen)


def _written(series: "nw.Series", values: Values, fills: np.ndarray) -> "nw.Series":
    """The series with its gaps filled, in its own dtype if they fit that."""
    import narwhals.stable.v2 as nw

    gaps = np.flatnonzero(~values.seen)
    if series.dtype.is_integer() and np.nanmax(np.abs(values.values)) > _EXACT:
        fills = fills.round()
    if series.dtype.is_integer() or series.dtype == nw.Decimal:
        unit = np.iinfo(str(series.dtype).lower()) if series.dtype.is_integer() else None
        if not (unit and np.all((fills == fills.round()) & (unit.min <= fills) & (fills <= unit.max))):
            series = series.cast(nw.Float64)
    if values.sort == "numbers" and series.dtype.is_numeric():
        return series.scatter(gaps.tolist(), fills.astype(str(series.dtype).lower()).tolist())
    # Each level is copied from a cell that has it, which no library's categories can refuse.
    if values.sort != "numbers" and not series.implementation.is_pandas_like():
        first = {
            level: row
            for row, level in zip(np.flatnonzero(values.seen), values.values[values.seen], strict=True)
        }
        if set(fills) <= set(first):
            rows = np.arange(len(series))
            rows[gaps] = [first[level] for level in fills]
            return series[rows]
    return series.scatter(gaps.tolist(), fills.tolist())


class Frame:
    """A pandas, polars or pyarrow table, or a matrix with NaN in its gaps. It is copied, and never changed."""

    def __init__(self, frame: FrameLike) -> None:
        import narwhals.stable.v2 as nw
        import pandas as pd

        self.is_matrix = isinstance(frame, np.ndarray)
        if self.is_matrix and np.ndim(cast(np.ndarray, frame)) != 2:
            raise ValueError(
                f"frame must have rows and columns, not shape {np.shape(cast(np.ndarray, frame))}."
            )
        try:
            found = nw.from_native(
                pd.DataFrame(frame) if self.is_matrix else cast("IntoDataFrame", frame), eager_only=True
            )
        except TypeError:
            raise ValueError(
                f"frame must be a pandas, polars or pyarrow table or a NumPy matrix, not {type(frame).__name__}."
            ) from None
        except nw.exceptions.DuplicateError as error:
            raise ValueError(f"The columns' names must differ. {error}") from None
        self.native = found.clone().to_native()

    def _wrapped(self) -> "nw.DataFrame":
        import narwhals.stable.v2 as nw

        return nw.from_native(self.native, eager_only=True)

    def __len__(self) -> int:
        return len(self._wrapped())

    @property
    def index(self) -> tuple[Hashable, ...]:
        """The rows' labels."""
        return tuple(getattr(self.native, "index", range(len(self))))

    def columns(self) -> dict[Hashable, Values]:
        return {series.name: _read(cast("nw.Series", series)) for series in self._wrapped().iter_columns()}

    def filled(self, columns: Mapping[Hashable, Values], fills: Mapping[Hashable, np.ndarray]) -> FrameLike:
        """The caller's kind of frame, with the gaps of some of its `columns` filled."""
        frame = self._wrapped().clone()
        changed = [
            _written(frame.get_column(cast(str, name)), columns[name], values)
            for name, values in fills.items()
            if len(values)
        ]
        frame = frame.with_columns(*changed) if changed else frame
        return frame.to_numpy() if self.is_matrix else frame.to_native()
