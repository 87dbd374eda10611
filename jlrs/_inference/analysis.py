"""The part of inference that every target shares: the covariance, the bias and the diagnostic."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._inference.ambiguity import components
from jlrs._inference.inverse import DIRECT_SIZE, Inverse, invert
from jlrs._inference.robust import (
    Cluster,
    by_cluster_leverage,
    by_counts,
    by_leverage,
    nested_rows,
    scores_for,
)
from jlrs._inference.targets import HorizontalChange
from jlrs._lapack import one_at_a_time
from jlrs._linalg import AT_ONCE, ratio, sum_in_batches
from jlrs._model.problem import Predictor
from jlrs._model.solution import Solution
from jlrs._tracing import compiled_quickly

_FEWEST = 5  # measurements for each parameter
_NOISIEST = 0.08  # a column's variance over its squared norm; pure noise gives about 0.25
_LOOSEST = 0.5  # the mean variance of z

DOUBTS = (
    "there are too few measurements for each parameter",
    "the smallest singular value is within the noise, as when the rank is too high",
    'the loss is no normalised likelihood, so model-based errors may be wrong: pass covariance="sandwich"',
    "the fast approximation of the standard errors failed its check: ask for fewer targets, or pass exact=True",
    "over 5% of the bootstrap's refits failed",
    "a row or column lies within one group, whose residuals cannot show its error: use other groups for it",
)


def doubt(index: int, condition: Array) -> Array:
    """The bit that stands for `DOUBTS[index]`."""
    return jnp.where(condition, 1 << index, 0).astype(jnp.int32)


class Analysis(eqx.Module):
    """`covariance = scale * inverse`. With a correction, the bias of a target f is
    `f' bias + sum(f''[d, d] for d in directions) / 2`."""

    inverse: Inverse
    scale: Array
    freedom: Array  # of the quantiles; infinite for normal ones
    doubts: Array
    bias: Array | None
    directions: Array | None
    parts: Array | None  # the connected part of each row, for entries
    nested: Array | None  # the rows that lie within one cluster, for entries
    sampled: bool = eqx.field(static=True)  # whether the directions are a random sample


def _doubts(solution: Solution, directions: Array, robust: bool) -> Array:
    problem, estimate, layout = solution.problem, solution.estimate, solution.problem.layout
    n = jnp.sum(problem.used())
    few = n < _FEWEST * (n - estimate.freedom)
    if problem.loss.concordance:  # a logistic or count loss, which bends on a scale of 1
        few |= n <= 2 * _FEWEST * (n - estimate.freedom)
        few |= n - estimate.freedom > _LOOSEST * jnp.sum(solution.information_weights())
    change = HorizontalChange(solution, layout.theta)
    variances = sum_in_batches(lambda v: jnp.sum(change(v) ** 2, axis=0), directions, 4 * layout.size)
    # The share of the variance that is the ridge's prior, and not noise, raises the bar.
    prior = ratio(problem.ridge * variances, layout.structure.height * solution.dispersion)
    noisy = jnp.any(ratio(variances, jnp.sum(layout.theta(estimate.x) ** 2, axis=0)) > _NOISIEST + prior)
    unsound = jnp.asarray(not robust and problem.loss.likelihood is False)
    if not robust and problem.loss.likelihood is None and not problem.loss.estimates_dispersion:
        unsound = jnp.abs(jnp.log(estimate.score_ratio)) > jnp.maximum(0.1, 4 * (2 / estimate.freedom) ** 0.5)
    return doubt(0, few & (problem.ridge == 0)) | doubt(1, noisy) | doubt(2, unsound)


@one_at_a_time
def _variances(predictor: Predictor, x: Array, directions: Array) -> Array:
    return sum_in_batches(lambda v: predictor.change(x, v) ** 2, directions, predictor.X.workspace())


@one_at_a_time
def _through_the_jacobian(solution: Solution, ridge: Array) -> tuple[Inverse, Array, Array]:
    """`_inverted`, where the Jacobian is small enough to keep for both of its uses."""
    jacobian = solution.problem.predictor.jacobian(solution.estimate.x)
    inverse = invert(solution, ridge, jacobian=jacobian)
    directions = inverse.directions(solution.problem.X.workspace())
    return inverse, directions, jnp.ones(len(directions), directions.dtype) @ (directions @ jacobian) ** 2


def _inverted(solution: Solution, ridge: Array, direct: bool | None) -> tuple[Inverse, Array, Array]:
    """The inverse, its directions, and the variance of each measurement's z."""
    X, x = solution.problem.X, solution.estimate.x
    if direct is not False and not X.cellwise and len(x) <= min(DIRECT_SIZE, AT_ONCE // X.workspace()):
        return _through_the_jacobian(solution, ridge)
    inverse = invert(solution, ridge, direct)
    directions = inverse.directions(X.workspace())
    return inverse, directions, _variances(solution.problem.predictor, x, directions)


def _bias(
    solution: Solution, inverse: Inverse, directions: Array, variances: Array, dispersion: Array
) -> Array:
    """Cox and Snell's second-order bias of the parameters, and the shrinkage of any ridge."""
    problem, x, z = solution.problem, solution.estimate.x, solution.estimate.z
    bend = problem.X.apply_sum(
        *jax.vmap(problem.layout.lift)(directions)
    )  # the mean second-order change in z
    pull = solution.information_weights() * bend
    if problem.loss.concordance != 0:
        pull += problem.weigh(problem.loss.skewness(z, problem.y, dispersion)) * variances / 2
    return -inverse.solve(problem.predictor.transpose(x, pull) + problem.ridge * problem.layout.penalised(x))


@compiled_quickly("method", "robust", "direct")
def analyse(
    solution: Solution,
    method: str,
    robust: bool = False,
    cluster: Cluster | None = None,
    direct: bool | None = None,
) -> Analysis:
    """For `method` "wald", "posterior", "corrected" or "bootstrap"."""
    problem, estimate = solution.problem, solution.estimate
    ridge = problem.ridge * (method == "posterior" or method == "bootstrap")
    inverse, directions, variances = _inverted(solution, ridge, direct)
    sampled = inverse.samples(problem.X.workspace())

    dispersion = estimate.score_ratio if robust else solution.dispersion
    dispersion = jnp.where(jnp.isfinite(dispersion), dispersion, 0)
    scaled = directions * jnp.sqrt(dispersion)
    bias = (
        _bias(solution, inverse, scaled, dispersion * variances, dispersion)
        if method == "corrected"
        else None
    )

    scale, freedom = solution.dispersion, jnp.full_like(dispersion, jnp.inf)
    if method in ("corrected", "bootstrap") and (robust or problem.loss.estimates_dispersion):
        freedom = cluster._count(problem.used()) - 1 if cluster else estimate.freedom
    if robust:
        if cluster is None:
            leverage = solution.information_weights() * variances
            residuals = by_leverage(solution, jnp.minimum(leverage, 0.5) if sampled else leverage)
        elif method == "corrected":
            residuals = by_cluster_leverage(solution, cluster, directions)
        else:
            residuals = by_counts(solution, cluster)
        scale = jnp.where(estimate.freedom > 0, 1, jnp.full_like(scale, jnp.inf))
        inverse = inverse.sandwich(scores_for(solution, ridge, cluster, residuals))
    kept = None if bias is None else scaled
    nested = None if cluster is None else nested_rows(solution, cluster)
    doubts = _doubts(solution, scaled, robust)
    return Analysis(inverse, scale, freedom, doubts, bias, kept, components(solution), nested, sampled)
