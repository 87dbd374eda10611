"""Confidence intervals for a fit: their arguments checked, and their parts put together."""

import dataclasses
import math
import operator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._api import queries
from jlrs._api.errors.choice import errors_for, warn_of
from jlrs._api.errors.interface import Request, kind_of
from jlrs._api.queries import TargetLike
from jlrs._data.checks import confidence_level, one_of
from jlrs._data.metadata import Metadata
from jlrs._inference import intervals, parts
from jlrs._inference.contrast import Contrast
from jlrs._inference.edges import Curve
from jlrs._inference.results import Interval, interval_of
from jlrs._inference.targets import Spectrum, Target
from jlrs._jax.derivatives import refuse_derivatives, without_derivative, zeros_from
from jlrs._jax.padding import trim
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Flat, PerTarget
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs.losses import Binomial, Logistic, Loss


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


@compiled_quickly()
def on_response_scale(loss: Loss, *link: PerTarget) -> tuple[PerTarget, ...]:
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
    errors = errors_for(solution, metadata, request.method, request.covariance, refits=True)
    function, index = queries.target(errors.analysed, metadata, target, request.terms)
    count = math.prod(shape := shape_of(function, solution.estimate.x))
    if errors.method == "bootstrap" or request.simultaneous:
        what = "a bootstrap or simultaneous intervals, which come from random draws"
        solution, function = refuse_derivatives((solution, function), what, "ask for plain intervals")
        errors = dataclasses.replace(errors, solution=solution)
    found, limits, df, approximate = errors.intervals(function, count, level, request)
    values: tuple[PerTarget, ...] = (*found[:2], *limits)
    if errors.method == "profile":  # its limits have no padding
        values = tuple(trim(each, count) for each in values)
    if fixed := parts.fixed_values(solution.parameters, function, solution.estimate.x):
        known, exact = fixed.where & solution.converged & ~intervals.has_bad_input(function), fixed.values
        values = tuple(
            jnp.where(known, new, trim(old, count))
            for new, old in zip((exact, jnp.zeros_like(exact), exact, exact), values, strict=True)
        )
    if request.scale == "response":
        values = on_response_scale(solution.loss, *values)
    warn_of(found.doubts, solution)
    estimate, stderr, lower, upper = _with_derivatives_where_defined(
        tuple(trim(each, count).reshape(shape) for each in values), function, solution.estimate.x
    )
    options: dict[str, Any] = dict(
        df=df, doubts=found.doubts, covariance=kind_of(errors.covariance), approximate=approximate
    )
    built = interval_of(estimate, stderr, level, index, errors.method, limits=(lower, upper), **options)
    return Answer(built, function, found.curve)


def interval(solution: Solution, metadata: Metadata, target: TargetLike, request: Request) -> Interval:
    """`Fit.interval`."""
    found, function, _ = answer(solution, metadata, target, request)
    return parts.joined_interval(function, found)
