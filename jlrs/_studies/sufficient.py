"""Sufficient statistics, which take n out of a least-squares fit to a fixed design."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.tracing import on_device, replace
from jlrs._measurements import Dense, Measurements, Packed
from jlrs._model.observations import Observations
from jlrs._model.problem import Problem
from jlrs._studies.designs import Fixed
from jlrs._studies.population import Population
from jlrs.losses._gaussian import Gaussian, GaussianWithNoise

_WORTHWHILE = 2  # measurements for each coordinate of M
_MOST_COORDINATES = 1000  # beyond, the rotation costs as much as hundreds of fits


class Rotation(eqx.Module):
    """A rotation of the outcomes after which only q of them depend on M, which has q coordinates.

    The rest are noise, and their norm is one last outcome. So every sum of squares is what it was.
    """

    basis: Float[Array, "n q"]  # orthonormal, and spans the design
    X: Measurements  # the design in that basis, and a measurement of nothing

    @classmethod
    def of(cls, population: Population) -> "Rotation | None":
        """None unless a fit's losses are squares of what explicit matrices measure, and there are many."""
        X = population.design.X if isinstance(population.design, Fixed) else None
        squares = type(population.loss) in (Gaussian, GaussianWithNoise)
        if (
            not (isinstance(X, Dense | Packed) and X._portable and squares)
            or population.parameters.has_linear_terms
        ):
            return None
        design = np.asarray(X.columns).T if isinstance(X, Packed) else np.asarray(X.A).reshape(len(X), -1)
        if len(design) < _WORTHWHILE * design.shape[1] or design.shape[1] > _MOST_COORDINATES:
            return None
        # The polar factor leaves each new measurement as like the others as the old ones were.
        U, _, Vt = np.linalg.svd(design.astype(float), full_matrices=False)
        basis = U @ Vt
        lines = np.pad(basis.T @ design, ((0, 1), (0, 0))).astype(design.dtype)
        rotated = (
            Packed(on_device(lines.T), X.shape)
            if isinstance(X, Packed)
            else Dense(lines.reshape(-1, *X.shape))
        )
        return cls(on_device(basis, design.dtype), rotated)

    def __call__(self, problem: Problem) -> Problem:
        y = problem.observations.y
        inside = y @ self.basis
        outcomes = jnp.append(inside, jnp.linalg.norm(y - self.basis @ inside))
        problem = problem.with_observations(Observations(outcomes, summarised=len(y) - len(outcomes)))
        return replace(problem, predictor=replace(problem.predictor, X=self.X))
