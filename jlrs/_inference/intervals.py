"""Estimates, covariances, intervals and tests for a target."""

import functools
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jlrs._inference import curvature, edges, local, quantiles
from jlrs._inference.ambiguity import sign_free
from jlrs._inference.analysis import Analysis
from jlrs._inference.contrast import Combination
from jlrs._inference.doubts import Doubt, reasons
from jlrs._inference.edges import Curve
from jlrs._inference.factorisation import Factorisation, Iterative, Spectral, factorise
from jlrs._inference.results import TestResult
from jlrs._inference.rivals import disputed
from jlrs._inference.targets import (
    HorizontalChange,
    OfMatrix,
    Spectrum,
    Target,
    generic_point,
    linearised,
    workspace,
)
from jlrs._jax.derivatives import Linear, branch, constant, image_shape, without_derivative
from jlrs._jax.driver import map_in_batches
from jlrs._jax.host import xp
from jlrs._jax.loops import at_once
from jlrs._jax.programs import compiled, portable
from jlrs._jax.tracing import as_array, eager
from jlrs._jax.types import (
    Coefficients,
    Count,
    Covariances,
    Determined,
    Flag,
    Key,
    Operator,
    PerTarget,
    Scalar,
)
from jlrs._linalg.arithmetic import conjugate_basis, eps, negligible, probe, ratio, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._linalg.lapack import eigh
from jlrs._measurements import Entries
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

_MOST_LOADINGS = 2**22  # targets times parameters, up to which their maximum is simulated within seconds
_ABSORBED = 25  # the inflation of a variance, by a standard error five times as large


class Estimates(NamedTuple):
    """Flat estimates and standard errors, and the two-sided tail that each interval leaves out."""

    estimate: PerTarget
    stderr: PerTarget
    tail: Scalar
    doubts: Count
    bent: Curve | None = None  # where limits may not be symmetric

    @property
    def curve(self) -> Curve:
        return self.bent or Curve(
            self.estimate, self.stderr, as_array(np.zeros(self.stderr.shape), self.stderr.dtype)
        )


def is_local(analysis: Analysis, count: int) -> bool:
    """Whether this many entries or rows may get the approximate covariances."""
    inverse = analysis.factorisation
    sparse = (
        isinstance(inverse, Iterative)
        and analysis.nested is None
        and isinstance(inverse.predictor.X, Entries)
    )
    return sparse and count > local.MANY


def _linearised(solution: Solution, target: Target, shape: tuple[int, ...] | None) -> Operator:
    x = generic_point(solution)
    return linearised(target, x, image_shape(target, x) if shape is None else shape)


def _rests_on_one_cluster(solution: Solution, analysis: Analysis, target: Target) -> Array:
    """Which values of a target move with a row whose error the clusters cannot show."""
    parameters, x = solution.problem.parameters, solution.estimate.x
    embedding, coef = parameters.split(probe(x.shape, x.dtype))
    linear, nested = _linearised(solution, target, None), xp.asarray(analysis.nested)[:, None]
    own, rest = (linear(parameters.join(embedding * rows, coef * 0)) for rows in (nested, ~nested))
    return xp.abs(own) > eps(x) ** 0.5 * xp.abs(rest)


def has_bad_input(target: Target) -> Flag:
    """Whether the target holds bad input that could not be refused because it was traced."""
    if isinstance(target, Combination):
        return has_bad_input(target.predictor) | ~xp.all(xp.isfinite(target.weights))
    if isinstance(target, OfMatrix) and target.valid is not None:
        return ~target.valid
    return ~xp.asarray(target.X.valid() if isinstance(target, Predictor) else True)


def _rests_on_no_data(solution: Solution, target: Target) -> Array | bool:
    """Which values involve an entry of an unmeasured row. With a factor of zeros, no gradient shows it."""
    if isinstance(target, Combination):
        return xp.any((target.weights != 0) & _rests_on_no_data(solution, target.predictor), axis=-1).ravel()
    if not (isinstance(target, Predictor) and target.X.cellwise):
        return False
    return target.touching(
        ~solution.problem.measured & solution.parameters.has_parameters, solution.problem.dtype
    )


def _with_variance(stderr: PerTarget, more: PerTarget) -> PerTarget:
    return xp.where(more > 0, root(xp.where(more > 0, stderr, 0) ** 2 + more), stderr)


