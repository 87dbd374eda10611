"""Measurements that a fit is asked about: their cells by label, and their z as a function of its parameters."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import TypeAlias, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jlrs._api import inputs
from jlrs._data.alignment import Source
from jlrs._data.arguments import KnownParts, each
from jlrs._data.checks import numbers
from jlrs._data.columns import is_series
from jlrs._data.covariates import require_complete
from jlrs._data.layout import Layout, in_order_of
from jlrs._data.metadata import Metadata
from jlrs._inference.targets import Target
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import Untraced, as_array, cast_floats, eager, replace
from jlrs._jax.types import AnyArray, PerMeasurement
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.realified import count_of, is_paired
from jlrs._model import assembly
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

Selection: TypeAlias = Hashable | Iterable[Hashable]  # one label or several
Function = TypeVar("Function", bound=Target)
_NO_REAL_TERMS = (
    "The model's intercept, covariates or offset are real, and have no place in a complex entry: "
    "for an element of M itself use a function, such as lambda M: M[0, 1]."
)


def positions(metadata: Metadata, axis: int, labels: Selection) -> AnyArray:
    """Where labels stand on an axis. Without labels on the data, they are positions already."""
    if metadata.labels is None:
        places = cast(AnyArray, labels)
        return (
            (np.asarray(places) if is_series(places) else places)
            if np.ndim(places)
            else cast(AnyArray, [places])
        )
    single = labels in metadata.labels[axis] if isinstance(labels, tuple) else not np.iterable(labels)
    several = cast(Iterable[Hashable], [labels] if single or isinstance(labels, str) else labels)
    return metadata.labels.positions(axis, several)


def cells(solution: Solution, metadata: Metadata, rows: Selection, cols: Selection) -> Entries:
    down, across = (positions(metadata, axis, labels) for axis, labels in enumerate((rows, cols)))
    order, lines = in_order_of(rows, "cols", cols)
    sides = down, across if order is None else numbers("cols", across)[order]
    down, across = (np.repeat(side, max(map(len, sides))) if len(side) == 1 else side for side in sides)
    X = Entries(down, across, solution.parameters.structure.shape, metadata.labels)
    return replace(
        X, _sides=metadata.sides, _source=Untraced(Source(lines if lines and len(lines) == len(X) else None))
    )


@compiled_quickly()
def _totals(X: Measurements, one: AnyArray) -> PerMeasurement:
    """How often each measurement counts a constant that every cell has."""
    return X.apply(*(jnp.full((size, 1), one) for size in X.shape))


def bare_predictor(parameters: Parameters, X: Measurements, dtype: DTypeLike) -> Predictor:
    """z of the measurements with no offset and covariates of zero."""
    if inputs.measurements(X).shape != parameters.structure.shape:
        raise ValueError(
            f"X measures a matrix of shape {X.shape}, but the fit has shape {parameters.structure.shape}."
        )
    X = assembly.for_structure(parameters.structure, X)
    if parameters.structure.parts > 1 and X._cells() and parameters.has_linear_terms:
        raise ValueError(_NO_REAL_TERMS)
    zeros = as_array(np.zeros((len(X), parameters.covariates)), dtype) if parameters.covariates else None
    X, totals = cast_floats(X.as_target(parameters.structure.symmetric), dtype), None
    if parameters.cellwise and not X.cellwise and parameters.structure.parts == 1:
        totals = _totals(X, np.ones((), dtype))
    return Predictor(X, parameters, zeros, totals=totals)


def layout_for(solution: Solution, metadata: Metadata, X: Measurements | None) -> Layout:
    """Of new measurements, or of the fit's own."""
    if X is not None:
        return dataclasses.replace(X._layout(), labels=metadata.labels, sides=metadata.sides)
    own = solution.problem.X
    return Layout(count_of(own), metadata.lines, own._layout().cells, metadata.labels, metadata.sides)


def predictor(solution: Solution, metadata: Metadata, X: Measurements | None, parts: KnownParts) -> Predictor:
    """z of new measurements, or of the fit's own."""
    if X is not None and metadata.labels:
        X = inputs.measurements(X)._for_labels(metadata.labels)
    layout = layout_for(solution, metadata, X if X is None else inputs.measurements(X))
    return predictor_of(
        solution, metadata, X, parts.aligned(metadata.terms, layout.beside(None, *parts.containers()))
    )


def _require_known_parts(fitted: Predictor, metadata: Metadata, parts: KnownParts) -> None:
    if fitted.covariates is not None and parts.covariates is None:
        raise ValueError(
            f"The fit has the covariates {', '.join(repr(term.name) for term in metadata.terms)}, so these "
            "measurements need theirs: pass covariates=, which may be 0 for z without them."
        )
    if fitted.offset is not None and fitted.offset.ndim and parts.offset is None:
        raise ValueError(
            "The fit has an offset for each measurement, so these need theirs: pass offset=, which may be 0."
        )


def predictor_of(
    solution: Solution, metadata: Metadata, X: Measurements | None, parts: KnownParts
) -> Predictor:
    """`predictor`, where the known parts are arrays in the measurements' order."""
    fitted, dtype = solution.problem.predictor, solution.problem.dtype
    result = fitted if X is None else bare_predictor(solution.parameters, X, dtype)
    if X is not None:
        _require_known_parts(fitted, metadata, parts)
    if (matrix := cast(AnyArray | None, parts.covariates)) is not None:
        require_complete(metadata.terms, matrix)
        origin = fitted.origin
        origin = origin if origin is None or result.totals is None else result.totals[:, None] * origin
        result = replace(
            result, covariates=assembly.regressors(matrix, origin, dtype) if metadata.terms else None
        )
    if parts.offset is not None:
        offset = each("offset", parts.offset, n := count_of(result.X), dtype, real=False)
        return replace(result, offset=assembly.real_form("offset", offset, result.X, n))
    if X is None or fitted.offset is None:
        return result
    if is_paired(result.X):
        raise ValueError(_NO_REAL_TERMS)
    return replace(result, offset=fitted.offset if result.totals is None else fitted.offset * result.totals)


def padded(function: Function, solution: Solution, scale: str) -> Function:
    """A target of measurements at its capacity, in an eager call. A user's own `mean` never sees padding."""
    if not (isinstance(function, Predictor) and eager(function, solution)):
        return function
    return (
        cast(Function, function.padded() or function)
        if scale == "link" or solution.loss._built_in
        else function
    )
