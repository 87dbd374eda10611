"""What a target's curvature does to its interval: a bias to remove, and a limit to what an expansion can say."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jlrs._inference.analysis import Analysis
from jlrs._inference.contrast import Combination
from jlrs._inference.doubts import Doubt
from jlrs._inference.quantiles import normal_critical
from jlrs._inference.targets import (
    HorizontalChange,
    LinearTerms,
    OfMatrix,
    Spectrum,
    Target,
    is_entries,
    linearised,
    workspace,
)
from jlrs._jax.derivatives import branch, constant
from jlrs._jax.driver import sum_in_batches
from jlrs._jax.host import xp
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.types import Count, Directions, Flag, Flat, Operator, PerTarget, Scalar
from jlrs._linalg.arithmetic import probe, ratio, root
from jlrs._measurements import Entries
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

# Curvatures are in standard errors, of the target and of the parameters alike.
_HARMLESS = 0.25  # a shift that costs a 95% interval under one point of coverage
_SHARP = 0.6  # the Hessian's norm; a singular value that the diagnostic just trusts has 2 * sqrt(0.08)
AT_THE_EDGE = 0.25  # along the target's own error; that of a square two standard errors from zero
_ALL_PAIRS, _MIXTURES = 64, 32  # directions, above which some random mixtures stand for them
_CHECKED = 3  # targets, the most curved


def _second(target: Target, x: Flat, u: Flat, v: Flat) -> Array:
    return jax.jvp(lambda at: jax.jvp(target, (at,), (u,))[1], (x,), (v,))[1].ravel()


def mean_bend(target: Target, x: Flat, directions: Directions) -> PerTarget:
    """The mean of the second-order term in the target's error, whose covariance the directions span."""
    if isinstance(target, Predictor):
        return target.second_order_change(x, directions)
    return sum_in_batches(lambda v: _second(target, x, v, v), directions, workspace(target)) / 2


def _hessian_norm(solution: Solution, analysis: Analysis, target: Target) -> PerTarget:
    """The Frobenius norm of each value's Hessian, where the parameters' errors are white."""
    x, directions, sampled = solution.estimate.x, analysis.directions, analysis.sampled
    if len(directions) > _ALL_PAIRS:
        directions, sampled = probe((_MIXTURES, len(directions)), x.dtype) @ directions / _MIXTURES**0.5, True
    count, directions = len(directions), jax.vmap(HorizontalChange(solution, xp.asarray))(directions)
    first, second = np.triu_indices(count, int(sampled))
    weights = np.where(first == second, 1, 2 * count / (count - sampled)).astype(x.dtype)

    def square(pair: tuple[Array, Array, Array]) -> Array:
        return pair[2] * _second(target, x, directions[pair[0]], directions[pair[1]]) ** 2

    pairs = (xp.asarray(first), xp.asarray(second), xp.asarray(weights))
    return root(sum_in_batches(square, pairs, workspace(target) + 2 * len(x)))


def corrected(solution: Solution, analysis: Analysis, target: Target, stderr: PerTarget) -> PerTarget:
    """The estimate less its bias, wherever that is finite.

    Beside a kink, such as a tie between eigenvalues, the expansion grows without bound and the bias does not. So a
    sharply curved function of M keeps only the part of its correction that stands clear of that curvature.
    """
    x = solution.estimate.x
    if analysis.bias is None:
        return target(x).ravel()
    estimate, bias = target(x).ravel(), linearised(target, x)(analysis.bias)
    bias = bias + (mean_bend(target, x, analysis.directions) if analysis.second_order else 0)
    bias = xp.where(xp.isfinite(bias) & solution.converged, bias, 0)
    if not (analysis.second_order and solution.parameters.rank and isinstance(target, OfMatrix | Spectrum)):
        return estimate - bias
    known = xp.isfinite(stderr)
    stderr = xp.where(known, stderr, 0)
    excess = xp.where(known, xp.maximum(xp.abs(bias) - _HARMLESS * stderr, 0), 0)

    def unreliable(_: PerTarget) -> PerTarget:
        size = xp.nan_to_num(_hessian_norm(solution, analysis, target))
        return xp.minimum(size * xp.clip(ratio(size, _SHARP * stderr) - 1, 0, 1), excess)

    return estimate - bias + xp.sign(bias) * branch(xp.any(excess > 0), unreliable, xp.zeros_like(bias))


