"""Measurements that a fit is asked about: their cells by label, and their z as a function of its parameters."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs._checks import warn
from jlrs._estimator import complex_input, inputs
from jlrs._estimator.covariates import CovariatesLike, apply, centred, covariate_matrix
from jlrs._estimator.metadata import Metadata
from jlrs._inference.targets import Target
from jlrs._lines import Lines, remembering, same_order
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.realified import count_of, is_paired
from jlrs._memory import require_memory
from jlrs._model.parameters import Parameters
from jlrs._model.posterior import Posterior
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs._pairing import Pairing
from jlrs._tracing import (
    as_array,
    cast_floats,
    compiled_quickly,
    concrete,
    eager,
    replace,
)
from jlrs._types import AnyArray, Numbers, PerMeasurement

Selection: TypeAlias = Hashable | Iterable[Hashable]  # one label or several
Function = TypeVar("Function", bound=Target)
_NO_REAL_TERMS = (
    "The model's intercept, covariates or offset are real, and have no place in a complex entry: "
    "for an element of M itself use a function, such as lambda M: M[0, 1]."
)


class KnownParts(NamedTuple):
    """The known parts of z for new measurements."""

    covariates: CovariatesLike | None = None
    offset: Numbers | None = None


def positions(metadata: Metadata, axis: int, labels: Selection) -> AnyArray:
    """Where labels stand on an axis. Without labels on the data, they are positions already."""
    if metadata.labels is None:
        places = cast(AnyArray, labels)
        return places if np.ndim(places) else cast(AnyArray, [places])
    if isinstance(labels, jax.Array) or hasattr(labels, "to_pylist"):
        labels = labels.tolist() if isinstance(labels, jax.Array) else labels.to_pylist()  # type: ignore[union-attr]
    single = labels in metadata.labels[axis] if isinstance(labels, tuple) else not np.iterable(labels)
    several = cast(Iterable[Hashable], [labels] if single or isinstance(labels, str) else labels)
    return metadata.labels.positions(axis, several)


def cells(solution: Solution, metadata: Metadata, rows: Selection, cols: Selection) -> Entries:
    same_order(rows=rows, cols=cols)
    sides = [positions(metadata, axis, labels) for axis, labels in enumerate((rows, cols))]
    down, across = (np.repeat(side, max(map(len, sides))) if len(side) == 1 else side for side in sides)
    X = Entries(down, across, solution.parameters.structure.shape, metadata.labels)
    return remembering(replace(X, _sides=metadata.sides), Lines.of(rows) or Lines.of(cols))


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
    X = complex_input.for_structure(parameters.structure, X)
    if parameters.structure.parts > 1 and X._cells() and parameters.has_linear_terms:
        raise ValueError(_NO_REAL_TERMS)
    zeros = as_array(np.zeros((len(X), parameters.covariates)), dtype) if parameters.covariates else None
    X, totals = cast_floats(X.as_target(parameters.structure.symmetric), dtype), None
    if parameters.cellwise and not X.cellwise and parameters.structure.parts == 1:
        totals = _totals(X, np.ones((), dtype))
    return Predictor(X, parameters, zeros, totals=totals)


def pairing_for(solution: Solution, metadata: Metadata, X: Measurements | None) -> Pairing:
    """Of new measurements, or of the fit's own."""
    if X is not None:
        return dataclasses.replace(Pairing.of(X), labels=metadata.labels, sides=metadata.sides)
    own = solution.problem.X
    cells = own if isinstance(own, Entries) else None
    # Fits that were stacked, or that share a compiled program, may have left out different lines.
    lines = metadata.lines if concrete(solution) or (metadata.lines and metadata.lines.kept is None) else None
    return Pairing(count_of(own), cells, metadata.labels, lines, metadata.sides)


def predictor(
    solution: Solution,
    metadata: Metadata,
    X: Measurements | None,
    terms: KnownParts,
    pairing: Pairing | None = None,
) -> Predictor:
    """z of new measurements, or of the fit's own."""
    fitted, parameters, dtype = solution.problem.predictor, solution.parameters, solution.problem.dtype
    result = fitted if X is None else bare_predictor(parameters, X, dtype)
    pairing = pairing or pairing_for(solution, metadata, X)
    if metadata.labels and getattr(X, "labels", None) not in (None, metadata.labels):
        raise ValueError(
            "X has other labels than the fitted data: ask for its cells with fit.cells(rows, cols)."
        )
    same_order(**{name: value for name, value in terms._asdict().items() if not pairing.is_matrix(value)})
    covariates, offset = terms.covariates, pairing.paired("offset", terms.offset)
    if covariates is not None or (X is not None and fitted.origin is not None):
        matrix = (
            cast(Array, result.covariates)
            if covariates is None
            else apply(metadata.terms, covariates, pairing)
        )
        if fitted.origin is not None:
            origin = fitted.origin if result.totals is None else result.totals[:, None] * fitted.origin
            matrix = centred(matrix, origin)
        result = replace(result, covariates=covariate_matrix(matrix, len(result.X), dtype))
    if offset is not None and is_paired(result.X):
        result = replace(result, offset=complex_input.each_part("offset", offset, count_of(result.X), dtype))
    elif offset is not None:
        result = replace(result, offset=inputs.each("offset", offset, len(result.X), dtype))
    elif fitted.offset is not None and fitted.offset.ndim == 0:
        if is_paired(result.X):
            raise ValueError(_NO_REAL_TERMS)
        result = replace(
            result, offset=fitted.offset if result.totals is None else fitted.offset * result.totals
        )
    lacking = {
        "covariates": parameters.covariates and covariates is None,
        "offset": fitted.offset is not None and result.offset is None,
    }
    if X is not None and any(lacking.values()) and concrete(solution):
        left_out = " and ".join(name for name in lacking if lacking[name])
        warn(f"The fit's {left_out} are taken as 0 for these measurements: pass them to say otherwise.")
    return result


def require_room(solution: Solution, target: Predictor) -> None:
    """With a prior, measurements other than entries are read off the whole of M."""
    if isinstance(solution, Posterior) and not isinstance(target.X, Entries):
        size = 6 * target.X.shape[0] * target.X.shape[1] * solution.problem.dtype.itemsize
        require_memory(
            "With a prior, a target that is not of entries", size, "use jlrs.Entries or a Contrast of them"
        )


def padded(function: Function, solution: Solution, scale: str) -> Function:
    """A target of measurements at its capacity, in an eager call. A user's own `mean` never sees padding."""
    if not (isinstance(function, Predictor) and eager(function, solution)):
        return function
    return (
        cast(Function, function.padded() or function)
        if scale == "link" or solution.loss._built_in
        else function
    )
