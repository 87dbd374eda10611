"""From what a user asks a `Fit` about to a function of its flat parameters."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs import _tables
from jlrs._checks import one_of, require_memory, warn
from jlrs._estimator import inputs
from jlrs._inference.targets import LinearTerms, OfMatrix, Spectrum, Target
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.entries import checked_positions
from jlrs._model.layout import Layout
from jlrs._model.problem import Predictor
from jlrs._tracing import as_pytree, cast_floats, compiled, concrete, replace


class Named(eqx.Module):
    """A target's name, in a form that passes through `jit`."""

    name: str = eqx.field(static=True)


def positions(fit: Any, axis: int, labels: Any) -> Any:
    """Where labels stand on an axis. Without labels on the data, they are positions already."""
    if fit._labels is None:
        return labels if np.ndim(labels) else [labels]
    if isinstance(labels, jax.Array):
        labels = labels.tolist()
    single = labels in tuple(fit._labels)[axis] if isinstance(labels, tuple) else not np.iterable(labels)
    return fit._labels.positions(axis, [labels] if single or isinstance(labels, str) else labels)


def cells(fit: Any, rows: Any, cols: Any) -> Entries:
    sides = [positions(fit, axis, labels) for axis, labels in enumerate((rows, cols))]
    rows, cols = (np.repeat(side, max(map(len, sides))) if len(side) == 1 else side for side in sides)
    return Entries(rows, cols, fit._layout.structure.shape, fit._labels)


def _bare(layout: Layout, X: Any, dtype: Any) -> Predictor:
    """z of the measurements with no offset and covariates of zero."""
    if inputs.measurements(X).shape != layout.structure.shape:
        raise ValueError(
            f"X measures a matrix of shape {X.shape}, but the fit has shape {layout.structure.shape}."
        )
    zeros = jnp.zeros((len(X), layout.covariates), dtype) if layout.covariates else None
    return Predictor(cast_floats(X.as_target(layout.structure.symmetric), dtype), layout, zeros)


def _by_name(covariates: Any, names: tuple[str, ...]) -> Any:
    """A DataFrame's columns in the fit's order. Without names on both sides they go by position."""
    if not hasattr(covariates, "columns"):
        return covariates
    given = list(map(str, covariates.columns))
    if not (missing := [name for name in names if name not in given]):
        return covariates.rename(columns=str)[list(names)]
    if names != tuple(f"x{j}" for j in range(len(names))):
        raise ValueError(f"covariates has no column {missing[0]!r}; its columns are {given}.")
    return covariates


def predictor(fit: Any, X: Measurements | None, covariates: Any, offset: Any) -> Predictor:
    """z of new measurements, or of the fit's own."""
    fitted, layout, dtype = fit._solution.problem.predictor, fit._layout, fit.objective.dtype
    result = fitted if X is None else _bare(layout, X, dtype)
    if fit._labels and getattr(X, "labels", None) not in (None, fit._labels):
        raise ValueError(
            "X has other labels than the fitted data: ask for its cells with fit.cells(rows, cols)."
        )
    if covariates is not None:
        inputs.same_order(covariates=covariates, offset=offset)
        covariates = _by_name(covariates, fit._names[layout.intercept :])
        covariates = inputs.covariate_table(covariates, len(result.X), dtype)
        if covariates.shape[1] != layout.covariates:
            raise ValueError(
                f"covariates has {covariates.shape[1]} columns, but the fit has {layout.covariates}."
            )
        result = replace(result, covariates=covariates)
    if offset is not None:
        result = replace(result, offset=inputs.each("offset", offset, len(result.X), dtype))
    elif fitted.offset is not None and fitted.offset.ndim == 0:
        result = replace(result, offset=fitted.offset)
    lacking = {
        "covariates": layout.covariates and covariates is None,
        "offset": fitted.offset is not None and result.offset is None,
    }
    if X is not None and any(lacking.values()) and concrete(fit):
        left_out = " and ".join(name for name in lacking if lacking[name])
        warn(f"The fit's {left_out} are taken as 0 for these measurements: pass them to say otherwise.")
    return result


