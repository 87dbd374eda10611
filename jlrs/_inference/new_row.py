"""The scores of a row that was not in the fit, with the columns held.

Without learned priors they maximise its likelihood, and inherit an error from the columns. With them they are the
mean of its posterior.
"""

from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._inference.analysis import Analysis, analyse
from jlrs._inference.factorisation import Spectral
from jlrs._inference.intervals import covariances
from jlrs._inference.rivals import Rivals, disputed
from jlrs._inference.targets import HorizontalChange
from jlrs._jax.loops import select
from jlrs._jax.programs import compiled, compiled_quickly
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.types import Count, Flag, Flat, PerMeasurement, Positions, Scalar
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.blocks import from_triangles, inverse_and_log_determinant, sweep_inverse, triangles
from jlrs._measurements import Entries
from jlrs._model.likelihood import Likelihood
from jlrs._model.objective import ROUNDINGS, Norms, Point
from jlrs._model.observations import Observations
from jlrs._model.posterior import Posterior
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs.solvers._loop import line_search

_NEWTON_STEPS = 60  # a separated score moves by about 1 in each, and saturates well before
_NOISIER = 3  # standard errors by which a row's own noise must exceed a typical row's
_MOST_UPDATES = 200  # of a posterior; some twenty reach the rounding error

Scores = Float[Array, " scores"]


class RowScores(NamedTuple):
    """The scores and then any effect."""

    estimate: Scores
    stderr: Scores
    doubts: Count | np.int32 = np.int32(0)


def _result(
    posterior: Posterior, means: Array, variances: Array, sound: Array | bool
) -> tuple[Scores, Scores]:
    count = posterior.parameters.rank + posterior.parameters.row_effects
    return means[:count], jnp.where(posterior.converged & sound, root(variances), jnp.inf)[:count]


@compiled_quickly()
def _prior_alone(posterior: Posterior) -> tuple[Scores, Scores]:
    variances = posterior.with_variance_floor().prior.variances[0] * (posterior.prior.variances[0] > 0)
    return _result(posterior, jnp.zeros_like(variances), variances, True)


class _Row(NamedTuple):
    mean: Array
    covariance: Array  # in which each entry tells the row less by as much as its column is unsure
    sound: Flag


def _solve(posterior: Posterior, cols: Positions, terms: PerMeasurement, likelihood: Likelihood) -> _Row:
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


@compiled()
def _under_priors(posterior: Posterior, row: Problem) -> tuple[Scores, Scores]:
    """The means and standard deviations of the scores and any effect, from entries that all lie in the new row."""
    parameters, (means, coefficients) = posterior.parameters, posterior.parameters.split(posterior.estimate.x)
    terms = row.predictor(parameters.join(0 * means, coefficients))
    found = _solve(posterior, cast(Entries, row.X).cols, terms, row.likelihood)
    return _result(posterior, found.mean, jnp.diagonal(found.covariance), found.sound)


@compiled_quickly()
def of_whole_rows(
    y: Float[Array, "rows columns"], weights: Array, offset: Float[Array, " columns"], posterior: Posterior
) -> tuple[Array, Array]:
    """For new rows with a weight in every column: the scores and their covariance."""

    def one(y: Array, weights: Array) -> tuple[Array, Array]:
        found = _solve(
            posterior, jnp.arange(len(y)), offset, Likelihood(posterior.loss, Observations(y, weights))
        )
        return found.mean, jnp.where(found.sound, found.covariance, jnp.inf)

    return jax.vmap(one)(y, weights)


def kept_components(posterior: Posterior) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The right factor and the columns' effects, and the prior deviations of the scores of `of_whole_rows`."""
    parameters, rank = posterior.parameters, int(posterior.estimate.effective_rank)
    embedding = parameters.split(host_if_whole(posterior.estimate.x))[0]
    right = np.asarray(parameters.structure.split(embedding)[1])
    return right[:, :rank], right[:, -1], np.sqrt(np.asarray(posterior.prior.variances)[0, :rank])


