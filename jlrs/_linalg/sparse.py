"""Entries sorted by row and by column, so that every sum over them is a sparse-by-dense product."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Float, Int

from jlrs._jax.arrays import take
from jlrs._jax.derivatives import constant, with_derivatives_of
from jlrs._jax.fusion import large_on_a_cpu, unfused
from jlrs._jax.host import Module, on_host, xp
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import capacity
from jlrs._jax.programs import fused, traced_once
from jlrs._jax.tracing import concrete, platform
from jlrs._jax.types import AnyArray, Count, Flag, Left, Pair, PerMeasurement, Positions, Products, Right

_LANES = 8  # float32 columns that a CPU reads and adds as one vector
MOST_READS = 20  # for each entry in one kernel, which takes longer to compile with each


@traced_once
def cell_products(L: Left, R: Right, rows: Array, cols: Array) -> Array:
    """`(L @ R.T)[rows, cols]`. Column by column, each gather has one use, so all fuse into one loop."""
    if on_host():
        return xp.einsum("nk...,nk...->n...", L.take(rows, 0), R.take(cols, 0))
    return sum((take(L, (rows, j)) * take(R, (cols, j)) for j in range(L.shape[1])), xp.zeros((), L.dtype))


@traced_once
def wide_cell_products(L: Left, R: Right, rows: Array, cols: Array) -> Array:
    """`cell_products` for many columns, which are read a vector at a time."""
    lanes = _LANES * -(-L.shape[1] // (_LANES * MOST_READS))
    L, R = (
        xp.pad(side, ((0, 0), (0, -side.shape[1] % lanes))).reshape(len(side), -1, lanes) for side in (L, R)
    )
    return unfused(cell_products, L, R, rows, cols).sum(1)


class SortedRows(Module):
    """The compressed rows of a sparse matrix. Its arrays are at their capacity, and no row owns the padding."""

    starts: Int[Array, " height+1"]
    rows: Positions
    columns: Positions
    source: Positions  # where each value comes from

    @classmethod
    def of(cls, library: ModuleType, rows: AnyArray, columns: AnyArray, height: int) -> "SortedRows":
        """With each value's source its measurement. `library` is NumPy or `jax.numpy`."""
        order = library.argsort(rows, stable=True).astype(np.int32)
        starts = library.searchsorted(rows[order], library.arange(height + 1, dtype=np.int32)).astype(
            np.int32
        )
        source = library.pad(order, (0, capacity(len(rows)) - len(rows)), "edge")
        return cls(starts, rows[source], columns[source], source)

    @traced_once
    def times(self, values: PerMeasurement, B: Float[Array, "columns k"]) -> Float[Array, "height k"]:
        """The matrix with these values, times B."""
        values = values.astype(B.dtype)
        if on_host():
            return (
                scipy.sparse.csr_array((values, self.columns, self.starts), (len(self.starts) - 1, len(B)))
                @ B
            )
        if platform() != "cpu" or B.size == 0:
            return _summed(self, values, B)
        return with_derivatives_of(_summed, _native(*constant((self, values, B))), self, values, B)


def _summed(matrix: SortedRows, values: PerMeasurement, B: Array) -> Array:
    """In plain JAX, which has every derivative. Sorted sums do not contend on a GPU."""
    height, real = len(matrix.starts) - 1, xp.arange(len(values)) < matrix.starts[-1]
    terms, rows = values[:, None] * take(B, matrix.columns), xp.where(real, matrix.rows, height)
    return jax.ops.segment_sum(terms, rows, height, indices_are_sorted=True)


@jax.custom_batching.custom_vmap
def _native(matrix: SortedRows, values: PerMeasurement, B: Array) -> Array:
    """On a CPU this is a library's routine, so there is nothing to compile."""
    from jax.experimental.sparse import BCSR

    sparse = BCSR((values, matrix.columns, matrix.starts), shape=(len(matrix.starts) - 1, len(B)))
    k, lanes = B.shape[1], _LANES * 4 // B.dtype.itemsize  # a part of a vector takes five times as long
    return (sparse @ xp.pad(B, ((0, 0), (0, -k % lanes))))[:, :k]


@_native.def_vmap
def _(size: int, batched: list[Any], matrix: SortedRows, values: Array, B: Array) -> tuple[Array, bool]:
    """The routine takes one matrix. A batch that shares it is more columns, and any other goes in turn."""
    if not any(jax.tree.leaves(batched[:2])):
        product = _native(matrix, values, B.swapaxes(0, 1).reshape(B.shape[1], -1))
        return product.reshape(len(product), size, -1).swapaxes(0, 1), True

    def member(i: Count) -> Array:
        return _native(*jax.tree.map(lambda a, has: a[i] if has else a, [matrix, values, B], batched))

    return lax.map(member, xp.arange(size)), True