def effect_positions(layout: Layout, axis: int) -> np.ndarray:
    return layout.structure.split(np.arange(layout.width - 1, layout.table_size, layout.width))[axis]


def function_for(layout: Layout, anchors: Any, target: Any, dtype: Any) -> Target:
    """The function that a target stands for."""
    if isinstance(target, Measurements):
        return _bare(layout, target, dtype)
    if isinstance(target, str | Named):
        name, first = target if isinstance(target, str) else target.name, layout.table_size + layout.intercept
        places = {
            "coef": np.arange(first, layout.size),
            "intercept": np.arange(layout.table_size, first),
            "row_effects": effect_positions(layout, 0)[: None if layout.row_effects else 0],
            "column_effects": effect_positions(layout, 1)[: None if layout.column_effects else 0],
        }
        one_of("target", name, [*places, "eigenvalues", "singular_values"])
        if name == "eigenvalues" and not layout.structure.symmetric:
            raise ValueError('A rectangular matrix has no eigenvalues: ask for "singular_values".')
        if name not in places:
            return Spectrum(name == "eigenvalues", layout, anchors)
        if len(places[name]) == 0:
            raise ValueError(f"The model has no {name}.")
        return LinearTerms(jnp.asarray(places[name]), layout, anchors)
    if not callable(target):
        raise ValueError(
            "target must be measurements, a function of M or a name; for <C, M> use jlrs.Dense(C[None])."
        )
    size = 6 * layout.structure.shape[0] * layout.structure.shape[1] * np.dtype(dtype).itemsize
    require_memory("A function of M", size, 'give the target as measurements, or ask for "singular_values"')
    return OfMatrix(as_pytree(target), layout, anchors)


def target(fit: Any, target: Any, covariates: Any, offset: Any) -> tuple[Target, Any]:
    """The function that a target stands for in a fit, and what labels its values."""
    layout = fit._layout
    if isinstance(target, Measurements):
        index = _tables.Cells(target.rows, target.cols, fit._labels) if isinstance(target, Entries) else None
        return predictor(fit, target, covariates, offset), index
    if covariates is not None or offset is not None:
        raise ValueError("covariates and offset belong to a target of measurements: leave them out here.")
    function = function_for(layout, fit._solution.problem.anchors, target, fit.objective.dtype)
    if not isinstance(target, str) or isinstance(function, Spectrum):
        return function, None
    rows, columns = fit._labels or map(range, layout.structure.shape)
    names = {
        "coef": fit._names[layout.intercept :],
        "intercept": [target],
        "row_effects": rows,
        "column_effects": columns,
    }
    return function, _tables.Names(tuple(names[target]))


class _Readout(eqx.Module):
    """Rows of the factor, given their positions; or its coordinates, given a basis."""

    selector: Array
    layout: Layout = eqx.field(static=True)

    def __call__(self, v: Array) -> Array:
        theta = self.layout.theta(v)
        return (
            theta[self.selector] if self.selector.ndim == 1 else jnp.tensordot(self.selector, theta, 2)[None]
        )


def factor_rows(fit: Any, rows: Any, cols: Any) -> _Readout:
    """The factor's rows for the given rows and columns of M, by label; all of them if neither is given."""
    structure = fit._layout.structure
    places, chosen = structure.split(jnp.arange(structure.height)), []
    for axis, (name, labels) in enumerate((("rows", rows), ("cols", cols))):
        if labels is not None:
            at = checked_positions(
                name, positions(fit, axis, labels), ("row", "column")[axis], len(places[axis])
            )
            chosen.append(places[axis][at])
    return _Readout(jnp.concatenate(chosen) if chosen else jnp.arange(structure.height), fit._layout)


horizontal_basis = compiled("self")(Layout.horizontal_basis)


def factor_coordinates(layout: Layout, theta: Array) -> Target:
    require_memory("The factor's covariance", 4 * theta.size**2 * theta.dtype.itemsize, "use row_covariance")
    return _Readout(horizontal_basis(layout, theta), layout)
