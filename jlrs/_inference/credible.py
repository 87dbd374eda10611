"""Estimates, covariances and draws for a target, under learned priors."""

from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jlrs._inference import noise, quantiles, readings
from jlrs._inference.cavity import Cavity
from jlrs._inference.contrast import Combination
from jlrs._inference.doubts import Doubt, beyond_chance
from jlrs._inference.factorisation import DIRECT_SIZE, Factorisation, Spectral
from jlrs._inference.intervals import Estimates, has_bad_input, inflated
from jlrs._inference.joint import Joint
from jlrs._inference.local import has_fallback
from jlrs._inference.readings import Reading
from jlrs._inference.rivals import disputed, rivals
from jlrs._inference.targets import OfMatrix, Spectrum, Target, workspace
from jlrs._jax.driver import map_in_batches
from jlrs._jax.memo import memoised
from jlrs._jax.programs import compiled, compiled_quickly
from jlrs._jax.tracing import concrete, replace
from jlrs._jax.types import Count, Covariances, Flag, Key, PerMeasurement, PerTarget, Positions, Scalar
from jlrs._linalg.arithmetic import negligible, probe, root, row_dot
from jlrs._linalg.blocks import block_cholesky
from jlrs._measurements import Entries
from jlrs._model.posterior import Posterior, noise_edge
from jlrs._model.predictor import Predictor

_FEWEST_RESIDUALS = 20  # degrees of freedom, with which a normal 95% interval covers 93.6%
_CROWDED = 0.2  # a leverage on both sides; their product then adds to an entry's variance
_PAIRS = 64  # of opposite errors, which give a second-order bias to an eighth of that term's deviation
_disputed = compiled_quickly()(disputed)


class Uncertainty(eqx.Module):
    """What every target shares."""

    factorisation: Factorisation  # the joint curvature
    cavity: Cavity
    edge: Scalar  # the variance that components too weak to find may add to an entry
    excess: Scalar  # of the outcomes' variance over the model's, or 1; it multiplies every variance
    doubts: Count


def _noise_is_unclear(posterior: Posterior) -> Flag:
    """Whether few residuals show the noise, or it cannot be told from effects of which each is measured once."""
    parameters, counts = posterior.parameters, jnp.asarray(posterior.problem.counts)
    once = [jnp.all((counts[side] <= 1) & parameters.has_effect[side]) for side in parameters.structure.sides]
    return (
        jnp.any(jnp.array(once)) | (posterior.estimate.df < _FEWEST_RESIDUALS)
    ) & posterior.loss.estimates_dispersion


def _excess(posterior: Posterior, w: PerMeasurement) -> Scalar:
    if posterior.loss.estimates_dispersion or noise.can_vary(posterior) is False:
        return jnp.ones((), w.dtype)
    variances = posterior.mean_field.variance(cast(Entries, posterior.problem.X))
    squares = noise.Squares.of(posterior, posterior.slopes(), w * variances / posterior.dispersion, None)
    return jnp.maximum(noise.dispersion_shown(posterior, squares)[0] / posterior.dispersion, 1)


@memoised(most=8)
@compiled_quickly()
def _uncertainty(posterior: Posterior) -> Uncertainty:
    posterior = posterior.with_variance_floor()
    joint, parameters = Joint(posterior), posterior.parameters
    room = (parameters.rank > 0) & (posterior.estimate.effective_rank < min(parameters.structure.shape))
    edge, excess = room * noise_edge(posterior.problem, joint.w), _excess(posterior, joint.w)
    # Components that take up the excess leave it to show only in the few degrees of freedom that remain.
    shown = jnp.maximum(
        excess, posterior.estimate.score_ratio / posterior.dispersion * noise.can_vary(posterior)
    )
    misjudged = beyond_chance(shown, posterior.estimate.df) & (posterior.estimate.effective_rank > 0)
    return Uncertainty(
        joint.with_data(None),
        Cavity(posterior, joint),
        edge,
        jnp.where(misjudged, jnp.inf, excess),
        Doubt.NOISE_MISJUDGED.where(misjudged) | Doubt.FEW_MEASUREMENTS.where(_noise_is_unclear(posterior)),
    )


