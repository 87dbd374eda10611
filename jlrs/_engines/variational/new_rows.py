"""The scores of a table's rows, given its variables."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._engines.variational.solution import Variational
from jlrs._jax.loops import select
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.types import Flag, PerMeasurement, Positions, Scalar
from jlrs._linalg.arithmetic import eps, ratio
from jlrs._linalg.blocks import from_triangles, inverse_and_log_determinant, sweep_inverse, triangles
from jlrs._model.likelihood import Likelihood
from jlrs._model.observations import Observations

_MOST_UPDATES = 200  # some twenty reach the rounding error


class _Row(NamedTuple):
    mean: Array
    covariance: Array  # in which each entry tells the row less by as much as its column is unsure
    sound: Flag


def _solve(posterior: Variational, cols: Positions, terms: PerMeasurement, likelihood: Likelihood) -> _Row:
    """From outcomes in some columns, where z has these terms beside the embedding's."""
    q, parameters = posterior.mean_field, posterior.parameters
    features, means, spread = (
        parameters.structure.split(each)[1][cols] for each in (q.features(), q.means, q.covariances)
    )
    live, unit = posterior.prior.variances[0] > 0, jnp.eye(parameters.width, dtype=q.x.dtype)
    prior, pairs = ratio(1.0, posterior.prior.variances[0], 1.0), live[:, None] & live
    constant = (q.signs == 0) * parameters.column_effects * jnp.ones_like(prior)
    known = means @ constant + terms
    squares = features[:, :, None] * features[:, None, :] + spread * q.signs[:, None] * q.signs

    def assess(mean: Array, precision: Array) -> tuple[Scalar, Array, Array, Array]:
        """The free energy, its gradient, the precision where it would be stationary, and the curvatures."""
        covariance, log_determinant = inverse_and_log_determinant(triangles(precision))
        covariance = from_triangles(covariance)
        pull = spread @ (own := q.signs * mean + constant)
        variance = jnp.tensordot(squares, covariance * pairs) + pull @ own
        losses, g, h = (
            each / posterior.dispersion for each in likelihood.expected(features @ mean + known, variance)
        )
        value = jnp.sum(losses) + (prior @ (mean**2 + jnp.diagonal(covariance)) + log_determinant) / 2
        target = jnp.tensordot(h, squares, 1) * pairs + prior * unit
        # An entry tells the row less by as much as its column is unsure.
        h = jnp.maximum(h, 0)
        return (
            value,
            live * (g @ features + q.signs * (h @ pull) + prior * mean),
            target,
            h / (1 + h * (pull @ own)),
        )

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        mean, precision, step, _, steps = state
        value, gradient, target, _ = assess(mean, precision)
        change = sweep_inverse(target) @ gradient
        trial = (mean - step * change, precision + step * (target - precision))
        better = assess(*trial)[0] <= value + 100 * eps(mean) * jnp.abs(value)
        left = change @ gradient + jnp.sum((jnp.diagonal(target) / jnp.diagonal(precision) - 1) ** 2)
        return (
            *select(better, trial, (mean, precision)),
            jnp.where(better, jnp.minimum(2 * step, 1), step / 2),
            left,
            steps + 1,
        )

    # It starts sure of itself, since an exponential loss can overflow on average under a wide prior.
    start: tuple[Array, ...] = (
        0 * prior,
        100 * prior * unit,
        jnp.ones((), q.x.dtype),
        jnp.array(jnp.inf, q.x.dtype),
        jnp.int32(0),
    )
    mean, precision, _, left, _ = lax.while_loop(
        lambda s: (s[3] > eps(q.x)) & (s[4] < _MOST_UPDATES), improve, start
    )
    data = jnp.tensordot(assess(mean, precision)[3], squares, 1) * pairs
    covariance = sweep_inverse(
        data + ratio(1.0, posterior.with_variance_floor().prior.variances[0], 1.0) * unit
    )
    return _Row(mean, covariance * pairs, left < 1e-2)


@compiled_quickly()
def of_whole_rows(
    y: Float[Array, "rows columns"], weights: Array, offset: Float[Array, " columns"], posterior: Variational
) -> tuple[Array, Array]:
    """For new rows with a weight in every column: the scores and their covariance."""

    def one(y: Array, weights: Array) -> tuple[Array, Array]:
        found = _solve(
            posterior, jnp.arange(len(y)), offset, Likelihood(posterior.loss, Observations(y, weights))
        )
        return found.mean, jnp.where(found.sound, found.covariance, jnp.inf)

    return jax.vmap(one)(y, weights)


def kept_components(posterior: Variational) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The right factor and the columns' effects, and the prior deviations of the scores of `of_whole_rows`."""
    parameters, rank = posterior.parameters, int(posterior.estimate.effective_rank)
    embedding = parameters.split(host_if_whole(posterior.estimate.x))[0]
    right = np.asarray(parameters.structure.split(embedding)[1])
    return right[:, :rank], right[:, -1], np.sqrt(np.asarray(posterior.prior.variances)[0, :rank])
