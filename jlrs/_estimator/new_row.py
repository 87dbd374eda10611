"""The scores of a row that was not in the fit."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs import _frames, _reports
from jlrs._blocks import sweep_inverse
from jlrs._checks import numbers
from jlrs._coding import Term
from jlrs._derivatives import refuse_derivatives
from jlrs._estimator import confidence, inputs, queries
from jlrs._estimator.metadata import Metadata
from jlrs._estimator.pairing import same_order
from jlrs._estimator.queries import Selection, Terms
from jlrs._inference import row_posterior
from jlrs._inference.ambiguity import components
from jlrs._inference.factorisation import Spectral
from jlrs._inference.intervals import ends
from jlrs._inference.results import Interval
from jlrs._linalg import eps, root
from jlrs._measurements import Entries
from jlrs._model.objective import ROUNDINGS, Point
from jlrs._model.posterior import Posterior
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs._tracing import cast_floats, compiled, concrete, on_device, replace
from jlrs._types import AnyArray, Flat, Numbers, Positions
from jlrs.losses import Binomial, Loss, LossLike, _resolve
from jlrs.solvers._loop import line_search

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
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
            offset += (
                coef @ predictor.origin / (1 + parameters.structure.symmetric)
            )  # the row's share of the level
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


def _check_order(metadata: Metadata, cols: Selection, y: Numbers) -> None:
    series, labels = cast("pd.Series", y), cast(Sequence[str], cols)
    if (
        hasattr(y, "iloc")
        and type(series.index).__name__ != "RangeIndex"
        and np.ndim(labels)
        and len(labels) == len(series)
    ):
        same_order(cols=series.set_axis(list(labels)), y=y)
        if not hasattr(cols, "iloc"):  # else its index is the lines' own
            _order_of(metadata, cols, list(series.index))


def _order_of(metadata: Metadata, cols: Selection, own: list[Hashable] | None) -> list[int] | slice:
    """Where `cols` stand among an argument's own labels, if those are the fit's columns."""
    wanted = (
        list(cast(Iterable[Hashable], cols))
        if own and np.iterable(cols) and not isinstance(cols, str)
        else []
    )
    if own and set(own) == set(wanted) and len(set(own)) == len(own):
        return list(map(own.index, wanted))
    if (
        own
        and wanted
        and metadata.labels
        and own not in (wanted, list(range(len(own))))
        and set(own) <= set(metadata.labels[1])
    ):
        raise ValueError(f"cols starts {wanted[:3]}, but the values are labelled as the columns {own[:3]}.")
    return slice(None)


def _typical_prior(solution: Solution) -> Float[Array, " scores"]:
    parameters = solution.parameters
    precisions = parameters.structure.split(parameters.split(solution.problem.prior(solution.estimate.x))[0])[
        0
    ]
    return precisions.mean(axis=0)[: parameters.rank + parameters.row_effects]


def _of_no_data(solution: Solution) -> tuple[Array, Array]:
    """Scores of 0 and a typical row's effect, as sure as the penalty makes them."""
    parameters, prior = solution.parameters, _typical_prior(solution)
    last = parameters.structure.split(parameters.split(solution.uncentred)[0])[0][:, -1]
    effect = jnp.mean(last, where=parameters.structure.split(solution.problem.measured)[0])
    return effect * (np.arange(len(prior)) == parameters.rank), jnp.sqrt(solution.dispersion / prior)


def _by_likelihood(
    solution: Solution, metadata: Metadata, problem: Problem, method: str
) -> tuple[Array, Array]:
    """The scores and their standard errors, without learned priors."""
    parameters, x, cols = solution.parameters, solution.estimate.x, cast(Entries, problem.X).cols
    row = NewRow(problem, cols, _typical_prior(solution))
    scores, inverse, determined = fit_row(row, x)
    change = ScoreChange(row, x, scores, inverse, _level(solution.padded().problem, x))
    inherited = confidence.factor_covariance(solution, metadata, change, method, "model")[0]
    if (parts := components(solution.padded())) is not None:  # unconnected parts have unrelated signs
        parts, used = parameters.structure.split(parts)[1][cols], problem.observations.used() > 0
        determined &= jnp.all((parts == parts[jnp.argmax(used)]) | ~used)
    return scores, jnp.where(
        determined, root(jnp.diagonal(solution.dispersion * inverse + inherited)), jnp.inf
    )


