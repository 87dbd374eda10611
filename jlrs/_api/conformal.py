"""Split conformal intervals for new outcomes."""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array

from jlrs._api import queries
from jlrs._api.errors.interface import Request
from jlrs._api.held_out import Forecast, fold_of, forecast, refit_without
from jlrs._data.checks import confidence_level, random_key, warn
from jlrs._data.metadata import Metadata
from jlrs._inference.results import Interval, interval_of
from jlrs._jax.memo import memoised
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Count, MeasurementMask, PerMeasurement, Scalar, Seed
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._measurements import Measurements
from jlrs._model.observations import Observations
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs._model.statuses import Status
from jlrs.losses import Loss
from jlrs.losses._quadrature import PREDICTING_NODES, expectation


class Calibration(NamedTuple):
    """A fit to most of the data, and the scores of the rest."""

    solution: Solution
    scores: PerMeasurement  # in order, and infinite after the first `held`
    held: Count


def _outcomes(
    loss: Loss, z: Forecast, dispersion: Scalar, weights: PerMeasurement
) -> tuple[PerMeasurement, PerMeasurement]:
    """The mean and the standard deviation of outcomes whose z is uncertain."""
    known, centre = jnp.isfinite(z.stderr), loss._outcome_moments(z.z)[0]

    def terms(at: Array, _: Array) -> tuple[Array, Array]:
        mean, variance = loss._outcome_moments(at)
        return mean - centre, (mean - centre) ** 2 + ratio(dispersion * z.excess * variance, weights)

    shift, square = expectation(terms, z.z, jnp.where(known, z.stderr, 0), PREDICTING_NODES)
    return centre + shift, jnp.where(known, root(square - shift**2), jnp.inf)


@compiled()
def _scores(
    refitted: Solution, z: Forecast, observations: Observations, held: MeasurementMask
) -> PerMeasurement:
    mean, deviation = _outcomes(refitted.loss, z, refitted.dispersion, observations.precisions())
    scores = ratio(jnp.abs(observations.y - mean), deviation, jnp.where(observations.y == mean, 0, jnp.inf))
    return jnp.sort(jnp.where(held, scores, jnp.inf))


@memoised(most=2)
def _calibrate(solution: Solution, metadata: Metadata, key: Seed) -> Calibration:
    problem, observations = solution.problem, solution.problem.observations
    refitted = refit_without(
        solution, metadata, held := fold_of(observations.used(), 0, random_key(key)), key
    )
    z = forecast(refitted, metadata, problem.predictor)
    return Calibration(refitted, _scores(refitted, z, observations, held), jnp.sum(held))


@compiled()
def _ends(
    calibration: Calibration, loss: Loss, z: Forecast, weights: PerMeasurement, level: Scalar
) -> tuple[PerMeasurement, ...]:
    """The mean, the deviation and the ends. With too few scores, those span the outcomes' whole range."""
    mean, deviation = _outcomes(loss, z, calibration.solution.dispersion, weights)
    place = jnp.ceil((calibration.held + 1) * level * (1 - 4 * eps(level))).astype(jnp.int32) - 1
    score = jnp.where(place < calibration.held, calibration.scores[place], jnp.inf)
    half = jnp.where(jnp.isinf(score) | jnp.isinf(deviation), jnp.inf, score * deviation)
    least, most = (
        loss._outcome_moments(jnp.full_like(mean, end))[0] if loss._built_in else end
        for end in (-jnp.inf, jnp.inf)
    )
    return mean, deviation, jnp.maximum(mean - half, least), jnp.minimum(mean + half, most)


def interval(
    solution: Solution,
    metadata: Metadata,
    X: Measurements,
    request: Request,
    weights: PerMeasurement,
    loss: Loss | None,
) -> Interval:
    """`Fit.prediction_interval(method="conformal")`. The loss is None if it is the fit's own."""
    if solution.is_minimiser:
        raise ValueError('method="conformal" needs a fit with prior="auto".')
    if request.covariance not in ("auto", "model"):
        raise ValueError('method="conformal" takes its width from held-out outcomes: leave out covariance.')
    if loss is not None and type(loss) is not type(solution.loss):
        raise ValueError(
            f"Conformal widths are measured under the fit's {solution.loss.name} loss, so loss must be one too."
        )
    level = confidence_level(request.level, solution.problem.dtype)
    predictor, index = queries.target(solution, metadata, X, request.terms)
    # A loss without a mean is refused here, before the refit.
    (loss or solution.loss).mean(jnp.zeros_like(level))
    calibration = _calibrate(solution, metadata, request.key)
    refitted = calibration.solution
    z = forecast(refitted, metadata, cast(Predictor, predictor))
    mean, deviation, lower, upper = _ends(calibration, loss or refitted.loss, z, weights, level)
    if concrete(calibration, level):
        if not refitted.converged:
            warn(
                f"The conformal refit ended as {Status(refitted.estimate.status).name}, and gives no bounds."
            )
        elif (count := int(calibration.held)) < float(level / (1 - level)) - 1e-3:
            warn(f"A fifth of the data is {count} measurements, too few for conformal bounds at this level.")
    return interval_of(mean, deviation, level, index, "conformal", limits=(lower, upper))
