"""Estimates and errors of any target, read off a posterior's draws."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jlrs._inference import quantiles
from jlrs._inference.contrast import Combination
from jlrs._inference.doubts import Doubt
from jlrs._inference.edges import Curve
from jlrs._inference.intervals import Estimates, has_bad_input
from jlrs._inference.rivals import Rivals, disputed
from jlrs._inference.targets import LinearTerms, OfMatrix, Spectrum, Target, workspace
from jlrs._jax.host import xp
from jlrs._jax.loops import each
from jlrs._jax.programs import portable
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Covariances, Factor, Flat, PerTarget, Positions, Scalar
from jlrs._linalg.arithmetic import ratio, resolution, root
from jlrs._model.mixing import BATCHES, DRIFTING, effective_size
from jlrs._model.posterior import Posterior
from jlrs._model.predictor import Predictor

_FAR = 2.0**40  # along a free direction, so that no offset hides a change
_SKEWED = 3  # standard errors of a skewness, from which limits lean


def _cost(posterior: Posterior, target: Target) -> int:
    return workspace(target) * (posterior.parameters.width + 1)


def _centre(posterior: Posterior, target: Target) -> PerTarget | None:
    """A linear target's value at the estimate, which has less Monte Carlo error than the mean of its draws."""
    if isinstance(target, Combination):
        return (target.weights @ posterior.predictions(target.predictor, False)).ravel()
    if isinstance(target, Predictor):
        return posterior.predictions(target, False)
    return target(posterior.estimate.x) if isinstance(target, LinearTerms) else None


def _proven(posterior: Posterior, target: Target) -> Bool[Array, " targets"] | bool:
    """Which of a spectrum's values belong to components that the data prove. The rest may well be zero."""
    if not isinstance(target, Spectrum):
        return True
    places, signs = xp.arange(posterior.parameters.rank), np.array(posterior.parameters.structure.signs)
    low = xp.sum(posterior.proven & (signs < 0)) * target.signed
    return (places < posterior.estimate.effective_rank - low) | (places >= len(places) - low)


def _determined(posterior: Posterior, target: Target) -> Bool[Array, " targets"]:
    """A prior determines everything but a combination of coefficients that moves no fitted value."""
    if not (posterior.parameters.covariates and isinstance(target, Predictor | Combination | LinearTerms)):
        return xp.asarray(_proven(posterior, target))
    free, parameters = posterior.free * _FAR, posterior.parameters
    embedding, coefficients = parameters.split(free)
    origin = target(0 * free).ravel()
    parts = each(
        lambda own: target(parameters.join(0 * embedding, own)).ravel() - origin, xp.diag(coefficients)
    )
    return xp.abs(target(free).ravel() - origin) <= resolution(free.dtype) ** 0.5 * xp.abs(parts).sum(0)


class Question(NamedTuple):
    target: Target

    @property
    def _portable(self) -> bool:
        own = self.target.predictor if isinstance(self.target, Combination) else self.target
        return isinstance(own, LinearTerms) or getattr(own, "_portable", False)


@portable("simultaneous")
def estimates(
    posterior: Posterior,
    rivals: Rivals | None,
    question: Question,
    level: Scalar,
    count: Count,
    simultaneous: bool,
) -> Estimates:
    """The limits are those of a normal distribution, bent if a function's draws are plainly skewed."""
    centre = _centre(posterior, target := question.target)
    origin = (
        xp.nan_to_num(target(posterior.estimate.x).ravel(), posinf=0, neginf=0) if centre is None else centre
    )

    def powers(x: Flat) -> Array:
        error = target(x).ravel() - origin
        return xp.stack([error, error * error, error * error * error])

    batches = jax.tree.map(lambda a: a.reshape(BATCHES, len(a) // BATCHES, *a.shape[1:]), posterior.draws)
    moments = each(
        lambda some: replace(posterior, draws=some).mean_of(powers, _cost(posterior, target)), batches
    )
    mean, square, cube = moments.mean(0)
    variance = xp.maximum(square - mean**2, 0)
    share = ratio(xp.var(moments[:, 0], axis=0, ddof=1), variance)
    effective = effective_size(share)
    # Few effective draws understate a variance, and leave an error in the mean.
    stderr = root((variance if centre is None else square) * (1 + 2 / effective))
    estimate = xp.where(_proven(posterior, target), origin + mean if centre is None else centre, 0)
    known = (
        posterior.converged & _determined(posterior, target) & xp.isfinite(stderr) & ~has_bad_input(target)
    )
    if posterior.loss.estimates_dispersion:  # a level and coefficients that fit every outcome hide the noise
        known = known & (posterior.problem.observations.size() > posterior.parameters.covariates + 2)
    if isinstance(target, OfMatrix) and posterior.parameters.rank:  # it may jump where no draw went
        known = known & (variance > 0)
    unmixed = known & (share > DRIFTING)
    if rivals is not None:
        known = known & ~disputed(rivals, target, stderr**2, 2.0)
    stderr, bend = xp.where(known & ~unmixed, stderr, xp.inf), xp.zeros_like(stderr)
    if centre is None:
        skewness = ratio(cube - 3 * mean * square + 2 * mean**3, variance**1.5)
        plain = skewness**2 * xp.minimum(effective, len(posterior.draws)) > 6 * _SKEWED**2
        bend = xp.where(plain & xp.isfinite(stderr), xp.clip(skewness, -3, 3) * root(variance) / 3, 0)
    estimate = xp.where(has_bad_input(target), xp.nan, estimate)
    tail = quantiles.sidak(1 - level, count) if simultaneous else 1 - level
    doubts = Doubt.UNMIXED.where(xp.any(unmixed))
    return Estimates(estimate, stderr, tail, doubts, Curve(estimate - bend / 2, stderr, bend))


@portable()
def values(posterior: Posterior, question: Question) -> Float[Array, "draws targets"]:
    return posterior.at_draws(lambda x: question.target(x).ravel(), _cost(posterior, question.target))


def scores_of(posterior: Posterior, theta: Factor) -> Float[Array, "sides rank rank"]:
    """For each side, what takes a row of a draw's factor to the proven components of the estimate's.

    The row of M that it stands for is projected on the estimate's other side, so the draw's gauge drops out.
    """
    structure, own = posterior.parameters.structure, posterior.parameters.theta(posterior.estimate.x)
    maps = []
    for other in structure.sides[::-1]:
        basis = ratio(own[other], xp.sum(own[other] ** 2, axis=0)) * posterior.proven
        maps.append(structure.signed(theta[other]).T @ structure.signed(basis))
    return xp.stack(maps)


@portable()
def row_covariances(posterior: Posterior, rows: Positions) -> Covariances:
    parameters, k = posterior.parameters, posterior.parameters.rank
    sides = (rows >= parameters.structure.shape[0]).astype(xp.int32)
    centres = parameters.theta(posterior.estimate.x)[rows] * posterior.proven

    def square(x: Flat) -> Covariances:
        theta = parameters.theta(x)
        errors = (theta[rows] @ scores_of(posterior, theta))[sides, xp.arange(len(rows))] - centres
        return errors[:, :, None] * errors[:, None, :]

    unknown = xp.where(xp.eye(k, dtype=bool), xp.inf, xp.nan)
    return xp.where(posterior.converged, posterior.mean_of(square, len(rows) * k * k), unknown)
