"""From the arguments of `fit` to a checked `Problem`."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jlrs import losses
from jlrs._checks import finite, float_dtype, numbers, one_of, require, whole
from jlrs._measurements import Labels, Measurements
from jlrs._model.layout import Layout
from jlrs._model.problem import Predictor, Problem
from jlrs._tracing import cast_floats, concrete
from jlrs.manifold._structures import Structure, structure_named
from jlrs.solvers._gradient_start import GradientStart, gradient_start
from jlrs.solvers._loop import Solver, default_tol
from jlrs.solvers._newton import Newton


def measurements(X: Any, name: str = "X") -> Measurements:
    """X, if it is one set of measurements."""
    if not isinstance(X, Measurements):
        raise ValueError(
            f"{name} must be measurements, not {type(X).__name__}: use jlrs.Dense, jlrs.Entries or "
            "jlrs.RankOne, or X, y = jlrs.observed(Y) for a matrix with gaps."
        )
    return X


def each(name: str, values: Any, n: int, dtype: Any, *, scalar: bool = True) -> Any:
    """One finite number for each of n measurements. If `scalar`, one number may stand for all."""
    array = finite(name, values, dtype)
    if array.shape != (n,) and not (scalar and array.ndim == 0):
        mend = "for a batch of problems use jax.vmap" if array.ndim > 1 else "give one value for each"
        raise ValueError(f"{name} has shape {array.shape}, but there are {n} measurements: {mend}.")
    return array


def same_order(**arguments: Any) -> None:
    """Refuse pandas objects that list the same lines in different orders, since they are paired by position."""
    indexes = {name: value.index for name, value in arguments.items() if hasattr(value, "iloc")}
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise ValueError(
                f"{first} and {second} have the same index in different orders, and lines are paired by "
                "position: put both in the order of the measurements, with .loc."
            )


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


def covariate_table(covariates: Any, n: int, dtype: Any) -> Any:
    """Covariates as an (n, m) array, or None."""
    if covariates is None:
        return None
    table = finite("covariates", covariates, dtype)
    if table.ndim not in (1, 2) or len(table) != n:
        raise ValueError(
            f"covariates has shape {table.shape}, but it needs one row for each of {n} measurements."
        )
    return table.reshape(n, -1)


def layout_for(
    structure: Structure, X: Measurements, intercept: Any, effects: Any, covariates: Any
) -> Layout:
    """The layout of a model with these linear terms."""
    one_of("effects", effects, (None, "rows", "columns", "both"))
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
    return Layout(
        structure,
        effects in ("rows", "both"),
        effects in ("columns", "both"),
        bool(intercept),
        count,
        X.cellwise,
    )


def build_problem(
    X: Any,
    y: Any,
    rank: Any,
    loss: Any = "gaussian",
    structure: str = "psd",
    intercept: bool = False,
    effects: str | None = None,
    covariates: Any = None,
    offset: Any = None,
    weights: Any = None,
    ridge: Any = 0.0,
) -> Problem:
    """The problem that the arguments of `fit` describe. `ridge="auto"` is left as zero."""
    same_order(y=y, covariates=covariates, offset=offset, weights=weights)
    X, y, loss = measurements(X), numbers("y", y), losses._resolve(loss)
    n, dtype = len(X), float_dtype(X, y)
    covariates = covariate_table(covariates, n, dtype)
    layout = layout_for(structure_named(structure, X.shape, rank), X, intercept, effects, covariates)
    _check_labels(layout.structure, getattr(X, "labels", None))
    y = each("y", y, n, dtype, scalar=False)
    for leaf in jax.tree.leaves(loss) if isinstance(loss, losses.Binomial | losses.Huber) else []:
        each(f"The {loss.name} loss's parameter", leaf, n, dtype)
    host = np.asarray(y) if concrete(y) else y
    require("y", host, loss.accepts(host), f"the {loss.name} loss takes {loss.outcomes}")
    if offset is not None:
        offset = each("offset", offset, n, dtype)
    if weights is not None:
        weights = each("weights", weights, n, dtype)
        require("weights", weights, weights >= 0, "weights cannot be negative")
        if concrete(weights) and not np.any(weights):
            raise ValueError("weights are all zero, so there is nothing to fit.")
    if isinstance(ridge, str):
        if ridge != "auto":
            raise ValueError(f'ridge must be a number or "auto", not {ridge!r}.')
        ridge = 0.0
    problem = Problem(
        Predictor(X.kernel(layout.structure.symmetric), layout, covariates, offset),
        y,
        loss,
        weights,
        non_negative("ridge", ridge, dtype),
    )
    return cast_floats(problem, dtype)


def non_negative(name: str, value: Any, dtype: Any) -> Any:
    """One finite number, 0 or more."""
    value = finite(name, value, dtype)
    if value.ndim:
        raise ValueError(
            f"{name} must be one number, not of shape {value.shape}; to try several use jax.vmap."
        )
    require(name, value, value >= 0, "it cannot be negative")
    return value


def controls(solver: Any, tol: Any, max_steps: Any, dtype: Any) -> tuple[Solver, Any, Any]:
    """The solver, the tolerance and the step limit, as arrays so that new values compile nothing."""
    solver = Newton() if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be a solver such as jlrs.solvers.Newton(), not {solver!r}.")
    tol = non_negative("tol", default_tol(dtype) if tol is None else tol, dtype)
    if max_steps is None:
        max_steps = solver.default_steps
    limit = np.int32(min(whole("max_steps", max_steps, 0), 2**30)) if concrete(max_steps) else max_steps
    return cast_floats(solver, dtype), tol, limit


def start_from(init: Any, problem: Problem) -> Any:
    """The flat parameters for a starting factor; zeros, which ask for the spectral start, if there is none."""
    layout, dtype = problem.layout, problem.y.dtype
    if isinstance(init, str):
        one_of("init", init, ("gradient",))
        init = GradientStart()
    if isinstance(init, GradientStart):
        return gradient_start(problem, init)
    if init is None:
        return np.zeros(layout.size, dtype)
    pair = isinstance(init, tuple) and not layout.structure.symmetric
    theta = (
        jnp.concatenate([finite("init", side, dtype) for side in init])
        if pair
        else finite("init", init, dtype)
    )
    if theta.shape != (shape := (layout.structure.height, layout.rank)):
        raise ValueError(f"init has shape {theta.shape}, but the factor has shape {shape}.")
    return layout.with_theta(jnp.zeros(layout.size, dtype), theta)


def confidence(level: Any, dtype: Any) -> Any:
    """A confidence level, strictly between 0 and 1."""
    level = non_negative("level", level, dtype)
    require("level", level, (level > 0) & (level < 1), "it must lie between 0 and 1, as 0.95 does")
    return level


def coefficient_names(layout: Layout, covariates: Any) -> tuple[str, ...]:
    """The names of the intercept and the covariates: a DataFrame's or a Series's own, else x0, x1, ..."""
    given = getattr(covariates, "columns", [name] if (name := getattr(covariates, "name", None)) else None)
    names = [f"x{j}" for j in range(layout.covariates)] if given is None else map(str, given)
    return ("intercept",) * layout.intercept + tuple(names)
