"""The scores of a row that was not in the fit, with the columns held.

They maximise its likelihood, and inherit an error from the columns.
"""

from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._inference.analysis import Analysis
from jlrs._inference.factorisation import Spectral
from jlrs._inference.intervals import covariances
from jlrs._inference.rivals import Rivals, disputed
from jlrs._inference.targets import HorizontalChange
from jlrs._jax.programs import compiled, compiled_quickly
from jlrs._jax.types import Count, Flag, Flat, PerMeasurement, Positions
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.objective import ROUNDINGS, Norms, Point
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs.solvers._loop import line_search

_NEWTON_STEPS = 60  # a separated score moves by about 1 in each, and saturates well before
_NOISIER = 3  # standard errors by which a row's own noise must exceed a typical row's

Scores = Float[Array, " scores"]


class RowScores(NamedTuple):
    """The scores and then any effect."""

    estimate: Scores
    stderr: Scores
    doubts: Count | np.int32 = np.int32(0)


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
    """Scores of 0 and a typical row's effect, as sure as the penalty makes them."""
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


def of_row(solution: Solution, analysis: Analysis, problem: Problem) -> RowScores:
    """From a problem whose entries all lie in the new row."""
    padded, parameters, x = solution.padded(), solution.parameters, solution.estimate.x
    row = NewRow(problem, cols := cast(Entries, problem.X).cols, _typical_prior(solution))
    scores, inverse, determined = _maximise(row, x)
    change = HorizontalChange(padded, ScoreChange(row, x, scores, inverse, _level(padded.problem, x)))
    inherited = jnp.diagonal(covariances(padded, analysis, change)[0])
    variances = inherited + jnp.diagonal(_own_covariance(row, padded, analysis, scores, inverse, inherited))
    if analysis.parts is not None:  # unconnected parts have unrelated signs
        parts, used = parameters.structure.split(analysis.parts)[1][cols], problem.observations.used() > 0
        determined &= jnp.all((parts == parts[jnp.argmax(used)]) | ~used)
    if analysis.rivals is not None:
        determined &= ~_spans_rivals(padded, analysis, cols, problem.observations.used())
    return RowScores(scores, jnp.where(determined, root(variances), jnp.inf), analysis.doubts)
