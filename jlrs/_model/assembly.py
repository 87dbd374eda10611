"""From checked arrays to a `Problem`. Complex ones take the real form that the rest works on."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jlrs._data.arguments import Data, each
from jlrs._data.checks import finite, one_of, require
from jlrs._jax.derivatives import constant
from jlrs._jax.sharding import by_lines, host_if_whole, sharded, spread
from jlrs._jax.tracing import cast_floats, concrete, on_device
from jlrs._jax.types import AnyArray, PerMeasurement
from jlrs._linalg.complex import in_parts
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.realified import is_paired, realified
from jlrs._measurements.sharded_entries import ShardedEntries
from jlrs._model.likelihood import Likelihood
from jlrs._model.observations import Observations
from jlrs._model.parameters import Parameters
from jlrs._model.penalty import Penalty
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs.losses import Loss
from jlrs.manifold._structures import Structure

_FAR = 2  # standard deviations from zero; a nearer mean costs no digit, and a rare dummy keeps its zeros


def for_structure(structure: Structure, X: Measurements) -> Measurements:
    """The measurements, in the form that takes this structure's stacked factor."""
    if structure.parts == 1:
        if X._is_complex():
            raise ValueError(
                f'X is complex, and structure="{structure.name}" is real: use structure="hermitian".'
            )
        return X
    if sharded(X):
        raise ValueError('structure="hermitian" cannot be fitted over several devices: put X and y on one.')
    return realified(X)


def real_form(name: str, values: Array, X: Measurements, n: int) -> PerMeasurement:
    """Values for n measurements as the caller counts them, with both parts of each if X has taken them apart."""
    if len(X) != n:
        return in_parts(jnp.broadcast_to(on_device(values), (n,)))
    return finite(name, values) if values.dtype.kind == "c" else values  # which refuses it


def check_complex_entries(loss: Loss, has_linear_terms: bool) -> None:
    """Refuse what has no meaning for the parts of a complex entry."""
    if loss._built_in and not loss._has_noise:
        raise ValueError(
            f"Entries of a Hermitian matrix are complex, and the {loss.name} loss takes {loss.outcomes}: "
            "use the Gaussian or Huber's, or measure with RankOne, Dense or Pauli."
        )
    if has_linear_terms:
        raise ValueError(
            "An intercept and coefficients are real, and complex entries can have none: pass an offset."
        )


def _without_known_zeros(X: Measurements, observations: Observations) -> Observations:
    """An imaginary part of exactly 0 on the diagonal was not measured: it is that of any Hermitian matrix.

    Any other is pure noise, and tells its size.
    """
    entries = cast(Entries, X._cells())
    rows, cols, y = map(host_if_whole, (entries.rows, entries.cols, observations.y))
    known: Array = (rows == cols) & (np.arange(len(y)) % 2 == 1) & (y == 0)
    return observations if concrete(known) and not known.any() else observations.reweighted(on_device(~known))


def parameters_for(
    structure: Structure, X: Measurements, intercept: bool, effects: str | None, covariates: AnyArray | None
) -> Parameters:
    """The parameters of a model with these linear terms."""
    one_of("effects", effects, (None, "rows", "columns", "both"))
    if effects is not None and structure.parts > 1:
        raise ValueError(f'Effects are real, and structure="{structure.name}" has none: leave effects out.')
    if structure.symmetric and effects in ("rows", "columns"):
        raise ValueError(
            f'In a symmetric matrix row i and column i share one effect: use effects="both", or '
            f'structure="rectangular" for effects="{effects}" alone.'
        )
    if not isinstance(intercept, bool | np.bool_):
        raise ValueError(
            f"intercept must be True or False, not {intercept!r}; a known constant is an offset."
        )
    count = 0 if covariates is None else covariates.shape[1]
    rows, columns = effects in ("rows", "both"), effects in ("columns", "both")
    return Parameters(structure, rows, columns, bool(intercept), count, X.cellwise)


