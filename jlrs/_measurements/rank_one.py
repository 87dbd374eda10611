"""Rank-one measurements."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jlrs._checks import finite
from jlrs._linalg import row_dot
from jlrs._measurements.base import Measurements, Pair, Products


class RankOne(Measurements):
    """Measurements `a[i] @ M @ b[i]`, for a of shape (n, d1) and b of shape (n, d2). By default b is a.

    Phase retrieval and covariance sketching are of this kind.
    """

    a: Array
    b: Array | None

    def __init__(self, a: Any, b: Any = None) -> None:
        self.a = jnp.asarray(finite("a", a))
        self.b = None if b is None else jnp.asarray(finite("b", b))
        for name, vectors in (("a", self.a), ("b", self._right)):
            if vectors.ndim < 2 or 0 in vectors.shape:
                raise ValueError(f"{name} must have shape (n, d), one vector a row, not {vectors.shape}.")
        if self.a.shape[:-1] != self._right.shape[:-1]:
            raise ValueError(f"a and b need the same number of rows: {self.a.shape} and {self._right.shape}.")

    @property
    def _right(self) -> Array:
        return self.a if self.b is None else self.b

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of M."""
        return self.a.shape[-1], self._right.shape[-1]

    def __len__(self) -> int:
        return self.a.shape[-2]

    def apply(self, L: Array, R: Array) -> Array:
        return row_dot(self.a @ L, self._right @ R)

    def adjoint(self, w: Array) -> Products:
        return lambda L, R: self._spread(w, self.a @ L, self._right @ R)

    def curvature(self, w: Array, L: Array, R: Array) -> Products:
        left, right = self.a @ L, self._right @ R

        def product(dL: Array, dR: Array) -> Pair:
            return self._spread(
                w * (row_dot(self.a @ dL, right) + row_dot(left, self._right @ dR)), left, right
            )

        return product

    def _spread(self, w: Array, left: Array, right: Array) -> Pair:
        return ((w * right.T) @ self.a).T, ((w * left.T) @ self._right).T

    def squared(self, w: Array) -> Products:
        # As if the squares of a and of b were uncorrelated.
        left, right = w @ self.a**2, jnp.mean(self._right**2, axis=0)
        return lambda L, R: (jnp.outer(left, right @ R), jnp.outer(right, left @ L))

    def norms(self) -> Array:
        return jnp.linalg.norm(self.a, axis=1) * jnp.linalg.norm(self._right, axis=1)

    def workspace(self) -> int:
        return 8 * len(self)
