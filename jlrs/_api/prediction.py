"""Predictions, and intervals for new outcomes."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._api import conformal, inputs, new_measurements
from jlrs._api.confidence import answer
from jlrs._api.errors.choice import METHODS, errors_for
from jlrs._api.errors.interface import Noise, Request
from jlrs._data.arguments import KnownParts, each
from jlrs._data.checks import one_of, random_key, require
from jlrs._data.metadata import Metadata
from jlrs._inference import parts, readout
from jlrs._inference.quantiles import ends
from jlrs._inference.results import Interval
from jlrs._jax.derivatives import refuse_derivatives
from jlrs._jax.driver import map_in_batches
from jlrs._jax.host import xp
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import pad, trim
from jlrs._jax.programs import compiled, compiled_quickly, portable
from jlrs._jax.tracing import as_array, cast_floats, concrete
from jlrs._jax.types import Key, Numbers, PerMeasurement, PerTarget, Scalar, Seed
from jlrs._linalg.arithmetic import root
from jlrs._measurements import Measurements
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs.losses import Binomial, Loss, LossLike, _resolve

_DRAWS = 4000  # 100 in each tail of a 95% interval


@portable("response")
def _predict(solution: Solution, predictor: Predictor, response: bool) -> PerMeasurement:
    return xp.where(predictor.X.valid(), solution.predictions(predictor, response), xp.nan)


def predict(
    solution: Solution, metadata: Metadata, X: Measurements | None, scale: str, terms: KnownParts
) -> PerMeasurement:
    """`Fit.predict`."""
    one_of("scale", scale, ("link", "response"))
    predictor, response = new_measurements.predictor(solution, metadata, X, terms), scale == "response"
    values = _predict(
        solution.padded(), new_measurements.padded(predictor, solution, scale), response=response
    )
    return parts.joined(predictor, readout.determined(solution, predictor, trim(values, len(predictor.X))))


@compiled_quickly()
def _normal(
    estimate: PerTarget, stderr: PerTarget, weights: PerTarget, dispersion: Scalar, level: Scalar, df: Scalar
) -> tuple[PerTarget, ...]:
    """The standard deviation and the ends, for Gaussian outcomes."""
    stderr = root(stderr**2 + dispersion / weights)
    return stderr, *ends(estimate, stderr, 1 - level, df)


@compiled()
def _simulated(
    solution: Solution,
    loss: Loss,
    z: Interval,
    weights: PerTarget | None,
    scales: PerMeasurement | None,
    key: Key,
) -> tuple[PerTarget, ...]:
    """The mean, standard deviation and quantiles of outcomes drawn at uncertain z."""
    observations, unknown = solution.problem.observations, jnp.isinf(z.stderr)
    n, noise = observations.size(), jnp.ones((), z.stderr.dtype) if weights is None else weights**-0.5
    residuals = (observations.y - solution.estimate.z) * root(
        observations.precisions() * n / solution.estimate.df
    )
    residuals = residuals if scales is None else residuals / scales

    def draw(key: Key) -> PerTarget:
        for_z, for_y = jax.random.split(key)
        at = z.estimate + jnp.where(unknown, 0, z.stderr) * jax.random.normal(
            for_z, unknown.shape, z.stderr.dtype
        )
        if loss._has_noise:  # the noise adds to z, and its shape is that of the residuals
            return at + noise * jax.random.choice(for_y, residuals, at.shape, p=observations.used() / n)
        return (
            loss.sample(for_y, at, noise) if weights is None else loss._sample_weighted(for_y, at, weights)[0]
        )

    draws = map_in_batches(draw, jax.random.split(key, _DRAWS), 8 * z.estimate.size)
    ordered, cut = jnp.sort(draws, axis=0), ((1 - z.level) / 2 * _DRAWS).astype(jnp.int32)
    return (
        draws.mean(axis=0),
        jnp.where(unknown, jnp.inf, draws.std(axis=0)),
        jnp.where(unknown, -jnp.inf, ordered[cut]),
        jnp.where(unknown, jnp.inf, ordered[-1 - cut]),
    )


def prediction_interval(
    solution: Solution,
    metadata: Metadata,
    X: Measurements,
    request: Request,
    weights: Numbers | None,
    loss: LossLike | None,
) -> Interval:
    """`Fit.prediction_interval`."""
    X, dtype, own = inputs.measurements(X), solution.problem.dtype, loss is None
    layout = new_measurements.layout_for(solution, metadata, X).beside(
        None, *request.terms.containers(), weights
    )
    loss = solution.loss if loss is None else _resolve(loss)._aligned(layout)
    weights = layout.aligned("weights", weights)
    loss = cast_floats(loss, dtype)
    if any(leaf.ndim and leaf.shape != (len(X),) for leaf in jax.tree.leaves(loss)):
        raise ValueError(
            "The loss has a parameter for each fitted measurement: pass loss= with the new ones'."
        )
    if isinstance(loss, Binomial):
        each("trials", loss.trials, len(X), dtype)
    precisions = each("weights", 1 if weights is None else weights, len(X), dtype)
    require("weights", precisions, precisions > 0, "a new outcome's precision must be positive")
    one_of("method", request.method, (*METHODS, "bootstrap", "conformal"))
    if request.method == "conformal":
        X = refuse_derivatives(X, "a conformal interval")
        return conformal.interval(solution, metadata, X, request, precisions, None if own else loss)
    z, function, _ = answer(solution, metadata, X, request._replace(key=0))
    if parts.is_complex(function):
        precisions = jnp.repeat(precisions, 2) if precisions.ndim else precisions
    alike = loss.name == solution.loss.name and (own or not loss._has_noise)
    follows = request.covariance != "model" and alike and loss._built_in and not loss._categorical
    noise = (
        errors_for(solution, metadata).noise(cast(Predictor, function), z.estimate) if follows else Noise()
    )
    return parts.joined_interval(function, _with_noise(solution, loss, z, precisions, noise, request.key))


def _with_noise(
    solution: Solution, loss: Loss, z: Interval, precisions: PerTarget, noise: Noise, key: Seed
) -> Interval:
    """Intervals for z, widened to those for its outcomes. One with an excess of variance has a lower weight."""
    excess = noise.excess
    asked, precisions = precisions, precisions if excess is None else precisions / excess
    count, dtype = len(z.estimate), solution.problem.dtype
    if loss._has_noise and loss.likelihood:
        estimate, stderr, precisions = (
            pad(values) if values.ndim else values for values in (z.estimate, z.stderr, precisions)
        )
        dispersion = solution.dispersion if loss.estimates_dispersion else as_array(loss._dispersion, dtype)
        stderr, lower, upper = (
            trim(part, count) for part in _normal(estimate, stderr, precisions, dispersion, z.level, z.df)
        )
        return z._with_values(z.estimate, stderr, lower, upper)
    require_memory("A prediction interval", 3 * _DRAWS * count * dtype.itemsize, "ask in parts")
    solution, z = refuse_derivatives((solution, z), "a prediction interval that comes from random draws")
    unweighted = concrete(asked) and bool(np.all(np.asarray(asked) == 1))
    if not unweighted and not loss._has_noise:
        asked = jnp.broadcast_to(asked, z.estimate.shape)
        drawn_at = loss._sample_weighted(jax.random.key(0), jnp.nan_to_num(z.estimate), asked)[1]
        if concrete(drawn_at, asked) and np.any(missed := np.asarray(drawn_at != asked)):
            i = np.argmax(missed)
            raise ValueError(
                f"weights[{i}] is {asked[i]:g}, but the {loss.name} loss can only draw an outcome of "
                f"weight {drawn_at[i]:g} there. Trials must come out whole, "
                "and your own sample must heed its noise."
            )
    mean, stderr, lower, upper = _simulated(
        solution,
        loss,
        z,
        None if unweighted and excess is None else precisions,
        noise.spreads,
        random_key(key),
    )
    if excess is not None and not loss._has_noise:  # such draws fall between the counts
        lower = jnp.where(excess == 1, lower, jnp.floor(lower * asked) / asked)
        upper = jnp.where(excess == 1, upper, jnp.ceil(upper * asked) / asked)
    return z._with_values(mean, stderr, lower, upper)
