"""A caller's data frame, read column by column and written back in its own kind."""

import datetime
import numbers
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union, cast

import numpy as np
from jaxtyping import Bool, Shaped

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    import pandas as pd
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
    for sort, kinds in (
        ("booleans", bool | np.bool_),
        ("numbers", numbers.Number),
        ("text", str),
        ("dates or times", datetime.date | datetime.time),
    ):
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
        ordered = series.implementation.is_pyarrow() and nw.is_ordered_categorical(series)
        order = tuple(series.cat.get_categories().to_list()) if ordered else ()
        return Values(series.name, "ordered" if order else "text", values, seen, order)
    if (sort := _sort_of_objects(values[seen])) == "numbers":
        values = np.where(seen, values, np.nan).astype(complex)
        return Values(series.name, "other objects" if values.imag.any() else sort, values.real, seen)
    return Values(series.name, sort, values, seen)


def _fit_integers(values: Values, fills: np.ndarray, dtype: str) -> np.ndarray | None:
    """The fills as such integers, if they are whole, or if floats could not hold the column's own values."""
    limits = np.iinfo(dtype.lower())
    if np.max(np.abs(values.values), where=values.seen, initial=0) > _EXACT:
        fills = np.clip(fills.round(), limits.min / (1 + 1e-15), limits.max / (1 + 1e-15))
    whole = np.all((fills == fills.round()) & (limits.min <= fills) & (fills <= limits.max))
    return fills.astype(limits.dtype) if whole else None


def _with_objects(series: "pd.Series", gaps: np.ndarray, fills: np.ndarray) -> "pd.Series":
    """For a pandas column that is not of plain numbers, in its own dtype if that holds the fills."""
    import pandas as pd

    filled, dtype = series.astype(object), series.dtype
    filled.iloc[gaps] = fills
    if isinstance(dtype, pd.CategoricalDtype):
        new = [level for level in dict.fromkeys(fills) if level not in dtype.categories]
        return filled.astype(pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype)
    return filled.infer_objects() if len(gaps) == len(series) else filled.astype(dtype)


def _written(series: "nw.Series", values: Values, fills: np.ndarray) -> "nw.Series":
    """The series with its gaps filled, in its own dtype if they fit that."""
    import narwhals.stable.v2 as nw

    gaps, dtype = np.flatnonzero(~values.seen), series.dtype
    numeric = values.sort == "numbers" and _sort_of_objects(fills) == "numbers"
    if (
        numeric
        and dtype.is_integer()
        and (whole := _fit_integers(values, fills.astype(float), str(dtype))) is not None
    ):
        return series.scatter(gaps.tolist(), whole.tolist())
    if numeric and (dtype.is_numeric() or not series.implementation.is_pandas()):
        series = series if dtype.is_float() else series.cast(nw.Float64)
        return series.scatter(gaps.tolist(), fills.astype(str(series.dtype).lower()).tolist())
    if series.implementation.is_pandas():
        return nw.from_native(_with_objects(series.to_native(), gaps, fills), series_only=True)
    # Each level is copied from a cell that has it, which no library's categories can refuse.
    rows, cells = np.arange(len(series)), values.values.astype(object)
    first = dict(zip(cells[values.seen], rows[values.seen], strict=True))
    if set(fills) <= set(first):
        rows[gaps] = [first[level] for level in fills]
        return series[rows]
    cells[gaps] = fills
    fits = isinstance(dtype, nw.Enum) and set(fills) <= set(dtype.categories)
    return nw.new_series(series.name, cells.tolist(), dtype if fits else None, backend=series.implementation)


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

    def wrapped(self) -> "nw.DataFrame":
        import narwhals.stable.v2 as nw

        return nw.from_native(self.native, eager_only=True)

    def __len__(self) -> int:
        return len(self.wrapped())

    @property
    def index(self) -> tuple[Hashable, ...]:
        """The rows' labels."""
        return tuple(getattr(self.native, "index", range(len(self))))

    def columns(self) -> dict[Hashable, Values]:
        return {series.name: _read(cast("nw.Series", series)) for series in self.wrapped().iter_columns()}

    def filled(self, columns: Mapping[Hashable, Values], fills: Mapping[Hashable, np.ndarray]) -> FrameLike:
        """The caller's kind of frame, with the gaps of some of its `columns` filled."""
        frame = self.wrapped().clone()
        changed = [
            _written(frame.get_column(cast(str, name)), columns[name], values)
            for name, values in fills.items()
            if len(values)
        ]
        frame = frame.with_columns(*changed) if changed else frame
        if frame.implementation.is_pyarrow() and frame.schema != self.wrapped().schema:
            return frame.to_native().replace_schema_metadata()  # what pandas noted there is no longer so
        return frame.to_numpy() if self.is_matrix else frame.to_native()