class NewRow(eqx.Module):
    """A problem whose entries all lie in one unknown row. Its other parameters are held at x."""

    problem: Problem
    cols: Positions
    prior: Float[Array, " scores"]  # the precision of each score

    def design(self, x: Flat) -> tuple[Array, Array]:
        """The matrix and the offset that give z from the row's scores and effect."""
        parameters, predictor = self.problem.parameters, self.problem.predictor
        embedding, coef = parameters.split(x)
        columns = parameters.structure.split(embedding)[1][self.cols]
        offset = coef @ predictor.regressors(x.dtype) + (columns[:, -1] if parameters.column_effects else 0)
        if predictor.origin is not None and parameters.row_effects and not parameters.intercept:
            share = 1 / (1 + parameters.structure.symmetric)  # of the level, which the effects hold
            offset += share * coef @ predictor.origin
        ones = jnp.ones((len(columns), int(parameters.row_effects)), x.dtype)
        matrix = jnp.hstack([parameters.structure.signed(columns[:, : parameters.rank]), ones])
        return matrix, offset if predictor.offset is None else offset + predictor.offset

    def gradient(self, scores: Array, x: Flat) -> Array:
        matrix, offset = self.design(x)
        return self.problem.likelihood.slopes(matrix @ scores + offset) @ matrix + self.prior * scores


@compiled()
def _maximise(row: NewRow, x: Flat) -> tuple[Array, Array, Array]:
    """The scores, the inverse of their information given x, and which of them are determined."""
    problem, (matrix, offset), penalties = row.problem, row.design(x), row.prior

    def evaluate(scores: Array) -> Point:
        z = matrix @ scores + offset
        losses = problem.likelihood.losses(z)
        rounding = ROUNDINGS * eps(z) * jnp.sum(jnp.abs(losses) + jnp.abs(z * problem.likelihood.slopes(z)))
        return Point(
            scores,
            jnp.sum(losses) + penalties @ scores**2 / 2,
            rounding,
            z,
            Norms(rounding, rounding, rounding),
        )

    def information(w: Array) -> Array:
        return matrix.T * w @ matrix + jnp.diag(penalties)

    def step(_: Array, points: tuple[Point, Point]) -> tuple[Point, Point]:
        point = points[1]
        g = row.gradient(point.x, x)
        v = -sweep_inverse(information(problem.likelihood.safe_curvatures(point.z))) @ g
        return point, line_search(lambda t: evaluate(point.x + t * v), point, g @ v)[0]

    start = evaluate(jnp.zeros_like(penalties))
    before, point = lax.fori_loop(0, _NEWTON_STEPS, step, (start, start))
    w = problem.likelihood.information(point.z)
    inverse, determined = Spectral(
        information(jnp.where(problem.likelihood.saturated(point.z), 0, w))
    ).covariances(lambda v: v[None], 0)
    return point.x, inverse[0], determined[0] & problem.settled(before, point, jnp.asarray(eps(x) ** 0.5))


class ScoreChange(eqx.Module):
    """How the scores move when the rest of the parameters do."""

    row: NewRow
    x: Flat
    scores: Array
    inverse: Array
    level: Array  # the gradient of the mean fitted z

    def __call__(self, v: Array) -> Array:
        change = -self.inverse @ jax.jvp(lambda x: self.row.gradient(self.scores, x), (self.x,), (v,))[1]
        # An effect may inherit nothing but rounding error, which would pass for a flat direction.
        # A trace of something that is determined tells the two apart.
        is_effect = jnp.arange(len(change)) >= self.row.problem.parameters.rank
        return (change + is_effect * eps(v) ** 0.5 * (self.level @ v))[None]


@compiled()
def _level(problem: Problem, x: Flat) -> Array:
    return problem.predictor.transpose(x, problem.observations.used() / problem.observations.size())


def _typical_prior(solution: Solution) -> Float[Array, " scores"]:
    parameters = solution.parameters
    precisions = parameters.split(solution.problem.prior(solution.estimate.x))[0]
    return parameters.structure.split(precisions)[0].mean(axis=0)[: parameters.rank + parameters.row_effects]


