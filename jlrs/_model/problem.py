"""The penalised sum of losses over measurements."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jlrs._jax.derivatives import branch
from jlrs._jax.host import xp
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Factor, Flag, Flat, PerComponent, PerMeasurement, PerRow, RowMask, Scalar
from jlrs._linalg.arithmetic import eps, probe, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._measurements import Measurements
from jlrs._measurements.base import LARGEST_COPY
from jlrs._measurements.single_precision import SinglePrecision
from jlrs._model.information import Hessian, Information
from jlrs._model.likelihood import Likelihood
from jlrs._model.objective import ROUNDINGS, Point, QuotientObjective
from jlrs._model.observations import Observations
from jlrs._model.parameters import Invariances, Parameters
from jlrs._model.penalty import Penalty, Ridge
from jlrs._model.predictor import Predictor
from jlrs.losses import Loss
from jlrs.manifold._structures import Structure

# With this many even measurements for each parameter, the information is within about a half of its
# expectation, so a few CG steps solve it and the landscape has no spurious minima.
_WELL_SAMPLED = 20
_LARGEST_JACOBIAN = 2**26  # numbers: half a gigabyte


class Problem(QuotientObjective):
    """`sum(likelihood.losses(predictor(x))) + penalty(x)`."""

    predictor: Predictor
    likelihood: Likelihood
    penalty: Penalty
    counts: PerRow | None = None  # measurements in each row of the embedding, once they have been counted
    single: SinglePrecision | None = None  # a cheaper X for inner iterations, while a solver runs
    repeated: bool = eqx.field(static=True, default=False)  # whether it is one of many fits of its shapes
    unique: bool = eqx.field(static=True, default=False)  # whether its design is known to leave no second fit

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
        return self.observations.nominal >= _WELL_SAMPLED * self.parameters.size

    @property
    def fits_in_full(self) -> bool:
        return self.X.cellwise or len(self.X) * self.parameters.size <= _LARGEST_JACOBIAN

    @property
    def _portable(self) -> bool:
        """Whether the host can run it, and should.

        A short pass costs it more in Python than in arithmetic. A long one is as quick as a program's if it is a
        matrix product, and half as quick over entries. Compiling pays for long passes over entries, or many short.
        """
        suits = not self.X.cellwise if self.numbers > LARGEST_COPY else not self.repeated
        return suits and self.predictor._portable and type(self.penalty) is Ridge

    @property
    def numbers(self) -> int:
        """How many a pass over the data works through."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.X)) + len(self.X) * self.parameters.width

    def with_single(self) -> "Problem":
        return replace(self, single=self.single or SinglePrecision.of(self.X, self.dtype))

    def with_loss(self, loss: Loss) -> "Problem":
        return replace(self, likelihood=replace(self.likelihood, loss=loss))

    def with_observations(self, observations: Observations) -> "Problem":
        return replace(self, likelihood=replace(self.likelihood, observations=observations))

    def with_structure(self, structure: Structure) -> "Problem":
        parameters = dataclasses.replace(self.parameters, structure=structure)
        return replace(self, predictor=replace(self.predictor, parameters=parameters))

    def padded(self) -> "Problem":
        """A concrete problem at its capacity. Users' own code is left alone: it may hold arrays of length n."""
        unfit = self.observations.is_padded or not self.likelihood.loss._built_in or sharded(self)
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
        linear = self.predictor.offset is not None or self.parameters.has_linear_terms
        total, magnitude, norms = self.likelihood.totals(
            z, self.predictor.linear_terms(x) if linear else None
        )
        penalty = self.penalty.value(self.parameters, x)
        return Point(x, total + penalty, ROUNDINGS * eps(x) * (magnitude + penalty), z, norms)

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
        x, (slopes, w) = point.x, self.likelihood.expansion(point.z, caution)
        information = Information(self.predictor, x, w, self.prior(x), self.single)
        return Hessian(information, slopes, self.penalty.gradient(self.parameters, x))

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
            left, right = (root(xp.sum(side**2, axis=0)) for side in structure.split(theta))
            return parameters.with_theta(x, theta), left * right
        theta, strengths = structure.canonical(theta)
        return parameters.with_theta(x, theta), strengths

    @property
    def measured(self) -> RowMask:
        """Which rows of the embedding have a measurement that counts."""
        return xp.asarray(self.counts) > 0

    @property
    def anchors(self) -> RowMask | None:
        """The rows that have enough measurements to take part in fixing the gauge."""
        if self.counts is None:
            return None
        return self.counts >= xp.where(
            self.invariances.factor, self.parameters.rank + self.parameters.has_effect, 1
        )

    @property
    def centring(self) -> RowMask | None:
        """The rows over which the factor and the effects are centred: none, if a penalty fixes their means."""
        anchors = self.anchors
        return None if anchors is None else anchors & self.invariances.effects & self.invariances.rotations

    def settled(self, before: Point, after: Point, tol: Scalar) -> Flag:
        return self.likelihood.settled(before.z, after.z, after.norms.residual, tol)

    def moved_far(self, before: Point, after: Point) -> Flag:
        return super().moved_far(before, after) | self.likelihood.curves_otherwise(before.z, after.z)

    def escaped(self, before: Point, after: Point, tol: Scalar, overdue: Flag) -> Flag:
        saturated, falling = self.likelihood.saturation(before.z, after.z)
        plain = (saturated == self.observations.size()) | (
            overdue & (saturated > 0) & self.invariances.factor
        )
        if self.likelihood.loss._built_in:
            return plain
        # A user's loss may lose its slope to rounding before the solver stops, so catch it while it still falls.
        return plain | (falling & self.settled(before, after, tol) & self.invariances.factor)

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
        return (images[:, 0] != 0) * xp.sum(used)

    def residual_df(self, x: Flat, z: PerMeasurement, rank: Count) -> Scalar:
        """Residual degrees of freedom: measurements less free parameters.

        Where a penalty lets the parameters outnumber the measurements, their effective number is used.
        """
        parameters, n = self.parameters, self.observations.size()
        counts = self.count_rows() if self.counts is None else self.counts
        free = xp.sum(xp.minimum(counts, rank + parameters.has_effect))
        free = free + (parameters.size - parameters.embedding_size - parameters.gauge_size(rank))

        def effective(_: Scalar) -> Scalar:
            prior = self.prior(x)
            blocks = Information(self.predictor, x, self.likelihood.safe_curvatures(z), prior).metric().rows
            shrunk = parameters.split(prior)[0] * xp.diagonal(sweep_inverse(blocks), axis1=1, axis2=2)
            return xp.asarray(parameters.size - parameters.gauge_size(rank), x.dtype) - xp.sum(shrunk)

        return n - branch((free >= n) & ~xp.asarray(self.invariances.factor), effective, free.astype(x.dtype))