@memoised(most=8)
@compiled_quickly()
def _in_full(joint: Joint) -> Spectral:
    return joint.in_full()


def uncertainty(posterior: Posterior, direct: bool = False) -> Uncertainty:
    """With the joint curvature in full if `direct`. A concrete posterior's is kept."""
    found = _uncertainty(posterior)
    joint = found.factorisation.with_data(posterior.problem.predictor)
    return replace(found, factorisation=_in_full(cast(Joint, joint)) if direct else joint)


def needs_solves(posterior: Posterior, count: int) -> bool:
    """Whether rows and columns are plainly too crowded for the fast variances, and solves can be afforded."""
    affordable = posterior.parameters.size <= DIRECT_SIZE or has_fallback(count)
    leverage = _uncertainty(posterior).cavity.leverage
    return affordable and concrete(leverage) and float(leverage) > _CROWDED


def _read(posterior: Posterior, shared: Uncertainty, target: Target) -> Reading:
    return readings.read(posterior.mean_field, shared.edge, target)


def _second_order(shared: Uncertainty, reading: Reading, cost: int) -> tuple[PerTarget, PerTarget]:
    """The mean and the variance of what a function of M gains by its curvature. The rows' own errors decide it."""
    if (curved := reading.curved) is None:
        return jnp.zeros_like(reading.value), jnp.zeros_like(reading.value)
    q = shared.cavity.rows
    roots, coefficients = block_cholesky(q.covariances), q.parameters.split(0 * q.x)[1]

    def even(normals: Array) -> PerTarget:
        v = q.parameters.join(row_dot(roots, normals[:, None, :]), coefficients)
        return (curved(v) + curved(-v)) / 2

    terms = map_in_batches(even, probe((_PAIRS, *q.means.shape), q.x.dtype), 4 * cost)
    return jnp.nan_to_num(jnp.nanmean(terms, 0)), jnp.nan_to_num(jnp.nanvar(terms, 0))


def _flat(posterior: Posterior, reading: Reading) -> Bool[Array, " targets"]:
    """Which values have no gradient, as a function of M has none where no component was kept."""
    return reading.linear(probe(posterior.estimate.x.shape, posterior.problem.dtype)) == 0


def _known(
    posterior: Posterior, target: Target, value: PerTarget, variance: PerTarget
) -> Bool[Array, " targets"]:
    known = posterior.converged & jnp.isfinite(variance) & jnp.isfinite(value)
    parameters = posterior.parameters
    if posterior.loss.estimates_dispersion:  # coefficients that fit every outcome leave no trace of the noise
        known &= posterior.problem.observations.size() > parameters.size - parameters.embedding_size
    if isinstance(target, OfMatrix) and parameters.rank:  # one that is flat nearby may jump further off
        known &= variance > 0
    if isinstance(target, Spectrum):
        known &= ~negligible(jnp.abs(value), jnp.max(jnp.abs(value)))
    return known


@compiled("simultaneous", "local")
def estimates(
    posterior: Posterior,
    shared: Uncertainty,
    target: Target,
    level: Scalar,
    simultaneous: bool,
    local: bool,
    count: Count,
) -> Estimates:
    """What intervals need. `local` is for entries, whose variances then come from their own rows."""
    q = posterior.mean_field
    if local:
        assert isinstance(target, Predictor)
        value, (variance, determined) = q.mean(target), shared.cavity.variances(target)
        variance *= 1 + jnp.where(shared.cavity.leverage > _CROWDED, shared.cavity.leverage**2, 0)
        variance += shared.edge * (1 + q.on_diagonal(cast(Entries, target.X)))
    else:
        reading = _read(posterior, shared, target)
        found = shared.factorisation.covariances(lambda v: reading.linear(v)[:, None], workspace(target))
        bias, spread = _second_order(shared, reading, workspace(target))
        value, determined = reading.value + bias, found[1][:, 0] | _flat(posterior, reading)
        variance = found[0][:, 0, 0] + spread + readings.cell_variances(reading)
    if isinstance(target, Spectrum):
        value = jnp.where(negligible(jnp.abs(value), jnp.max(jnp.abs(value))), 0, value)
    value = jnp.where(has_bad_input(target), jnp.nan, value)
    variance *= shared.excess
    stderr = jnp.where(determined & _known(posterior, target, value, variance), root(variance), jnp.inf)
    tail = quantiles.sidak(1 - level, count) if simultaneous else 1 - level
    return Estimates(value, stderr, tail, shared.doubts)


