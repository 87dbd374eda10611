"""Joint draws of a target."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlrs._checks import random_key, require_memory, whole
from jlrs._driver import map_over
from jlrs._estimator import confidence
from jlrs._estimator.confidence import Request
from jlrs._estimator.metadata import Metadata
from jlrs._estimator.queries import TargetLike
from jlrs._inference import credible, intervals
from jlrs._inference.factorisation import DIRECT_SIZE
from jlrs._inference.targets import OfMatrix, Spectrum
from jlrs._lapack import eigh
from jlrs._linalg import ratio, root
from jlrs._model.solution import Solution
from jlrs._tracing import compiled, eager
from jlrs._types import Key, Scalar

_SOLVED_AT_ONCE = 8  # draws that each cost solves, between which Ctrl-C can act


@compiled()
def _normal(covariance: Float[Array, "m m"], keys: Key) -> Float[Array, "draws m"]:
    covariance = jnp.where(jnp.isfinite(covariance), covariance, 0)
    deviations = root(jnp.diagonal(covariance))
    values, vectors = eigh(ratio(covariance, jnp.outer(deviations, deviations)))
    normals = jax.vmap(lambda key: jax.random.normal(key, values.shape, values.dtype))(keys)
    return normals @ ((vectors * root(values)) @ vectors.T) * deviations


@compiled()
def _student(errors: Float[Array, "draws m"], df: Scalar, key: Key) -> Float[Array, "draws m"]:
    """Normal errors, made Student's where the degrees of freedom are finite."""
    half = jnp.clip(df, 1, 1e6) / 2
    squares = jax.random.gamma(key, half, (len(errors), 1), errors.dtype) / half
    return errors / jnp.where(jnp.isfinite(df), jnp.sqrt(squares), 1)


def draw(solution: Solution, metadata: Metadata, target: TargetLike, number: int, request: Request) -> Array:
    """`Fit.draw`. A large fit solves for each draw or, if they are fewer, for each value of the target."""
    number, (for_errors, for_scale) = whole("draws", number), jax.random.split(random_key(request.key))
    method = confidence.method_for(solution, metadata, request.method, request.covariance)
    summary, function = confidence.interval_and_function(
        solution, metadata, target, request._replace(scale="link")
    )
    shape, padded, small = summary.estimate.shape, solution.padded(), solution.parameters.size <= DIRECT_SIZE
    count, itemsize = math.prod(shape), summary.estimate.dtype.itemsize
    require_memory(f"{number:,} draws of {count:,} values", 3 * number * count * itemsize, "ask for fewer")
    keys, estimate = jax.random.split(for_errors, number), summary.estimate.ravel()

    def by_draw(sample: "functools.partial[Array]") -> Array:
        if small:
            return sample(keys)
        batches = -(-number // _SOLVED_AT_ONCE)
        data = jax.random.key_data(jax.random.split(for_errors, (batches, _SOLVED_AT_ONCE)))
        found = map_over(
            lambda each: sample(jax.random.wrap_key_data(each, impl=jax.random.key_impl(keys))),
            data,
            eager(padded, function, keys),
        )
        return jnp.asarray(found).reshape(-1, count)[:number]

    def by_covariance(covariance: "functools.partial[Array]") -> Array:
        require_memory(
            "The target's covariance",
            4 * count * (count + solution.parameters.size) * itemsize,
            "ask for fewer values",
        )
        return _normal(covariance(), keys)

    if (posterior := confidence.under_priors(padded, method)) is not None:
        shared = credible.uncertainty(posterior, direct=small)
        if small or count > 3 * number or isinstance(function, OfMatrix | Spectrum):
            values = by_draw(functools.partial(credible.draws, posterior, shared, function))
        else:
            values = estimate + by_covariance(
                functools.partial(lambda: credible.moments(posterior, shared, function)[1])
            )
    else:
        analysed, analysis = confidence.analysis_for(solution, method, request.covariance)
        if analysis.factorisation.can_sample and (small or count > number):
            errors = by_draw(functools.partial(intervals.errors, analysed, analysis, function))
        else:
            errors = by_covariance(
                functools.partial(lambda: intervals.covariances(analysed, analysis, function, (1, -1))[0])
            )
        values = estimate + _student(errors, summary.df, for_scale)
    values = jnp.where(jnp.isfinite(summary.stderr.ravel()), values, jnp.nan).reshape(number, *shape)
    return solution.loss.mean(values) if request.scale == "response" else values
