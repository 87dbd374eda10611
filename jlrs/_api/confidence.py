"""Confidence intervals for a fit: their arguments checked, and their parts put together."""

import math
import operator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._api import new_measurements, queries
from jlrs._api.misfit import withholds
from jlrs._api.queries import TargetLike
from jlrs._data.arguments import KnownParts
from jlrs._data.checks import confidence_level, one_of, random_key, whole
from jlrs._data.metadata import Metadata
from jlrs._inference import bootstrap, credible, edges, intervals, parts, profile, quantiles
from jlrs._inference.analysis import Analysis, analyse
from jlrs._inference.contrast import Combination, Contrast
from jlrs._inference.doubts import Doubt, announce
from jlrs._inference.edges import Curve
from jlrs._inference.factorisation import DIRECT_SIZE, Spectral
from jlrs._inference.local import MANY
from jlrs._inference.results import Interval, interval_of
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import OfMatrix, Spectrum, Target, is_entries
from jlrs._jax.derivatives import lifted, refuse_derivatives, without_derivative, zeros_from
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import trim
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import as_array, concrete, replace
from jlrs._jax.types import Count, Flat, Numbers, PerTarget, Scalar, Seed
from jlrs._measurements.realified import is_paired
from jlrs._model import statuses
from jlrs._model.posterior import Posterior
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs.losses import Binomial, Logistic, Loss, Ordinal

METHODS = ("auto", "wald", "corrected", "posterior", "debiased")


class Request(NamedTuple):
    """The arguments of `Fit.interval`."""

    level: Numbers
    method: str = "auto"
    covariance: str | Cluster = "auto"
    scale: str = "link"
    simultaneous: bool = False
    exact: bool = False
    replicates: int = 400
    key: Seed = 0
    terms: KnownParts = KnownParts()


def resolved(
    solution: Solution, metadata: Metadata, method: str, covariance: str | Cluster, *, refits: bool = False
) -> tuple[str, str | Cluster]:
    """The method with "auto" resolved, and any clusters lined up with the measurements, if both suit the fit."""
    one_of("method", method, (*METHODS, *["bootstrap", "profile"] * refits))
    if not isinstance(covariance, Cluster):
        one_of("covariance", covariance, ("auto", "model", "sandwich"))
    else:
        covariance = covariance._aligned(new_measurements.layout_for(solution, metadata, None))
    if method == "auto":
        method = "posterior" if metadata.penalised else "corrected"
    if isinstance(solution, Posterior) and method not in ("posterior", "debiased"):
        raise ValueError(
            f'method="{method}" is for a fit that minimises its losses. With a prior '
            'use "posterior", or "debiased" to remove their shrinkage.'
        )
    if under_priors(solution, method) and _is_robust(covariance):
        raise ValueError(
            "Posterior intervals rest on the model that the priors were learned in. Pass "
            'method="debiased" with this covariance, or use prediction_interval(method="conformal").'
        )
    if method == "profile" and isinstance(solution.loss, Ordinal) and solution.loss.adaptive:
        raise ValueError("A profile would take the learned thresholds as known: use the default method.")
    if method == "profile" and _is_robust(covariance):
        raise ValueError(
            "A profile rests on the likelihood, so it takes no other covariance: use the default method."
        )
    return method, covariance


def _kind_of(covariance: str | Cluster) -> str:
    return "cluster" if isinstance(covariance, Cluster) else covariance


def _is_robust(covariance: str | Cluster) -> bool:
    return _kind_of(covariance) in ("sandwich", "cluster")


def under_priors(solution: Solution, method: str) -> Posterior | None:
    """The solution, if the method is to read it as a posterior."""
    return solution if isinstance(solution, Posterior) and method == "posterior" else None


def as_analysed(solution: Solution, method: str) -> Solution:
    return solution.padded().without_penalty() if method == "debiased" else solution.padded()


def _groups(solution: Solution, covariance: str | Cluster) -> Cluster | None:
    if not isinstance(covariance, Cluster):
        return None
    return (
        replace(covariance, codes=jnp.repeat(covariance.codes, 2))
        if is_paired(solution.problem.X)
        else covariance
    )


def analysis_for(solution: Solution, method: str, covariance: str | Cluster) -> tuple[Solution, Analysis]:
    """The solution as the method sees it, padded, and its analysis."""
    withheld, solution = withholds(solution, _kind_of(covariance)), as_analysed(solution, method)
    analysis = analyse(solution, method, _groups(solution, covariance) or covariance)
    return solution, replace(analysis, scale=jnp.full_like(analysis.scale, jnp.inf)) if withheld else analysis


