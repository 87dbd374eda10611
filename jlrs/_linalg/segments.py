"""Entries grouped by row into short segments, which turns a slow scatter into fused gathers."""

import functools
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._jax.derivatives import constant, with_derivatives_of
from jlrs._jax.fusion import LARGE, large_on_a_cpu, unfused
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import capacity
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray, Count, Flag, Left, Pair, PerMeasurement, Positions, Products, Right

_LANES = 8  # columns that a CPU reads and adds as one vector
MOST_READS = 20  # for each entry in one kernel, which takes longer to compile with each


def take(array: Array, index: Array | tuple[Array, int]) -> Array:
    """`array[index]` for indices known to be in range."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.jit  # as with the other kernels here, a program uses it dozens of times, and this traces once
def cell_products(L: Left, R: Right, rows: Array, cols: Array) -> Array:
    """`(L @ R.T)[rows, cols]`. Column by column, each gather has one use, so all fuse into one loop."""
    return sum((take(L, (rows, j)) * take(R, (cols, j)) for j in range(L.shape[1])), jnp.zeros((), L.dtype))


@jax.jit
def wide_cell_products(L: Left, R: Right, rows: Array, cols: Array) -> Array:
    """`cell_products` for many columns, which are read a vector at a time."""
    lanes = _LANES * -(-L.shape[1] // (_LANES * MOST_READS))
    L, R = (
        jnp.pad(side, ((0, 0), (0, -side.shape[1] % lanes))).reshape(len(side), -1, lanes) for side in (L, R)
    )
    return unfused(cell_products, L, R, rows, cols).sum(1)


class Segments(eqx.Module):
    """A sparse pattern in which each row owns as many segments of 8 or 16 slots as its entries need.

    Padding is under one segment a row however skewed the rows are, and only one sum a segment is scattered.
    The last segment is always empty.
    """

    owner: Array  # (segments,): the row
    partner: Array  # (segments, width): the column in each slot
    source: Array  # (segments, width): where each slot's value comes from
    height: int = eqx.field(static=True)

    @classmethod
    def grouped(cls, xp: ModuleType, rows: AnyArray, columns: AnyArray, height: int) -> "Segments":
        """With each slot's source its measurement, or n if it is empty. `xp` is NumPy or `jax.numpy`."""
        n = len(rows)
        room = capacity(n)  # the shapes depend on nothing else, so one pattern serves with or without padding
        width = 16 if room >= max(64 * height, LARGE) else 8
        order = xp.argsort(rows, stable=True).astype(np.int32)
        edges = xp.searchsorted(rows[order], xp.arange(height + 1, dtype=np.int32))
        owned = -(-xp.diff(edges) // width)
        last = xp.cumsum(owned)
        segment = xp.arange((room + (width - 1) * min(height, room)) // width + 1)
        owner = xp.minimum(xp.searchsorted(last, segment, side="right"), height - 1)
        slot = (edges[owner] + width * (segment - (last - owned)[owner]))[:, None] + xp.arange(width)
        source = order[xp.minimum(slot, n - 1)]
        filled = xp.where(slot < edges[owner + 1, None], source, n)
        return cls(owner.astype(np.int32), columns[source], filled.astype(np.int32), height)

    @jax.jit
    def times(self, values: Array, B: Array) -> Array:
        """The sparse matrix with these values in its slots, times B."""

        def slot_sums(values: Array, B: Array, partner: Array) -> Array:
            terms = (values[:, j, None] * take(B, partner[:, j]) for j in range(values.shape[1]))
            return sum(terms, jnp.zeros((), B.dtype))

        k = B.shape[1]
        # Whole vectors are faster than single numbers, until the copy costs more than the few that are left over.
        if 2 < k < 4 * _LANES and large_on_a_cpu(self.partner):
            B = jnp.pad(B, ((0, 0), (0, -k % (_LANES if k > _LANES // 2 else _LANES // 2))))
        rows = jnp.zeros((self.height, B.shape[1]), B.dtype).at[self.owner]
        sums = unfused(slot_sums, values, B, self.partner)
        return rows.add(sums, mode="promise_in_bounds", wrap_negative_indices=False)[:, :k]


class Pattern(eqx.Module):
    """Entries grouped both ways. The columns' slots are filled from the rows' slots, so that a product
    that is computed row by row never goes back to the order of the measurements."""

    by_row: Segments
    by_column: Segments
    count: Count  # of the entries, without any padding
    room: int = eqx.field(static=True)  # their capacity

    def __init__(self, rows: AnyArray, cols: AnyArray, shape: tuple[int, int]) -> None:
        what = f"An index of a {shape[0]:,} x {shape[1]:,} matrix"  # it takes some six 8-byte numbers a row
        require_memory(what, 48 * sum(shape), "number the rows and columns from 0, as jlrs.from_frame does")
        xp: ModuleType = np if concrete(rows, cols) else jnp
        rows, cols = xp.asarray(rows), xp.asarray(cols)
        by_row, other = Segments.grouped(xp, rows, cols, shape[0]), Segments.grouped(xp, cols, rows, shape[1])
        sources = by_row.source.ravel()
        slots, place = xp.arange(sources.size, dtype=np.int32), xp.zeros(len(rows) + 1, np.int32)
        if xp is np:
            place[sources] = slots
        else:
            place = place.at[sources].set(slots)
        source = xp.where(other.source < len(rows), place[other.source], slots[-1])
        by_column = Segments(other.owner, other.partner, source, other.height)
        self.room = capacity(len(rows))
        self.by_row, self.by_column, self.count = jax.device_put((by_row, by_column, np.int32(len(rows))))

    def indexes(self, rows: Positions, cols: Positions) -> Flag:
        """Whether this is the pattern of those entries."""
        segments = self.by_row
        at, empty = jnp.minimum(segments.source, len(rows) - 1), segments.source >= self.count
        same = (take(rows, at) == segments.owner[:, None]) & (take(cols, at) == segments.partner)
        return (self.count == len(rows)) & jnp.all(same | empty)

    def _slotted(self, w: PerMeasurement) -> Array:
        def arrange(count: Count, w: PerMeasurement, source: Array) -> Array:
            return jnp.where(source < count, take(w, jnp.minimum(source, len(w) - 1)), 0)

        return unfused(arrange, self.count, w, self.by_row.source)

    def _transposed(self, values: Array) -> Array:
        return unfused(take, values.ravel(), self.by_column.source)

    @jax.jit
    def _both_ways(self, w: PerMeasurement) -> tuple[Array, Array]:
        values = self._slotted(w)
        return values, self._transposed(values)

    @jax.jit
    def _unless_alike(self, w: PerMeasurement) -> tuple[Array, Array]:
        """`_both_ways`, whose gathers are slow and needless when w is all one number, as weights often are."""
        if not large_on_a_cpu(self.by_row.source):
            return self._both_ways(w)

        def level(w: PerMeasurement) -> tuple[Array, Array]:
            used = self.by_row.source < self.count, self.by_column.source < self.by_row.source.size - 1
            return jnp.where(used[0], w[0], 0), jnp.where(used[1], w[0], 0)

        alike = jnp.all(w == w[0], where=jnp.arange(len(w), dtype=jnp.int32) < self.count)
        filled = lax.cond(alike, level, lambda w: self._both_ways(w), constant(w))
        return with_derivatives_of(Pattern._both_ways, filled, self, w)

    def _products(self, values: Array, transposed: Array) -> Products:
        return lambda L, R: (self.by_row.times(values, R), self.by_column.times(transposed, L))

    def adjoint(self, w: PerMeasurement) -> Products:
        """`Measurements.adjoint`."""
        return self._products(*self._both_ways(w))

    def squared(self, w: PerMeasurement) -> Products:
        """`Measurements.squared`."""
        return self._products(*self._unless_alike(w))

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        """`Measurements.curvature`."""
        return functools.partial(self._gauss_newton, self._unless_alike(w)[0], L, R)

    @jax.jit
    def _gauss_newton(self, weights: Array, L: Left, R: Right, dL: Left, dR: Right) -> Pair:
        def weighted(weights: Array, own: Array, B: Array, partner: Array) -> Array:
            return weights * sum(own[:, j, None] * take(B, (partner, j)) for j in range(B.shape[1]))

        own = unfused(take, jnp.hstack([dL, L]), self.by_row.owner)
        values = unfused(weighted, weights, own, jnp.hstack([R, dR]), self.by_row.partner)
        return self._products(values, self._transposed(values))(L, R)
