"""Measurements given as explicit matrices."""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jlrs._checks import finite
from jlrs._linalg import from_triangles
from jlrs._measurements.base import Measurements, Pair, Products, products, side_by_side, to_single, unit_of
from jlrs._tracing import compiled

_RUNS, _RUN = 8, 16  # a sample of the measurements is this many runs of this many
_BLOCK = 128
_BEYOND_CACHE = 2**21


def _combine(weights: Array, table: Array) -> Array:
    """`weights @ table`.

    A CPU's threads would each take some columns, and read memory in strides. Blocks of whole lines
    are read a third sooner. Batches and derivatives keep the plain product.
    """
    lines = max(size for size in range(1, _BLOCK + 1) if len(table) % size == 0)
    if table.size < _BEYOND_CACHE or lines < _BLOCK // 4 or jax.default_backend() != "cpu":
        return weights @ table

    @jax.custom_batching.custom_vmap
    def blocked(weights: Array, table: Array) -> Array:
        blocks = table.reshape(-1, lines, table.shape[1])
        return jnp.einsum("bl,blc->bc", weights.reshape(-1, lines), blocks).sum(0)

    blocked.def_vmap(
        lambda size, batched, *pair: (jax.vmap(jnp.matmul, [0 if b else None for b in batched])(*pair), True)
    )
    product = jax.custom_jvp(lambda weights, table: blocked(weights, table))

    def tangent(pair: Pair, changes: tuple[Any, Any]) -> Pair:
        terms = [(changes[0], pair[1]), (pair[0], changes[1])]
        moving = [a @ b for a, b in terms if SymbolicZero not in (type(a), type(b))]
        return product(*pair), sum(moving[1:], moving[0])

    product.defjvp(tangent, symbolic_zeros=True)
    return product(weights, table)


class _Explicit(Measurements):
    """Measurements that are the lines of one table, applied to a vector of coordinates of M."""

    axes: ClassVar[str]  # of the table: n runs over the measurements and q over the coordinates

    @property
    @abc.abstractmethod
    def table(self) -> Array:
        """The measurements' coordinates."""

    @abc.abstractmethod
    def coordinates(self, M: Array) -> Array:
        """The vector that the table multiplies."""

    @abc.abstractmethod
    def matrix(self, line: Array) -> Array:
        """The measurement matrix that a line of the table stands for."""

    def _along(self, vector: Array) -> Array:
        """The vector, batched if the table is: XLA would transpose a batch of tables to meet a shared one."""
        return vector + 0 * self.table[0, 0]

    def _product(self, vector: Array, axis: str) -> Array:
        """The table contracted with a vector along the named axis."""
        vector, table = self._along(vector), self.table
        return _combine(vector, table) if self.axes[0] == axis else jnp.inner(vector, table)

    def apply(self, L: Array, R: Array) -> Array:
        return self._product(self.coordinates(L @ R.T), "q")

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return self.apply(side_by_side(Ls), side_by_side(Rs))

    def adjoint(self, w: Array) -> Products:
        return products(self.matrix(self._product(w, "n")))

    def _copies(self) -> Array:
        """How many cells of M each coordinate stands for."""
        return self.coordinates(jnp.ones(self.shape, self.table.dtype))

    def _sample(self) -> Array:
        """Evenly spread runs of the measurements. A run is read far sooner than as many single ones."""
        if len(self) <= _RUNS * _RUN:
            return self.table
        axis, starts = self.axes.index("n"), np.linspace(0, len(self) - _RUN, _RUNS, dtype=int)
        return jnp.concatenate([jax.lax.slice_in_dim(self.table, i, i + _RUN, 1, axis) for i in starts], axis)

    def squared(self, w: Array) -> Products:
        # The added mean keeps a cell that the sample misses from dropping out.
        squares = jnp.mean(self._sample() ** 2, axis=self.axes.index("n")) * self._copies()
        return products(self.matrix(jnp.sum(w) * (squares + 0.01 * jnp.mean(squares))))

    def norms(self) -> Array:
        return jnp.sqrt(jnp.einsum(f"q,{self.axes}->n", self._copies(), self.table**2))

    def workspace(self) -> int:
        return len(self) + self.shape[0] * self.shape[1]

    def single(self) -> tuple[Measurements, Array] | None:
        if self.table.size < 2**16:
            return None
        unit = unit_of(self._sample())
        return jax.tree.map(lambda a: to_single(a, unit), self), unit


@functools.cache
def _triangle(d: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions of the upper triangle and of its mirror image."""
    rows, columns = np.triu_indices(d)
    return (rows * d + columns).astype(np.int32), (columns * d + rows).astype(np.int32)


class Packed(_Explicit):
    """Symmetric measurement matrices, stored as their upper triangles: `columns` is (d(d+1)/2, n).

    Products run along the last axis, and for small d that is twice as fast when the axis is n.
    """

    columns: Array
    shape: tuple[int, int] = eqx.field(static=True)
    axes = "qn"

    def __len__(self) -> int:
        return self.columns.shape[-1]

    @property
    def table(self) -> Array:
        return self.columns

    @property
    def upper(self) -> Array:
        """One triangle a row, as files hold them."""
        return self.columns.T

    def coordinates(self, M: Array) -> Array:
        above, below = _triangle(self.shape[0])
        return (M.ravel()[above] + M.ravel()[below]) * np.where(above == below, 0.5, 1).astype(M.dtype)

    def matrix(self, line: Array) -> Array:
        return from_triangles(line, self.shape[0])


@compiled()
def _pack(A: Array) -> Array:
    above, below = _triangle(A.shape[-1])
    flat = A.reshape(*A.shape[:-2], -1)
    return (flat[..., above] + flat[..., below]).mT / 2


class Dense(_Explicit):
    """Measurements `<A[i], M>`, for A of shape (n, d1, d2). The matrices need not be symmetric.

    Square matrices are also kept as packed symmetric parts, which is all that a symmetric fit reads.
    """

    A: Array
    _columns: Array | None
    axes = "nq"

    def __init__(self, A: Any) -> None:
        A = finite("A", A)
        if A.ndim < 3 or 0 in A.shape:
            raise ValueError(f"A must have shape (n, d1, d2), not {A.shape}; for one matrix C pass C[None].")
        self.A = jnp.asarray(A)
        self._columns = _pack(self.A) if A.shape[-1] == A.shape[-2] else None

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of M."""
        return self.A.shape[-2], self.A.shape[-1]

    def __len__(self) -> int:
        return self.A.shape[-3]

    def kernel(self, symmetric: bool) -> Measurements:
        return Packed(self._columns, self.shape) if symmetric and self._columns is not None else self

    @property
    def table(self) -> Array:
        return self.A.reshape(len(self), -1)

    def coordinates(self, M: Array) -> Array:
        return M.ravel()

    def matrix(self, line: Array) -> Array:
        return line.reshape(self.shape)