class Pattern(Module):
    """Entries sorted both ways. The columns' values come from the rows', so that a product that is computed
    row by row never goes back to the order of the measurements."""

    by_row: SortedRows
    by_column: SortedRows
    ordered: Flag  # whether the entries come row by row

    def __init__(self, rows: AnyArray, cols: AnyArray, shape: tuple[int, int]) -> None:
        what = f"An index of a {shape[0]:,} x {shape[1]:,} matrix"  # with the factor, some six numbers a row
        require_memory(
            what,
            48 * sum(shape),
            "number the rows and columns from 0, as jlrs.from_frame does",
            host=concrete(rows, cols),
        )
        library: ModuleType = np if concrete(rows, cols) else jnp
        by_row = SortedRows.of(library, library.asarray(rows), library.asarray(cols), shape[0])
        by_column = SortedRows.of(library, by_row.columns[: len(rows)], by_row.rows[: len(rows)], shape[1])
        fields = by_row, by_column, library.all(library.diff(library.asarray(rows)) >= 0)
        self.by_row, self.by_column, self.ordered = fields if on_host() else jax.device_put(fields)

    @property
    def room(self) -> int:
        """The entries' capacity."""
        return self.by_row.source.shape[-1]

    def indexes(self, rows: Positions, cols: Positions) -> Flag:
        """Whether this is the pattern of those entries."""
        own, at = self.by_row, xp.minimum(self.by_row.source, len(rows) - 1)
        same = (take(rows, at) == own.rows) & (take(cols, at) == own.columns)
        return (own.starts[-1] == len(rows)) & xp.all(same)

    @fused
    def _in_order(self, w: PerMeasurement) -> tuple[PerMeasurement, PerMeasurement]:
        """Row by row, and column by column."""
        values = unfused(take, w, self.by_row.source)
        return values, take(values, self.by_column.source)

    @fused
    def _products(self, values: PerMeasurement, transposed: PerMeasurement, L: Left, R: Right) -> Pair:
        return self.by_row.times(values, R), self.by_column.times(transposed, L)

    @fused
    @traced_once
    def _gauss_newton(self, weights: PerMeasurement, L: Left, R: Right, dL: Left, dR: Right) -> Pair:
        left, right, own = xp.hstack([dL, L]), xp.hstack([R, dR]), self.by_row
        values = weights * unfused(cell_products, left, right, own.rows, own.columns)
        return self._products(values, take(values, self.by_column.source), L, R)

    @fused
    def _unless_alike(self, w: PerMeasurement) -> tuple[PerMeasurement, PerMeasurement]:
        """`_in_order`, whose gathers are slow and needless when w is all one number, as weights often are."""
        if not large_on_a_cpu(w):
            return self._in_order(w)
        seen = lax.optimization_barrier(constant(w))  # XLA would take seconds to fold constant weights
        differ = (seen != seen[0]) & (jnp.arange(len(w), dtype=jnp.int32) < self.by_row.starts[-1])
        found = lax.cond(
            jnp.any(differ), self._in_order, lambda w: (jnp.full(self.room, w[0]),) * 2, constant(w)
        )
        return with_derivatives_of(Pattern._in_order, found, self, w)

    def sums(self, axis: int, w: PerMeasurement, B: Array) -> Array:
        """One of `adjoint`'s two products. The host needs no gather for entries that come row by row."""
        own = self.by_row
        if on_host():
            shape = len(own.starts) - 1, len(self.by_column.starts) - 1
            values = w if self.ordered else take(w, own.source)
            matrix = scipy.sparse.csr_array((values, own.columns[: len(values)], own.starts), shape)
            return (matrix.T if axis else matrix) @ B
        values = take(w, own.source)
        return self.by_column.times(take(values, self.by_column.source), B) if axis else own.times(values, B)

    def squared(self, w: PerMeasurement) -> Products:
        """`Measurements.squared`."""
        return functools.partial(self._products, *self._unless_alike(w))

    def adjoint(self, w: PerMeasurement) -> Products:
        """`Measurements.adjoint`."""
        return functools.partial(self._products, *self._in_order(w))

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        """`Measurements.curvature`."""
        return functools.partial(self._gauss_newton, self._unless_alike(w)[0], L, R)
