"""The part of inference that every target shares: the covariance, the bias and the diagnostic."""

from typing import NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Int

from jlrs._inference import noise
from jlrs._inference.ambiguity import components
from jlrs._inference.copies import count_copies
from jlrs._inference.doubts import Doubt, diagnose
from jlrs._inference.factorisation import Factorisation, factorise
from jlrs._inference.noise import Dispersions
from jlrs._inference.noisy_rows import feedback, rests_on_one_row
from jlrs._inference.rivals import Rivals, resolved_dispersion, rivals
from jlrs._inference.robust import Cluster, Scores, by_cluster_leverage, by_counts, by_leverage, nested_rows
from jlrs._jax.derivatives import branch, constant
from jlrs._jax.host import Module, xp
from jlrs._jax.loops import each
from jlrs._jax.memo import memoised
from jlrs._jax.padding import pad
from jlrs._jax.programs import needs_jax, portable
from jlrs._jax.tracing import concrete, replace
from jlrs._jax.types import Count, Directions, Flag, Flat, PerMeasurement, RowMask, Scalar
from jlrs._linalg.arithmetic import conjugate_basis, eps, ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.likelihood import Likelihood
from jlrs._model.solution import Solution

_MOST_SAMPLED_LEVERAGE = 0.5  # a leverage from a few random directions can exceed 1 by chance
_SMALL_BEND = 1 / 8  # of its reach, up to which a bend in z counts in full; at twice that it does not count
_SMOOTH_SHARE = 0.25  # of each variance in the default sandwich, since a residual may be 0
_HOST_DIRECTIONS = 64  # each question loops over them, and a longer loop is worth compiling
_STEP_ACCURACY = 1e-4  # of a step that is a few standard errors long in each of very many directions


class Analysis(Module):
    """`covariance = scale * factorisation`. The bias of a target f is `f' bias`, and to second order also
    `sum(f''[d, d] for d in directions) / 2`."""

    factorisation: Factorisation
    scale: Scalar
    df: Scalar  # of the quantiles; infinite for normal ones
    doubts: Count
    bias: Flat | None
    directions: Directions  # their outer products sum to the covariance
    nuisance: Directions | None  # theirs add to it, for the loss's own parameters and for noisy rows
    parts: Int[Array, " height"] | None  # the connected part of each row, for entries
    nested: RowMask | None  # the rows that lie within one cluster, for entries
    dispersions: Dispersions | None  # over the scale, where they may be uneven
    rivals: Rivals | None
    sampled: bool = eqx.field(static=True)  # whether the directions are a random sample
    second_order: bool = eqx.field(static=True)  # whether a target's curvature counts in its bias
    curved: bool = eqx.field(static=True)  # whether it counts in its limits

    @property
    def _portable(self) -> bool:
        return len(self.directions) <= _HOST_DIRECTIONS


@needs_jax
def _within_reach(likelihood: Likelihood, z: PerMeasurement, variances: PerMeasurement) -> PerMeasurement:
    """The variances of z, faded out where the loss's curvature changes e-fold within a standard error.

    A cubic says nothing of the loss over such a distance, and its term would dwarf the error that it corrects.
    """
    second, third = jax.jvp(likelihood.curvatures, (z,), (xp.ones_like(z),))
    rate = ratio(variances @ xp.abs(third), variances @ xp.abs(second))
    return variances * xp.clip(2 - rate**2 * variances, 0, 1)


def _bias(
    solution: Solution,
    factorisation: Factorisation,
    directions: Directions,
    variances: PerMeasurement,
    dispersion: Scalar,
) -> Flat:
    """Cox and Snell's second-order bias of the parameters, and the shrinkage of any penalty."""
    problem, x, z = solution.problem, solution.estimate.x, solution.estimate.z
    bend = problem.predictor.second_order_change(x, directions)
    if (reach := solution.loss._reach(z)) is not None:  # no expansion holds for a mean count near zero
        bend = bend * xp.clip(2 - ratio(xp.abs(bend), _SMALL_BEND * reach, xp.inf), 0, 1)
    drift = solution.information_weights() * bend
    if solution.loss.concordance != 0:
        drift = (
            drift
            + problem.likelihood.skewness(z, dispersion) * _within_reach(problem.likelihood, z, variances) / 2
        )
    shrinkage = problem.penalty.gradient(solution.parameters, x)
    return -factorisation.solve(problem.predictor.transpose(x, drift) + shrinkage)


