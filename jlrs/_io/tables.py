"""Saving and loading a fitted table. docs/files.md describes the format."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from jlrs._data.checks import FitWarning
from jlrs._data.frames import Frame
from jlrs._engines.sampler.copula.margins import Margin
from jlrs._engines.sampler.copula.model import Draw, Grouping
from jlrs._engines.sampler.copula.posterior import Posterior
from jlrs._io import archive, first_tables, frames
from jlrs._io.archive import Json
from jlrs._io.labels import decoded, encoded
from jlrs._jax.types import Path
from jlrs._table.choice import group_codes
from jlrs._table.columns import Coded, Column, Levels, Numbers, coded
from jlrs._table.factors import Factors
from jlrs._table.model import Model, margins_of
from jlrs._table.relations import Relations


def _arrays(prefix: str, part: NamedTuple) -> dict[str, np.ndarray]:
    return {
        f"{prefix}/{name}": value for name, value in part._asdict().items() if isinstance(value, np.ndarray)
    }


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        name.rpartition("/")[2]: value for name, value in arrays.items() if name.rpartition("/")[0] == prefix
    }


def _describe(column: Column) -> Json:
    if isinstance(column, Levels):
        return {"name": encoded(column.name), "levels": encoded(column.levels), "ordered": column.ordered}
    margin = {name: np.asarray(value).tolist() for name, value in column.margin._asdict().items()}
    return {"name": encoded(column.name), "margin": margin, "fences": column.fences}


def _column(found: dict[str, Any]) -> Column:
    if "levels" in found:
        return Levels(
            decoded(found["name"]), cast(tuple[Hashable, ...], decoded(found["levels"])), found["ordered"]
        )
    margin = found["margin"] | {name: np.array(found["margin"][name]) for name in ("low", "high")}
    return Numbers(decoded(found["name"]), Margin(**margin), tuple(found["fences"]))


def save(frame: Frame, carried: Mapping[Hashable, str], model: Model, fills: Coded, path: Path) -> None:
    """`Table.save`."""
    (layout, arrays), posterior = frames.contents(frame), model.posterior
    header: dict[str, Json] = {
        "frame": layout,
        "columns": [_describe(column) for column in model.columns],
        "carried": encoded(tuple(carried.items())),
        "lines": encoded(tuple(model.factors.names)),
        "parents": posterior.parents,
        "status": posterior.status,
        "sweeps": posterior.sweeps,
    }
    parts: dict[str, NamedTuple] = {
        "z": posterior,
        "draws": posterior.draws,
        "relations": model.relations,
        "factors": model.factors,
    }
    parts |= {f"groupings/{c}": each for c, each in enumerate(posterior.draws.groupings)}
    for prefix, part in parts.items():
        arrays |= _arrays(prefix, part)
    archive.write(path, "table", header, arrays | {"fills": fills[np.isnan(model.y)]})


def rebuilt(
    header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[Frame, dict[Hashable, str], Model, Coded]:
    """The fields of the `Table` in a file."""
    frame, carried = (
        frames.rebuilt(header["frame"], arrays),
        {decoded(name): why for name, why in header["carried"]},
    )
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # the fit gave them
        if header["version"] == 1:
            return frame, carried, *first_tables.migrated(frame, header, arrays)
        y = coded(columns := list(map(_column, header["columns"])), frame.columns())
    groupings = tuple(Grouping(**_under(f"groupings/{c}", arrays)) for c in range(len(header["parents"])))
    draws, ending = (
        Draw(**_under("draws", arrays), groupings=groupings),
        {name: header[name] for name in ("status", "sweeps")},
    )
    posterior = Posterior(margins_of(columns), header["parents"], draws, **_under("z", arrays), **ending)
    factors = Factors(cast(tuple[Hashable, ...], decoded(header["lines"])), **_under("factors", arrays))
    (fills := y.copy())[np.isnan(y)] = arrays["fills"]
    model = Model(
        columns, y, group_codes(carried, frame), posterior, Relations(**_under("relations", arrays)), factors
    )
    return frame, carried, model, fills