def _finish(
    solution: Solution, analysis: Analysis, target: Target, covariance: Covariances, determined: Determined
) -> Covariances:
    """A value that is not determined has an infinite variance, and NaN for its covariances."""
    # With no factor, a target that has no gradient is a constant. So is a contrast whose weights cancel.
    if (linear := solution.parameters.rank == 0) or isinstance(target, Combination):
        x = solution.estimate.x
        flat = _linearised(solution, target, determined.shape)(probe(x.shape, x.dtype)) == 0
        determined = determined | flat & (linear | (solution.estimate.effective_rank > 0))
    if analysis.nuisance is not None:
        moves = at_once(_linearised(solution, target, determined.shape), analysis.nuisance)
        covariance = covariance + xp.einsum("dga,dgb->gab", moves, moves)
    determined = determined & (solution.converged & xp.isfinite(analysis.scale))
    determined = determined & xp.isfinite(xp.diagonal(covariance, axis1=1, axis2=2))
    if analysis.parts is not None and not isinstance(target, HorizontalChange):
        determined = determined & ~sign_free(solution, analysis.parts, target).reshape(determined.shape)
    if analysis.rivals is not None and not isinstance(target, HorizontalChange):
        variances = xp.diagonal(covariance, axis1=1, axis2=2)
        determined = determined & ~disputed(analysis.rivals, target, variances * analysis.scale)
    if analysis.nested is not None and not isinstance(target, HorizontalChange):
        determined = determined & ~_rests_on_one_cluster(solution, analysis, target).reshape(determined.shape)
    if isinstance(target, Spectrum):  # one that is zero sits on a boundary, where it has no gradient
        values = xp.abs(target(solution.estimate.x)).reshape(determined.shape)
        determined = determined & ~negligible(values, xp.max(values))
    unknown = xp.where(xp.eye(covariance.shape[-1], dtype=bool), xp.inf, xp.nan).astype(covariance.dtype)
    known, scale = determined[:, :, None] & determined[:, None, :], xp.nan_to_num(analysis.scale, posinf=0)
    return xp.where(known, scale * xp.where(known, covariance, 0), unknown)


@compiled("shape")
def covariances(
    solution: Solution, analysis: Analysis, target: Target, shape: tuple[int, int] | None = None
) -> Covariances:
    """The covariances along the last axis of a target of shape (groups, m)."""
    found = analysis.factorisation.covariances(_linearised(solution, target, shape), workspace(target))
    return _finish(solution, analysis, target, *found)


def stderrs(solution: Solution, analysis: Analysis, target: Target) -> PerTarget:
    return root(covariances(solution, analysis, target, (-1, 1))).ravel()


@compiled()
def local_row_covariances(
    solution: Solution, analysis: Analysis, target: Target, rows: Array
) -> tuple[Array, Array]:
    """`covariances` for rows of the factor, approximately, with any doubt about the approximation."""
    assert isinstance(analysis.factorisation, Iterative)
    k = solution.problem.parameters.rank
    guess = local.row_blocks(analysis.factorisation)[rows, :k, :k]
    *found, failed = local.checked(
        analysis.factorisation, _linearised(solution, target, None), 0, guess, len(guess), True
    )
    return _finish(solution, analysis, target, *found), Doubt.APPROXIMATION.where(failed)


@portable("simultaneous", "approximate", "fallback")
def _estimates(
    solution: Solution,
    analysis: Analysis,
    target: Target,
    level: Scalar,
    count: Count | int | None,
    simultaneous: bool,
    approximate: bool,
    fallback: bool,
) -> tuple[Estimates, edges.Screen | None]:
    doubts, tail = analysis.doubts, 1 - level
    linear, cost = _linearised(solution, target, (-1, 1)), workspace(target)
    count = image_shape(linear, solution.estimate.x)[0] if count is None else count
    if approximate:
        assert (
            isinstance(analysis.factorisation, Iterative)
            and isinstance(target, Predictor)
            and isinstance(target.X, Entries)
        )
        *found, failed = local.checked(
            analysis.factorisation,
            linear,
            cost,
            local.entry_variances(analysis.factorisation, target.X),
            count,
            fallback,
        )
        doubts = doubts | Doubt.APPROXIMATION.where(failed)
    else:
        found = list(analysis.factorisation.covariances(linear, cost))
    stderr = root(_finish(solution, analysis, target, *found)).ravel()
    if analysis.nested is not None:
        doubts = doubts | Doubt.ROW_IN_ONE_GROUP.where(
            xp.any(_rests_on_one_cluster(solution, analysis, target))
        )
    unknown = has_bad_input(target)
    stderr = xp.where(unknown | _rests_on_no_data(solution, target), xp.inf, stderr)
    estimate, more = curvature.corrected(solution, analysis, target, stderr)
    estimate, stderr = xp.where(unknown, xp.nan, estimate), _with_variance(stderr, more)
    if simultaneous:
        rows = analysis.factorisation.square_root()
        if rows is None or len(rows) * len(stderr) > _MOST_LOADINGS:
            tail = quantiles.sidak(tail, count)
        else:
            loadings = map_in_batches(linear, rows, cost)[:, :, 0]
            tail = quantiles.tail_of_maximum(tail, xp.where(xp.isfinite(stderr), loadings, 0), count)
    screen = edges.screened(solution, analysis, target, estimate, stderr)
    return Estimates(estimate, stderr, tail, doubts), screen


