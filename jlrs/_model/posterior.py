"""A fit with learned priors: a solution whose estimate is the mean of a distribution."""

from typing import cast

import jax.numpy as jnp

from jlrs._linalg import ratio, root
from jlrs._measurements import Entries
from jlrs._model.mean_field import MeanField
from jlrs._model.predictor import Predictor
from jlrs._model.prior import NormalPenalty
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs._types import Blocks, PerMeasurement, Scalar


def noise_edge(problem: Problem, precisions: PerMeasurement) -> Scalar:
    """The variance that a column of the factor adds to an entry when it is just too weak to be told from noise."""
    structure = problem.parameters.structure
    rows, columns = (jnp.sum(side, dtype=problem.dtype) for side in structure.split(problem.measured))
    return ratio(root(rows * columns), jnp.sum(precisions) * (1 + structure.symmetric))


class Posterior(Solution):
    """The problem's penalty holds the priors. The estimate's value is the free energy."""

    covariances: Blocks

    @property
    def prior(self) -> NormalPenalty:
        return cast(NormalPenalty, self.problem.penalty)

    @property
    def mean_field(self) -> MeanField:
        return MeanField(self.estimate.x, self.covariances, self.parameters)

    def _expected(self) -> tuple[PerMeasurement, ...]:
        variance = self.mean_field.variance(cast(Entries, self.problem.X))
        return self.problem.likelihood.expected(self.estimate.z, variance)

    def slopes(self) -> PerMeasurement:
        return self._expected()[1]

    def information_weights(self) -> PerMeasurement:
        return jnp.maximum(self._expected()[2], 0)

    def predictions(self, predictor: Predictor, response: bool) -> PerMeasurement:
        z = self.mean_field.mean(predictor)
        if not response:
            return z
        return self.loss._expected_mean(z, self.mean_field.variance(cast(Entries, predictor.X)))
