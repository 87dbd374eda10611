"""Writing fills into a caller's data frame, in its own kind and dtypes."""

from collections.abc import Hashable, Mapping
from typing import cast

import numpy as np

from jlrs._data.columns import Values, kind_of_objects, wrapped
from jlrs._data.frames import Frame, FrameLike
from jlrs._jax.imports import nw, pd

_EXACT = 2**53  # the whole numbers that a float holds


def _fit_integers(values: Values, fills: np.ndarray, dtype: str) -> np.ndarray | None:
    """The fills as such integers, if they are whole, or if floats could not hold the column's own values."""
    limits = np.iinfo(dtype.lower().replace("128", "64"))
    if np.max(np.abs(values.values), where=values.seen, initial=0) > _EXACT:
        fills = np.clip(fills.round(), limits.min / (1 + 1e-15), limits.max / (1 + 1e-15))
    whole = np.all((fills == fills.round()) & (limits.min <= fills) & (fills <= limits.max))
    return fills.astype(limits.dtype) if whole else None


def _with_objects(series: "pd.Series", gaps: np.ndarray, fills: np.ndarray) -> "pd.Series":
    """For a pandas column that is not of plain numbers, in its own dtype if that holds the fills."""
    filled, dtype = series.astype(object), series.dtype
    filled.iloc[gaps] = fills
    if isinstance(dtype, pd.CategoricalDtype):
        new = [level for level in dict.fromkeys(fills) if level not in dtype.categories]
        return filled.astype(pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype)
    return filled.infer_objects() if len(gaps) == len(series) else filled.astype(dtype)


def _written(series: "nw.Series", values: Values, fills: np.ndarray) -> "nw.Series":
    """The series with its gaps filled, in its own dtype if they fit that."""
    gaps, dtype = np.flatnonzero(~values.seen), series.dtype
    numeric = values.kind == "numbers" and kind_of_objects(fills) == "numbers"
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
        if not series.implementation.is_pyarrow():
            return series[rows]
        taken = wrapped(series)[rows].to_native().cast(series.to_native().type)
        return nw.from_native(taken, series_only=True).alias(series.name)
    cells[gaps] = fills
    fits = isinstance(dtype, nw.Enum) and set(fills) <= set(dtype.categories)
    return nw.new_series(series.name, cells.tolist(), dtype if fits else None, backend=series.implementation)


def filled(
    given: Frame, columns: Mapping[Hashable, Values], fills: Mapping[Hashable, np.ndarray]
) -> FrameLike:
    """The caller's kind of frame, with the gaps of some of its `columns` filled."""
    frame = given.wrapped().clone()
    changed = [
        _written(frame.get_column(cast(str, name)), columns[name], values)
        for name, values in fills.items()
        if len(values)
    ]
    frame = frame.with_columns(*changed) if changed else frame
    if frame.implementation.is_pyarrow() and frame.schema != given.wrapped().schema:
        return frame.to_native().replace_schema_metadata()  # what pandas noted there is no longer so
    if given.array is not None:
        return given.array.copy(data=frame.to_numpy())
    return frame.to_numpy() if given.is_matrix else frame.to_native()
