"""A fitted problem: everything that inference needs, as one pytree."""

import equinox as eqx
import jax.numpy as jnp

from jlrs import _status
from jlrs._model.parameters import Parameters
from jlrs._model.problem import Problem
from jlrs._padding import trim
from jlrs._tracing import replace
from jlrs._types import Count, Flag, Flat, PerMeasurement, PerRow, RowMask, Scalar
from jlrs.losses import Loss


class Estimate(eqx.Module):
    """The minimiser and what was learned on the way to it."""

    x: Flat
    z: PerMeasurement
    value: Scalar
    steps: Count
    status: Count
    effective_rank: Count
    separated: PerRow  # +1 or -1 for each row of the embedding whose effect is infinite, else 0
    df: Scalar  # residual degrees of freedom
    score_ratio: Scalar  # as in `Likelihood`


class Solution(eqx.Module):
    """A problem, with its penalty and loss as they were fitted, and its estimate."""

    problem: Problem
    estimate: Estimate

    @property
    def parameters(self) -> Parameters:
        return self.problem.parameters

    @property
    def loss(self) -> Loss:
        return self.problem.likelihood.loss

    @property
    def converged(self) -> Flag:
        return self.estimate.status == _status.CONVERGED

    @property
    def dispersion(self) -> Scalar:
        return self.problem.likelihood.dispersion(self.estimate.score_ratio)

    @property
    def measured(self) -> RowMask:
        """Which rows of the embedding have a measurement that counts."""
        return jnp.asarray(self.problem.counts) > 0

    def information_weights(self) -> PerMeasurement:
        """Each measurement's expected curvature at the estimate."""
        return self.problem.likelihood.information(self.estimate.z)

    def trimmed(self, count: int) -> "Solution":
        """Without the padding that follows the first `count` measurements."""
        return Solution(self.problem.trimmed(count), replace(self.estimate, z=trim(self.estimate.z, count)))