def has_edges(parameters: Parameters, target: Target) -> bool:
    """Whether the target's range may be bounded. That of a coefficient, or a form in a rectangular M, is not."""
    predictor = target.predictor if isinstance(target, Combination) else target
    free = isinstance(predictor, Predictor) and not parameters.structure.symmetric
    return parameters.rank > 0 and not free and not isinstance(target, LinearTerms)


def edge_scores(target: Target, x: Flat, directions: Directions, stderr: PerTarget) -> PerTarget:
    """At an edge a value curves one way in every direction, so this bounds its curvature along its own error."""
    scores = xp.nan_to_num(2 * ratio(xp.abs(mean_bend(target, x, directions)), stderr))
    if isinstance(target, Predictor) and isinstance(target.X, Entries):
        return scores * (target.X.rows == target.X.cols)
    return scores


def along_own_error(target: Target, x: Flat, solve: Operator, scores: PerTarget) -> PerTarget:
    """That curvature, for a standard error of 1: of the values with the highest scores, and 0 for the rest."""

    def curvature(index: Array) -> Array:
        g = jax.grad(lambda at: target(at).ravel()[index])(x)
        v = solve(g)
        return ratio(xp.abs(_second(target, x, v, v)[index]), (g @ v) ** 2)

    top, chosen = jax.lax.top_k(scores, min(_CHECKED, len(scores)))
    return xp.zeros_like(scores).at[chosen].set(xp.where(top > 0, jax.lax.map(curvature, chosen), 0))


class Screen(NamedTuple):
    """The `edge_scores` that exceed the curvature that each value's limits can bear, and 0 for the rest."""

    scores: PerTarget
    bound: PerTarget
    any: Flag


def screened(
    solution: Solution,
    analysis: Analysis,
    target: Target,
    estimate: PerTarget,
    stderr: PerTarget,
    tail: Scalar,
) -> Screen | None:
    """None if no value can be near an edge.

    With a curvature of c a value can move by 1 / (2c) standard errors at most. A limit must lie within that, after
    any correction has shifted it.
    """
    if not (analysis.symmetric and has_edges(solution.parameters, target) and len(stderr)):
        return None
    x, analysis, target, estimate, stderr, tail = constant(
        (solution.estimate.x, analysis, target, estimate, stderr, tail)
    )
    shift = xp.nan_to_num(ratio(xp.abs(estimate - target(x).ravel()), stderr))
    bound = 1 / (2 * (xp.maximum(normal_critical(tail), 1 / (2 * AT_THE_EDGE)) + shift))
    scores = edge_scores(target, x, analysis.directions, stderr)
    return Screen(scores * (scores > bound), bound, xp.any(scores > bound))


@compiled_quickly()
def with_edge_doubt(
    solution: Solution, analysis: Analysis, target: Target, stderr: PerTarget, screen: Screen, doubts: Count
) -> Count:
    """The doubts, with one if a value curves so much along its own error that its error follows its estimate."""
    x, analysis, target, stderr = constant((solution.estimate.x, analysis, target, stderr))
    # An entry moves with so few parameters that the directions can stand for a solve, once the share of the
    # mean bend that a sample of them lets in is taken off.
    rows, entries = analysis.directions, is_entries(target)
    solve = (lambda g: rows @ g @ rows) if entries else analysis.factorisation.solve
    found = along_own_error(target, x, solve, screen.scores) * stderr
    found = found - (screen.scores / (len(rows) - 2) if entries and analysis.sampled else 0)
    return doubts | Doubt.NEAR_AN_EDGE.where(xp.any(found > screen.bound))
