"""A fitted problem: everything that inference needs, as one pytree."""

import equinox as eqx
import jax.numpy as jnp

from jlrs import _status
from jlrs._memo import memoised
from jlrs._model.parameters import Parameters
from jlrs._model.problem import Problem
from jlrs._padding import pad
from jlrs._tracing import eager, replace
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

    def padded(self) -> "Solution":
        """In an eager call, at its capacity, so that the programs that are asked about it serve many sizes."""
        if not eager(self) or (found := _padded(self)) is None:
            return self
        return Solution(found[0], replace(self.estimate, z=found[1]))


@memoised(most=8)  # the same arrays each time, so that what is derived from them is kept too
def _padded(solution: Solution) -> tuple[Problem, PerMeasurement] | None:
    problem = solution.problem.padded()
    return None if problem is solution.problem else (problem, pad(solution.estimate.z))
