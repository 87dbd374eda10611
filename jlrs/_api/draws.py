"""Joint draws of a target."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlrs._api import confidence
from jlrs._api.confidence import Request
from jlrs._api.queries import TargetLike
from jlrs._data.checks import random_key, whole
from jlrs._data.metadata import Metadata
from jlrs._inference import credible, intervals, parts
from jlrs._inference.analysis import Analysis
from jlrs._inference.edges import Curve
from jlrs._inference.factorisation import DIRECT_SIZE
from jlrs._inference.targets import OfMatrix, Spectrum, Target
from jlrs._jax.derivatives import refuse_derivatives
from jlrs._jax.driver import map_over
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import as_array, eager
from jlrs._jax.types import Key, Scalar
from jlrs._linalg.arithmetic import ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.posterior import Posterior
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
def _student(errors: Draws, df: Scalar, key: Key) -> Draws:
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


def _from_posterior(posterior: Posterior, function: Target, count: int, keys: Key) -> Draws:
    direct = posterior.parameters.size <= DIRECT_SIZE
    shared = credible.uncertainty(posterior, direct)
    sample = functools.partial(credible.draws, posterior, shared, function)
    if direct:
        return sample(keys)
    if count > 3 * len(keys) or isinstance(function, OfMatrix | Spectrum):  # a draw takes three solves
        return _in_batches(sample, keys, eager(posterior, function, keys))
    _require_covariance(posterior, count)
    mean, covariance = credible.moments(posterior, shared, function)
    return mean + _normal(covariance, keys)


def _errors(solution: Solution, analysis: Analysis, function: Target, count: int, keys: Key) -> Draws:
    sample = functools.partial(intervals.errors, solution, analysis, function)
    if solution.parameters.size <= DIRECT_SIZE:
        return sample(keys)
    if count > len(keys):
        return _in_batches(sample, keys, eager(solution, function, keys))
    _require_covariance(solution, count)
    return _normal(intervals.covariances(solution, analysis, function, (1, -1))[0], keys)


def draw(solution: Solution, metadata: Metadata, target: TargetLike, number: int, request: Request) -> Array:
    """`Fit.draw`. A large fit solves for each draw or, if they are fewer, for each value of the target."""
    number, (for_errors, for_scale) = whole("draws", number), jax.random.split(random_key(request.key))
    confidence.check_scale(solution, target, request.scale)
    method, covariance = confidence.resolved(solution, metadata, request.method, request.covariance)
    summary, function, curve = confidence.answer(
        solution, metadata, target, request._replace(scale="link", covariance=covariance)
    )
    solution, function = refuse_derivatives(
        (solution, function), "draws", "use the estimate and stderr of interval"
    )
    count, itemsize = summary.estimate.size, summary.estimate.dtype.itemsize
    require_memory(
        f"Drawing {count:,} values {number:,} times", (3 * count + 2) * number * itemsize, "ask for fewer"
    )
    keys, known = jax.random.split(for_errors, number), jnp.isfinite(summary.stderr.ravel())
    if posterior := confidence.under_priors(solution.padded(), method):
        values = _from_posterior(posterior, function, count, keys)
        known |= posterior.converged & isinstance(function, OfMatrix)  # its draws need no gradient
    else:
        errors = _errors(*confidence.analysis_for(solution, method, covariance), function, count, keys)
        curve = Curve(*(each[:count] for each in curve))
        bent = curve.at(ratio(_student(errors, summary.df, for_scale), curve.stderr))
        values = jnp.where(summary.stderr.ravel() > 0, bent, summary.estimate.ravel())
    values = jnp.where(known, values, jnp.nan).reshape(number, *summary.estimate.shape)
    return parts.joined(function, solution.loss.mean(values) if request.scale == "response" else values)