def of_no_data(solution: Solution) -> RowScores:
    """Scores of 0 and a typical row's effect, as sure as the prior or the penalty makes them."""
    if isinstance(solution, Posterior):
        return RowScores(*_prior_alone(solution.padded()))
    parameters, prior = solution.parameters, _typical_prior(solution)
    last = parameters.structure.split(parameters.split(solution.uncentred)[0])[0][:, -1]
    effect = jnp.mean(last, where=parameters.structure.split(solution.problem.measured)[0])
    return RowScores(
        effect * (np.arange(len(prior)) == parameters.rank), jnp.sqrt(solution.dispersion / prior)
    )


@compiled_quickly()
def _own_covariance(
    row: NewRow, solution: Solution, analysis: Analysis, scores: Array, inverse: Array, inherited: Scores
) -> Array:
    """From the noise of a typical row in those columns, or from the row's own if that is plainly more."""
    (matrix, offset), likelihood = row.design(solution.estimate.x), row.problem.likelihood
    z, X = matrix @ scores + offset, cast(Entries, row.problem.X)
    w = likelihood.information(z)
    typical = (
        w if analysis.dispersions is None else w * analysis.dispersions.in_a_new_row(solution, X.cols, z)
    )
    covariance = inverse + inverse @ (matrix.T * (typical - w) @ matrix) @ inverse
    expected = typical * jnp.maximum(1 - w * jnp.sum(matrix @ inverse * matrix, axis=1), 0)
    shown = ratio(jnp.sum(likelihood.slopes(z) ** 2), jnp.sum(expected))
    freedom = ratio(jnp.sum(expected) ** 2, expected @ typical)
    # The columns' errors add to the residuals about as they add to the scores.
    from_columns = ratio(jnp.sum(inherited), jnp.trace(covariance))
    noisier = (shown > (analysis.scale + from_columns) * (1 + _NOISIER * root(ratio(2.0, freedom)))) & (
        freedom > 1
    )
    return covariance * jnp.where(
        noisier & (not solution.loss._categorical), shown - from_columns, analysis.scale
    )


@compiled_quickly()
def _spans_rivals(solution: Solution, analysis: Analysis, cols: Positions, used: PerMeasurement) -> Flag:
    """Whether a rival moves some of these columns against the others."""
    parameters, cols = solution.parameters, jnp.where(used > 0, cols, cols[jnp.argmax(used > 0)])
    rows = jnp.concatenate([jnp.roll(cols, 1), jnp.roll(cols, 2), jnp.full_like(cols, cols[0])])

    def between(x: Flat) -> Array:
        left, right = parameters.structure.factors(parameters.theta(x))
        return jnp.sum(left[rows * parameters.structure.symmetric] * right[jnp.tile(cols, 3)], axis=1)

    typical = analysis.scale * ratio(parameters.size, jnp.sum(solution.information_weights()))
    return jnp.any(disputed(cast(Rivals, analysis.rivals), between, jnp.full(len(rows), typical), 2.0))


def of_row(solution: Solution, problem: Problem, penalised: bool) -> RowScores:
    """From a problem whose entries all lie in the new row."""
    padded, parameters, x = solution.padded(), solution.parameters, solution.estimate.x
    if isinstance(padded, Posterior):
        return RowScores(*_under_priors(padded, problem))
    row = NewRow(problem, cols := cast(Entries, problem.X).cols, _typical_prior(solution))
    scores, inverse, determined = _maximise(row, x)
    change = HorizontalChange(padded, ScoreChange(row, x, scores, inverse, _level(padded.problem, x)))
    analysis = analyse(padded, "posterior" if penalised else "wald", "auto")
    inherited = jnp.diagonal(covariances(padded, analysis, change)[0])
    variances = inherited + jnp.diagonal(_own_covariance(row, padded, analysis, scores, inverse, inherited))
    if analysis.parts is not None:  # unconnected parts have unrelated signs
        parts, used = parameters.structure.split(analysis.parts)[1][cols], problem.observations.used() > 0
        determined &= jnp.all((parts == parts[jnp.argmax(used)]) | ~used)
    if analysis.rivals is not None:
        determined &= ~_spans_rivals(padded, analysis, cols, problem.observations.used())
    return RowScores(scores, jnp.where(determined, root(variances), jnp.inf), analysis.doubts)
