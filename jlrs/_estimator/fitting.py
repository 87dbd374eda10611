"""The `fit` function."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from jlrs._checks import warn
from jlrs._estimator import inputs
from jlrs._estimator.notes import warnings_for
from jlrs._estimator.result import Fit
from jlrs._measurements import Measurements
from jlrs._model.solution import Solution
from jlrs._progress import status_line
from jlrs._tracing import concrete, replace
from jlrs.solvers._history import Recorder
from jlrs.solvers._loop import Solver
from jlrs.solvers._ridge import choose_ridge
from jlrs.solvers._solve import solve, spectral_start


def fit(
    X: Measurements,
    y: Any,
    rank: int | tuple[int, int],
    *,
    loss: Any = "gaussian",
    structure: str = "psd",
    intercept: bool = False,
    effects: str | None = None,
    covariates: Any = None,
    offset: Any = None,
    weights: Any = None,
    ridge: Any = 0.0,
    solver: Solver | None = None,
    init: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool | Callable[[Array], Array] = False,
    progress: bool | None = None,
) -> Fit:
    """Fit a low-rank matrix M by minimising `sum(weights * loss(z, y)) + ridge / 2 * |factors|^2`.

    Here `z = offset + intercept + effects + covariates @ coef + <X, M>`. It works under `jit` and `vmap`,
    where trouble sets each member's `status` and nothing raises or warns.

    Args:
        X: the measurements: `Dense`, `Entries` or `RankOne`.
        y: one outcome for each measurement.
        rank: the rank of M; for "indefinite", the numbers of positive and of negative eigenvalues.
        loss: "gaussian", "logistic", "poisson", "negative_binomial", "huber", an object from
            `jlrs.losses`, or any pure elementwise function `(z, y)`.
        structure: "psd" for `theta @ theta.T`, "rectangular" for `A @ B.T`, or "indefinite" for
            `theta @ diag(+1..., -1...) @ theta.T`.
        intercept: whether z has a free constant.
        effects: "rows", "columns" or "both": a free constant for each, added to M. In a symmetric matrix
            row i and column i share one.
        covariates: an (n, m) array or DataFrame.
        offset: a known part of z: one number, or one for each measurement.
        weights: precision weights: a weight of 2 means half the variance, and 0 leaves a measurement out.
        ridge: the penalty on the factors, or "auto" to choose it by cross-validation.
        solver: one of `jlrs.solvers`; `Newton()` by default.
        init: a starting factor or pair (A, B), "gradient" or a `solvers.GradientStart`. By default
            the start is spectral.
        tol: the relative accuracy of the fitted values: 4e-11 in float64 and 2e-5 in float32 by default.
        max_steps: the step limit; each solver has its own default.
        history: True keeps the objective and gradient norm of every step in `fit.history`; a function of
            the factor keeps its values as well.
        progress: by default a terminal or notebook shows the phase and the time after ten seconds. True
            shows each step too, through a callback that slows the loop; False shows nothing.
    """
    problem = inputs.build_problem(
        X, y, rank, loss, structure, intercept, effects, covariates, offset, weights, ridge
    )
    dtype = problem.y.dtype
    solver, tol, limit = inputs.controls(solver, tol, max_steps, dtype)
    solver.check(problem)
    x = inputs.start_from(init, problem)
    eager = concrete(problem, x, solver, tol, limit)
    recorder = Recorder.asked_for(history, problem, limit, dtype, live=bool(progress) and eager)
    with status_line(progress if eager else False) as enter:
        if isinstance(ridge, str):
            enter("choosing the ridge")
            problem = replace(problem, ridge=jax.block_until_ready(choose_ridge(problem)))
        enter("fitting")
        if init is None and not solver.builds_start:
            x = spectral_start(problem, x, tol)
        estimate, changes, record = jax.block_until_ready(solve(problem, solver, x, tol, limit, recorder))

    penalised = isinstance(ridge, str) or not concrete(ridge) or float(ridge) > 0
    solution = Solution(replace(problem, **changes), estimate)
    result = Fit(
        solution,
        getattr(X, "labels", None),
        inputs.coefficient_names(problem.layout, covariates),
        penalised,
        record and record._trimmed(estimate.steps),
    )
    if concrete(result):
        for message in warnings_for(result):
            warn(message)
    return result
