"""What is worked out once about a problem, before any step: its validity, and each row's measurements.

A row whose outcomes all lie at one end of the loss's range is set aside, since its effect is infinite.
"""

from typing import NamedTuple

from jlrs._jax.host import xp
from jlrs._jax.loops import while_loop
from jlrs._jax.programs import portable
from jlrs._jax.tracing import replace
from jlrs._jax.types import Flag, MeasurementMask, PerMeasurement, PerRow
from jlrs._model.observations import Observations
from jlrs._model.problem import Problem

INFINITY = 20.0  # what stands for an infinite effect: a probability or a rate of 2e-9
FAR = 40  # a z at which a logit or a log link has saturated, even in float64


def may_separate(problem: Problem) -> bool:
    """Whether the model is of a kind whose rows can be separated."""
    parameters = problem.parameters
    return parameters.effects and parameters.cellwise and not problem.likelihood.loss._has_noise


def without_separated_rows(problem: Problem) -> tuple[Observations, PerRow]:
    """The observations without those rows' measurements, and what stands for each infinite effect.

    In the limit such measurements cost nothing and say nothing about the rest. Removing them can make
    other rows one-sided, and the rows removed earlier get the larger effects.
    """
    parameters, likelihood, observations = problem.parameters, problem.likelihood, problem.observations
    y, infinite = observations.y, xp.zeros(parameters.structure.height, problem.dtype)
    if not may_separate(problem):
        return observations, infinite
    ends = [likelihood.saturated(xp.full_like(y, far)).astype(y.dtype) for far in (FAR, -FAR)]

    def remove(state: tuple[PerMeasurement, PerRow, Flag]) -> tuple[PerMeasurement, PerRow, Flag]:
        weights, infinite, _ = state
        up, down = (problem.row_totals((weights > 0) * (1 - end)) == 0 for end in ends)
        new = (up.astype(y.dtype) - down) * parameters.has_effect
        weights = xp.where(problem.predictor.touching(new != 0, y.dtype), 0, weights)
        found = xp.any(new != 0)
        return weights, infinite + INFINITY * (new + found * xp.sign(infinite)), found

    start = (observations.precisions(), infinite, xp.asarray(problem.invariances.effects))
    weights, infinite, _ = while_loop(lambda state: state[2], remove, start)
    return replace(observations, weights=weights), infinite


class Preparation(NamedTuple):
    """It is kept apart from the problem so that a compiled program need not hand back a copy of the data."""

    weights: PerMeasurement | None  # zero in the separated rows
    counts: PerRow
    infinite_effects: PerRow
    valid: Flag

    def applied_to(self, problem: Problem) -> Problem:
        problem = problem.with_observations(replace(problem.observations, weights=self.weights))
        return replace(problem, counts=self.counts)


@portable()
def prepare(problem: Problem, held_out: MeasurementMask | None = None) -> Preparation:
    """Leave out any held measurements and the separated rows, and count what each row has left."""
    valid = problem.valid()
    if held_out is not None:
        problem = problem.with_observations(problem.observations.reweighted(~held_out))
    observations, infinite = without_separated_rows(problem)
    counts = problem.with_observations(observations).count_rows()
    return Preparation(observations.weights, counts, infinite, xp.asarray(valid))
