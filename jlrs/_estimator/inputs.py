"""From the arguments of `fit` to a checked `Problem`."""

import functools
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jlrs import losses
from jlrs._checks import finite, float_dtype, non_negative, numbers, one_of, require, whole
from jlrs._coding import Term
from jlrs._estimator import complex_input
from jlrs._estimator.covariates import centred, covariate_matrix, learn, origin_of
from jlrs._fitting.gradient_start import gradient_start
from jlrs._linalg import resolution
from jlrs._lines import same_order
from jlrs._measurements import Entries, Labels, Measurements
from jlrs._measurements.realified import is_paired
from jlrs._measurements.sharded_entries import ShardedEntries
from jlrs._memory import require_memory
from jlrs._model.likelihood import Likelihood
from jlrs._model.observations import Observations
from jlrs._model.parameters import Parameters
from jlrs._model.penalty import Penalty, Ridge
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._pairing import Pairing
from jlrs._sharding import by_lines, host_if_whole, spread
from jlrs._tracing import as_array, cast_floats, concrete, on_device, replace
from jlrs._types import AnyArray, Count, Flat, Numbers, Rank, Scalar
from jlrs.losses import Loss, LossLike
from jlrs.manifold._names import structure_named
from jlrs.manifold._structures import Structure
from jlrs.solvers._gradient_start import GradientStart
from jlrs.solvers._loop import Solver
from jlrs.solvers._newton import Newton

RidgeLike: TypeAlias = ArrayLike | str | Penalty
Init: TypeAlias = Numbers | tuple[Numbers, Numbers] | str | GradientStart


def measurements(X: object, name: str = "X") -> Measurements:
    """X, if it is one set of measurements."""
    if not isinstance(X, Measurements):
        raise ValueError(
            f"{name} must be measurements, not {type(X).__name__}: use jlrs.Dense, jlrs.Entries, "
            "jlrs.RankOne or jlrs.Pauli, or X, y = jlrs.observed(Y) for a matrix with gaps."
        )
    return X


def each(name: str, values: Numbers, n: int, dtype: DTypeLike, *, scalar: bool = True) -> Array:
    """One finite number for each of n measurements. If `scalar`, one number may stand for all."""
    array = finite(name, values, dtype)
    array = array[:, 0] if array.shape == (n, 1) else array  # as a frame of one column is
    if array.shape != (n,) and not (scalar and array.ndim == 0):
        mend = "for a batch of problems use jax.vmap" if array.ndim > 1 else "give one value for each"
        raise ValueError(f"{name} has shape {array.shape}, but there are {n} measurements: {mend}.")
    return array


def _check_labels(structure: Structure, labels: Labels | None) -> None:
    if labels is None or not structure.symmetric or labels.rows == labels.columns:
        return
    columns = {label: j for j, label in enumerate(labels.columns)}
    for i, label in enumerate(labels.rows):
        if columns.get(label, i) != i:
            raise ValueError(
                f"The label {label!r} is row {i} but column {columns[label]}, and in a symmetric matrix row i is "
                'column i: use Y.loc[:, Y.index] or from_frame(symmetric=True), or structure="rectangular".'
            )