def check_scale(solution: Solution, target: TargetLike, scale: str) -> None:
    """Refuse a response scale that would be misread. On a log link a difference becomes a ratio, which is not."""
    one_of("scale", scale, ("link", "response"))
    logit = (
        isinstance(target, Contrast)
        and scale == "response"
        and isinstance(solution.loss, Logistic | Binomial)
    )
    if (
        logit
        and concrete(weights := cast(Contrast, target).weights)
        and not np.allclose(np.sum(np.asarray(weights), -1), 1, 1e-4)
    ):
        raise ValueError(
            "A contrast of logits is a probability only if its weights sum to 1. For a difference of "
            'probabilities use fit.draw(cells, 1000, scale="response") @ weights.'
        )


def shape_of(function: Target, x: Flat) -> tuple[int, ...]:
    if isinstance(function, Predictor):
        return (len(function.X),)
    with queries.tracing_a_target():
        return jax.eval_shape(operator.call, function, x).shape


def warn_of(doubts: Count, solution: Solution) -> None:
    if concrete(doubts, solution.estimate.status) and int(solution.estimate.status) == statuses.CONVERGED:
        announce(doubts)


@compiled_quickly()
def _on_response_scale(loss: Loss, *link: PerTarget) -> tuple[PerTarget, ...]:
    """The estimate, standard error and ends, mapped through the loss's mean."""
    estimate, stderr, lower, upper = link
    estimate, slope = jax.jvp(loss.mean, (estimate,), (jnp.ones_like(estimate),))
    ends = loss.mean(jnp.stack([lower, upper]))
    return (
        estimate,
        jnp.where(jnp.isinf(stderr), jnp.inf, jnp.abs(slope) * stderr),
        ends.min(axis=0),
        ends.max(axis=0),
    )


class _Found(NamedTuple):
    """Estimates, with the degrees of freedom of their quantile and whether anything was approximated."""

    estimates: intervals.Estimates
    df: Scalar
    approximate: bool


def _from_posterior(
    posterior: Posterior, function: Target, count: int, level: Scalar, request: Request
) -> _Found:
    function = refuse_derivatives(function, "an interval under a prior")
    local = is_entries(function) and not request.exact and not credible.needs_solves(posterior, count)
    shared = credible.uncertainty(
        posterior, direct=not local and count > MANY and posterior.parameters.size <= DIRECT_SIZE
    )
    function = new_measurements.padded(function, posterior, request.scale) if local else function
    found = credible.estimates(
        posterior, shared, function, level, bool(request.simultaneous), local, as_array(count, np.int32)
    )
    if (ambiguous := credible.ambiguous(posterior, function, found.stderr)) is not None:
        found = found._replace(stderr=jnp.where(ambiguous, jnp.inf, found.stderr))
    return _Found(found, as_array(np.inf, posterior.problem.dtype), local)


def _widening(solution: Solution, function: Target, stderr: PerTarget, request: Request) -> PerTarget:
    """The default standard errors over the model's, on which a profile and a bootstrap's draws rest."""
    if request.covariance != "auto":
        return jnp.ones_like(stderr)
    model = intervals.stderrs(*analysis_for(solution, request.method, "model"), function)[: len(stderr)]
    known = jnp.isfinite(stderr) & jnp.isfinite(model) & (model > 0)
    return jnp.where(known, stderr, 1) / jnp.where(known, model, 1)


def _from_information(
    given: Solution, function: Target, count: int, level: Scalar, request: Request
) -> _Found:
    method, kind = request.method, _kind_of(request.covariance)
    simultaneous, x = bool(request.simultaneous), given.estimate.x
    if method == "bootstrap":
        replicates = whole("replicates", request.replicates, 20)
        size = 4 * replicates * (len(x) + count + 1) * x.dtype.itemsize
        require_memory(f"A bootstrap of {replicates:,} refits", size, "use fewer replicates or targets")
    solution, analysis = analysis_for(given, method, request.covariance)
    local = is_entries(function) and not request.exact and intervals.is_local(analysis, count)
    # Otherwise each padded target would cost a solve.
    if local or isinstance(analysis.factorisation, Spectral):
        function = new_measurements.padded(function, solution, request.scale)
    found = intervals.estimates(
        solution, analysis, function, level, simultaneous, local, as_array(count, np.int32)
    )
    if isinstance(solution, Posterior) and isinstance(function, Predictor | Combination):
        found = credible.with_products(solution, function, found)
    if method == "bootstrap":
        cluster = _groups(given, request.covariance)
        # Random draws depend on the length of the data, so refits are to the data as they were given.
        robust = _is_robust(request.covariance) or (kind == "auto" and given.loss.likelihood is False)
        refits = bootstrap.refits(given, robust, cluster, random_key(request.key), replicates)
        widening = 1 if robust else _widening(given, function, found.stderr, request)
        found = bootstrap.resampled(found, function, *refits, level, simultaneous, widening)
    approximate = local or (analysis.sampled and (method == "corrected" or kind == "sandwich"))
    return _Found(found, analysis.df, approximate)


