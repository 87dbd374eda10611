"""`Fit.top`: each row's best columns among those that it was not measured in."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import scipy

from jlrs._api import confidence, new_measurements
from jlrs._api.errors.interface import Request
from jlrs._api.new_measurements import Selection
from jlrs._data.arguments import KnownParts
from jlrs._data.checks import require_one_fit, whole
from jlrs._data.metadata import Metadata
from jlrs._jax.imports import pd
from jlrs._jax.sharding import outside_any_mesh
from jlrs._measurements import Entries
from jlrs._measurements.entries import checked_positions
from jlrs._model.solution import Solution

_AT_ONCE = 2**22  # cells


@outside_any_mesh
def top(
    solution: Solution,
    metadata: Metadata,
    rows: Selection,
    n: int,
    request: Request,
    covariates: Mapping[Hashable, object] | float | None,
    offset: float | None,
) -> "pd.DataFrame":
    require_one_fit(solution.estimate.steps, "top takes")
    X, structure, n = solution.problem.X, solution.parameters.structure, whole("n", n)
    if not isinstance(X, Entries) or structure.parts > 1:
        raise ValueError("top is for a fit to real entries.")
    at = checked_positions("rows", new_measurements.positions(metadata, 0, rows), "row", X.shape[0])
    used = np.asarray(solution.problem.observations.used()) > 0
    cells = np.asarray(X.rows)[used], np.asarray(X.cols)[used]
    seen = scipy.sparse.csr_array((np.ones(used.sum(), bool), cells), X.shape)
    if structure.symmetric:
        seen = seen + seen.T + scipy.sparse.eye_array(X.shape[0], dtype=bool)
    left, right = map(np.asarray, solution.parameters.factors(solution.estimate.x))
    down, across = [], []
    step = max(_AT_ONCE // X.shape[1], 1)
    for some in (at[first : first + step] for first in range(0, len(at), step)):
        z = np.where(seen[some].toarray(), -np.inf, left[some] @ right.T)
        best = np.argpartition(-z, min(n, X.shape[1]) - 1, axis=1)[:, :n]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(z, best, 1), axis=1, stable=True), 1)
        unseen = np.take_along_axis(z, best, 1) > -np.inf
        down.append(np.repeat(some, unseen.sum(1)))
        across.append(best[unseen])
    names = ["row", "col", "estimate", "lower", "upper"]
    if not len(at):
        return pd.DataFrame(columns=names)
    if not sum(map(len, down)):
        raise ValueError(
            'These rows have an outcome in every column, as they do after absent="zero", so top has nothing to '
            "choose from: sort fit.interval(X).to_frame()[y == 0] instead."
        )
    chosen = Entries(np.concatenate(down), np.concatenate(across), X.shape)
    known: Any = covariates
    if isinstance(covariates, Mapping):
        known = {name: [value] * len(chosen) for name, value in covariates.items()}
    request = request._replace(terms=KnownParts(known, offset))
    return confidence.interval(solution, metadata, chosen, request).to_frame()[names]
