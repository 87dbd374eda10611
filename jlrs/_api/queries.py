"""From what a user asks a `Fit` about to a function of its flat parameters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs._api.new_measurements import bare_predictor, predictor
from jlrs._data.arguments import KnownParts
from jlrs._data.checks import one_of
from jlrs._data.metadata import Metadata
from jlrs._display import reports
from jlrs._inference.contrast import Combination, Contrast
from jlrs._inference.parts import InParts
from jlrs._inference.targets import LinearTerms, OfMatrix, Spectrum, Target
from jlrs._jax.bounds import in_range
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled_quickly, portable
from jlrs._jax.tracing import as_pytree, cast_floats, on_device, replace
from jlrs._jax.types import Flat, RowMask
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.realified import is_paired
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution


class Named(eqx.Module):
    """A target's name, in a form that passes through `jit`."""

    name: str = eqx.field(static=True)


TargetLike: TypeAlias = Measurements | Contrast | str | Named | Callable[[Array], Array]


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


def function_for(parameters: Parameters, centring: RowMask | None, target: TargetLike, x: Flat) -> Target:
    """The function that a target stands for."""
    dtype = x.dtype
    if isinstance(target, Measurements):
        return bare_predictor(parameters, target, dtype)
    if isinstance(target, Contrast):
        return _combination(bare_predictor(parameters, target.cells, dtype), target, dtype)
    if isinstance(target, str | Named):
        name = target if isinstance(target, str) else target.name
        intercept, coef = coefficient_positions(parameters)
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
        return LinearTerms(on_device(places[name]), parameters, centring)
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
    with tracing_a_target():
        valid = in_range("target", function, like, lambda: _matrix(parameters, centring, x))
        complex_valued = jax.eval_shape(lambda f, M: jnp.asarray(f(M)), function, like).dtype.kind == "c"
    return OfMatrix(InParts(function) if complex_valued else function, parameters, centring, valid)


@compiled_quickly("parameters")
def _matrix(parameters: Parameters, centring: RowMask | None, x: Flat) -> Array:
    return OfMatrix(jnp.asarray, parameters, centring).matrix(x)


@portable()
def _centring(solution: Solution) -> RowMask | None:
    return solution.problem.centring


def target(
    solution: Solution, metadata: Metadata, target: TargetLike, terms: KnownParts
) -> tuple[Target, reports.Index]:
    """The function that a target stands for in a fit, and what labels its values."""
    parameters = solution.parameters
    if isinstance(target, Measurements):
        index = (
            reports.Cells(target.rows, target.cols, metadata.labels) if isinstance(target, Entries) else None
        )
        found = predictor(solution, metadata, target, terms)
        return found, index
    if isinstance(target, Contrast):
        found = predictor(solution, metadata, target.cells, terms)
        return _combination(found, target, solution.problem.dtype), target._names
    if terms.covariates is not None or terms.offset is not None:
        raise ValueError("covariates and offset belong to a target of measurements: leave them out here.")
    function = function_for(
        parameters,
        _centring(solution) if parameters.effects else None,
        target,
        solution.estimate.x,
    )
    if isinstance(function, LinearTerms):
        function = replace(function, origin=solution.problem.predictor.origin)
    if not isinstance(target, str) or isinstance(function, Spectrum):
        return function, None
    rows, columns = metadata.labels or map(range, parameters.structure.shape)
    names = {"coef": metadata.names, "intercept": [target], "row_effects": rows, "column_effects": columns}
    return function, reports.Names(tuple(names[target]))
