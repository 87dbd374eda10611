"""A row that was not in a fit with priors. Under each draw of the rest, its posterior is taken as normal."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlrs._inference.credible import scores_of
from jlrs._inference.new_row import RowScores
from jlrs._jax.driver import map_in_batches
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.types import Flat, PerMeasurement, PerTarget
from jlrs._linalg.arithmetic import ratio, root
from jlrs._linalg.blocks import block_cholesky, sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.posterior import Draws, Posterior
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem

_STEPS = 20  # Newton's, for a loss that is not quadratic; a quadratic one needs a few for the row's noise


class _Normal(NamedTuple):
    mean: Float[Array, " width"]
    covariance: Float[Array, "width width"]


def _design(
    posterior: Posterior, x: Flat, predictor: Predictor
) -> tuple[Float[Array, "n width"], PerMeasurement]:
    """The slopes of the entries' z in the new row, and their z where it is zero."""
    parameters, cols = posterior.parameters, cast(Entries, predictor.X).cols
    embedding, coefficients = parameters.split(x)
    rest = predictor(parameters.join(jnp.zeros_like(embedding), coefficients))
    if parameters.column_effects:
        rest = rest + parameters.structure.split(embedding)[1][cols, -1]
    return parameters.jacobian_rows(x)[1][cols], rest


def _under(posterior: Posterior, draw: Draws, row: Problem, features: Array, unknown: Array) -> _Normal:
    parameters, likelihood, used = posterior.parameters, row.likelihood, row.observations.used()
    design, rest = _design(posterior, draw.flat(parameters), row.predictor)
    prior, roots = features @ draw.slopes[0], draw.roots[0]
    # An unknown feature adds what it explains of other rows, and heavy tails add to a row's own variance.
    tails, explained = draw.shapes[0, 1] / (draw.shapes[0, 1] - 1), draw.slopes[0] * unknown[:, None]
    roots = block_cholesky(tails * roots.T @ roots + explained.T @ explained).T
    if parameters.row_effects and not parameters.intercept:
        prior = prior.at[-1].add(draw.level / (1 + parameters.structure.symmetric))
    design, rest, unit = design @ roots.T, rest + design @ prior, jnp.eye(len(roots), dtype=roots.dtype)
    shape, learns_noise = draw.shapes[0, 0], posterior.loss.estimates_dispersion
    rows, columns = parameters.structure.split(posterior.noise)
    variances = draw.dispersion * columns[cast(Entries, row.X).cols] * jnp.mean(rows)
    variances = variances * (1 - 1 / shape) if learns_noise else variances  # at the mean precision

    def energy(normals: Array, factor: Array) -> Array:
        return (
            factor * jnp.sum(likelihood.losses(rest + design @ normals) / variances) + normals @ normals / 2
        )

    def improve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        normals, _, factor = state
        z, shares = rest + design @ normals, jnp.array([1, 0.3, 0.05, 0], roots.dtype)
        w = factor * likelihood.safe_curvatures(z) / variances
        covariance = sweep_inverse((design * w[:, None]).T @ design + unit)
        step = covariance @ (factor * (likelihood.slopes(z) / variances) @ design + normals)
        tried = normals - shares[:, None] * step
        normals = tried[jnp.nanargmin(jax.vmap(energy, (0, None))(tried, factor))]
        if learns_noise:
            squares = ratio(likelihood.slopes(rest + design @ normals) ** 2, row.observations.precisions())
            spent = len(unit) - jnp.trace(covariance)
            factor = (2 * shape + jnp.sum(used) - spent) / (2 * shape + jnp.sum(squares / variances))
        return normals, covariance, factor

    start = jnp.zeros_like(prior), unit, jnp.ones((), roots.dtype)
    normals, covariance, _ = lax.fori_loop(
        0, _STEPS // 4 if likelihood._quadratic else _STEPS, improve, start
    )
    return _Normal(prior + normals @ roots, roots.T @ covariance @ roots)


@compiled_quickly()
def under_each_draw(posterior: Posterior, row: Problem, given: Float[Array, " given"]) -> _Normal:
    """From a problem whose entries all lie in the new row, and that row's own features."""
    features = posterior.features[0].of_a_new_row(given, cast(Entries, row.X).cols, row.observations.used())
    cost = posterior.parameters.size + 8 * len(row.X) * posterior.parameters.width
    return map_in_batches(lambda draw: _under(posterior, draw, row, *features), posterior.draws, cost)


def _pooled(posterior: Posterior, means: Array, variances: Array) -> tuple[PerTarget, PerTarget]:
    stderr = root(jnp.mean(variances, axis=0) + jnp.var(means, axis=0))
    return jnp.mean(means, axis=0), jnp.where(posterior.converged & ~jnp.isnan(stderr), stderr, jnp.inf)


@compiled_quickly()
def scores(posterior: Posterior, found: _Normal) -> RowScores:
    """In the estimate's components, and then any effect. An unproven one has a score of 0 and no interval."""
    parameters, k = posterior.parameters, posterior.parameters.rank
    turns = posterior.at_draws(lambda x: scores_of(posterior, parameters.theta(x))[0], 0)
    unit = jnp.eye(parameters.width, k + parameters.row_effects, dtype=turns.dtype)
    turns = jnp.tile(unit, (len(turns), 1, 1)).at[:, :k, :k].set(turns)
    means = jnp.einsum("sa,sab->sb", found.mean, turns)
    estimate, stderr = _pooled(posterior, means, jnp.sum(turns * (found.covariance @ turns), axis=1))
    return RowScores(estimate, stderr.at[:k].set(jnp.where(posterior.proven, stderr[:k], jnp.inf)))


@compiled_quickly()
def cells(posterior: Posterior, found: _Normal, predictor: Predictor) -> tuple[PerTarget, PerTarget]:
    """The means and the standard errors of z at entries of the new row."""

    def moments(item: tuple[Draws, _Normal]) -> tuple[Array, Array]:
        design, rest = _design(posterior, item[0].flat(posterior.parameters), predictor)
        return rest + design @ item[1].mean, jnp.sum(design @ item[1].covariance * design, axis=1)

    cost = posterior.parameters.size + 4 * len(predictor.X) * posterior.parameters.width
    return _pooled(posterior, *map_in_batches(moments, (posterior.draws, found), cost))
