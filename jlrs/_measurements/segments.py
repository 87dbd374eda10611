"""Entries grouped by row into short segments, which turns a slow scatter into fused gathers."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._tracing import concrete

_WIDTH = 8


def take(array: Array, index: Array) -> Array:
    """`array[index]` for indices known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def apart(kernel: Callable[..., Array], *arguments: Array) -> Array:
    """Run a large gather kernel, whose last argument is an index, as a compilation unit of its own.

    On a CPU, XLA otherwise fuses an operand's computation into the gather and repeats it for every read,
    ten times slower. It ignores `optimization_barrier` there, but cannot fuse across a conditional.
    """
    index = arguments[-1]
    if index.size < 2**15 or jax.default_backend() != "cpu":
        return kernel(*arguments)
    out = jax.eval_shape(kernel, *arguments)
    return lax.cond(
        index[(0,) * index.ndim] >= 0, kernel, lambda *_: jnp.zeros(out.shape, out.dtype), *arguments
    )


class Segments(eqx.Module):
    """A sparse pattern in which a row with c entries owns ceil(c / 8) segments of 8 slots.

    Padding is under 8 slots a row however skewed the rows are, and only one sum a segment is scattered.
    """

    owner: Array  # (segments,): the row
    partner: Array  # (8, segments): the column in each slot
    source: Array  # (8, segments): the measurement in each slot, or n in an empty one
    height: int = eqx.field(static=True)

    def __init__(self, rows: Any, columns: Any, height: int) -> None:
        xp: Any = np if concrete(rows, columns) else jnp
        n = len(rows)
        order = xp.argsort(rows, stable=True).astype(np.int32)
        edges = xp.searchsorted(rows[order], xp.arange(height + 1, dtype=np.int32))
        owned = -(-xp.diff(edges) // _WIDTH)
        last = xp.cumsum(owned)
        segment = xp.arange((n + (_WIDTH - 1) * min(height, n)) // _WIDTH)
        owner = xp.minimum(xp.searchsorted(last, segment, side="right"), height - 1)
        slot = edges[owner] + _WIDTH * (segment - (last - owned)[owner]) + xp.arange(_WIDTH)[:, None]
        source = order[xp.minimum(slot, n - 1)]
        self.owner = jnp.asarray(owner, np.int32)
        self.partner = jnp.asarray(columns[source], np.int32)
        self.source = jnp.asarray(xp.where(slot < edges[owner + 1], source, n), np.int32)
        self.height = height

    def times(self, w: Array) -> Callable[[Array], Array]:
        """Multiplication by the sparse matrix whose entries are w."""
        values = apart(take, jnp.append(w, 0), self.source)

        def slot_sums(values: Array, B: Array, partner: Array) -> Array:
            return sum(
                (values[j, :, None] * take(B, partner[j]) for j in range(_WIDTH)), jnp.zeros((), B.dtype)
            )

        def multiply(B: Array) -> Array:
            rows = jnp.zeros((self.height, B.shape[1]), B.dtype).at[self.owner]
            sums = apart(slot_sums, values, B, self.partner)
            return rows.add(sums, mode="promise_in_bounds", wrap_negative_indices=False)

        return multiply
