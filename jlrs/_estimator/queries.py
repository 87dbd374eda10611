"""From what a user asks a `Fit` about to a function of its flat parameters."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs import _reports
from jlrs._checks import one_of, require_memory, warn
from jlrs._estimator import complex_input, inputs
from jlrs._estimator.covariates import CovariatesLike, apply, covariate_matrix
from jlrs._estimator.metadata import Metadata
from jlrs._estimator.parts import InParts
from jlrs._inference.contrast import Combination, Contrast
from jlrs._inference.targets import LinearTerms, OfMatrix, Spectrum, Target
from jlrs._lines import Lines, remembering
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.entries import checked_positions
from jlrs._measurements.realified import count_of, is_paired
from jlrs._model.parameters import Parameters
from jlrs._model.posterior import Posterior
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs._pairing import Pairing, same_order
from jlrs._sharding import host_if_whole
from jlrs._tracing import (
    as_array,
    as_pytree,
    cast_floats,
    compiled,
    compiled_quickly,
    concrete,
    eager,
    replace,
)
from jlrs._types import AnyArray, Numbers, PerMeasurement, RowMask


class Named(eqx.Module):
    """A target's name, in a form that passes through `jit`."""

    name: str = eqx.field(static=True)


TargetLike: TypeAlias = Measurements | Contrast | str | Named | Callable[[Array], Array]
Selection: TypeAlias = Hashable | Iterable[Hashable]  # one label or several
Function = TypeVar("Function", bound=Target)
Index: TypeAlias = _reports.Cells | _reports.Names | None
_NO_REAL_TERMS = (
    "The model's intercept, covariates or offset are real, and have no place in a complex entry: "
    "for an element of M itself use a function, such as lambda M: M[0, 1]."
)


class Terms(NamedTuple):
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
    return remembering(X, Lines.of(rows) or Lines.of(cols), metadata.sides)


@compiled_quickly()
def _totals(X: Measurements, one: AnyArray) -> PerMeasurement:
    """How often each measurement counts a constant that every cell has."""
    return X.apply(*(jnp.full((size, 1), one) for size in X.shape))


def _bare(parameters: Parameters, X: Measurements, dtype: DTypeLike) -> Predictor:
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
    return Pairing(count_of(own), cells, metadata.labels, metadata.lines, metadata.sides)


def predictor(
    solution: Solution,
    metadata: Metadata,
    X: Measurements | None,
    terms: Terms,
    pairing: Pairing | None = None,
) -> Predictor:
    """z of new measurements, or of the fit's own."""
    fitted, parameters, dtype = solution.problem.predictor, solution.parameters, solution.problem.dtype
    result = fitted if X is None else _bare(parameters, X, dtype)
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
        if fitted.origin is not None:  # taken off in the caller's precision
            origin = fitted.origin if result.totals is None else result.totals[:, None] * fitted.origin
            matrix = matrix - host_if_whole(origin)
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


def effect_positions(parameters: Parameters, axis: int) -> np.ndarray:
    ends = np.arange(1, parameters.structure.height + 1) * parameters.width - 1
    return parameters.structure.split(ends)[axis]


def coefficient_positions(parameters: Parameters) -> list[np.ndarray]:
    """Those of the intercept, and those of the covariates' coefficients."""
    return np.split(np.arange(parameters.embedding_size, parameters.size), [int(parameters.intercept)])


def _combination(cells: Predictor, contrast: Contrast, dtype: DTypeLike) -> Combination:
    weights = cast_floats(contrast.weights, dtype)
    if is_paired(cells.X):  # each part is combined by itself
        weights = jnp.kron(weights[..., None, :], jnp.eye(2, dtype=dtype))
    return Combination(cells, weights)


@contextlib.contextmanager
def tracing_a_target() -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "target must be a function that JAX can differentiate: use jax.numpy, not NumPy, float() or if."
        ) from error


