"""Refits without some of the data, and what they say of the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jlrs._api.errors.choice import errors_for
from jlrs._api.errors.interface import Request
from jlrs._data.checks import random_key
from jlrs._data.metadata import Metadata
from jlrs._jax.padding import trim
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import as_array
from jlrs._jax.types import Key, MeasurementMask, PerMeasurement, Seed
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

FOLDS = 5
MOST_HELD = 10_000  # which fix a 95% quantile's level to 0.2%


class Forecast(NamedTuple):
    """For some measurements: z, its standard error, and the variance of an outcome over the loss's own."""

    z: PerMeasurement
    stderr: PerMeasurement
    excess: PerMeasurement


@compiled()
def fold_of(used: PerMeasurement, number: int, key: Key) -> MeasurementMask:
    """One of some disjoint random sets of the measurements that are used."""
    places = jnp.argsort(
        jnp.argsort(jnp.where(used > 0, jax.random.uniform(key, used.shape, jnp.float32), 2))
    )
    size = jnp.minimum(jnp.sum(used > 0) // FOLDS, MOST_HELD)
    return (places >= number * size) & (places < (number + 1) * size)


def refit_without(solution: Solution, metadata: Metadata, held: MeasurementMask, key: Seed) -> Solution:
    problem = solution.problem.with_observations(solution.problem.observations.reweighted(~held))
    return errors_for(solution, metadata).refitted(problem, random_key(key))


def forecast(solution: Solution, metadata: Metadata, predictor: Predictor) -> Forecast:
    errors, count = errors_for(solution, metadata), len(predictor.X)
    level = as_array(0.5, solution.problem.dtype)
    z, stderr = (
        trim(each, count) for each in errors.intervals(predictor, count, level, Request(level)).estimates[:2]
    )
    excess = None if solution.loss._categorical else errors.noise(predictor, z).excess
    return Forecast(z, stderr, jnp.ones_like(z) * (1 if excess is None else excess))
