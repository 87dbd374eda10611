"""The `fit` function."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jlrs._api import inputs, learning
from jlrs._api.notes import about_folds, warnings_for
from jlrs._api.result import Fit
from jlrs._data.checks import one_of, warn
from jlrs._data.covariates import CovariatesLike
from jlrs._data.metadata import Metadata
from jlrs._display.progress import status_line
from jlrs._engines.minimiser import separating_covariates
from jlrs._engines.minimiser.implicit import differentiable
from jlrs._engines.minimiser.ridge import choose_ridge
from jlrs._engines.minimiser.solve import solve, without_padding
from jlrs._engines.minimiser.stages import Task
from jlrs._inference.readout import of_the_iterations
from jlrs._jax.derivatives import HIDDEN, constant, refuse_derivatives
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.tracing import concrete, eager, replace
from jlrs._jax.types import Numbers, Rank, Seed
from jlrs._measurements import Measurements
from jlrs._model.features import Table
from jlrs._model.penalty import Ridge
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs.losses import LossLike
from jlrs.solvers._history import History, Recorder, Watch
from jlrs.solvers._loop import Solver


class Settings(NamedTuple):
    """The arguments of `fit` that say how to solve the problem."""

    ridge: inputs.RidgeLike
    prior: str | None
    solver: Solver | None
    init: inputs.Init | None = None
    tol: Numbers | None = None
    max_steps: int | None = None
    history: Watch = False
    progress: bool | None = None
    features: tuple[Table | None, ...] = (None, None)
    key: Seed = 0


def _minimise(
    asked: Problem, metadata: Metadata, settings: Settings
) -> tuple[Solution, History | None, list[str]]:
    """The solution without a prior, its history, and any notes on the choice of a ridge."""
    ridge, _, solver, init, tol, max_steps, history, progress, _, _ = settings
    if isinstance(ridge, str):
        asked = refuse_derivatives(
            asked, 'a fit with ridge="auto"', "choose the ridge first, and pass fit.ridge"
        )
    given, solver, init, tol = constant((asked, solver, init, tol))
    solver, tolerance, limit = inputs.controls(solver, tol, max_steps, given.dtype)
    solver.check(given)
    inputs.require_room(given)
    now = eager(given, solver, tolerance, limit, init)
    problem, notes = given.padded() if now else given, []
    start, task = inputs.start_from(init, problem, metadata.labels), Task.of(problem, tolerance, limit)
    recorder = Recorder.asked_for(history, problem, limit, problem.dtype, live=bool(progress) and now)
    with status_line(progress if now else False) as enter:
        if isinstance(ridge, str):
            enter("choosing the ridge")
            choice = choose_ridge(problem, task.components)
            problem = replace(problem, penalty=Ridge(choice.ridge), repeated=True)  # as the folds were
            task = task._replace(components=choice.components)
            notes = about_folds(choice)
        enter("fitting")
        solution, record = solve(problem, solver, task, start, recorder)
    solution = refuse_derivatives(without_padding(solution, given), *HIDDEN)
    return solution if isinstance(ridge, str) else differentiable(asked, solution), record, notes


@outside_any_mesh
def fit(
    X: Measurements,
    y: Numbers,
    rank: Rank | None = None,
    *,
    loss: LossLike = "gaussian",
    structure: str = "psd",
    trace: float | None = None,
    intercept: bool = False,
    effects: str | None = None,
    covariates: CovariatesLike | None = None,
    offset: Numbers | None = None,
    weights: Numbers | None = None,
    ridge: inputs.RidgeLike = 0.0,
    prior: str | None = None,
    row_features: CovariatesLike | None = None,
    column_features: CovariatesLike | None = None,
    key: Seed = 0,
    solver: Solver | None = None,
    init: inputs.Init | None = None,
    tol: Numbers | None = None,
    max_steps: int | None = None,
    history: Watch = False,
    progress: bool | None = None,
) -> Fit:
    """Fit a low-rank matrix M by minimising `sum(weights * loss(z, y)) + ridge / 2 * |factors|^2`.

    Here `z = offset + intercept + effects + covariates @ coef + <X, M>`. With `prior="auto"` it learns
    priors in place of the penalty, samples the posterior, and gives its means. It works under `jit`
    and `vmap`, where trouble sets each member's `status` and nothing raises or warns. Its derivatives are those
    of the minimiser, and NaN where there are none.

    An argument with labels, such as a pandas object, is aligned by them or refused. The rest go by position.

    Args:
        X: the measurements: `Dense`, `Entries`, `RankOne` or `Pauli`.
        y: one outcome for each measurement: complex for entries of a Hermitian matrix, and otherwise real.
        rank: the rank of M; for "indefinite", the numbers of positive and of negative eigenvalues. At 0 the
            model has its linear terms alone. With a prior it is an upper limit, and may be left out.
        loss: "gaussian", "logistic", "poisson", "negative_binomial", "huber", an object from
            `jlrs.losses`, or any pure elementwise function `(z, y)`.
        structure: "psd" for `theta @ theta.T`, "rectangular" for `A @ B.T`, "indefinite" for
            `theta @ diag(+1..., -1...) @ theta.T`, or "hermitian" for a complex `theta @ theta.conj().T`.
        trace: for "hermitian", a trace that M has exactly: 1 for a quantum state.
        intercept: whether z has a free constant.
        effects: "rows", "columns" or "both": a free constant for each, added to M. In a symmetric matrix
            row i and column i share one.
        covariates: an (n, m) array, or a frame or a dict of columns. Categories and text get a coefficient for
            each level but the first, and dates count in days. For entries, a covariate, the offset or the
            weights may be a matrix of the shape of M.
        offset: a known part of z: one number, or one for each measurement.
        weights: precision weights: a weight of 2 means half the variance, and 0 leaves a measurement out.
        ridge: the penalty on the factors, or "auto" to choose it by cross-validation, which may
            find that no factor is best.
        prior: "auto", for `Entries`, learns the rank, the noise of each row and column, and how far to shrink the
            effects and each component of the factor. It takes no ridge, solver or init.
        row_features, column_features: with a prior, what is known of each row or column: a frame that is
            matched by its index, or an array with a line for each. Numbers, categories and gaps are allowed. A
            label that only the features have becomes a row or a column with no data.
        key: the random key or seed of a prior's sampler.
        solver: one of `jlrs.solvers`; `Newton()` by default.
        init: a starting factor or pair (A, B), "gradient" or a `solvers.GradientStart`. By default
            the start is spectral. The rows of a frame are aligned with the data's labels.
        tol: the relative accuracy of the fitted values: 4e-11 in float64 and 2e-5 in float32 by default.
            With a prior, their Monte Carlo error in posterior standard deviations: 0.15.
        max_steps: the step limit; each solver has its own default. With a prior, that of the sweeps: 10,000.
        history: True keeps the objective and gradient norm of every step in `fit.history`; a function of
            the factor keeps its values as well.
        progress: by default a terminal or notebook shows the phase and the time after ten seconds. True
            shows each step too, through a callback that slows the loop; False shows nothing.
    """
    one_of("prior", prior, (None, "auto"))
    if rank is None and prior is None:
        raise ValueError('Give a rank, or pass prior="auto" to learn it from entries.')
    if prior and isinstance(rank, int | np.integer) and not isinstance(rank, bool):
        rank = min(rank, *inputs.measurements(X).shape)  # a limit need not be reachable
    problem, metadata = inputs.read_problem(
        X,
        y,
        int(trace is not None) if rank is None else rank,
        prior=prior is not None,
        loss=loss,
        structure=structure,
        intercept=intercept,
        effects=effects,
        covariates=covariates,
        offset=offset,
        weights=weights,
        ridge=ridge,
        trace=trace,
    )
    settings = Settings(ridge, prior, solver, init, tol, max_steps, history, progress, key=key)
    if row_features is not None or column_features is not None:
        if prior is None:
            raise ValueError('Features shape the priors of the rows and columns, so they need prior="auto".')
        learning.check(problem, ridge, solver, init)
        problem, metadata, features = learning.with_features(problem, metadata, row_features, column_features)
        settings = settings._replace(features=features)
    return fitted(problem, metadata, settings, rank is None)


def fitted(problem: Problem, metadata: Metadata, settings: Settings, open_rank: bool = False) -> Fit:
    """`fit`, once the problem has been read. With an `open_rank` a prior may raise the limit."""
    ridge, prior, solver, init, tol, max_steps, history, progress, features, key = settings
    if prior is not None:
        learning.check(problem, ridge, solver, init)
        problem, features = refuse_derivatives(
            (problem, features), 'a fit with prior="auto"', "give a rank and a ridge"
        )

    def solved(problem: Problem) -> tuple[Solution, History | None, list[str]]:
        if prior is None:
            return _minimise(problem, metadata, settings)
        return learning.fit(problem, features, open_rank, key, tol, max_steps, history, progress)

    solution, record, notes = solved(problem)
    if (
        metadata.terms
        and separating_covariates.suspects(solution)
        and (separation := separating_covariates.find(problem))
    ):
        solution, record, notes = solved(separation.removed_from(problem))
        names = ("intercept",) * problem.parameters.intercept + metadata.names
        metadata = dataclasses.replace(
            metadata, infinite=tuple(itertools.compress(names, separation.direction))
        )
        solution = separation.restored_to(solution)
    if concrete(values := constant(solution)):
        for message in (*warnings_for(values, metadata), *notes):
            warn(message)
    record = record and of_the_iterations(solution.estimate.x, record._trimmed(solution.estimate.steps))
    return Fit(solution, metadata, record)
