"""One row fitted by its likelihood with the rest held, and the error that it inherits from the rest."""

from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._blocks import sweep_inverse
from jlrs._estimator import factor_errors
from jlrs._estimator.metadata import Metadata
from jlrs._inference.ambiguity import components
from jlrs._inference.factorisation import Spectral
from jlrs._linalg import eps, root
from jlrs._measurements import Entries
from jlrs._model.objective import ROUNDINGS, Point
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs._tracing import compiled
from jlrs._types import Flat, Positions
from jlrs.solvers._loop import line_search

_STEPS = 60  # Newton steps; a separated score moves by about 1 in each, and saturates well before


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
def fit_row(row: NewRow, x: Flat) -> tuple[Array, Array, Array]:
    """The scores, the inverse of their information given x, and which of them are determined."""
    problem, (matrix, offset), penalties = row.problem, row.design(x), row.prior

    def evaluate(scores: Array) -> Point:
        z = matrix @ scores + offset
        losses = problem.likelihood.losses(z)
        rounding = ROUNDINGS * eps(z) * jnp.sum(jnp.abs(losses) + jnp.abs(z * problem.likelihood.slopes(z)))
        return Point(scores, jnp.sum(losses) + penalties @ scores**2 / 2, rounding, z)

    def information(w: Array) -> Array:
        return matrix.T * w @ matrix + jnp.diag(penalties)

    def step(_: Array, points: tuple[Point, Point]) -> tuple[Point, Point]:
        point = points[1]
        g = row.gradient(point.x, x)
        v = -sweep_inverse(information(problem.likelihood.safe_curvatures(point.z))) @ g
        return point, line_search(lambda t: evaluate(point.x + t * v), point, g @ v)[0]

    start = evaluate(jnp.zeros_like(penalties))
    before, point = lax.fori_loop(0, _STEPS, step, (start, start))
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


def of_no_data(solution: Solution) -> tuple[Array, Array]:
    """Scores of 0 and a typical row's effect, as sure as the penalty makes them."""
    parameters, prior = solution.parameters, _typical_prior(solution)
    last = parameters.structure.split(parameters.split(solution.uncentred)[0])[0][:, -1]
    effect = jnp.mean(last, where=parameters.structure.split(solution.problem.measured)[0])
    return effect * (np.arange(len(prior)) == parameters.rank), jnp.sqrt(solution.dispersion / prior)


def by_likelihood(
    solution: Solution, metadata: Metadata, problem: Problem, method: str
) -> tuple[Array, Array]:
    """The scores and their standard errors, without learned priors."""
    parameters, x, cols = solution.parameters, solution.estimate.x, cast(Entries, problem.X).cols
    row = NewRow(problem, cols, _typical_prior(solution))
    scores, inverse, determined = fit_row(row, x)
    change = ScoreChange(row, x, scores, inverse, _level(solution.padded().problem, x))
    inherited = factor_errors.factor_covariance(solution, metadata, change, method, "model")[0]
    if (parts := components(solution.padded())) is not None:  # unconnected parts have unrelated signs
        parts, used = parameters.structure.split(parts)[1][cols], problem.observations.used() > 0
        determined &= jnp.all((parts == parts[jnp.argmax(used)]) | ~used)
    return scores, jnp.where(
        determined, root(jnp.diagonal(solution.dispersion * inverse + inherited)), jnp.inf
    )
