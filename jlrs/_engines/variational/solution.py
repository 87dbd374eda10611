"""A fit with learned priors: a solution whose estimate is the mean of a distribution."""

from typing import ClassVar, cast

import jax.numpy as jnp

from jlrs._engines.variational.mean_field import MeanField
from jlrs._jax.tracing import replace
from jlrs._jax.types import Blocks, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import ratio, root
from jlrs._linalg.blocks import triangles
from jlrs._measurements import Entries
from jlrs._model.prior import NormalPenalty, for_each_row, for_each_side
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution

_DETECTED = 2  # standard errors, at which a variance stands clear of zero


def noise_edge(problem: Problem, precisions: PerMeasurement) -> Scalar:
    """The variance that a component adds to an entry when it is just too weak to be told from noise."""
    structure = problem.parameters.structure
    rows, columns = (jnp.sum(side, dtype=problem.dtype) for side in structure.split(problem.measured))
    return ratio(root(rows * columns), jnp.sum(precisions) * (1 + structure.symmetric))


class Variational(Solution):
    """The problem's penalty holds the priors. The estimate's value is the free energy."""

    covariances: Blocks
    is_minimiser: ClassVar[bool] = False

    @property
    def prior(self) -> NormalPenalty:
        return cast(NormalPenalty, self.problem.penalty)

    @property
    def mean_field(self) -> MeanField:
        return MeanField(self.estimate.x, triangles(self.covariances), self.parameters)

    def _expected(self) -> tuple[PerMeasurement, ...]:
        variance = self.mean_field.variance(cast(Entries, self.problem.X))
        return self.problem.likelihood.expected(self.estimate.z, variance)

    def slopes(self) -> PerMeasurement:
        return self._expected()[1]

    def information_weights(self) -> PerMeasurement:
        if self.parameters.width == 0:  # z is then certain, and a step's safe curvature would overstate it
            return super().information_weights()
        return jnp.maximum(self._expected()[2], 0)

    def with_variance_floor(self) -> "Variational":
        """With no effect's variance below the least that the data could tell from zero, for use in intervals.

        The learned one is often zero when the true one is merely small, and intervals would then have no width.
        """
        parameters, k, variances = self.parameters, self.parameters.rank, self.prior.variances
        if not parameters.effects:
            return self
        information = self.problem.row_totals(self.information_weights()) / self.dispersion
        squares = for_each_side(parameters, information**2)
        floor = _DETECTED * root(ratio(2.0, squares)) * (variances[:, k] > 0)
        wider = for_each_row(parameters, jnp.where(floor > variances[:, k], floor, 0))
        covariances = self.covariances.at[:, k, k].max(wider / (1 + wider * information))
        penalty = replace(self.prior, variances=variances.at[:, k].max(floor))
        return replace(self, problem=replace(self.problem, penalty=penalty), covariances=covariances)