def _one_row(
    solution: Solution,
    metadata: Metadata,
    X: Entries,
    y: Numbers,
    loss: Loss,
    terms: Terms,
    weights: Numbers | None,
) -> tuple[Array, Array]:
    """The scores and their standard errors. An outcome of NaN counts for nothing."""
    structure, y = solution.parameters.structure, numbers("y", y)
    if gaps := concrete(y) and bool(np.isnan(y).any()):
        seen = ~np.isnan(y)
        y = np.where(seen, y, 0 if loss._built_in else np.asarray(solution.problem.observations.y)[0])
    problem = inputs.build_problem(X, y, structure.rank_argument, loss, type(structure), weights=weights)
    problem = cast_floats(problem, solution.problem.dtype)
    if gaps:
        problem = problem.with_observations(problem.observations.reweighted(on_device(seen)))
    predictor = queries.predictor(solution, metadata, X, terms)
    problem = replace(problem, predictor=replace(predictor, origin=solution.problem.predictor.origin))
    solution, problem = refuse_derivatives((solution, problem), "new_row", "fit the row with the rest")
    if isinstance(solution, Posterior):
        return row_posterior.of_data(solution.padded(), problem)
    if gaps and not seen.any():
        return _of_no_data(solution)
    return _by_likelihood(solution, metadata, problem, "posterior" if metadata.penalised else "wald")


def score_row(
    solution: Solution,
    metadata: Metadata,
    cols: Selection,
    y: Numbers,
    level: Numbers,
    loss: LossLike | None,
    terms: Terms,
    weights: Numbers | None,
) -> Interval:
    """`Fit.new_row`."""
    parameters, dtype, shape = solution.parameters, solution.problem.dtype, _frames.shape_of(y)
    if parameters.structure.parts > 1:
        raise ValueError("new_row is for real matrices: refit with the new row's entries among the rest.")
    if parameters.rank + parameters.row_effects == 0:
        raise ValueError("The model has rank 0 and no row effects, so a new row has nothing to estimate.")
    places, own = queries.positions(metadata, 1, cols), _resolve(loss or solution.loss)
    same_order(y=y, weights=weights, **terms._asdict())
    if len(places) == 0 and shape == (0,):
        places, y, weights = np.zeros(1, int), [np.nan], None
        terms = Terms(np.zeros((1, parameters.covariates)) if parameters.covariates else None, 0.0)
        metadata = dataclasses.replace(metadata, terms=tuple(map(Term, metadata.names)))
        own = jax.tree.map(lambda a: a[:1], own) if isinstance(own, Binomial) and own.trials.ndim else own
    X = Entries(np.zeros(len(places), int), places, parameters.structure.shape)
    names = tuple(f"score {j + 1}" for j in range(parameters.rank)) + ("effect",) * parameters.row_effects
    index: _reports.Index = _reports.Names(names)
    if len(shape) == 2:

        def in_order(values: T) -> T:
            if _frames.shape_of(values)[:2] != shape:
                return values
            order = _order_of(metadata, cols, _frames.axis_labels(values)[1])
            return cast(T, numbers("y, or an argument of its shape,", cast(Numbers, values))[:, order])

        matrix, rows = cast(AnyArray, in_order(y)), _frames.axis_labels(y)[0]
        terms, weights = Terms(in_order(terms.covariates), in_order(terms.offset)), in_order(weights)
        if not len(matrix):
            raise ValueError("y has no rows.")

        def of_row(i: int, values: T) -> T:
            """An argument has y's shape, or else serves every row."""
            return cast(T, cast(AnyArray, values)[i]) if _frames.shape_of(values)[:2] == shape else values

        found = [
            _one_row(
                solution,
                metadata,
                X,
                row,
                jax.tree.map(functools.partial(of_row, i), own),
                Terms(*(of_row(i, each) for each in terms)),
                of_row(i, weights),
            )
            for i, row in enumerate(matrix)
        ]
        xp = np if concrete(found) else jnp
        scores, stderr = (on_device(xp.stack(each)) for each in zip(*found, strict=True))
        index = _reports.Grid(("row", "name"), (tuple(rows or range(len(matrix))), names))
    else:
        _check_order(metadata, cols, y)
        scores, stderr = _one_row(solution, metadata, X, y, own, terms, weights)
    level, df = inputs.confidence(level, dtype), jnp.full((), jnp.inf, dtype)
    method = "posterior" if metadata.penalised else "wald"
    return Interval(
        scores,
        stderr,
        *ends(scores, stderr, 1 - level, df),
        level,
        df,
        jnp.int32(0),
        index,
        method,
        "model",
        False,
    )