def ambiguous(posterior: Posterior, target: Target, stderr: PerTarget) -> Bool[Array, " targets"] | None:
    """Which values lie far off in another mode of the posterior. None if there plainly is no other."""
    others = rivals(posterior, True)
    return None if others is None else _disputed(others, target, stderr**2, 2.0)


@compiled()
def moments(
    posterior: Posterior, shared: Uncertainty, target: Target
) -> tuple[PerTarget, Float[Array, "m m"]]:
    """A target's mean and its covariance, which is NaN for values that are not determined."""
    reading = _read(posterior, shared, target)
    (covariance,), (determined,) = shared.factorisation.covariances(
        lambda v: reading.linear(v)[None], workspace(target)
    )
    if reading.cells is not None:
        covariance += reading.cells.loadings(reading.value, reading.cells.apply)
    bias, spread = _second_order(shared, reading, workspace(target))
    determined = (determined | _flat(posterior, reading)) & _known(
        posterior, target, reading.value, shared.excess * (jnp.diagonal(covariance) + spread)
    )
    return reading.value + bias, jnp.where(
        determined[:, None] & determined, shared.excess * (covariance + jnp.diag(spread)), jnp.nan
    )


@compiled()
def draws(
    posterior: Posterior, shared: Uncertainty, target: Target, keys: Key
) -> Float[Array, "draws targets"]:
    """One for each key. A function of M is taken at a draw of M, so that it need not be smooth."""
    reading = _read(posterior, shared, target)

    def draw(key: Key) -> PerTarget:
        for_rows, for_cells = jax.random.split(key)
        error = root(shared.excess) * shared.factorisation.sample(for_rows)
        if reading.drawn is not None:
            return reading.drawn(error, for_cells)
        value = reading.value + (reading.curved or reading.linear)(error)
        if reading.cells is None:
            return value
        return value + root(shared.excess) * reading.cells.apply(
            jax.random.normal(for_cells, (reading.cells.size,), value.dtype)
        )

    return map_in_batches(draw, keys, shared.factorisation.work() + 4 * workspace(target))


@compiled()
def with_products(posterior: Posterior, entries: Predictor | Combination, debiased: Estimates) -> Estimates:
    """Debiased estimates of entries or contrasts, with the product of row and column errors in their own."""
    reading = readings.read(posterior.mean_field, jnp.zeros((), posterior.problem.dtype), entries)
    return debiased._replace(
        estimate=debiased.estimate + reading.value - entries(posterior.estimate.x).ravel(),
        stderr=root(debiased.stderr**2 + readings.cell_variances(reading)),
    )


def row_covariances(posterior: Posterior, rows: Positions) -> Covariances:
    """Of some rows of the factor, given how the rest are turned."""
    k = posterior.parameters.rank
    unknown = jnp.where(jnp.eye(k, dtype=bool), jnp.inf, jnp.nan)
    shared = uncertainty(posterior)
    return jnp.where(
        posterior.converged & jnp.isfinite(shared.excess),
        shared.excess * shared.cavity.rows.covariances[rows, :k, :k],
        unknown,
    )


def absorbed(posterior: Posterior) -> Bool[Array, " coefficients"]:
    """Which coefficients have their variance much inflated by the factors and effects."""
    posterior = posterior.padded()
    return inflated(posterior, uncertainty(posterior).factorisation, posterior.dispersion)


@compiled_quickly()
def collinear(posterior: Posterior) -> Bool[Array, " coefficients"]:
    """Which coefficients the data do not determine. Under the priors, only other coefficients can cause that."""
    columns = posterior.problem.predictor.regressors(posterior.problem.dtype)
    information = Spectral(columns * posterior.problem.observations.precisions() @ columns.T)
    return ~information.covariances(lambda v: v[:, None], 0)[1][:, 0]
