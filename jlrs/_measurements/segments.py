"""Entries grouped by row into short segments, which turns a slow scatter into fused gathers."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._measurements.base import Pair, Products
from jlrs._tracing import concrete

LARGE = 2**15  # entries, from which a kernel's speed matters more than its compilation
_LANES = 8  # columns that a CPU reads and adds as one vector


def take(array: Array, index: Any) -> Array:
    """`array[index]` for indices known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _large_on_a_cpu(index: Array) -> bool:
    return index.size >= LARGE and jax.default_backend() == "cpu"


def apart(kernel: Callable[..., Array], *arguments: Array) -> Array:
    """Run a large gather kernel, whose last argument is an index, as a compilation unit of its own.

    On a CPU, XLA otherwise fuses an operand's computation into the gather and repeats it for every read,
    ten times slower. It ignores `optimization_barrier` there, but cannot fuse across a conditional.
    """
    index = arguments[-1]
    if not _large_on_a_cpu(index):
        return kernel(*arguments)
    out = jax.eval_shape(kernel, *arguments)
    return lax.cond(
        index[(0,) * index.ndim] >= 0, kernel, lambda *_: jnp.zeros(out.shape, out.dtype), *arguments
    )


def _unless_alike(w: Array, empty: int, gather: Callable[..., Array], values: Array, source: Array) -> Array:
    """Fill slots by a gather, which is slow and needless when all of w is one number, as weights often are."""
    if not _large_on_a_cpu(source):
        return gather(values, source)
    return lax.cond(
        jnp.all(w == w[0]), lambda _, source: jnp.where(source < empty, w[0], 0), gather, values, source
    )


def cell_products(L: Array, R: Array, rows: Array, cols: Array) -> Array:
    """`(L @ R.T)[rows, cols]`. Column by column, each gather has one use, so all fuse into one loop."""
    return sum((take(L, (rows, j)) * take(R, (cols, j)) for j in range(L.shape[1])), jnp.zeros((), L.dtype))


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
    def grouped(cls, xp: Any, rows: Any, columns: Any, height: int) -> "Segments":
        """With each slot's source its measurement, or n if it is empty. `xp` is NumPy or `jax.numpy`."""
        n = len(rows)
        width = 16 if n >= max(64 * height, LARGE) else 8
        order = xp.argsort(rows, stable=True).astype(np.int32)
        edges = xp.searchsorted(rows[order], xp.arange(height + 1, dtype=np.int32))
        owned = -(-xp.diff(edges) // width)
        last = xp.cumsum(owned)
        segment = xp.arange((n + (width - 1) * min(height, n)) // width + 1)
        owner = xp.minimum(xp.searchsorted(last, segment, side="right"), height - 1)
        slot = (edges[owner] + width * (segment - (last - owned)[owner]))[:, None] + xp.arange(width)
        source = order[xp.minimum(slot, n - 1)]
        filled = xp.where(slot < edges[owner + 1, None], source, n)
        return cls(owner.astype(np.int32), columns[source], filled.astype(np.int32), height)

    def times(self, values: Array, B: Array) -> Array:
        """The sparse matrix with these values in its slots, times B."""

        def slot_sums(values: Array, B: Array, partner: Array) -> Array:
            terms = (values[:, j, None] * take(B, partner[:, j]) for j in range(values.shape[1]))
            return sum(terms, jnp.zeros((), B.dtype))

        k = B.shape[1]
        if k > 2 and _large_on_a_cpu(self.partner):  # whole vectors are faster than fewer, single numbers
            B = jnp.pad(B, ((0, 0), (0, -k % (_LANES if k > _LANES // 2 else _LANES // 2))))
        rows = jnp.zeros((self.height, B.shape[1]), B.dtype).at[self.owner]
        sums = apart(slot_sums, values, B, self.partner)
        return rows.add(sums, mode="promise_in_bounds", wrap_negative_indices=False)[:, :k]


class Pattern(eqx.Module):
    """Entries grouped both ways. The columns' slots are filled from the rows' slots, so that a product
    that is computed row by row never goes back to the order of the measurements."""

    by_row: Segments
    by_column: Segments

    def __init__(self, rows: Any, cols: Any, shape: tuple[int, int]) -> None:
        xp: Any = np if concrete(rows, cols) else jnp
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
        self.by_row, self.by_column = jax.tree.map(jnp.asarray, (by_row, by_column))

    def _slotted(self, w: Array) -> Array:
        def arrange(w: Array, source: Array) -> Array:
            return jnp.where(source < len(w), take(w, jnp.minimum(source, len(w) - 1)), 0)

        return _unless_alike(w, len(w), arrange, w, self.by_row.source)

    def _products(self, values: Array, transposed: Array) -> Products:
        return lambda L, R: (self.by_row.times(values, R), self.by_column.times(transposed, L))

    def adjoint(self, w: Array) -> Products:
        """`Measurements.adjoint`."""
        values = self._slotted(w)
        empty = values.size - 1
        return self._products(values, _unless_alike(w, empty, take, values.ravel(), self.by_column.source))

    def curvature(self, w: Array, L: Array, R: Array) -> Products:
        """`Measurements.curvature`."""
        weights, rows = self._slotted(w), self.by_row

        def weighted(weights: Array, own: Array, B: Array, partner: Array) -> Array:
            return weights * sum(own[:, j, None] * take(B, (partner, j)) for j in range(B.shape[1]))

        def product(dL: Array, dR: Array) -> Pair:
            own = apart(take, jnp.hstack([dL, L]), rows.owner)
            values = apart(weighted, weights, own, jnp.hstack([R, dR]), rows.partner)
            return self._products(values, apart(take, values.ravel(), self.by_column.source))(L, R)

        return product
