"""Measurements given as explicit matrices."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._checks import finite
from jlrs._linalg import ratio
from jlrs._measurements.base import Measurements, Pair, Products, products, side_by_side
from jlrs._tracing import compiled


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

    def _along(self, vector: Array) -> Array:
        """The vector, batched if the table is: XLA would transpose a batch of tables to meet a shared one."""
        return vector + 0 * self.table[0, 0]

    def apply(self, L: Array, R: Array) -> Array:
        return jnp.einsum("q,nq->n", self._along(self.coordinates(L @ R.T)), self.table)

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return self.apply(side_by_side(Ls), side_by_side(Rs))

    def adjoint(self, w: Array) -> Products:
        return products(self.matrix(self._along(w) @ self.table))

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
        def product(dL: Array, dR: Array) -> Pair:
            change = self.coordinates(dL @ R.T + L @ dR.T)
            return products(self.matrix(self._there_and_back(w, change)))(L, R)

        return product

    def _there_and_back(self, w: Array, change: Array) -> Array:
        return (w * (self.table @ change)) @ self.table

    def rough(self) -> Measurements | None:
        worthwhile = self.table.dtype == jnp.float64 and self.table.size >= 2**16
        return _Single(self) if worthwhile else None


class _Single(_Explicit):
    """Measurements with a float32 copy for curvature products, which are bound by the bytes that they read."""

    exact: _Explicit
    single: Array
    unit: Array

    def __init__(self, exact: _Explicit) -> None:
        self.exact, self.unit = exact, jnp.max(jnp.abs(exact.table[:64]), initial=1e-10)
        self.single = (exact.table * (1 / self.unit)).astype(jnp.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return self.exact.shape

    def __len__(self) -> int:
        return len(self.exact)

    @property
    def table(self) -> Array:
        return self.exact.table

    def coordinates(self, M: Array) -> Array:
        return self.exact.coordinates(M)

    def matrix(self, row: Array) -> Array:
        return self.exact.matrix(row)

    def _there_and_back(self, w: Array, change: Array) -> Array:
        # Both vectors are scaled into float32's range, and so then is their product with a scaled table.
        heaviest, largest = jnp.max(jnp.abs(w)), jnp.max(jnp.abs(change))
        weights, change = ratio(w, heaviest).astype(jnp.float32), ratio(change, largest).astype(jnp.float32)
        return heaviest * self.unit * largest * self.unit * ((weights * (self.single @ change)) @ self.single)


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