def like_matrix(parameters: Parameters, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """What a function of M is given."""
    structure = parameters.structure
    return jax.ShapeDtypeStruct(
        structure.shape, np.result_type(dtype, np.complex64) if structure.parts > 1 else dtype
    )


def function_for(
    parameters: Parameters, centring: RowMask | None, target: TargetLike, dtype: DTypeLike
) -> Target:
    """The function that a target stands for."""
    if isinstance(target, Measurements):
        return _bare(parameters, target, dtype)
    if isinstance(target, Contrast):
        return _combination(_bare(parameters, target.cells, dtype), target, dtype)
    if isinstance(target, str | Named):
        name, (intercept, coef) = (
            target if isinstance(target, str) else target.name,
            coefficient_positions(parameters),
        )
        places = {
            "coef": coef,
            "intercept": intercept,
            "row_effects": effect_positions(parameters, 0)[: None if parameters.row_effects else 0],
            "column_effects": effect_positions(parameters, 1)[: None if parameters.column_effects else 0],
        }
        one_of("target", name, [*places, "eigenvalues", "singular_values"])
        if name == "eigenvalues" and not parameters.structure.symmetric:
            raise ValueError('A rectangular matrix has no eigenvalues: ask for "singular_values".')
        if name not in places and parameters.rank == 0:
            raise ValueError(f"The model has rank 0, and so no {name}.")
        if name not in places:
            return Spectrum(name == "eigenvalues", parameters, centring)
        if len(places[name]) == 0:
            raise ValueError(f"The model has no {name}.")
        return LinearTerms(jnp.asarray(places[name]), parameters, centring)
    if not callable(target):
        raise ValueError(
            "target must be measurements, a Contrast, a function of M or a name; "
            "for <C, M> use jlrs.Dense(C[None])."
        )
    like, function = like_matrix(parameters, dtype), as_pytree(target)
    require_memory(
        "A function of M",
        6 * like.size * like.dtype.itemsize,
        'give the target as measurements, or ask for "singular_values"',
    )
    if like.dtype.kind == "c":
        with tracing_a_target():
            if jax.eval_shape(lambda f, M: jnp.asarray(f(M)), function, like).dtype.kind == "c":
                function = InParts(function)
    return OfMatrix(function, parameters, centring)


@compiled_quickly()
def _centring(problem: Problem) -> RowMask | None:
    return problem.centring


def target(solution: Solution, metadata: Metadata, target: TargetLike, terms: Terms) -> tuple[Target, Index]:
    """The function that a target stands for in a fit, and what labels its values."""
    parameters = solution.parameters
    if isinstance(target, Measurements):
        index = (
            _reports.Cells(target.rows, target.cols, metadata.labels) if isinstance(target, Entries) else None
        )
        found = predictor(solution, metadata, target, terms)
        require_room(solution, found)
        return found, index
    if isinstance(target, Contrast):
        found = predictor(solution, metadata, target.cells, terms)
        require_room(solution, found)
        return _combination(found, target, solution.problem.dtype), target._names
    if terms.covariates is not None or terms.offset is not None:
        raise ValueError("covariates and offset belong to a target of measurements: leave them out here.")
    function = function_for(
        parameters,
        _centring(solution.problem) if parameters.effects else None,
        target,
        solution.problem.dtype,
    )
    if isinstance(function, LinearTerms):
        function = replace(function, origin=solution.problem.predictor.origin)
    if not isinstance(target, str) or isinstance(function, Spectrum):
        return function, None
    rows, columns = metadata.labels or map(range, parameters.structure.shape)
    names = {
        "coef": metadata.names,
        "intercept": [target],
        "row_effects": rows,
        "column_effects": columns,
    }
    return function, _reports.Names(tuple(names[target]))


class _Readout(eqx.Module):
    """Rows of the factor, given their positions; or its coordinates, given a basis."""

    selector: Array
    parameters: Parameters = eqx.field(static=True)

    def __call__(self, v: Array) -> Array:
        theta = self.parameters.theta(v)
        return (
            theta[self.selector] if self.selector.ndim == 1 else jnp.tensordot(self.selector, theta, 2)[None]
        )


def factor_rows(
    solution: Solution, metadata: Metadata, rows: Selection | None, cols: Selection | None
) -> _Readout:
    """The factor's rows for the given rows and columns of M, by label; all of them if neither is given."""
    structure = solution.parameters.structure
    if structure.parts > 1:
        raise ValueError("The factor's rows are complex, and have no ellipses: use interval, or covariance.")
    places, chosen = structure.split(jnp.arange(structure.height)), []
    for axis, (name, labels) in enumerate((("rows", rows), ("cols", cols))):
        if labels is not None:
            at = checked_positions(
                name, positions(metadata, axis, labels), ("row", "column")[axis], len(places[axis])
            )
            chosen.append(places[axis][at])
    return _Readout(jnp.concatenate(chosen) if chosen else jnp.arange(structure.height), solution.parameters)


horizontal_basis = compiled("self")(Parameters.horizontal_basis)


def factor_coordinates(parameters: Parameters, theta: Array) -> Target:
    require_memory("The factor's covariance", 4 * theta.size**2 * theta.dtype.itemsize, "use row_covariance")
    return _Readout(horizontal_basis(parameters, theta), parameters)
