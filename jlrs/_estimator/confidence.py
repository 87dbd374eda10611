"""Confidence intervals, tests and covariances for a fit: their arguments checked, and their parts put together."""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jlrs import _status
from jlrs._checks import finite, one_of, random_key, require_memory, warn, whole
from jlrs._estimator import bootstrap, inputs, queries
from jlrs._estimator.metadata import Metadata
from jlrs._estimator.queries import TargetLike, Terms
from jlrs._inference import intervals
from jlrs._inference.analysis import Analysis, analyse
from jlrs._inference.doubts import Doubt, reasons
from jlrs._inference.factorisation import Spectral
from jlrs._inference.results import Interval, TestResult
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import HorizontalChange, Target
from jlrs._measurements import Entries
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs._padding import trim
from jlrs._tracing import as_array, compiled_quickly, concrete
from jlrs._types import Count, Covariances, Flat, Numbers, PerTarget, Positions, Seed, Square
from jlrs.losses import Loss


class Request(NamedTuple):
    """The arguments of `Fit.interval`."""

    level: Numbers
    method: str = "auto"
    covariance: str | Cluster = "model"
    scale: str = "link"
    simultaneous: bool = False
    exact: bool = False
    replicates: int = 400
    key: Seed = 0
    terms: Terms = Terms()


def _analysis_for(
    solution: Solution, metadata: Metadata, method: str, covariance: str | Cluster, *, resample: bool = False
) -> tuple[Analysis, str, str]:
    """The analysis of the padded solution, and the names of the method and the covariance."""
    one_of("method", method, ("auto", "wald", "corrected", "posterior", *["bootstrap"] * resample))
    if method == "auto":
        method = "posterior" if metadata.penalised else "corrected"
    if not isinstance(covariance, Cluster):
        one_of("covariance", covariance, ("model", "sandwich"))
        return analyse(solution.padded(), method, covariance != "model"), method, covariance
    if covariance.codes.shape != (n := len(solution.problem.observations),):
        raise ValueError(f"groups has {len(covariance.codes)} labels, but there are {n} measurements.")
    return analyse(solution.padded(), method, True, covariance), method, "cluster"


def _shape_of(function: Target, x: Flat) -> tuple[int, ...]:
    if isinstance(function, Predictor):
        return (len(function.X),)
    try:
        return jax.eval_shape(operator.call, function, x).shape
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "target must be a function that JAX can differentiate: use jax.numpy, not NumPy, float() or if."
        ) from error


def _warn_of(doubts: Count, solution: Solution) -> None:
    if concrete(doubts, solution) and int(doubts) and int(solution.estimate.status) == _status.CONVERGED:
        warn(f"These results may not be reliable: {'; '.join(reasons(doubts))}.")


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


def interval(solution: Solution, metadata: Metadata, target: TargetLike, request: Request) -> Interval:
    """`Fit.interval`."""
    one_of("scale", request.scale, ("link", "response"))
    given, solution = solution, solution.padded()
    x, simultaneous = solution.estimate.x, bool(request.simultaneous)
    level = inputs.confidence(request.level, x.dtype)
    function, index = queries.target(solution, metadata, target, request.terms)
    shape = _shape_of(function, x)
    count = math.prod(shape)
    if request.method == "bootstrap":
        replicates = whole("replicates", request.replicates, 20)
        size = 4 * replicates * (len(x) + count + 1) * x.dtype.itemsize
        require_memory(f"A bootstrap of {replicates:,} refits", size, "use fewer replicates or targets")
    analysis, method, kind = _analysis_for(given, metadata, request.method, request.covariance, resample=True)
    local = isinstance(target, Entries) and not request.exact and intervals.is_local(analysis, count)
    if local or isinstance(
        analysis.factorisation, Spectral
    ):  # otherwise each padded target would cost a solve
        function = queries.padded(function, solution, request.scale)
    found = intervals.estimates(
        solution, analysis, function, level, simultaneous, local, as_array(count, np.int32)
    )
    if method == "bootstrap":
        cluster = request.covariance if isinstance(request.covariance, Cluster) else None
        # Random draws depend on the length of the data, so refits are to the data as they were given.
        refits = bootstrap.refits(given, kind != "model", cluster, random_key(request.key), replicates)
        found = bootstrap.resampled(found, function, *refits, level, simultaneous)
    values: tuple[PerTarget, ...] = (
        found.estimate,
        found.stderr,
        *intervals.ends(found.estimate, found.stderr, found.tail, analysis.df),
    )
    if request.scale == "response":
        values = _on_response_scale(solution.loss, *values)
    _warn_of(found.doubts, solution)
    estimate, stderr, lower, upper = (trim(each, count).reshape(shape) for each in values)
    approximate = local or (analysis.sampled and (method == "corrected" or kind == "sandwich"))
    return Interval(
        estimate, stderr, lower, upper, level, analysis.df, found.doubts, index, method, kind, approximate
    )


def wald_test(
    solution: Solution,
    metadata: Metadata,
    target: TargetLike,
    value: Numbers,
    method: str,
    covariance: str | Cluster,
    terms: Terms,
) -> TestResult:
    """`Fit.wald_test`."""
    function, x = queries.target(solution.padded(), metadata, target, terms)[0], solution.estimate.x
    shape, value = _shape_of(function, x), finite("value", value, x.dtype)
    if value.ndim and value.shape != shape:
        raise ValueError(f"value has shape {value.shape}, but the target has shape {shape}.")
    count = math.prod(shape)
    require_memory("The contrasts' covariance", 4 * count**2 * x.dtype.itemsize, "test fewer contrasts")
    if isinstance(covariance, Cluster) and count >= covariance.slots:
        raise ValueError(
            f"{count} contrasts cannot be tested with {covariance.slots} groups: test fewer than that."
        )
    analysis = _analysis_for(solution, metadata, method, covariance)[0]
    result = intervals.wald_test(solution.padded(), analysis, function, value)
    _warn_of(analysis.doubts, solution)
    if concrete(result) and jnp.isnan(result.pvalue):
        warn("The data do not determine every contrast, so the test has no p-value.")
    return result


def factor_covariance(
    solution: Solution,
    metadata: Metadata,
    readout: Target,
    method: str,
    covariance: str | Cluster,
    rows: Positions | None = None,
) -> Covariances:
    """Of a linear readout of the horizontal change in the parameters. If it picks rows, they are given."""
    analysis, solution = _analysis_for(solution, metadata, method, covariance)[0], solution.padded()
    target = HorizontalChange(solution, readout)
    if rows is not None and intervals.is_local(analysis, len(rows)):
        result, doubts = intervals.local_row_covariances(solution, analysis, target, rows)
    else:
        result, doubts = intervals.covariances(solution, analysis, target), jnp.int32(0)
    if analysis.nested is not None:
        doubts |= Doubt.ROW_IN_ONE_GROUP.where(jnp.any(analysis.nested))
    _warn_of(analysis.doubts | doubts, solution)
    return result


def coordinate_covariance(
    solution: Solution, metadata: Metadata, method: str, covariance: str | Cluster
) -> Square:
    """`Fit.covariance`."""
    readout = queries.factor_coordinates(solution.parameters, solution.parameters.theta(solution.estimate.x))
    return factor_covariance(solution, metadata, readout, method, covariance)[0]