def _nuisance_directions(solution: Solution, factorisation: Factorisation) -> Directions | None:
    """Rows whose outer products the covariance gains from the error in the loss's own parameters, if any."""
    problem, x = solution.problem, solution.estimate.x
    if (found := problem.likelihood.own_information(solution.estimate.z)) is None:
        return None
    cross, own = found
    couplings = each(lambda row: problem.predictor.transpose(x, row), cross)
    responses = each(lambda row: factorisation.solve(row, eps(x) ** 0.5), couplings)
    left = own - (couplings @ responses.T + responses @ couplings.T) / 2
    # A change that the parameters can undo entirely, such as a shift that effects take up, is only a convention.
    values, vectors = eigh(constant(left))
    deviations = ratio(1.0, root(xp.where(values > eps(x) ** (1 / 3) * xp.trace(constant(own)), values, 0)))
    return deviations[:, None] * conjugate_basis(vectors.T, deviations, left) @ responses


def _has_prior(method: str) -> bool:
    return method in ("posterior", "bootstrap", "profile")


class _Residuals(NamedTuple):
    """What a sandwich is made from, if one turns out to be needed."""

    slopes: PerMeasurement
    leverage: PerMeasurement
    uneven: Flag
    inflation: Flat  # of noisy rows


@portable("method", "kind")
def _analyse(
    solution: Solution, factorisation: Factorisation, method: str, kind: str, copies: PerMeasurement | None
) -> tuple[Analysis, _Residuals]:
    """With one dispersion for every measurement."""
    problem, estimate, work = solution.problem, solution.estimate, solution.problem.X.workspace()
    factorisation = factorisation.with_data(problem.predictor)
    directions, sampled = factorisation.directions(work), factorisation.samples(work)
    variances = factorisation.fitted_variances(problem.predictor, estimate.x, directions)
    w, slopes, bias = solution.information_weights(), solution.slopes(), None
    if method == "debiased":  # one Gauss-Newton step on the losses alone
        bias = factorisation.solve(problem.predictor.transpose(estimate.x, slopes), _STEP_ACCURACY)
        slopes = slopes - w * problem.predictor.change(estimate.x, bias)
    leverage = w * variances if copies is None else copies * w * variances
    leverage = xp.minimum(leverage, _MOST_SAMPLED_LEVERAGE) if sampled else leverage

    scale, estimated = solution.dispersion, xp.asarray(solution.loss.estimates_dispersion)
    uneven, inflation = xp.array(False), xp.zeros_like(estimate.x)
    if kind in ("sandwich", "cluster"):
        scale, estimated = estimate.score_ratio, xp.array(True)
    elif kind == "auto" and (copies is not None or noise.can_vary(solution) is not False):
        squares = noise.Squares.of(solution, slopes, leverage, copies)
        scale, estimated = noise.dispersion_shown(solution, squares)
        uneven = noise.is_uneven(solution, squares, leverage)
    if kind == "auto":
        scale = resolved_dispersion(solution, scale)
    dispersion = xp.where(xp.isfinite(scale), scale, 0)
    scaled = directions * xp.sqrt(dispersion)
    if method == "corrected":
        bias = _bias(solution, factorisation, scaled, dispersion * variances, dispersion)
    doubts = diagnose(solution, scaled, kind)
    # A penalised fit's intervals claim to cover only on average.
    if kind == "auto" and method != "posterior" and noise.may_be_uneven(solution):
        given = constant((solution, slopes, leverage))
        inflation, distorted = feedback(*given, uneven)
        distorted = (distorted | rests_on_one_row(*given)) & noise.can_vary(solution)
        scale, doubts = xp.where(distorted, xp.inf, scale), doubts | Doubt.NOISY_ROW.where(distorted)
    student = (estimated | uneven) & (method in ("corrected", "bootstrap", "profile"))
    analysis = Analysis(
        factorisation=factorisation.with_data(None),
        scale=scale,
        df=xp.where(student, estimate.df, xp.inf),
        doubts=doubts,
        bias=bias,
        directions=scaled,
        nuisance=_nuisance_directions(solution, factorisation),
        parts=components(solution),
        nested=None,
        dispersions=None,
        rivals=None,
        sampled=sampled,
        second_order=method == "corrected",
        curved=method in ("corrected", "posterior"),
    )
    return analysis, _Residuals(slopes, leverage, uneven, inflation)


