"""Measurements given as explicit matrices."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._checks import finite
from jlrs._measurements.base import Measurements, Pair, Products, products, side_by_side
from jlrs._tracing import compiled

_CACHE_BYTES = 2**22


class _Explicit(Measurements):
    """Measurements that are the rows of one table, applied to a vector of coordinates of M."""

    @property
    @abc.abstractmethod
    def table(self) -> Array:
        """One row for each measurement."""

    @abc.abstractmethod
    def coordinates(self, M: Array) -> Array:
        """The vector that the table multiplies."""

    @abc.abstractmethod
    def matrix(self, row: Array) -> Array:
        """The measurement matrix that a row of the table stands for."""

    def apply(self, L: Array, R: Array) -> Array:
        return jnp.einsum("q,nq->n", self.coordinates(L @ R.T), self.table)

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return self.apply(side_by_side(Ls), side_by_side(Rs))

    def adjoint(self, w: Array) -> Products:
        return products(self.matrix(w @ self.table))

    def squared(self, w: Array) -> Products:
        # A sample of the rows will do. The added mean keeps a cell that the sample misses from dropping out.
        squares = jnp.mean(self.table[:: -(-len(self) // 256)] ** 2, axis=0)
        return products(self.matrix(jnp.sum(w) * (squares + 0.01 * jnp.mean(squares))))

    def norms(self) -> Array:
        copies = self.coordinates(jnp.ones(self.shape, self.table.dtype))
        return jnp.sqrt(self.table**2 @ copies)

    def workspace(self) -> int:
        return len(self) + self.shape[0] * self.shape[1]

    def curvature(self, w: Array, L: Array, R: Array) -> Products:
        table, n = self.table, len(self)
        most = _CACHE_BYTES // (table.shape[1] * table.dtype.itemsize)
        block = next((size for size in range(min(most, n // 4), most // 4, -1) if n % size == 0), None)

        def product(dL: Array, dR: Array) -> Pair:
            change = self.coordinates(dL @ R.T + L @ dR.T)

            def through(rows: Array, weights: Array) -> Array:
                return (weights * (rows @ change)) @ rows

            def blocked() -> Array:  # both products use a block while it is in the cache
                blocks = (table.reshape(-1, block, len(change)), w.reshape(-1, block))
                return lax.scan(lambda total, b: (total + through(*b), None), jnp.zeros_like(change), blocks)[
                    0
                ]

            def whole() -> Array:
                return through(table, w)

            row = lax.platform_dependent(cpu=blocked, default=whole) if block else whole()
            return products(self.matrix(row))(L, R)

        return product


@functools.cache
def _triangle(d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat positions of the upper triangle and of its mirror image, and each cell's place among them."""
    rows, columns = np.triu_indices(d)
    place = np.zeros((d, d), np.int32)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return (rows * d + columns).astype(np.int32), (columns * d + rows).astype(np.int32), place


class Packed(_Explicit):
    """Symmetric measurement matrices, stored as their upper triangles: `upper` is (n, d(d+1)/2)."""

    upper: Array
    shape: tuple[int, int] = eqx.field(static=True)

    def __len__(self) -> int:
        return self.upper.shape[-2]

    @property
    def table(self) -> Array:
        return self.upper

    def coordinates(self, M: Array) -> Array:
        above, below, _ = _triangle(self.shape[0])
        return (M.ravel()[above] + M.ravel()[below]) * np.where(above == below, 0.5, 1).astype(M.dtype)

    def matrix(self, row: Array) -> Array:
        return row[_triangle(self.shape[0])[2]]


@compiled()
def _pack(A: Array) -> Array:
    above, below, _ = _triangle(A.shape[-1])
    flat = A.reshape(*A.shape[:-2], -1)
    return (flat[..., above] + flat[..., below]) / 2


class Dense(_Explicit):
    """Measurements `<A[i], M>`, for A of shape (n, d1, d2). The matrices need not be symmetric.

    Square matrices are also kept as packed symmetric parts, which is all that a symmetric fit reads.
    """

    A: Array
    _upper: Array | None

    def __init__(self, A: Any) -> None:
        A = finite("A", A)
        if A.ndim < 3 or 0 in A.shape:
            raise ValueError(f"A must have shape (n, d1, d2), not {A.shape}; for one matrix C pass C[None].")
        self.A = jnp.asarray(A)
        self._upper = _pack(self.A) if A.shape[-1] == A.shape[-2] else None

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of M."""
        return self.A.shape[-2], self.A.shape[-1]

    def __len__(self) -> int:
        return self.A.shape[-3]

    def kernel(self, symmetric: bool) -> Measurements:
        return Packed(self._upper, self.shape) if symmetric and self._upper is not None else self

    @property
    def table(self) -> Array:
        return self.A.reshape(len(self), -1)

    def coordinates(self, M: Array) -> Array:
        return M.ravel()

    def matrix(self, row: Array) -> Array:
        return row.reshape(self.shape)
