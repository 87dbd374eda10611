"""Estimates, covariances, intervals and tests for a target."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs import _status
from jlrs._inference import local, quantiles
from jlrs._inference.ambiguity import sign_free
from jlrs._inference.analysis import Analysis, doubt
from jlrs._inference.inverse import Iterative, invert
from jlrs._inference.results import TestResult
from jlrs._inference.targets import HorizontalChange, Spectrum, Target, generic_point, workspace
from jlrs._lapack import eigh
from jlrs._linalg import (
    Operator,
    eps,
    map_in_batches,
    negligible,
    probe,
    ratio,
    root,
    sum_in_batches,
    sweep_inverse,
)
from jlrs._measurements import Entries
from jlrs._model.problem import Predictor
from jlrs._model.separation import touching
from jlrs._model.solution import Solution
from jlrs._tracing import compiled, compiled_quickly

_MOST_LOADINGS = 2**22


class Estimates(NamedTuple):
    """Flat estimates and standard errors, and the two-sided tail that each interval leaves out."""

    estimate: Array
    stderr: Array
    tail: Array
    doubts: Array


def is_local(analysis: Analysis, count: int) -> bool:
    """Whether this many entries or rows may get the approximate covariances."""
    inverse = analysis.inverse
    sparse = (
        isinstance(inverse, Iterative) and inverse.scores is None and isinstance(inverse.predictor.X, Entries)
    )
    return sparse and count > local.MANY


def _linearised(solution: Solution, target: Target, shape: tuple[int, ...] | None) -> Operator:
    return jax.linearize(
        lambda x: target(x) if shape is None else target(x).reshape(shape), generic_point(solution)
    )[1]


def _rests_on_one_cluster(solution: Solution, analysis: Analysis, target: Target) -> Array:
    """Which values of a target move with a row whose error the clusters cannot show."""
    layout, x = solution.problem.layout, solution.estimate.x
    table, coef = layout.split(probe(x.shape, x.dtype))
    linear, nested = _linearised(solution, target, None), jnp.asarray(analysis.nested)[:, None]
    own, rest = (linear(layout.join(table * rows, coef * 0)) for rows in (nested, ~nested))
    return jnp.abs(own) > eps(x) ** 0.5 * jnp.abs(rest)


def _finish(
    solution: Solution, analysis: Analysis, target: Target, covariance: Array, determined: Array
) -> Array:
    """A value that is not determined has an infinite variance, and NaN for its covariances."""
    determined &= (solution.estimate.status == _status.CONVERGED) & jnp.isfinite(analysis.scale)
    determined &= jnp.isfinite(jnp.diagonal(covariance, axis1=1, axis2=2))
    if analysis.parts is not None and not isinstance(target, HorizontalChange):
        determined &= ~sign_free(solution, analysis.parts, target).reshape(determined.shape)
    if analysis.nested is not None and not isinstance(target, HorizontalChange):
        determined &= ~_rests_on_one_cluster(solution, analysis, target).reshape(determined.shape)
    if isinstance(target, Spectrum):  # one that is zero sits on a boundary, where it has no gradient
        values = jnp.abs(target(solution.estimate.x)).reshape(determined.shape)
        determined &= ~negligible(values, jnp.max(values))
    unknown = jnp.where(jnp.eye(covariance.shape[-1], dtype=bool), jnp.inf, jnp.nan)
    return jnp.where(determined[:, :, None] & determined[:, None, :], analysis.scale * covariance, unknown)


@compiled("shape")
def covariances(
    solution: Solution, analysis: Analysis, target: Target, shape: tuple[int, int] | None = None
) -> Array:
    """The covariances along the last axis of a target of shape (groups, m)."""
    found = analysis.inverse.covariances(_linearised(solution, target, shape), workspace(target))
    return _finish(solution, analysis, target, *found)


@compiled()
def local_row_covariances(
    solution: Solution, analysis: Analysis, target: Target, rows: Array
) -> tuple[Array, Array]:
    """`covariances` for rows of the factor, approximately, with any doubt about the approximation."""
    assert isinstance(analysis.inverse, Iterative)
    k = solution.problem.layout.rank
    guess = local.row_blocks(analysis.inverse)[rows, :k, :k]
    *found, failed = local.checked(analysis.inverse, _linearised(solution, target, None), 0, guess)
    return _finish(solution, analysis, target, *found), doubt(3, failed)


def _corrected(solution: Solution, analysis: Analysis, target: Target) -> Array:
    """The estimate less its second-order bias, wherever that is finite."""
    x = solution.estimate.x
    if analysis.bias is None:
        return target(x).ravel()

    def bend(v: Array) -> Array:
        return jax.jvp(lambda at: jax.jvp(target, (at,), (v,))[1], (x,), (v,))[1]

    estimate, bias = jax.jvp(target, (x,), (analysis.bias,))
    bias += sum_in_batches(bend, analysis.directions, workspace(target)) / 2
    return (
        estimate - jnp.where(jnp.isfinite(bias) & (solution.estimate.status == _status.CONVERGED), bias, 0)
    ).ravel()


@compiled("simultaneous", "approximate")
def estimates(
    solution: Solution,
    analysis: Analysis,
    target: Target,
    level: Array,
    simultaneous: bool,
    approximate: bool,
) -> Estimates:
    """What intervals need. `approximate` is for entries when `is_local` holds."""
    estimate, doubts, tail = _corrected(solution, analysis, target), analysis.doubts, 1 - level
    linear, cost = _linearised(solution, target, (-1, 1)), workspace(target)
    if approximate:
        assert (
            isinstance(analysis.inverse, Iterative)
            and isinstance(target, Predictor)
            and isinstance(target.X, Entries)
        )
        *found, failed = local.checked(
            analysis.inverse, linear, cost, local.entry_variances(analysis.inverse, target.X)
        )
        doubts |= doubt(3, failed)
    else:
        found = list(analysis.inverse.covariances(linear, cost))
    stderr = root(_finish(solution, analysis, target, *found)).ravel()
    if analysis.nested is not None:
        doubts |= doubt(5, jnp.any(_rests_on_one_cluster(solution, analysis, target)))
    if isinstance(target, Predictor):
        valid = target.X.valid()
        estimate, stderr = jnp.where(valid, estimate, jnp.nan), jnp.where(valid, stderr, jnp.inf)
        # With a factor of zeros, an entry of an unmeasured row has no gradient to show it.
        if target.X.cellwise:
            stderr = jnp.where(touching(target, ~solution.measured, stderr.dtype), jnp.inf, stderr)
    if simultaneous:
        rows = analysis.inverse.root()
        if rows is None or len(rows) * len(stderr) > _MOST_LOADINGS:
            tail = quantiles.sidak(tail, len(stderr))
        else:
            loadings = map_in_batches(linear, rows, cost)[:, :, 0]
            tail = quantiles.tail_of_maximum(tail, jnp.where(jnp.isfinite(stderr), loadings, 0))
    return Estimates(estimate, stderr, tail, doubts)


@compiled_quickly()
def ends(estimate: Array, stderr: Array, tail: Array, freedom: Array) -> tuple[Array, Array]:
    """The lower and upper ends: the whole line where the standard error is infinite."""
    half = stderr * quantiles.critical(tail, freedom)
    return jnp.where(jnp.isinf(stderr), -jnp.inf, estimate - half), jnp.where(
        jnp.isinf(stderr), jnp.inf, estimate + half
    )


@compiled()
def wald_test(solution: Solution, analysis: Analysis, target: Target, value: Array) -> TestResult:
    """Contrasts that follow from the others add nothing to the degrees of freedom."""
    covariance = covariances(solution, analysis, target, (1, -1))[0]
    scale, determined = ratio(1.0, root(jnp.diagonal(covariance))), jnp.all(jnp.isfinite(covariance))
    values, vectors = eigh(jnp.nan_to_num(scale[:, None] * covariance * scale))
    kept = values > eps(values) ** 0.5 * values[-1]
    scores = (scale * (_corrected(solution, analysis, target) - value.ravel())) @ vectors
    statistic = jnp.where(determined, jnp.sum(ratio(scores**2, jnp.where(kept, values, 0))), jnp.nan)
    return TestResult(
        statistic,
        jnp.sum(kept),
        quantiles.p_value(statistic, jnp.sum(kept, dtype=scores.dtype), analysis.freedom),
    )


@compiled()
def absorbed(solution: Solution) -> Array:
    """Which coefficients have their variance inflated over 25 times by the factors and effects, ridge aside."""
    problem = solution.problem
    columns = problem.predictor.columns(problem.y.dtype)
    known = jnp.diagonal(sweep_inverse(columns * solution.information_weights() @ columns.T))
    inverse = invert(solution, jnp.zeros_like(problem.ridge))
    variances, determined = inverse.covariances(lambda v: problem.layout.split(v)[1][:, None], 0)
    return ~determined[:, 0] | (variances[:, 0, 0] > 25 * known)
