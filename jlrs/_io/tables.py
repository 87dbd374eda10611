"""Saving and loading a fitted table. docs/files.md describes the format."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from jlrs._api.result import Fit
from jlrs._data.frames import Frame
from jlrs._engines.variational.solution import Variational
from jlrs._io import archive, fits, frames
from jlrs._io.archive import Json
from jlrs._io.labels import decoded, encoded
from jlrs._jax.tracing import in_float64, on_device, replace
from jlrs._jax.types import Path
from jlrs._model.prior import NormalPenalty
from jlrs._table.by_column import ByColumn
from jlrs._table.columns import Column, Counts, Measure, Ordered, Unordered, outcomes_of
from jlrs._table.model import Model, loss_for, starts
from jlrs._table.refinement import Refinement

_KINDS: dict[str, type[Column]] = {kind.kind: kind for kind in (Measure, Counts, Ordered, Unordered)}
_REFINED = ("offsets", "levels", "loadings", "variance", "least_variance", "used")


def _describe(column: Column) -> Json:
    fields = {name: encoded(value) for name, value in vars(column).items() if name != "loss"}
    if isinstance(column, Measure | Counts):
        name, arrays = fits.describe_loss(column.loss)
        if name is None:
            raise ValueError(f"Column {column.name!r} has a loss of your own, and code is not stored.")
        numbers = {name: np.asarray(value).tolist() for name, value in arrays.items() if value is not None}
        fields["loss"] = {"loss": name, "adaptive": getattr(column.loss, "adaptive", False), **numbers}
    return {"kind": column.kind, **fields}


def _column(description: dict[str, Any]) -> Column:
    fields: dict[str, Any] = {
        name: fits.rebuilt_loss(value, value) if name == "loss" else decoded(value)
        for name, value in description.items()
        if name != "kind"
    }
    return _KINDS[description["kind"]](**fields)


def _arrays_of(prefix: str, loss: ByColumn) -> dict[str, np.ndarray]:
    parameters = {f"{prefix}_parameter_{i}": leaf for i, leaf in enumerate(jax.tree.leaves(loss.groups))}
    return parameters | {f"{prefix}_variances": np.asarray(loss.variances)}


def _loss(prefix: str, like: ByColumn, arrays: Mapping[str, np.ndarray]) -> ByColumn:
    tree = jax.tree.structure(like.groups)
    groups = jax.tree.unflatten(
        tree, [arrays[f"{prefix}_parameter_{i}"] for i in range(len(jax.tree.leaves(like.groups)))]
    )
    return replace(like, groups=groups, variances=arrays[f"{prefix}_variances"])


def save(
    frame: Frame, columns: Sequence[Column], carried: Mapping[Hashable, str], model: Model, path: Path
) -> None:
    """`Table.save`."""
    fit, of_fit = jax.device_put(model.fit)._contents()
    of_fit["row_covariances"] = np.asarray(cast(Variational, model.fit._solution).covariances)
    layout, cells = frames.contents(frame)
    header: dict[str, Json] = {
        "frame": layout,
        "columns": [_describe(column) for column in columns],
        "carried": encoded(tuple(carried.items())),
        "fit": fit,
    }
    arrays = cells | {f"fit/{name}": values for name, values in of_fit.items()}
    arrays |= {f"refined_{name}": getattr(model.refinement, name) for name in _REFINED}
    arrays |= _arrays_of("fitted", model.loss) | _arrays_of("refined", model.refinement.loss)
    archive.write(path, "table", header, arrays | {"places": model.places, "row_places": model.row_places})


@in_float64
def rebuilt(
    header: dict[str, Any], arrays: dict[str, np.ndarray], path: Path
) -> tuple[Frame, list[Column], dict[Hashable, str], Model]:
    """The fields of the `Table` in a file."""
    frame, columns = frames.rebuilt(header["frame"], arrays), list(map(_column, header["columns"]))
    like = loss_for(starts(columns, outcomes_of(columns, frame.columns()))[0], arrays["places"])
    of_fit = {name.removeprefix("fit/"): values for name, values in arrays.items() if name.startswith("fit/")}
    found, metadata, _ = fits.rebuilt_estimate(
        header["fit"], of_fit, path, _loss("fitted", like, arrays), None
    )
    variances, covariances = map(on_device, (of_fit["prior_variances"], of_fit["row_covariances"]))
    problem = replace(found.problem, penalty=NormalPenalty(variances, found.dispersion, found.parameters))
    fit = Fit(Variational(problem, found.estimate, covariances), metadata)
    fields: dict[str, Any] = {name: arrays[f"refined_{name}"] for name in _REFINED}
    refinement = Refinement(**fields, loss=_loss("refined", like, arrays))
    carried = {decoded(name): reason for name, reason in header["carried"]}
    model = Model(jax.device_get(fit), refinement, arrays["places"], arrays["row_places"])
    return frame, columns, carried, model
