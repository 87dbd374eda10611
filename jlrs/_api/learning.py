"""`fit(prior="auto")`, once the problem is built."""

import dataclasses
from typing import cast

from jlrs._api import inputs
from jlrs._data import features as reading
from jlrs._data.checks import random_key
from jlrs._data.covariates import CovariatesLike
from jlrs._data.labels import Labels
from jlrs._data.metadata import Metadata
from jlrs._display.progress import status_line
from jlrs._engines.sampler.sample import FIRST_LIMIT, SWEEPS, TOLERANCE, sample
from jlrs._inference.copies import without_copies
from jlrs._jax.tracing import eager, on_device, replace
from jlrs._jax.types import Numbers, Seed
from jlrs._measurements import Entries
from jlrs._model.features import Table
from jlrs._model.posterior import Posterior
from jlrs._model.problem import Problem
from jlrs.solvers._history import History, Recorder, Watch
from jlrs.solvers._loop import Solver


def check(problem: Problem, ridge: inputs.RidgeLike, solver: Solver | None, init: inputs.Init | None) -> None:
    """Refuse what has no meaning with learned priors."""
    structure, loss = problem.parameters.structure, problem.likelihood.loss
    if structure.parts > 1 or structure.constrained:
        raise ValueError(
            f'prior="auto" is not for structure="{structure.name}": give a rank, or use select_rank.'
        )
    if not isinstance(problem.X, Entries):
        raise ValueError(
            'prior="auto" needs X to be jlrs.Entries. For other measurements give a rank, and ridge="auto".'
        )
    if loss._needs_positive_z:
        raise ValueError(
            f"Under normal priors z can be negative, which the {loss.name} loss forbids: give a rank."
        )
    others = {"ridge": inputs.may_penalise(ridge), "solver": solver is not None, "init": init is not None}
    for name, given in others.items():
        if given:
            raise ValueError(
                f'prior="auto" has its own shrinkage, steps and start: leave out {name}, or the prior.'
            )


def with_features(
    problem: Problem, metadata: Metadata, rows: CovariatesLike | None, columns: CovariatesLike | None
) -> tuple[Problem, Metadata, tuple[Table | None, ...]]:
    """The matrix gains a row or a column, with no data, for each label that only the features have."""
    structure, labels = problem.parameters.structure, metadata.labels
    if structure.symmetric and columns is not None:
        raise ValueError("In a symmetric matrix row i is column i: give row_features alone.")
    found = [
        None
        if given is None
        else reading.read(name, given, labels[axis] if labels else None, structure.shape[axis])
        for axis, (name, given) in enumerate((("row_features", rows), ("column_features", columns)))
    ]
    added = [each.added if each else () for each in (found[0], found[0] if structure.symmetric else found[1])]
    if labels is not None and any(added):
        labels = Labels(labels.rows + added[0], labels.columns + added[1])
        problem = problem.with_structure(
            dataclasses.replace(structure, shape=(len(labels[0]), len(labels[1])))
        )
        X = cast(Entries, problem.X)._enlarged(problem.parameters.structure.shape).kernel(structure.symmetric)
        problem = replace(problem, predictor=replace(problem.predictor, X=X))
    terms = tuple(each.terms if each else () for each in found)
    tables = tuple(each and on_device(each.matrix, problem.dtype) for each in found)
    return (
        problem,
        dataclasses.replace(metadata, labels=labels, features=terms),
        tables[: len(structure.sides)],
    )


def fit(
    given: Problem,
    features: tuple[Table | None, ...],
    open_rank: bool,
    key: Seed,
    tol: Numbers | None,
    max_steps: int | None,
    history: Watch,
    progress: bool | None,
) -> tuple[Posterior, History | None, list[str]]:
    """The posterior, its history and any note on the rank. With an `open_rank`, the problem's rank is no limit."""
    given, structure = without_copies(given), given.parameters.structure
    if open_rank:
        given = given.with_structure(structure.with_rank(min(FIRST_LIMIT, *structure.shape)))
    _, tolerance, limit = inputs.controls(
        None, TOLERANCE if tol is None else tol, SWEEPS if max_steps is None else max_steps, given.dtype
    )
    now = eager(given, tolerance, limit)

    def recorder(problem: Problem) -> Recorder | None:
        return Recorder.asked_for(history, problem, limit, problem.dtype, live=bool(progress) and now)

    with status_line(progress if now else False) as enter:
        enter("sampling")
        posterior, record, filled = sample(
            given, features, random_key(key), tolerance, limit, open_rank, recorder
        )
    note = (
        f"The fit filled all {posterior.parameters.rank} components that it tried, "
        "so the data may support more: give a higher rank as the limit."
    )
    return posterior, record, [note] * filled
