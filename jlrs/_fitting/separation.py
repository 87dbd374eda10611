"""Rows whose outcomes all lie at one end of the loss's range, so that their effect is infinite."""

import jax.numpy as jnp
from jax import lax

from jlrs._model.observations import Observations
from jlrs._model.problem import Problem
from jlrs._tracing import replace
from jlrs._types import Flag, PerMeasurement, PerRow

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
    y, infinite = observations.y, jnp.zeros(parameters.structure.height, problem.dtype)
    if not may_separate(problem):
        return observations, infinite
    ends = [likelihood.saturated(jnp.full_like(y, far)).astype(y.dtype) for far in (FAR, -FAR)]

    def remove(state: tuple[PerMeasurement, PerRow, Flag]) -> tuple[PerMeasurement, PerRow, Flag]:
        weights, infinite, _ = state
        up, down = (problem.row_totals((weights > 0) * (1 - end)) == 0 for end in ends)
        new = (up.astype(y.dtype) - down) * parameters.has_effect
        weights = jnp.where(problem.predictor.touching(new != 0, y.dtype), 0, weights)
        found = jnp.any(new != 0)
        return weights, infinite + INFINITY * (new + found * jnp.sign(infinite)), found

    start = (observations.precisions(), infinite, jnp.asarray(problem.invariances.effects))
    weights, infinite, _ = lax.while_loop(lambda state: state[2], remove, start)
    return replace(observations, weights=weights), infinite