def _prior_share(solution: Solution, method: str) -> Flat:
    x = solution.estimate.x
    return solution.problem.prior(x) if _has_prior(method) else xp.zeros_like(x)


@portable("method")
def _with_sandwich(
    solution: Solution,
    analysis: Analysis,
    found: _Residuals,
    method: str,
    cluster: Cluster | None,
    copies: PerMeasurement | None,
) -> Analysis:
    """With errors from the residuals alone."""
    problem, estimate, df = solution.problem, solution.estimate, analysis.df
    factorisation = analysis.factorisation.with_data(problem.predictor)
    if cluster is None:
        residuals = by_leverage(solution, found.slopes, found.leverage)
        residuals = residuals if copies is None else residuals * root(copies)
    else:
        df = xp.where(xp.isfinite(df), cluster._count(problem.observations.used()) - 1, df)
        if method == "corrected":
            residuals = by_cluster_leverage(
                solution, cluster, ratio(analysis.directions, root(analysis.scale))
            )
        else:
            residuals = by_counts(solution, cluster)
    scores = Scores(estimate.x, residuals, solution.dispersion * _prior_share(solution, method), cluster)
    return replace(
        analysis,
        factorisation=factorisation.sandwich(scores, problem.predictor).with_data(None),
        scale=xp.where(estimate.df > 0, 1, xp.full_like(analysis.scale, xp.inf)),
        df=df,
        nested=None if cluster is None else nested_rows(solution, cluster),
    )


@portable("method")
def _as_the_data_show(
    solution: Solution, analysis: Analysis, found: _Residuals, method: str, copies: PerMeasurement | None
) -> Analysis:
    """With a sandwich if dispersions are uneven or entries are copies. It is relative to the analysis's scale."""
    problem, estimate, w = solution.problem, solution.estimate, xp.abs(solution.information_weights())
    slopes = ratio(found.slopes, root(analysis.scale))

    def uneven(_: tuple[Dispersions, PerMeasurement]) -> tuple[Dispersions, PerMeasurement]:
        model = Dispersions.of(solution, noise.Squares.of(solution, slopes, found.leverage, copies))
        smooth = w * model.at(solution, problem.X, estimate.z)
        own = ratio(slopes**2, xp.where(found.leverage < 0.999, 1 - found.leverage, 0) ** 2, smooth)
        return model, own + _SMOOTH_SHARE * (smooth - own)

    model, variances = branch(
        found.uneven & xp.isfinite(analysis.scale), uneven, (Dispersions.even(solution), w)
    )
    wanted = found.uneven if copies is None else found.uneven | xp.any(copies > 1)
    residuals = root(variances if copies is None else copies * variances)
    scores = Scores(estimate.x, residuals, _prior_share(solution, method), None)
    factorisation = analysis.factorisation.with_data(problem.predictor).sandwich(
        scores, problem.predictor, wanted
    )
    nuisance = analysis.nuisance
    if solution.parameters.rank and problem.X._cells() is not None:
        nuisance = xp.vstack([found.inflation] if nuisance is None else [nuisance, found.inflation])
    return replace(
        analysis, factorisation=factorisation.with_data(None), dispersions=model, nuisance=nuisance
    )


@memoised(most=8)
def analyse(
    solution: Solution, method: str, covariance: str | Cluster = "model", direct: bool | None = None
) -> Analysis:
    """For any method of `Fit.interval` but "auto", and any covariance. A concrete solution's is kept."""
    cluster, kind = (covariance, "cluster") if isinstance(covariance, Cluster) else (None, covariance)
    if cluster is not None and len(cluster.codes) < len(solution.problem.observations):
        cluster = replace(cluster, codes=pad(cluster.codes))
    copies = count_copies(solution.problem) if kind in ("auto", "sandwich") else None
    analysis, found = _analyse(
        solution, factorise(solution, _has_prior(method), direct), method, kind, copies
    )
    if kind in ("sandwich", "cluster"):
        analysis = _with_sandwich(solution, analysis, found, method, cluster, copies)
    elif kind == "auto":
        even = not found.uneven if concrete(found.uneven) else not noise.may_be_uneven(solution)
        if copies is not None or not even:
            analysis = _as_the_data_show(solution, analysis, found, method, copies)
    return replace(
        analysis,
        factorisation=analysis.factorisation.with_data(solution.problem.predictor),
        rivals=rivals(solution, method == "posterior"),
    )
