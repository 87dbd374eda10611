"""Entries of a symmetric matrix that only repeat their mirror images, as when both triangles are given."""

from typing import cast

import numpy as np

from jlrs._jax.arrays import sums_at
from jlrs._jax.derivatives import constant
from jlrs._jax.host import on_host, xp
from jlrs._jax.programs import portable
from jlrs._jax.tracing import concrete, replace
from jlrs._jax.types import PerMeasurement, Positions
from jlrs._linalg.arithmetic import eps, ratio
from jlrs._measurements import Entries
from jlrs._measurements.realified import is_paired
from jlrs._model.observations import Observations
from jlrs._model.problem import Problem

_STRAYS = 0.05  # mirror images that differ, for each that agrees, among data that are still copies


def _pairs(X: Entries, parts: int) -> Positions:
    """A number for each entry that its repeats and mirror images share, part by part."""
    if not on_host():
        return parts * (X._first_copies(True) // parts) + xp.arange(len(X)) % parts
    pair = np.minimum(X.rows, X.cols).astype(np.int64) * X.shape[0] + np.maximum(X.rows, X.cols)
    return xp.asarray(np.unique(parts * pair + np.arange(len(X)) % parts, return_inverse=True)[1])


@portable("paired")
def _copies(X: Entries, y: PerMeasurement, weights: PerMeasurement | None, paired: bool) -> PerMeasurement:
    pair, used = _pairs(X, 1 + paired), Observations(y, weights).used()
    sides = used * (X.rows < X.cols), used * (X.rows > X.cols)
    above, below = (sums_at(pair, side, len(y))[pair] for side in sides)
    upper, lower = (sums_at(pair, xp.where(side > 0, y, 0), len(y))[pair] for side in sides)
    mirrored, values = (above > 0) & (below > 0) & (used > 0), xp.where(used > 0, y, 0)
    slack = 100 * eps(y) * (xp.abs(values) + xp.sum(xp.abs(values)) / xp.maximum(xp.sum(used), 1))
    alike = mirrored & (xp.abs(ratio(upper, above) - ratio(lower, below)) <= slack)
    # Pairs at the least value, such as a network's zeros, agree by chance.
    telling = alike & (ratio(upper, above) > xp.min(xp.where(used > 0, y, xp.inf)) + slack)
    copied = xp.sum(mirrored & ~alike) <= _STRAYS * xp.sum(telling)
    return xp.where(alike & copied, ratio(above + below, xp.maximum(above, below)), 1)


def count_copies(problem: Problem) -> PerMeasurement | None:
    """How often each entry of a symmetric fit was given, if nearly all mirror images repeat their entries' values.

    None if no entry can be a copy, or plainly none is.
    """
    problem = problem if concrete(problem) else constant(problem)
    if not problem.parameters.structure.symmetric or (X := problem.X._cells()) is None:
        return None
    y, paired = problem.observations.y, is_paired(problem.X)
    found = _copies(X.as_target(True), abs(y) if paired else y, problem.observations.weights, paired)
    return None if concrete(found) and np.asarray(found).max() == 1 else found


def without_copies(problem: Problem) -> Problem:
    """With no weight on the mirror images that `count_copies` finds."""
    if (found := count_copies(problem)) is None:
        return problem
    X, observations = cast(Entries, problem.X), problem.observations
    kept = xp.where(found > 1, 2 * (X.rows < X.cols) / found, 1)
    return problem.with_observations(replace(observations, weights=observations.precisions() * kept))
