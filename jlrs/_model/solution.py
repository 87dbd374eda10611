"""A fitted problem: everything that inference needs, as one pytree."""

import functools
from typing import Self

import numpy as np

from jlrs._jax.host import Module
from jlrs._jax.memo import memoised
from jlrs._jax.padding import pad
from jlrs._jax.tracing import eager, on_device, replace
from jlrs._jax.types import Count, Flag, Flat, PerMeasurement, PerRow, Scalar
from jlrs._model import statuses
from jlrs._model.objective import Norms
from jlrs._model.parameters import Parameters
from jlrs._model.penalty import Ridge
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs.losses import Loss


class Estimate(Module):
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


class Solution(Module):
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
    def _portable(self) -> bool:
        return self.problem._portable

    @property
    def converged(self) -> Flag:
        return self.estimate.status == statuses.CONVERGED

    @property
    def dispersion(self) -> Scalar:
        return self.problem.likelihood.dispersion(self.estimate.score_ratio)

    @property
    def uncentred(self) -> Flat:
        """The estimate, with the intercept and effects that go with the caller's own covariates."""
        return self.parameters.uncentred(self.estimate.x, self.problem.predictor.origin)

    def norms(self) -> Norms:
        return self.problem.point(self.estimate.x, self.estimate.z).norms

    def slopes(self) -> PerMeasurement:
        """Each measurement's slope at the estimate."""
        return self.problem.likelihood.slopes(self.estimate.z)

    def information_weights(self) -> PerMeasurement:
        """Each measurement's expected curvature at the estimate."""
        return self.problem.likelihood.information(self.estimate.z)

    def predictions(self, predictor: Predictor, response: bool) -> PerMeasurement:
        """z for some measurements, or their expected outcomes."""
        z = predictor(self.estimate.x)
        return self.loss.mean(z) if response else z

    def without_penalty(self) -> Self:
        """The same estimate, to be analysed by the likelihood alone."""
        return replace(self, problem=replace(self.problem, penalty=_no_ridge(self.problem.dtype)))

    def padded(self) -> Self:
        """In an eager call, at its capacity, so that the programs that are asked about it serve many sizes."""
        if not eager(self) or (found := _padded(self)) is None:
            return self
        return replace(self, problem=found[0], estimate=replace(self.estimate, z=found[1]))


@functools.cache  # the same array each time, as below
def _no_ridge(dtype: np.dtype) -> Ridge:
    return Ridge(on_device(0, dtype))


@memoised(most=8)  # the same arrays each time, so that what is derived from them is kept too
def _padded(solution: Solution) -> tuple[Problem, PerMeasurement] | None:
    problem = solution.problem.padded()
    return None if problem is solution.problem else (problem, pad(solution.estimate.z))