def _origin(
    matrix: AnyArray, weights: AnyArray | None, dtype: DTypeLike
) -> Float[Array, " covariates"] | None:
    """The mean of each covariate that lies far from zero, and 0 for the rest. Any nearby value would do."""
    xp = np if concrete(matrix) and not sharded(matrix, weights) else jnp
    matrix = np.asarray(matrix, float) if xp is np else constant(matrix)
    unknown = weights is None or (xp is np and not concrete(weights))
    options = {} if unknown else {"where": xp.asarray(weights)[:, None] > 0}
    mean, deviation = xp.mean(matrix, axis=0, **options), xp.std(matrix, axis=0, **options)
    origin = xp.where((xp.abs(mean) > _FAR * deviation) & (deviation > 0), mean, 0).astype(dtype)
    return origin if not concrete(origin) or np.any(origin) else None


def regressors(matrix: AnyArray, origin: AnyArray | None, dtype: DTypeLike) -> Float[Array, "n covariates"]:
    """Covariates less their origin, taken off in the caller's precision even if it is traced in a lower one."""
    if origin is not None and (concrete(origin) or not isinstance(matrix, np.ndarray)):
        matrix = matrix - host_if_whole(origin)
    elif origin is not None:
        high = matrix.astype(origin.dtype)
        matrix = jax.lax.optimization_barrier(high - origin) + (matrix - high).astype(origin.dtype)
    return finite("covariates", matrix, dtype)


def likelihood_of(loss: Loss, observations: Observations) -> Likelihood:
    """If the loss has a parameter for each of the outcomes, or one for all, and takes them."""
    n, dtype = len(observations), observations.y.dtype
    loss = loss._with_its_arrays(jax.ShapeDtypeStruct((n,), dtype))
    for leaf in jax.tree.leaves(loss) if loss._built_in else []:
        if leaf.ndim:
            each(f"The {loss.name} loss's parameter", leaf.reshape(()) if leaf.size == 1 else leaf, n, dtype)
    y = host_if_whole(observations.y)
    require("y", y, loss.accepts(y), f"the {loss.name} loss takes {loss.outcomes}")
    return Likelihood(loss, observations)


def assemble(
    given: Measurements,
    data: Data,
    structure: Structure,
    loss: Loss,
    penalty: Penalty,
    intercept: bool = False,
    effects: str | None = None,
    *,
    centre: bool = False,
) -> Problem:
    """With `centre`, covariates that lie far from zero are centred, if the model has a level to absorb that."""
    (y, weights, offset, covariates, _), n = data, len(given)
    if y.dtype.kind == "c" and structure.parts == 1:
        raise ValueError(
            f'y is complex, and structure="{structure.name}" is real: use structure="hermitian".'
        )
    X = for_structure(structure, given)
    if is_paired(X):
        check_complex_entries(loss, intercept or covariates is not None)
    y, offset = real_form("y", y, X, n), None if offset is None else real_form("offset", offset, X, n)
    observations = Observations(y, weights)
    if len(X) != n:
        observations = _without_known_zeros(
            X, Observations(y, None if weights is None else weights.repeat(2))
        )
    parameters, origin = parameters_for(structure, X, intercept, effects, covariates), None
    likelihood = likelihood_of(loss._beside_an_intercept() if intercept else loss, observations)
    if covariates is not None:
        origin = _origin(covariates, weights, y.dtype) if centre and parameters.level() is not None else None
        covariates = regressors(covariates, origin, y.dtype)
    if (sharding := by_lines((X, y))) is not None:
        likelihood, covariates, offset = spread((likelihood, covariates, offset), len(X), sharding)
        X = ShardedEntries(X, sharding) if type(X) is Entries else spread(X, len(X), sharding)
    predictor = Predictor(X.kernel(structure.symmetric), parameters, covariates, offset, origin)
    return cast_floats(Problem(predictor, likelihood, penalty), y.dtype)
