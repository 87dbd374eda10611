"""A frame as arrays and JSON. polars and pyarrow write Parquet themselves; pandas would need one of them."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jlrs._data.frames import Frame
from jlrs._io.archive import Json
from jlrs._io.labels import decoded, encoded
from jlrs._jax.imports import nw, pd


def _describe(values: "pd.Series | pd.Index", key: str, arrays: dict[str, np.ndarray]) -> Json:
    """Its description. Plain numbers go among the arrays."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        arrays[key] = pd.Categorical(values).codes
        return {
            "levels": _describe(values.dtype.categories, f"{key}/levels", arrays),
            "ordered": bool(values.dtype.ordered),
        }
    if isinstance(values.dtype, np.dtype) and values.dtype != object:
        arrays[key] = values.to_numpy()
        return {}
    try:
        pd.api.types.pandas_dtype(str(values.dtype))
        cells = [None if gap else encoded(each) for each, gap in zip(values, pd.isna(values), strict=True)]
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"Cannot save {values.name!r}, of dtype {values.dtype}: convert it to numbers or text."
        ) from error
    return {"dtype": str(values.dtype), "cells": cells}


def _series(description: dict[str, Any], key: str, arrays: Mapping[str, np.ndarray]) -> "pd.Series":
    if "levels" in description:
        levels = pd.Index(_series(description["levels"], f"{key}/levels", arrays))
        return pd.Series(pd.Categorical.from_codes(arrays[key], levels, description["ordered"]))
    if "cells" in description:
        return pd.Series(list(map(decoded, description["cells"])), dtype=description["dtype"])
    return pd.Series(arrays[key])


def contents(frame: Frame) -> tuple[Json, dict[str, np.ndarray]]:
    wrapped, arrays = frame.wrapped(), dict[str, np.ndarray]()
    if not wrapped.implementation.is_pandas():
        wrapped.write_parquet(file := io.BytesIO())
        return {"library": wrapped.implementation.value}, {
            "parquet": np.frombuffer(file.getvalue(), np.uint8)
        }
    table = cast("pd.DataFrame", frame.native)
    layout: dict[str, Json] = {
        "library": "numpy" if frame.is_matrix else "pandas",
        "cells": [_describe(column, f"cells/{j}", arrays) for j, (_, column) in enumerate(table.items())],
        "frequency": getattr(table.index, "freqstr", None),
    }
    for name, axis in (("index", table.index), ("labels", table.columns)):
        levels = [_describe(axis.get_level_values(j), f"{name}/{j}", arrays) for j in range(axis.nlevels)]
        layout[name] = {"levels": levels, "names": encoded(tuple(axis.names))}
    if frame.array is not None:
        unlabelled = [name for name in frame.array.dims if name not in frame.array.indexes]
        layout["xarray"] = encoded((frame.array.name, frame.array.dims, tuple(unlabelled)))
    return layout, arrays


def rebuilt(layout: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Frame:
    if "parquet" in arrays:
        return Frame(
            nw.read_parquet(io.BytesIO(arrays["parquet"].tobytes()), backend=layout["library"]).to_native()
        )

    def axis(name: str) -> pd.Index:
        levels = [_series(each, f"{name}/{j}", arrays) for j, each in enumerate(layout[name]["levels"])]
        index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
        return index.set_names(list(map(decoded, layout[name]["names"])))

    table = pd.concat([_series(each, f"cells/{j}", arrays) for j, each in enumerate(layout["cells"])], axis=1)
    table.index, table.columns = axis("index"), axis("labels")
    if isinstance(table.index, pd.DatetimeIndex):
        with contextlib.suppress(ValueError):  # a name does not hold a custom calendar
            table.index.freq = layout["frequency"]
    if "xarray" in layout:
        import xarray as xr

        name, dims, unlabelled = cast(tuple[Any, ...], decoded(layout["xarray"]))
        return Frame(xr.DataArray(table, dims=dims, name=name).drop_vars(unlabelled))
    return Frame(table.to_numpy() if layout["library"] == "numpy" else table)