def estimates(
    solution: Solution,
    analysis: Analysis,
    target: Target,
    level: Scalar,
    simultaneous: bool,
    approximate: bool,
    count: Count | int | None = None,
) -> Estimates:
    """What intervals need. `approximate` is for entries when `is_local` holds, and `count` for a padded target."""
    arguments = (solution, analysis, target, level, count, simultaneous)
    # The solves are compiled only if the check fails.
    deferred = approximate and eager(arguments) and local.has_fallback(len(cast(Predictor, target).X))
    found, screen = _estimates(*arguments, approximate, not deferred)
    if deferred and Doubt.APPROXIMATION.value in reasons(found.doubts):
        found, screen = _estimates(*arguments, False, True)
    if screen is None:
        return found
    bend = functools.partial(edges.curved, solution, analysis, target, screen, approximate)
    return found._replace(bent=branch(screen.any, bend, found.curve))


@compiled()
def errors(
    solution: Solution, analysis: Analysis, target: Target, keys: Key
) -> Float[Array, "draws targets"]:
    """A draw of the estimate's error for each key, to first order."""
    linear, factorisation = _linearised(solution, target, (-1,)), analysis.factorisation

    def draw(key: Key) -> PerTarget:
        error, nuisance = factorisation.sample(key), analysis.nuisance
        if nuisance is not None:
            error = (
                error
                + jax.random.normal(jax.random.fold_in(key, 2), (len(nuisance),), error.dtype) @ nuisance
            )
        return linear(error)

    found = map_in_batches(draw, keys, factorisation.work() + workspace(target))
    return xp.sqrt(analysis.scale) * found


@compiled()
def chi_squared(difference: PerTarget, covariance: Float[Array, "m m"], df: Scalar) -> TestResult:
    """Wald's test. Contrasts that follow from the others add nothing to the degrees of freedom."""
    fixed, determined = constant(covariance), xp.all(xp.isfinite(covariance))
    scale = ratio(1.0, root(xp.diagonal(fixed)))
    values, vectors = eigh(xp.nan_to_num(scale[:, None] * fixed * scale))
    kept = values > eps(values) ** 0.5 * values[-1]
    deviations = ratio(1.0, root(xp.where(kept, values, 0)))
    scores = deviations * (conjugate_basis(vectors.T * scale, deviations, covariance) @ difference)
    statistic = without_derivative(xp.where(determined, scores @ scores, xp.nan), ~determined)
    return TestResult(
        statistic, xp.sum(kept), quantiles.p_value(statistic, xp.sum(kept, dtype=scores.dtype), df)
    )


@compiled()
def wald_test(
    solution: Solution,
    analysis: Analysis,
    target: Target,
    value: Array,
    fixed: Bool[Array, " targets"] | None = None,
) -> TestResult:
    """Values that the structure has `fixed` take no part."""
    covariance = covariances(solution, analysis, target, (1, -1))[0]
    covariance = covariance if fixed is None else xp.where(fixed[:, None] | fixed, 0, covariance)
    stderr = root(xp.diagonal(covariance))
    estimate, more = curvature.corrected(solution, analysis, target, stderr)
    covariance, stderr = covariance + xp.diag(more), _with_variance(stderr, more)
    difference, screen = (
        estimate - value.ravel(),
        edges.screened(solution, analysis, target, estimate, stderr),
    )
    if screen is not None and len(stderr) == 1:  # so that it agrees with the value's interval
        curve = edges.curved(solution, analysis, target, screen, False, Curve(estimate, stderr, 0 * estimate))
        difference = xp.where(
            curve.bend == 0,
            difference,
            curve.deviate(value.ravel()) * xp.where(xp.isfinite(stderr), stderr, 0),
        )
    return chi_squared(difference, covariance, analysis.df)


def inflated(solution: Solution, variances: Coefficients) -> Bool[Array, " coefficients"]:
    """Which variances, at a dispersion of 1, are far above what they would be if all else were known."""
    columns = solution.problem.predictor.regressors(solution.problem.dtype)
    return variances > _ABSORBED * xp.diagonal(
        sweep_inverse(columns * solution.information_weights() @ columns.T)
    )


@portable()
def _absorbed(solution: Solution, factorisation: Factorisation) -> Bool[Array, " coefficients"]:
    start = solution.parameters.embedding_size
    coefficients = Linear(lambda v: v[start:, None], lambda c: xp.pad(c[:, 0], (start, 0)))
    variances, determined = factorisation.with_data(solution.problem.predictor).covariances(coefficients, 0)
    return ~determined[:, 0] | inflated(solution, variances[:, 0, 0])


def absorbed(solution: Solution) -> Bool[Array, " coefficients"]:
    """Which coefficients have their variance much inflated by the factors and effects, any penalty aside."""
    solution = solution.padded()
    return _absorbed(solution, factorise(solution, False, None))


@portable()
def collinear(solution: Solution) -> Bool[Array, " coefficients"]:
    """Which coefficients the others can stand in for."""
    columns = solution.problem.predictor.regressors(solution.problem.dtype)
    information = Spectral(columns * solution.problem.observations.precisions() @ columns.T)
    return ~information.covariances(lambda v: v[:, None], 0)[1][:, 0]
