"""Joint draws of a minimiser's errors."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlrs._inference import intervals
from jlrs._inference.analysis import Analysis
from jlrs._inference.factorisation import DIRECT_SIZE
from jlrs._inference.targets import Target
from jlrs._jax.driver import map_over
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import as_array, eager
from jlrs._jax.types import Key, Scalar
from jlrs._linalg.arithmetic import ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.solution import Solution

Draws: TypeAlias = Float[Array, "draws m"]

_SOLVED_AT_ONCE = 8  # draws that each cost solves, between which Ctrl-C can act


@compiled()
def _normal(covariance: Float[Array, "m m"], keys: Key) -> Draws:
    covariance = jnp.where(jnp.isfinite(covariance), covariance, 0)
    deviations = root(jnp.diagonal(covariance))
    values, vectors = eigh(ratio(covariance, jnp.outer(deviations, deviations)))
    normals = jax.vmap(lambda key: jax.random.normal(key, values.shape, values.dtype))(keys)
    return normals @ ((vectors * root(values)) @ vectors.T) * deviations


@compiled()
def student(errors: Draws, df: Scalar, key: Key) -> Draws:
    """Normal errors, made Student's where the degrees of freedom are finite."""
    half = jnp.clip(df, 1, 1e6) / 2
    squares = jax.random.gamma(key, half, (len(errors), 1), errors.dtype) / half
    return errors / jnp.where(jnp.isfinite(df), jnp.sqrt(squares), 1)


def _in_batches(sample: Callable[[Key], Draws], keys: Key, now: bool) -> Draws:
    """Draws that each cost solves, a few at a time."""
    places = np.arange(-(-len(keys) // _SOLVED_AT_ONCE) * _SOLVED_AT_ONCE) % len(keys)
    found = map_over(
        lambda at: sample(keys[at]), as_array(places.reshape(-1, _SOLVED_AT_ONCE), np.int32), now
    )
    return jnp.asarray(found).reshape(len(places), -1)[: len(keys)]


def _require_covariance(solution: Solution, count: int) -> None:
    size = 4 * count * (count + solution.parameters.size) * solution.problem.dtype.itemsize
    require_memory("The target's covariance", size, "ask for fewer values")


def errors(solution: Solution, analysis: Analysis, function: Target, count: int, keys: Key) -> Draws:
    sample = functools.partial(intervals.errors, solution, analysis, function)
    if solution.parameters.size <= DIRECT_SIZE:
        return sample(keys)
    if count > len(keys):
        return _in_batches(sample, keys, eager(solution, function, keys))
    _require_covariance(solution, count)
    return _normal(intervals.covariances(solution, analysis, function, (1, -1))[0], keys)