def _with_derivatives_where_defined(
    values: tuple[PerTarget, ...], function: Target, x: Flat
) -> tuple[PerTarget, ...]:
    if concrete(values):
        return values
    undefined = jnp.isinf(values[1]) | (function.tied(x) if isinstance(function, Spectrum) else False)
    stacked = jnp.stack(values)
    return tuple(stacked + without_derivative(zeros_from(x, stacked), undefined | jnp.isinf(stacked)))


class Answer(NamedTuple):
    """An interval with any complex values in parts, the function that it is for, and its limits at any level."""

    interval: Interval
    function: Target
    curve: Curve  # flat, on the link scale, and with any padding


def answer(solution: Solution, metadata: Metadata, target: TargetLike, request: Request) -> Answer:
    """What `Fit.interval` and its kin are read from."""
    check_scale(solution, target, request.scale)
    level = confidence_level(request.level, solution.problem.dtype)
    method, covariance = resolved(solution, metadata, request.method, request.covariance, refits=True)
    function, index = queries.target(as_analysed(solution, method), metadata, target, request.terms)
    shape = shape_of(function, solution.estimate.x)
    count, request = math.prod(shape), request._replace(method=method, covariance=covariance)
    if method == "bootstrap" or request.simultaneous:
        what = "a bootstrap or simultaneous intervals, which come from random draws"
        solution, function = refuse_derivatives((solution, function), what, "ask for plain intervals")
    if posterior := under_priors(solution.padded(), method):
        found, df, approximate = _from_posterior(posterior, function, count, level, request)
    else:
        found, df, approximate = _from_information(solution, function, count, level, request)
    if posterior and withholds(solution, _kind_of(covariance)):
        found = found._replace(stderr=jnp.full_like(found.stderr, jnp.inf), bent=None)
    values: tuple[PerTarget, ...]
    if method == "profile":
        searched = function
        if isinstance(function, OfMatrix):  # the search must not see what the function closes over move
            searched = replace(
                function,
                function=lifted(function.function, queries.like_matrix(solution.parameters, level.dtype)),
            )
        widening = _widening(solution, function, stderr := trim(found.stderr, count), request)
        critical = quantiles.critical(found.tail, df) * widening
        ends, lost = profile.limits(solution.padded(), searched, stderr / widening, critical)
        values = (*(trim(each, count) for each in found[:2]), *ends)
        found = found._replace(doubts=found.doubts | Doubt.LOST_PROFILE.where(lost))
    else:
        values = (*found[:2], *edges.limits(found.curve, quantiles.critical(found.tail, df)))
    if fixed := parts.fixed_values(solution.parameters, function, solution.estimate.x):
        known, exact = fixed.where & solution.converged & ~intervals.has_bad_input(function), fixed.values
        values = tuple(
            jnp.where(known, new, trim(old, count))
            for new, old in zip((exact, jnp.zeros_like(exact), exact, exact), values, strict=True)
        )
    if request.scale == "response":
        values = _on_response_scale(solution.loss, *values)
    warn_of(found.doubts, solution)
    estimate, stderr, lower, upper = _with_derivatives_where_defined(
        tuple(trim(each, count).reshape(shape) for each in values), function, solution.estimate.x
    )
    options: dict[str, Any] = dict(
        df=df, doubts=found.doubts, covariance=_kind_of(covariance), approximate=approximate
    )
    built = interval_of(estimate, stderr, level, index, method, limits=(lower, upper), **options)
    return Answer(built, function, found.curve)


def interval(solution: Solution, metadata: Metadata, target: TargetLike, request: Request) -> Interval:
    """`Fit.interval`."""
    found, function, _ = answer(solution, metadata, target, request)
    return parts.joined_interval(function, found)