def parameters_for(
    structure: Structure, X: Measurements, intercept: bool, effects: str | None, covariates: Array | None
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
    return Parameters(
        structure,
        effects in ("rows", "both"),
        effects in ("columns", "both"),
        bool(intercept),
        count,
        X.cellwise,
    )


def _observations(y: AnyArray, weights: Numbers | None, loss: Loss, n: int, dtype: DTypeLike) -> Observations:
    outcomes = each("y", y, n, dtype, scalar=False)
    for leaf in jax.tree.leaves(loss) if loss._built_in else []:
        if leaf.size > 1 or isinstance(loss, losses.Binomial):
            leaf = leaf.reshape(()) if leaf.size == 1 else leaf
            each(f"The {loss.name} loss's parameter", leaf, n, dtype)
    host = host_if_whole(outcomes)
    require("y", host, loss.accepts(host), f"the {loss.name} loss takes {loss.outcomes}")
    if weights is None:
        return Observations(outcomes)
    precisions = each("weights", weights, n, dtype)
    given = host_if_whole(precisions)
    require("weights", given, given >= 0, "weights cannot be negative")
    if concrete(given) and not np.any(given):
        raise ValueError("weights are all zero, so there is nothing to fit.")
    return Observations(outcomes, precisions if precisions.ndim else precisions * np.ones(n, dtype))


def may_penalise(ridge: RidgeLike) -> bool:
    """Whether the ridge is anything but a plain zero."""
    return isinstance(ridge, str | Penalty) or not concrete(ridge) or bool(np.asarray(ridge) != 0)


def _penalty(ridge: RidgeLike, dtype: DTypeLike) -> Penalty:
    if isinstance(ridge, Penalty):
        return ridge
    if isinstance(ridge, str) and ridge != "auto":
        raise ValueError(f'ridge must be a number or "auto", not {ridge!r}.')
    return Ridge(non_negative("ridge", 0.0 if isinstance(ridge, str) else ridge, dtype))


def paired_loss(loss: Loss, pairing: Pairing) -> Loss:
    """With any parameter that it has for each line or cell taken at the measurements."""
    if not isinstance(loss, losses.Binomial) or not loss.trials.ndim:
        return loss
    return replace(loss, trials=pairing.paired("trials", loss.trials, loss))


class Posed(NamedTuple):
    """A problem, with how its covariates were coded and where its measurements came from."""

    problem: Problem
    terms: tuple[Term, ...]
    pairing: Pairing


def pose(X: Measurements, y: Numbers, rank: Rank, *, prior: bool = False, **model: Any) -> Posed:
    """`build_problem` for whatever a caller may hold. Covariates are centred if the model can absorb that."""
    pairing = Pairing.of(measurements(X)).beside(y)
    given = {"y": y} | {name: model.get(name) for name in ("covariates", "offset", "weights")}
    same_order(**{name: value for name, value in given.items() if not pairing.is_matrix(value)})
    terms, matrix = learn(given.pop("covariates"), pairing)
    model |= {name: pairing.paired(name, value) for name, value in given.items()}
    model["loss"] = paired_loss(losses._resolve(model.get("loss", "gaussian")), pairing)
    model["covariates"] = matrix
    problem = build_problem(X, rank=rank, **model)
    parameters, weights = problem.parameters, problem.observations.weights
    free = parameters.intercept or not (prior or isinstance(model.get("ridge"), Penalty))
    if matrix is not None and free and parameters.level() is not None:
        origin = origin_of(matrix, weights, problem.dtype)
        if not concrete(origin) or np.any(origin):
            # The origin comes off in the caller's precision, which the problem's covariates have lost.
            model["covariates"] = centred(matrix, origin)
            problem = build_problem(X, rank=rank, **model)
            problem = replace(problem, predictor=replace(problem.predictor, origin=on_device(origin)))
    return Posed(problem, terms, pairing)


def build_problem(
    X: Measurements,
    y: Numbers,
    rank: Rank,
    loss: LossLike = "gaussian",
    structure: str | type[Structure] = "psd",
    intercept: bool = False,
    effects: str | None = None,
    covariates: Numbers | None = None,
    offset: Numbers | None = None,
    weights: Numbers | None = None,
    ridge: RidgeLike = 0.0,
    trace: Numbers | None = None,
) -> Problem:
    """The problem that the arguments of `fit` describe. `ridge="auto"` is left as zero."""
    X, y, loss = measurements(X), numbers("y", y, real=False), losses._resolve(loss)
    kind, dtype, as_given = structure_named(structure, X.shape, rank, trace), float_dtype(X, y), X
    if trace is not None and may_penalise(ridge):
        raise ValueError("A ridge penalises the trace, which is held: leave out ridge, or trace.")
    if y.dtype.kind == "c" and kind.parts == 1:
        raise ValueError(f'y is complex, and structure="{kind.name}" is real: use structure="hermitian".')
    _check_labels(kind, getattr(X, "labels", None))
    X = complex_input.for_structure(kind, X)
    if is_paired(X):
        complex_input.check_model(loss, intercept or covariates is not None)
    if len(X) != len(as_given):
        split = functools.partial(complex_input.each_part, n=len(as_given), dtype=dtype)
        y, offset = split("y", y), None if offset is None else split("offset", offset)
        weights = None if weights is None else split("weights", weights, real=True)
    n = len(X)
    loss = (loss._beside_an_intercept() if intercept else loss)._with_its_arrays(
        jax.ShapeDtypeStruct((n,), dtype)
    )
    regressors = covariate_matrix(covariates, n, dtype)
    parameters = parameters_for(kind, X, intercept, effects, regressors)
    observations = _observations(y, weights, loss, n, dtype)
    if len(X) != len(as_given):
        observations = complex_input.without_known_zeros(X, observations)
    likelihood = Likelihood(loss, observations)
    known = None if offset is None else each("offset", offset, n, dtype)
    if (sharding := by_lines((X, y))) is not None:
        likelihood, regressors, known = spread((likelihood, regressors, known), n, sharding)
        X = ShardedEntries(X, sharding) if type(X) is Entries else spread(X, n, sharding)
    predictor = Predictor(X.kernel(parameters.structure.symmetric), parameters, regressors, known)
    return cast_floats(Problem(predictor, likelihood, _penalty(ridge, dtype)), dtype)


def require_room(problem: Problem) -> None:
    """Refuse a fit that cannot be held. The most goes to the information's blocks and the start's Krylov space."""
    parameters = problem.parameters
    vectors = 8 * parameters.width + 30
    size = vectors * max(parameters.size, parameters.structure.height) * problem.dtype.itemsize
    require_memory(
        f"A fit of {parameters.size:,} parameters", size, "lower the rank, or drop empty rows and columns"
    )


def controls(
    solver: Solver | None, tol: Numbers | None, max_steps: int | None, dtype: DTypeLike
) -> tuple[Solver, Scalar, Count]:
    """The solver, the tolerance and the step limit, as arrays so that new values compile nothing."""
    solver = Newton() if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be a solver such as jlrs.solvers.Newton(), not {solver!r}.")
    tol = non_negative("tol", resolution(dtype) if tol is None else tol, dtype)
    if max_steps is None:
        max_steps = solver.default_steps
    limit = min(whole("max_steps", max_steps, 0), 2**30) if concrete(max_steps) else max_steps
    return cast_floats(solver, dtype), tol, as_array(limit, np.int32)


def start_from(init: Init | None, problem: Problem) -> Flat | None:
    """The flat parameters for a starting factor, if one is given."""
    parameters, dtype = problem.parameters, problem.dtype
    if isinstance(init, str):
        one_of("init", init, ("gradient",))
        init = GradientStart()
    if isinstance(init, GradientStart):
        return gradient_start(problem, init)
    if init is None:
        return None
    structure = parameters.structure
    sides = (
        cast(tuple[Numbers, ...], init) if isinstance(init, tuple) and not structure.symmetric else (init,)
    )
    checked = [finite("init", side, dtype, real=structure.parts == 1) for side in sides]
    pair = [(size, parameters.rank) for size in structure.shape]
    if len(checked) != 1 and (given := [side.shape for side in checked]) != pair:
        raise ValueError(f"init has shapes {given}, but M = A @ B.T needs {pair}.")
    theta = checked[0] if len(checked) == 1 else jnp.concatenate(checked)
    if theta.shape != (shape := (structure.natural_height, parameters.rank)):
        raise ValueError(f"init has shape {theta.shape}, but the factor has shape {shape}.")
    return parameters.with_theta(
        jnp.zeros(parameters.size, dtype), structure.constrain(structure.stacked(theta))
    )
