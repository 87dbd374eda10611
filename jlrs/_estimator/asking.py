"""The inference methods of `Fit`: their arguments checked, and their parts put together."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._checks import finite, one_of, random_key, require, require_memory, warn, whole
from jlrs._estimator import bootstrap, inputs, queries
from jlrs._inference import intervals
from jlrs._inference.analysis import Analysis, analyse, doubt
from jlrs._inference.results import Interval, TestResult, reasons
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import HorizontalChange, Target
from jlrs._linalg import map_in_batches, root
from jlrs._measurements import Entries
from jlrs._tracing import cast_floats, compiled, concrete, replace
from jlrs.losses import Loss, _resolve

_PREDICTIVE_DRAWS = 4000


def analysis_for(
    fit: Any, method: str, covariance: Any, *, resample: bool = False
) -> tuple[Analysis, str, str]:
    """The analysis, and the names of the method and the covariance."""
    one_of("method", method, ("auto", "wald", "corrected", "posterior", *["bootstrap"] * resample))
    cluster, n = covariance if isinstance(covariance, Cluster) else None, len(fit._solution.problem.y)
    if cluster is None:
        one_of("covariance", covariance, ("model", "sandwich"))
    elif cluster.codes.shape != (n,):
        raise ValueError(f"groups has {len(cluster.codes)} labels, but there are {n} measurements.")
    if method == "auto":
        method = "posterior" if fit._penalised else "corrected"
    name = "cluster" if cluster else covariance
    return analyse(fit._solution, method, name != "model", cluster), method, name


def _shape_of(function: Target, x: Array) -> tuple[int, ...]:
    try:
        return jax.eval_shape(lambda f, x: f(x), function, x).shape
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "target must be a function that JAX can differentiate: use jax.numpy, not NumPy, float() or if."
        ) from error


def _voice(fit: Any, doubts: Array) -> None:
    if concrete(doubts, fit) and int(doubts) and fit.converged:
        warn(f"These results may not be reliable: {'; '.join(reasons(doubts))}.")


def interval(
    fit: Any,
    target: Any,
    *,
    level: Any,
    method: str,
    covariance: Any,
    scale: str,
    simultaneous: bool,
    exact: bool,
    replicates: int,
    key: Any,
    **terms: Any,
) -> Interval:
    one_of("scale", scale, ("link", "response"))
    solution, level = fit._solution, inputs.confidence(level, fit.objective.dtype)
    function, index = queries.target(fit, target, **terms)
    shape = _shape_of(function, solution.estimate.x)
    analysis, method, kind = analysis_for(fit, method, covariance, resample=True)
    local = isinstance(target, Entries) and not exact and intervals.is_local(analysis, len(target))
    found = intervals.estimates(solution, analysis, function, level, bool(simultaneous), local)
    if method == "bootstrap":
        cluster = covariance if kind == "cluster" else None
        refits = bootstrap.refits(
            solution, kind != "model", cluster, random_key(key), whole("replicates", replicates, 20)
        )
        found = bootstrap.resampled(found, function, *refits, level, bool(simultaneous))
    estimate, stderr = found.estimate, found.stderr
    lower, upper = intervals.ends(estimate, stderr, found.tail, analysis.freedom)
    if scale == "response":
        estimate, slope = jax.jvp(fit.loss.mean, (estimate,), (jnp.ones_like(estimate),))
        stderr, ends = (
            jnp.where(jnp.isinf(stderr), jnp.inf, jnp.abs(slope) * stderr),
            fit.loss.mean(jnp.stack([lower, upper])),
        )
        lower, upper = ends.min(axis=0), ends.max(axis=0)
    _voice(fit, found.doubts)
    estimate, stderr, lower, upper = (values.reshape(shape) for values in (estimate, stderr, lower, upper))
    approximate = local or (analysis.sampled and (method == "corrected" or kind == "sandwich"))
    return Interval(
        estimate,
        stderr,
        lower,
        upper,
        level,
        analysis.freedom,
        found.doubts,
        index,
        method,
        kind,
        approximate,
    )


@compiled()
def _predictive(loss: Loss, z: Interval, noise: Array, residuals: Array, key: Array) -> tuple[Array, ...]:
    """The mean, standard deviation and quantiles of outcomes drawn at uncertain z."""

    def draw(key: Array) -> Array:
        for_z, for_y = jax.random.split(key)
        at = z.estimate + jnp.where(jnp.isinf(z.stderr), 0, z.stderr) * jax.random.normal(
            for_z, z.stderr.shape, z.stderr.dtype
        )
        if loss.estimates_dispersion:  # the noise adds to z, and its shape is that of the residuals
            return at + noise * jax.random.choice(for_y, residuals[0], at.shape, p=residuals[1])
        return loss.sample(for_y, at, noise)

    draws = map_in_batches(draw, jax.random.split(key, _PREDICTIVE_DRAWS), 8 * z.estimate.size)
    ordered, cut = jnp.sort(draws, axis=0), ((1 - z.level) / 2 * _PREDICTIVE_DRAWS).astype(jnp.int32)
    unknown = jnp.isinf(z.stderr)
    spread = jnp.where(unknown, jnp.inf, draws.std(axis=0))
    return (
        draws.mean(axis=0),
        spread,
        jnp.where(unknown, -jnp.inf, ordered[cut]),
        jnp.where(unknown, jnp.inf, ordered[-1 - cut]),
    )


def prediction_interval(fit: Any, X: Any, *, weights: Any, loss: Any, key: Any, **options: Any) -> Interval:
    z, problem, estimate = (
        fit.interval(inputs.measurements(X), **options),
        fit._solution.problem,
        fit._solution.estimate,
    )
    loss, dtype = cast_floats(_resolve(loss or fit.loss), z.estimate.dtype), z.estimate.dtype
    if any(leaf.ndim and leaf.shape != (len(X),) for leaf in jax.tree.leaves(loss)):
        raise ValueError(
            "The loss has a parameter for each fitted measurement: pass loss= with the new ones'."
        )
    weights = inputs.each("weights", 1 if weights is None else weights, len(X), dtype)
    require("weights", weights, weights > 0, "a new outcome's precision must be positive")
    noise = weights**-0.5
    if loss.estimates_dispersion and loss.likelihood:
        stderr = root(z.stderr**2 + fit.dispersion * noise**2)
        lower, upper = intervals.ends(z.estimate, stderr, 1 - z.level, z.df)
        return replace(z, stderr=stderr, lower=lower, upper=upper)
    require_memory("A prediction interval", 3 * _PREDICTIVE_DRAWS * len(X) * dtype.itemsize, "ask in parts")
    used = problem.used()
    residuals = (problem.y - estimate.z) * root(problem.weigh(used) * used.sum() / estimate.freedom)
    mean, stderr, lower, upper = _predictive(
        loss, z, noise, jnp.stack([residuals, used / used.sum()]), random_key(key)
    )
    return replace(z, estimate=mean, stderr=stderr, lower=lower, upper=upper)


def wald_test(fit: Any, target: Any, value: Any, method: str, covariance: Any, **terms: Any) -> TestResult:
    function, x = queries.target(fit, target, **terms)[0], fit._solution.estimate.x
    shape, value = _shape_of(function, x), finite("value", value, x.dtype)
    if value.ndim and value.shape != shape:
        raise ValueError(f"value has shape {value.shape}, but the target has shape {shape}.")
    require_memory(
        "The contrasts' covariance", 4 * math.prod(shape) ** 2 * x.dtype.itemsize, "test fewer contrasts"
    )
    if isinstance(covariance, Cluster) and math.prod(shape) >= covariance.slots:
        raise ValueError(
            f"{math.prod(shape)} contrasts cannot be tested with {covariance.slots} groups: test fewer than that."
        )
    analysis = analysis_for(fit, method, covariance)[0]
    result = intervals.wald_test(fit._solution, analysis, function, value)
    _voice(fit, analysis.doubts)
    if concrete(result) and jnp.isnan(result.pvalue):
        warn("The data do not determine every contrast, so the test has no p-value.")
    return result


def factor_covariance(
    fit: Any, readout: Any, method: str, covariance: Any, rows: Array | None = None
) -> Array:
    """Of a linear readout of the horizontal change in the parameters. If it picks rows, they are given."""
    analysis, target = analysis_for(fit, method, covariance)[0], HorizontalChange(fit._solution, readout)
    if rows is not None and intervals.is_local(analysis, len(rows)):
        result, doubts = intervals.local_row_covariances(fit._solution, analysis, target, rows)
    else:
        result, doubts = intervals.covariances(fit._solution, analysis, target), jnp.int32(0)
    if analysis.nested is not None:
        doubts |= doubt(5, jnp.any(analysis.nested))
    _voice(fit, analysis.doubts | doubts)
    return result
