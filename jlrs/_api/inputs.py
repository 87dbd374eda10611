"""From the arguments of `fit` to a checked `Problem`."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from jlrs import losses
from jlrs._data.alignment import factor_sides
from jlrs._data.arguments import read_data
from jlrs._data.checks import finite, float_dtype, non_negative, one_of, whole
from jlrs._data.covariates import CovariatesLike, containers
from jlrs._data.labels import Labels
from jlrs._data.metadata import Metadata
from jlrs._engines.minimiser.starts import gradient_start
from jlrs._jax.memory import require_memory
from jlrs._jax.tracing import as_array, cast_floats, concrete
from jlrs._jax.types import Count, Flat, Numbers, Rank, Scalar
from jlrs._linalg.arithmetic import resolution
from jlrs._measurements import Measurements
from jlrs._model.assembly import assemble
from jlrs._model.penalty import Penalty, Ridge
from jlrs._model.problem import Problem
from jlrs.losses import LossLike
from jlrs.manifold._names import structure_named
from jlrs.manifold._structures import Structure
from jlrs.solvers._gradient_start import GradientStart
from jlrs.solvers._loop import Solver
from jlrs.solvers._newton import Newton

RidgeLike: TypeAlias = ArrayLike | str | Penalty
Init: TypeAlias = Numbers | tuple[Numbers, Numbers] | str | GradientStart


def measurements(X: object) -> Measurements:
    """X, if it is one set of measurements."""
    if not isinstance(X, Measurements):
        raise ValueError(
            f"X must be measurements, not {type(X).__name__}: use jlrs.Dense, jlrs.Entries, "
            "jlrs.RankOne or jlrs.Pauli, or X, y = jlrs.observed(Y) for a matrix with gaps."
        )
    return X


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


def may_penalise(ridge: RidgeLike) -> bool:
    """Whether the ridge is anything but a plain zero."""
    return isinstance(ridge, str | Penalty) or not concrete(ridge) or bool(np.asarray(ridge) != 0)


def _penalty(ridge: RidgeLike, dtype: DTypeLike) -> Penalty:
    if isinstance(ridge, Penalty):
        return ridge
    if isinstance(ridge, str) and ridge != "auto":
        raise ValueError(f'ridge must be a number or "auto", not {ridge!r}.')
    return Ridge(non_negative("ridge", 0.0 if isinstance(ridge, str) else ridge, dtype))


def read_problem(
    X: Measurements,
    y: Numbers,
    rank: Rank,
    loss: LossLike = "gaussian",
    structure: str | type[Structure] = "psd",
    intercept: bool = False,
    effects: str | None = None,
    covariates: CovariatesLike | None = None,
    offset: Numbers | None = None,
    weights: Numbers | None = None,
    ridge: RidgeLike = 0.0,
    trace: Numbers | None = None,
    prior: bool = False,
) -> tuple[Problem, Metadata]:
    """The problem that the arguments of `fit` describe, and their labels. `ridge="auto"` is left as zero."""
    own, kind = measurements(X)._layout(), structure_named(structure, X.shape, rank, trace)
    if trace is not None and may_penalise(ridge):
        raise ValueError("A ridge penalises the trace, which is held: leave out ridge, or trace.")
    _check_labels(kind, own.labels)
    layout = own.beside(y, *containers(covariates), offset, weights)
    data, loss = read_data(layout, X, y, weights, offset, covariates), losses._resolve(loss)._aligned(layout)
    # A penalty or a prior on the effects leaves them no level to give.
    shrunk, penalty = prior or isinstance(ridge, Penalty), _penalty(ridge, float_dtype(data.y))
    problem = assemble(X, data, kind, loss, penalty, intercept, effects, centre=intercept or not shrunk)
    penalised = shrunk or (may_penalise(ridge) and kind.rank > 0)  # a ridge acts on the factor alone
    return problem, Metadata(own.labels, data.terms, penalised, (), layout.lines, own.sides)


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


def start_from(init: Init | None, problem: Problem, labels: Labels | None) -> Flat | None:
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
    sides = factor_sides("init", init, labels, structure.symmetric, structure.parts == 1)
    checked = [finite("init", side, dtype, real=False) for side in sides]
    pair = [(size, parameters.rank) for size in structure.shape]
    if len(checked) != 1 and not structure.symmetric and (given := [side.shape for side in checked]) != pair:
        raise ValueError(f"init has shapes {given}, but M = A @ B.T needs {pair}.")
    theta = checked[0] if len(checked) == 1 else jnp.concatenate(checked)
    if theta.shape != (shape := (structure.natural_height, parameters.rank)):
        raise ValueError(f"init has shape {theta.shape}, but the factor has shape {shape}.")
    return parameters.with_theta(
        jnp.zeros(parameters.size, dtype), structure.constrain(structure.stacked(theta))
    )
