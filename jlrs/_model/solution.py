"""A fitted problem: everything that inference needs, as one pytree."""

import dataclasses
import functools
from typing import ClassVar, Self, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._jax.host import Module, xp
from jlrs._jax.memo import memoised
from jlrs._jax.padding import pad
from jlrs._jax.programs import always_compiled
from jlrs._jax.tracing import eager, on_device, replace
from jlrs._jax.types import Coefficients, Count, Flag, Flat, PerMeasurement, PerRow, Scalar
from jlrs._measurements import Entries, Measurements
from jlrs._model import statuses
from jlrs._model.objective import Norms
from jlrs._model.parameters import Parameters
from jlrs._model.penalty import Ridge
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs.losses import Loss


@always_compiled()
def expected_outcome(loss: Loss, z: PerMeasurement) -> PerMeasurement:
    return loss.mean(z)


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
    is_minimiser: ClassVar[bool] = True  # whether the estimate is one, and so has its derivatives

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
        return expected_outcome(self.loss, z) if response else z

    def z_for_checks(self) -> PerMeasurement:
        """The z at which the outcomes should look as the loss says."""
        return self.estimate.z

    def noise_at(self, X: Measurements) -> PerMeasurement:
        """Each measurement's noise variance over the dispersion."""
        return xp.ones(len(X), self.problem.dtype)

    def without_penalty(self) -> "Solution":
        """The same estimate, to be analysed by the likelihood alone."""
        return replace(self, problem=replace(self.problem, penalty=no_ridge(self.problem.dtype)))

    def moved(self, change: Coefficients) -> Self:
        """With this added to the coefficients. The fitted values stay."""
        x = self.estimate.x.at[self.parameters.embedding_size :].add(change)
        return replace(self, estimate=replace(self.estimate, x=x))

    def _swapped(self, values: Array, axis: int = 0) -> Array:
        """What the embedding's rows have, with the columns' first."""
        return jnp.roll(values, -self.parameters.structure.shape[0], axis)

    def transposed(self) -> Self:
        """A fit to entries of a rectangular matrix, with its rows and columns exchanged."""
        problem, own, X = self.problem, self.parameters, cast(Entries, self.problem.X)
        structure = dataclasses.replace(own.structure, shape=own.structure.shape[::-1])
        parameters = dataclasses.replace(
            own, structure=structure, row_effects=own.column_effects, column_effects=own.row_effects
        )
        predictor = replace(
            problem.predictor, X=Entries(X.cols, X.rows, structure.shape), parameters=parameters
        )
        embedding, coefficients = own.split(self.estimate.x)
        x, separated = (
            own.join(self._swapped(embedding), coefficients),
            self._swapped(self.estimate.separated),
        )
        return replace(
            self,
            problem=replace(problem, predictor=predictor, counts=self._swapped(jnp.asarray(problem.counts))),
            estimate=replace(self.estimate, x=x, separated=separated),
        )

    def padded(self) -> Self:
        """In an eager call, at its capacity, so that the programs that are asked about it serve many sizes."""
        if not eager(self) or (found := _padded(self)) is None:
            return self
        return replace(self, problem=found[0], estimate=replace(self.estimate, z=found[1]))


@functools.cache  # the same array each time, as below
def no_ridge(dtype: np.dtype) -> Ridge:
    return Ridge(on_device(0, dtype))


@memoised(most=8)  # the same arrays each time, so that what is derived from them is kept too
def _padded(solution: Solution) -> tuple[Problem, PerMeasurement] | None:
    problem = solution.problem.padded()
    return None if problem is solution.problem else (problem, pad(solution.estimate.z))
