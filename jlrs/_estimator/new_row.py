"""The scores of a row that was not in the fit."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs import _tables
from jlrs._estimator import asking, inputs, queries
from jlrs._inference.ambiguity import components
from jlrs._inference.intervals import ends
from jlrs._inference.inverse import Spectral
from jlrs._inference.results import Interval
from jlrs._linalg import eps, root, sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.objective import Point
from jlrs._model.problem import Problem
from jlrs._tracing import cast_floats, compiled, replace
from jlrs.solvers._loop import line_search


class NewRow(eqx.Module):
    """A problem whose entries all lie in one unknown row. Its other parameters are held at x."""

    problem: Problem
    cols: Array

    def design(self, x: Array) -> tuple[Array, Array]:
        """The matrix and the offset that give z from the row's scores and effect."""
        layout, predictor = self.problem.layout, self.problem.predictor
        table, coef = layout.split(x)
        columns = layout.structure.split(table)[1][self.cols]
        offset = coef @ predictor.columns(x.dtype) + (columns[:, -1] if layout.column_effects else 0)
        ones = jnp.ones((len(columns), int(layout.row_effects)), x.dtype)
        matrix = jnp.hstack([layout.structure.signed(columns[:, : layout.rank]), ones])
        return matrix, offset if predictor.offset is None else offset + predictor.offset

    def penalties(self) -> Array:
        layout = self.problem.layout
        return self.problem.ridge * (jnp.arange(layout.rank + layout.row_effects) < layout.rank)

    def gradient(self, scores: Array, x: Array) -> Array:
        matrix, offset = self.design(x)
        return self.problem.slope(matrix @ scores + offset) @ matrix + self.penalties() * scores


@compiled()
def fit_row(row: NewRow, x: Array) -> tuple[Array, Array, Array]:
    """The scores, the inverse of their information given x, and which of them are determined."""
    problem, (matrix, offset), penalties = row.problem, row.design(x), row.penalties()

    def evaluate(scores: Array) -> Point:
        z = matrix @ scores + offset
        losses = problem.weigh(problem.loss(z, problem.y))
        rounding = 8 * eps(z) * jnp.sum(jnp.abs(losses) + jnp.abs(z * problem.slope(z)))
        return Point(scores, jnp.sum(losses) + penalties @ scores**2 / 2, rounding, z)

    def information(w: Array) -> Array:
        return matrix.T * w @ matrix + jnp.diag(penalties)

    def step(_: Array, points: tuple[Point, Point]) -> tuple[Point, Point]:
        point = points[1]
        g = row.gradient(point.x, x)
        v = -sweep_inverse(information(problem.safe_curvature(point.z))) @ g
        return point, line_search(lambda t: evaluate(point.x + t * v), point, g @ v)[0]

    start = evaluate(jnp.zeros_like(penalties))
    before, point = lax.fori_loop(0, 60, step, (start, start))
    w = problem.weigh(problem.loss.information(point.z, problem.y))
    inverse, determined = Spectral(information(jnp.where(problem.saturated(point.z), 0, w))).covariances(
        lambda v: v[None], 0
    )
    return point.x, inverse[0], determined[0] & problem.settled(before, point, jnp.asarray(eps(x) ** 0.5))


class ScoreChange(eqx.Module):
    """How the scores move when the rest of the parameters do."""

    row: NewRow
    x: Array
    scores: Array
    inverse: Array
    level: Array  # the gradient of the mean fitted z

    def __call__(self, v: Array) -> Array:
        change = -self.inverse @ jax.jvp(lambda x: self.row.gradient(self.scores, x), (self.x,), (v,))[1]
        # An effect may inherit nothing but rounding error, which would pass for a flat direction.
        # A trace of something that is determined tells the two apart.
        is_effect = jnp.arange(len(change)) >= self.row.problem.layout.rank
        return (change + is_effect * eps(v) ** 0.5 * (self.level @ v))[None]


@compiled()
def _level(problem: Problem, x: Array) -> Array:
    return problem.predictor.transpose(x, problem.used() / len(problem.y))


def score_row(
    fit: Any, cols: Any, y: Any, level: Any, loss: Any, covariates: Any, offset: Any, weights: Any
) -> Interval:
    """`Fit.new_row`."""
    layout, x = fit._layout, fit._solution.estimate.x
    if (
        hasattr(y, "iloc")
        and type(y.index).__name__ != "RangeIndex"
        and np.ndim(cols)
        and len(cols) == len(y)
    ):
        inputs.same_order(cols=y.set_axis(list(cols)), y=y)
    cols = queries.positions(fit, 1, cols)
    X = Entries(jnp.zeros(len(cols), int), cols, layout.structure.shape)
    given = {
        "loss": loss or fit.loss,
        "structure": layout.structure.name,
        "weights": weights,
        "ridge": fit.ridge,
    }
    problem = cast_floats(inputs.build_problem(X, y, layout.structure.rank_argument, **given), x.dtype)
    row = NewRow(replace(problem, predictor=queries.predictor(fit, X, covariates, offset)), X.cols)
    scores, inverse, determined = fit_row(row, x)
    method = "posterior" if fit._penalised else "wald"
    change = ScoreChange(row, x, scores, inverse, _level(fit._solution.problem, x))
    inherited = asking.factor_covariance(fit, change, method, "model")[0]
    if (parts := components(fit._solution)) is not None:  # unconnected parts have unrelated signs
        parts, used = layout.structure.split(parts)[1][X.cols], problem.used() > 0
        determined &= jnp.all((parts == parts[jnp.argmax(used)]) | ~used)
    stderr = jnp.where(determined, root(jnp.diagonal(fit.dispersion * inverse + inherited)), jnp.inf)
    level, freedom = inputs.confidence(level, x.dtype), jnp.full((), jnp.inf, x.dtype)
    lower, upper = ends(scores, stderr, 1 - level, freedom)
    names = _tables.Names(
        tuple(f"score {j + 1}" for j in range(layout.rank)) + ("effect",) * layout.row_effects
    )
    return Interval(scores, stderr, lower, upper, level, freedom, jnp.int32(0), names, method, "model", False)
