"""The free energy: the expected loss, plus the divergence of the rows' distributions from their priors."""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jlrs._engines.variational.mean_field import MeanField
from jlrs._engines.variational.variances import bounded, side_sizes
from jlrs._jax.types import BySide, Flat, PerMeasurement, Scalar, Triangles
from jlrs._linalg.arithmetic import eps, ratio
from jlrs._linalg.blocks import (
    diagonal_triangles,
    diagonals,
    inverse_and_log_determinant,
    outer_triangles,
)
from jlrs._measurements import Entries
from jlrs._model.objective import ROUNDINGS
from jlrs._model.prior import for_each_row, for_each_side
from jlrs._model.problem import Problem
from jlrs.losses import Loss

_LEAST_NOISE = 30  # rounding units; below it a thin row's precision could not be inverted


class Iterate(NamedTuple):
    """What a sweep changes."""

    x: Flat
    precisions: Triangles
    assumed: BySide  # the priors' share of those precisions
    live: Bool[Array, "sides width"]  # the slots of the embedding that are in use


class Expected(NamedTuple):
    """The likelihood's part. Slopes and curvatures are divided by the dispersion."""

    loss: Loss
    dispersion: Scalar
    slopes: PerMeasurement
    curvatures: PerMeasurement
    value: Scalar
    rounding: Scalar

    @property
    def derivatives(self) -> tuple[PerMeasurement, PerMeasurement]:
        return self.slopes, self.curvatures


class Evaluated(NamedTuple):
    """An iterate, with the priors that suit it best."""

    iterate: Iterate
    covariances: Triangles
    variances: BySide  # of the priors
    divergence: Scalar
    z: PerMeasurement
    z_variance: PerMeasurement
    expected: Expected

    @property
    def value(self) -> Scalar:
        return self.divergence + self.expected.value

    def mean_field(self, problem: Problem) -> MeanField:
        return MeanField(self.iterate.x, self.covariances, problem.parameters)

    def df(self, problem: Problem) -> Scalar:
        """Residual degrees of freedom: the measurements, less their leverages."""
        parameters = problem.parameters
        used = self.expected.curvatures @ self.z_variance + parameters.size - parameters.embedding_size
        return jnp.maximum(problem.observations.size() - used, 1)


def in_use(problem: Problem, live: Bool[Array, "sides width"]) -> Bool[Array, "height width"]:
    return for_each_row(problem.parameters, live) & problem.measured[:, None]


def blank(problem: Problem) -> Evaluated:
    """Zeros, with no slot in use."""
    parameters = problem.parameters
    y = jnp.zeros_like(problem.observations.y)
    zero = jnp.zeros((), problem.dtype)
    blocks = diagonal_triangles(jnp.zeros((parameters.structure.height, parameters.width), problem.dtype))
    by_side = jnp.zeros((len(parameters.structure.sides), parameters.width), problem.dtype)
    iterate = Iterate(jnp.zeros(parameters.size, problem.dtype), blocks, by_side, by_side > 0)
    return Evaluated(
        iterate,
        blocks,
        by_side,
        zero + jnp.inf,
        y,
        y,
        Expected(problem.likelihood.loss, zero + 1, y, y, zero, zero),
    )


def cost_at_the_edge(problem: Problem) -> Scalar:
    """What a component at the noise edge adds to the free energy: it lives from there, but pays further out.

    This is Nakajima, Sugiyama, Babacan and Tomioka's (2013) value for a full matrix, with the numbers of rows and
    components that would spread the measurements as widely if they were even.
    """
    counts = jnp.asarray(problem.counts)
    sizes = ratio(
        for_each_side(problem.parameters, counts) ** 2, for_each_side(problem.parameters, counts**2)
    )
    aspect = jnp.sqrt(sizes[::-1] / sizes)
    return jnp.sum(sizes * (jnp.log1p(aspect) - aspect / 2)) / 2


def holds_dispersion(loss: Loss) -> bool:
    """Whether it follows another rule than the least free energy, so that steps are judged with it held."""
    return loss.estimates_dispersion and not (loss.likelihood and loss.concordance == 0)


def least_dispersion(problem: Problem) -> Scalar:
    """The noise variance below which the outcomes count as exact."""
    observations, offset = problem.observations, problem.predictor.offset
    y, weights = observations.y - (0 if offset is None else offset), observations.precisions()
    unit = _LEAST_NOISE * eps(y)
    spread = observations.mean(weights * (y - weights @ y / jnp.sum(weights)) ** 2)
    size = observations.mean(weights * observations.y**2)
    return unit * spread + unit**2 * jnp.where(size > 0, size, 1)


def expect(
    problem: Problem, loss: Loss, z: PerMeasurement, variance: PerMeasurement, dispersion: Scalar | None
) -> Expected:
    """With a dispersion of None, it is estimated where the loss has one."""
    likelihood, observations = problem.with_loss(loss).likelihood, problem.observations
    values, slopes, curvatures = likelihood.expected(z, variance)
    if dispersion is None:
        dispersion = jnp.asarray(loss._dispersion, z.dtype)
        if loss.estimates_dispersion:  # the slope's mean square over the curvature: for a Gaussian loss, EM's
            weights = observations.precisions()
            squares = jnp.sum(ratio(slopes**2 + curvatures**2 * variance, weights))
            dispersion = ratio(squares, jnp.sum(ratio(curvatures, weights)))
            dispersion = jnp.maximum(dispersion, least_dispersion(problem))
    terms, slopes = values / dispersion + likelihood.normalisers(dispersion), slopes / dispersion
    size = jnp.sum(jnp.abs(values) / dispersion + jnp.abs(terms) + jnp.abs(slopes * z))
    return Expected(
        loss, dispersion, slopes, curvatures / dispersion, jnp.sum(terms), ROUNDINGS * eps(z) * size
    )


def evaluate(problem: Problem, iterate: Iterate, loss: Loss, dispersion: Scalar | None) -> Evaluated:
    """The free energy is NaN if a precision is not positive definite."""
    parameters, sizes = problem.parameters, side_sizes(problem)
    pairs = for_each_row(parameters, outer_triangles(iterate.live)) & problem.measured[:, None]
    inverses, log_determinants = inverse_and_log_determinant(
        jnp.where(pairs, iterate.precisions, diagonal_triangles(jnp.ones(parameters.width, problem.dtype)))
    )
    q = MeanField(iterate.x, inverses * pairs, parameters)
    moments = for_each_side(parameters, q.means**2 + diagonals(q.triangles)) / sizes
    variances = bounded(problem, moments)
    terms = jnp.where(iterate.live, jnp.log(variances) + moments / variances - 1, 0).sum(1)
    divergence = jnp.sum(for_each_row(parameters, terms) * problem.measured + log_determinants) / 2
    z, variance = q.mean(problem.predictor), q.variance(cast(Entries, problem.X))
    expected = expect(problem, loss, z, variance, dispersion)
    return Evaluated(iterate, q.triangles, variances, divergence, z, variance, expected)
