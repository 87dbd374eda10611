"""A small problem written out in full."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jlrs._api.inputs import read_problem
from jlrs._data.checks import finite
from jlrs._jax.tracing import cast_floats
from jlrs._jax.types import Factor, Numbers, Scalar
from jlrs._measurements import Measurements
from jlrs.losses import LossLike
from jlrs.manifold import horizontal_basis

_LARGEST = 40

HostFactor: TypeAlias = Float[np.ndarray, "d k"]


class Instance:
    """The truth, the explicit measurement matrices, and the loss's derivatives at the truth."""

    def __init__(self, theta: Numbers, X: Measurements, y: Numbers, loss: LossLike) -> None:
        self.theta = np.asarray(finite("theta", theta), float)
        problem = cast_floats(read_problem(X, y, self.theta.shape[-1], loss)[0], float)
        if self.theta.shape != (X.shape[0], problem.parameters.rank) or X.shape[0] > _LARGEST:
            raise ValueError(
                f"theta must have shape (d, k) with d = {X.shape[0]}, and d can be at most {_LARGEST}."
            )
        self.X = cast_floats(X, float)
        self.y = problem.observations.y
        self.loss = problem.likelihood.loss
        self.n = len(X)
        (self.d, self.k), self.sigma = self.theta.shape, np.linalg.svd(self.theta, compute_uv=False)
        units = jnp.eye(self.d)[:, :, None]
        self.A = np.asarray(jax.vmap(jax.vmap(self.X.apply, (None, 0), 1), (0, None), 1)(units, units))
        self.S = self.A + self.A.transpose(0, 2, 1)
        self.z = np.tensordot(self.A, self.theta @ self.theta.T)
        self.slopes = [self.derivative(self.z, order) for order in (1, 2, 3)]
        self.basis = np.asarray(horizontal_basis(self.theta))
        self.J = np.tensordot(self.S @ self.theta, self.basis, ((1, 2), (1, 2)))
        rows, columns = np.triu_indices(self.d)
        table = self.S[:, rows, columns] * np.where(rows == columns, 0.5, 0.5**0.5)
        # The extremes of mean(<X, M>^2) over symmetric M of unit norm.
        self.design_spectrum = np.maximum(np.linalg.eigvalsh(table.T @ table / self.n)[[0, -1]], 0)

    def derivative(self, z: Float[np.ndarray, "*batch n"], order: int) -> Float[np.ndarray, "*batch n"]:
        return np.asarray(self.loss.derivative(jnp.asarray(z), self.y, order))

    def mean_loss(self, theta: Factor) -> Scalar:
        return jnp.mean(self.loss(jnp.tensordot(self.A, theta @ theta.T), self.y))
