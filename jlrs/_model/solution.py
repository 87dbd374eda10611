"""A fitted problem: everything that inference needs, as one pytree."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._model.problem import Problem


class Estimate(eqx.Module):
    """The minimiser and what was learned on the way to it."""

    x: Array
    z: Array
    value: Array
    steps: Array
    status: Array
    effective_rank: Array
    separated: Array  # +1 or -1 for each row of the table whose effect is infinite, else 0
    freedom: Array  # residual degrees of freedom
    score_ratio: Array  # variance of the loss's slope over its curvature: 1 for a true likelihood


class Solution(eqx.Module):
    """A problem, with its ridge and loss as they were fitted, and its estimate."""

    problem: Problem
    estimate: Estimate

    @property
    def dispersion(self) -> Array:
        """The noise variance where the loss estimates one, else 1."""
        ratio = self.estimate.score_ratio
        return ratio if self.problem.loss.estimates_dispersion else jnp.ones_like(ratio)

    @property
    def measured(self) -> Array:
        """Which rows of the table have a measurement that counts."""
        return jnp.asarray(self.problem.counts) > 0

    def information_weights(self) -> Array:
        """Each measurement's expected curvature at the estimate."""
        return self.problem.weigh(self.problem.loss.information(self.estimate.z, self.problem.y))
