"""What is worked out once about a problem, before any step."""

from typing import NamedTuple

import jax.numpy as jnp

from jlrs._fitting.separation import without_separated_rows
from jlrs._model.problem import Problem
from jlrs._tracing import compiled_quickly, replace
from jlrs._types import Flag, MeasurementMask, PerMeasurement, PerRow


class Preparation(NamedTuple):
    """It is kept apart from the problem so that a compiled program need not hand back a copy of the data."""

    weights: PerMeasurement | None  # zero in the separated rows
    counts: PerRow
    infinite_effects: PerRow
    valid: Flag

    def applied_to(self, problem: Problem) -> Problem:
        problem = problem.with_observations(replace(problem.observations, weights=self.weights))
        return replace(problem, counts=self.counts)


@compiled_quickly()
def prepare(problem: Problem, held_out: MeasurementMask | None = None) -> Preparation:
    """Leave out any held measurements and the separated rows, and count what each row has left."""
    valid = problem.valid()
    if held_out is not None:
        problem = problem.with_observations(problem.observations.reweighted(~held_out))
    observations, infinite = without_separated_rows(problem)
    counts = problem.with_observations(observations).count_rows()
    return Preparation(observations.weights, counts, infinite, jnp.asarray(valid))
