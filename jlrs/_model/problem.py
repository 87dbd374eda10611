"""The penalised sum of losses over measurements."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import ArrayLike

from jlrs._jax.derivatives import branch
from jlrs._jax.padding import capacity
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Factor, Flag, Flat, PerComponent, PerMeasurement, PerRow, RowMask, Scalar
from jlrs._linalg.arithmetic import eps, probe, ratio, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._measurements import Measurements
from jlrs._measurements.single_precision import SinglePrecision
from jlrs._model.information import Hessian, Information
from jlrs._model.likelihood import Likelihood
from jlrs._model.objective import ROUNDINGS, Norms, Point, QuotientObjective
from jlrs._model.observations import Observations
from jlrs._model.parameters import Invariances, Parameters
from jlrs._model.penalty import Penalty
from jlrs._model.predictor import Predictor
from jlrs.losses import Loss
from jlrs.manifold._structures import Structure

# With this many even measurements for each parameter, the information is within about a half of its
# expectation, so a few CG steps solve it and the landscape has no spurious minima.
_WELL_SAMPLED = 20
_FALLING = 0.6  # on an exponential tail, a Newton step leaves 1 / e of the slope
_LARGEST_JACOBIAN = 2**26  # numbers: half a gigabyte


class Problem(QuotientObjective):
    """`sum(likelihood.losses(predictor(x))) + penalty(x)`."""

    predictor: Predictor
    likelihood: Likelihood
    penalty: Penalty
    counts: PerRow | None = None  # measurements in each row of the embedding, once they have been counted
    single: SinglePrecision | None = None  # a cheaper X for inner iterations, while a solver runs

    @property
    def parameters(self) -> Parameters:
        return self.predictor.parameters

    @property
    def X(self) -> Measurements:
        return self.predictor.X

    @property
    def observations(self) -> Observations:
        return self.likelihood.observations

    @property
    def dtype(self) -> jnp.dtype:
        return self.observations.y.dtype

    @property
    def invariances(self) -> Invariances:
        return self.penalty.invariances(self.parameters, self.dtype)

    @property
    def well_sampled(self) -> bool:
        return not self.X.cellwise and self.oversampled

    @property
    def oversampled(self) -> bool:
        return capacity(len(self.X)) >= _WELL_SAMPLED * self.parameters.size

    @property
    def fits_in_full(self) -> bool:
        return self.X.cellwise or len(self.X) * self.parameters.size <= _LARGEST_JACOBIAN

    def with_loss(self, loss: Loss) -> "Problem":
        return replace(self, likelihood=replace(self.likelihood, loss=loss))

    def with_observations(self, observations: Observations) -> "Problem":
        return replace(self, likelihood=replace(self.likelihood, observations=observations))

    def with_structure(self, structure: Structure) -> "Problem":
        parameters = dataclasses.replace(self.parameters, structure=structure)
        return replace(self, predictor=replace(self.predictor, parameters=parameters))

    def padded(self) -> "Problem":
        """A concrete problem at its capacity. Users' own code is left alone: it may hold arrays of length n."""
        unfit = self.observations.count is not None or not self.likelihood.loss._built_in or sharded(self)
        if unfit or (predictor := self.predictor.padded()) is None:
            return self
        return replace(self, predictor=predictor, likelihood=self.likelihood.padded())

    def valid(self) -> Flag:
        """The checks that raise on concrete input, for input that was traced."""
        return self.likelihood.valid() & self.X.valid() & self.penalty.valid()

    def evaluate(self, x: Flat) -> Point:
        return self.point(x, self.predictor(x))

    def point(self, x: Flat, z: PerMeasurement) -> Point:
        """`evaluate`, where z is known."""
        losses, penalty = self.likelihood.losses(z), self.penalty.value(self.parameters, x)
        magnitude = jnp.sum(jnp.abs(losses) + jnp.abs(self.likelihood.slopes(z) * z)) + penalty
        return Point(x, jnp.sum(losses) + penalty, ROUNDINGS * eps(x) * magnitude, z)

    def gradient(self, point: Point) -> Flat:
        slopes = self.likelihood.slopes(point.z)
        return self.predictor.transpose(point.x, slopes) + self.penalty.gradient(self.parameters, point.x)

    def prior(self, x: Flat) -> Flat:
        """The penalty's curvature: the prior precision of each parameter."""
        return self.penalty.curvature(self.parameters, x)

    def empty_component_curvature(self, point: Point) -> Factor:
        """The curvature that the penalty and any constraint give each coordinate of an empty component."""
        parameters, structure = self.parameters, self.parameters.structure
        prior = parameters.theta(self.prior(point.x))
        if not structure.constrained:
            return prior
        gradient = parameters.theta(self.with_structure(structure.relaxed()).gradient(point))
        return prior + structure.multiplier(parameters.theta(point.x), gradient)

    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> Hessian:
        x, z, exact = point.x, point.z, self.likelihood.curvatures(point.z)
        w = exact + caution * (self.likelihood.safe_curvatures(z) - exact)
        information = Information(self.predictor, x, w, self.prior(x), self.single)
        return Hessian(information, self.likelihood.slopes(z), self.penalty.gradient(self.parameters, x))

    def norms(self, point: Point) -> Norms:
        z, w = point.z, self.likelihood.safe_curvatures(point.z)
        residual = self.likelihood.residual_norm(z)
        if self.predictor.offset is None and not self.parameters.has_linear_terms:
            return Norms(root(w @ z**2), residual, jnp.zeros_like(residual))
        # A large level, trend or effect must not hide M. It counts only as far as its rounding error does.
        terms, size = self.predictor.linear_terms(point.x)
        return Norms(root(w @ (z - terms) ** 2), residual, 4 * eps(z) * root(w @ (jnp.abs(z) + size) ** 2))

    def retract(self, x: Flat) -> Flat:
        balanced = self.parameters.structure.orthogonal and not self.parameters.effects
        return x if balanced else self.canonical(x)[0]

    def canonical(self, x: Flat) -> tuple[Flat, PerComponent]:
        """The parameters with the same z that are centred and balanced as far as the penalty allows,
        and the size of each component's part of M."""
        parameters, structure = self.parameters, self.parameters.structure
        x = parameters.centred(x, self.centring)
        if self.counts is not None:
            embedding, coefficients = parameters.split(x)
            x = parameters.join(embedding * (self.counts > 0)[:, None], coefficients)
        theta = structure.constrain(parameters.theta(x))
        if not self.penalty.isotropic or parameters.rank == 0:
            left, right = (root(jnp.sum(side**2, axis=0)) for side in structure.split(theta))
            return parameters.with_theta(x, theta), left * right
        theta, strengths = structure.canonical(theta)
        return parameters.with_theta(x, theta), strengths

    @property
    def measured(self) -> RowMask:
        """Which rows of the embedding have a measurement that counts."""
        return jnp.asarray(self.counts) > 0

    @property
    def anchors(self) -> RowMask | None:
        """The rows that have enough measurements to take part in fixing the gauge."""
        if self.counts is None:
            return None
        return self.counts >= jnp.where(
            self.invariances.factor, self.parameters.rank + self.parameters.has_effect, 1
        )

    @property
    def centring(self) -> RowMask | None:
        """The rows over which the factor and the effects are centred: none, if a penalty fixes their means."""
        anchors = self.anchors
        return None if anchors is None else anchors & self.invariances.effects & self.invariances.rotations

    def motion(self, before: Point, after: Point) -> PerMeasurement:
        """How far each z that is in use moved."""
        return jnp.abs(after.z - before.z) * self.observations.used()

    def settled(self, before: Point, after: Point, tol: Scalar) -> Flag:
        # The information metric hardly sees a small count beside a huge one, so look at each z too.
        likelihood, z = self.likelihood, after.z
        moved = jnp.where(likelihood.saturated(z), 0, self.motion(before, after))
        unit = ratio(likelihood.residual_norm(z), root(jnp.sum(likelihood.safe_curvatures(z))))
        return jnp.max(moved) <= jnp.sqrt(tol) * (jnp.max(jnp.abs(z) * self.observations.used()) + unit)

    def moved_far(self, before: Point, after: Point) -> Flag:
        old, new = (self.likelihood.safe_curvatures(point.z) for point in (before, after))
        return super().moved_far(before, after) | (jnp.max(jnp.abs(new - old) - old / 2) > 0)

    def escaped(self, before: Point, after: Point, tol: Scalar, overdue: Flag) -> Flag:
        likelihood, saturated = self.likelihood, self.likelihood.saturated(after.z)
        plain = (jnp.sum(saturated) == self.observations.size()) | (
            overdue & jnp.any(saturated) & self.invariances.factor
        )
        if likelihood.loss._built_in:
            return plain
        # A user's loss may lose its slope to rounding before the solver stops, so catch it while it still falls.
        falling = jnp.abs(likelihood.slopes(after.z)) < _FALLING * jnp.abs(likelihood.slopes(before.z))
        return plain | (
            jnp.any(saturated & falling) & self.settled(before, after, tol) & self.invariances.factor
        )

    def row_totals(self, w: PerMeasurement) -> PerRow:
        """The sum of w over the measurements that touch each row of the embedding; exact for entries."""
        return self.parameters.structure.join(*self.X._margins(w))

    def count_rows(self) -> PerRow:
        """How many measurements each row of the embedding has."""
        used, structure = self.observations.used(), self.parameters.structure
        if self.X.cellwise or self.X._cells():
            return self.row_totals(used) / structure.parts
        vectors = structure.split(probe((structure.height, 1), used.dtype))
        images = structure.join(*self.X.adjoint(used * probe(used.shape, used.dtype, 1))(*vectors))
        return (images[:, 0] != 0) * jnp.sum(used)

    def residual_df(self, x: Flat, z: PerMeasurement, rank: Count) -> Scalar:
        """Residual degrees of freedom: measurements less free parameters.

        Where a penalty lets the parameters outnumber the measurements, their effective number is used.
        """
        parameters, n = self.parameters, self.observations.size()
        counts = self.count_rows() if self.counts is None else self.counts
        free = jnp.sum(jnp.minimum(counts, rank + parameters.has_effect))
        free += parameters.size - parameters.embedding_size - parameters.gauge_size(rank)

        def effective(_: Scalar) -> Scalar:
            prior = self.prior(x)
            blocks = Information(self.predictor, x, self.likelihood.safe_curvatures(z), prior).metric().rows
            shrunk = parameters.split(prior)[0] * jnp.diagonal(sweep_inverse(blocks), axis1=1, axis2=2)
            return parameters.size - parameters.gauge_size(rank) - jnp.sum(shrunk)

        return n - branch(
            (free >= n) & ~jnp.asarray(self.invariances.factor), effective, free.astype(x.dtype)
        )
