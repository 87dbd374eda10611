"""The part of inference that every target shares: the covariance, the bias and the diagnostic."""

import equinox as eqx
import jax
from jaxtyping import Array, Int

from jlrs._inference.ambiguity import components
from jlrs._inference.doubts import diagnose
from jlrs._inference.factorisation import Factorisation, factorise
from jlrs._inference.robust import Cluster, Scores, by_cluster_leverage, by_counts, by_leverage, nested_rows
from jlrs._jax.derivatives import constant
from jlrs._jax.host import Module, xp
from jlrs._jax.loops import each
from jlrs._jax.memo import memoised
from jlrs._jax.padding import pad
from jlrs._jax.programs import needs_jax, portable
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Directions, Flat, PerMeasurement, RowMask, Scalar
from jlrs._linalg.arithmetic import conjugate_basis, eps, ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.likelihood import Likelihood
from jlrs._model.solution import Solution

_MOST_SAMPLED_LEVERAGE = 0.5  # a leverage from a few random directions can exceed 1 by chance
_SMALL_BEND = 1 / 8  # of its reach, up to which a bend in z counts in full; at twice that it does not count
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
    nuisance: Directions | None  # theirs add to it, for the error in the loss's own parameters
    parts: Int[Array, " height"] | None  # the connected part of each row, for entries
    nested: RowMask | None  # the rows that lie within one cluster, for entries
    sampled: bool = eqx.field(static=True)  # whether the directions are a random sample
    second_order: bool = eqx.field(static=True)  # whether a target's curvature counts in its bias
    symmetric: bool = eqx.field(static=True)  # whether the limits are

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


@portable("method", "robust")
def _analyse(
    solution: Solution, factorisation: Factorisation, method: str, robust: bool, cluster: Cluster | None
) -> Analysis:
    problem, estimate, work = solution.problem, solution.estimate, solution.problem.X.workspace()
    factorisation = factorisation.with_data(problem.predictor)
    directions = factorisation.directions(work)
    sampled = factorisation.samples(work)
    variances = factorisation.fitted_variances(problem.predictor, estimate.x, directions)

    nuisance = _nuisance_directions(solution, factorisation)

    dispersion = estimate.score_ratio if robust else solution.dispersion
    dispersion = xp.where(xp.isfinite(dispersion), dispersion, 0)
    scaled, bias = directions * xp.sqrt(dispersion), None
    if method == "corrected":
        bias = _bias(solution, factorisation, scaled, dispersion * variances, dispersion)
    if method == "debiased":  # one Gauss-Newton step on the losses alone
        bias = factorisation.solve(problem.predictor.transpose(estimate.x, solution.slopes()), _STEP_ACCURACY)

    scale, df = solution.dispersion, xp.full_like(dispersion, xp.inf)
    if method in ("corrected", "bootstrap", "profile") and (robust or solution.loss.estimates_dispersion):
        df = cluster._count(problem.observations.used()) - 1 if cluster else estimate.df
    if robust:
        if cluster is None:
            leverage = solution.information_weights() * variances
            residuals = by_leverage(
                solution, xp.minimum(leverage, _MOST_SAMPLED_LEVERAGE) if sampled else leverage
            )
        elif method == "corrected":
            residuals = by_cluster_leverage(solution, cluster, directions)
        else:
            residuals = by_counts(solution, cluster)
        scale = xp.where(estimate.df > 0, 1, xp.full_like(scale, xp.inf))
        prior = (
            solution.dispersion * problem.prior(estimate.x)
            if _has_prior(method)
            else xp.zeros_like(estimate.x)
        )
        factorisation = factorisation.sandwich(
            Scores(estimate.x, residuals, prior, cluster), problem.predictor
        )
    return Analysis(
        factorisation.with_data(None),
        scale,
        df,
        diagnose(solution, scaled, robust),
        bias,
        scaled,
        nuisance,
        components(solution),
        None if cluster is None else nested_rows(solution, cluster),
        sampled,
        method == "corrected",
        method != "profile",
    )


@memoised(most=8)
def analyse(
    solution: Solution,
    method: str,
    robust: bool = False,
    cluster: Cluster | None = None,
    direct: bool | None = None,
) -> Analysis:
    """For any method of `Fit.interval` but "auto". A concrete solution's is kept."""
    if cluster is not None and len(cluster.codes) < len(solution.problem.observations):
        cluster = replace(cluster, codes=pad(cluster.codes))
    analysis = _analyse(solution, factorise(solution, _has_prior(method), direct), method, robust, cluster)
    return replace(analysis, factorisation=analysis.factorisation.with_data(solution.problem.predictor))
