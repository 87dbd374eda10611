"""Operations on arrays that the host and a program each do in their own way."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jlrs._jax.derivatives import constant
from jlrs._jax.host import on_host, xp
from jlrs._jax.types import AnyArray


def rough_sums(*terms: Array) -> Sequence[Array]:
    """The sums of some vectors of one length, in one pass. They are not pairwise, and have no derivative."""
    if on_host():
        return [each.sum() for each in terms]
    dtype = jnp.result_type(*terms)
    terms, zeros = tuple(each.astype(dtype) for each in constant(terms)), (np.zeros((), dtype),) * len(terms)
    return jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), (0,))


def largest(values: Array, axis: int | None = None) -> Array:
    """The largest absolute value, with no derivative. Their bits are in the same order, and compare far sooner."""
    if on_host():
        return xp.abs(values).max(axis)
    bits = jax.lax.bitcast_convert_type(jnp.abs(constant(values)), f"int{8 * values.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(bits.max(axis), values.dtype)


def take(array: AnyArray, index: ArrayLike | tuple[Array, int]) -> Array:
    """`array[index]` for indices known to be in range."""
    if on_host():
        return (
            cast(Array, array).take(index, 0) if isinstance(index, np.ndarray) else cast(Array, array)[index]
        )
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def with_rows(array: Array, rows: Array, start: Array) -> Array:
    """The array with these rows in place of its own from `start` on."""
    if on_host():
        return xp.concatenate([array[:start], rows, array[start + len(rows) :]])
    return jax.lax.dynamic_update_slice_in_dim(array, rows, start, 0)


def sums_at(places: Array, values: Array, size: int) -> Array:
    """For each of `size` places, the sum of its values."""
    if on_host():
        return cast(Array, np.bincount(places, values, size).astype(values.dtype))
    return jax.ops.segment_sum(values, places, size)


def lowered_at(array: Array, places: Array, values: Array) -> Array:
    """The array, with each of those places the least of itself and its values."""
    if not on_host():
        return array.at[places].min(values)
    np.minimum.at(lowered := np.array(array), places, values)
    return cast(Array, lowered)


def written_at(array: Array, index: tuple[Array | slice, ...], values: Array) -> Array:
    """The array with these values there. The host writes in place, so the array must be the caller's own."""
    if not on_host():
        return array.at[index].set(values)
    cast(np.ndarray, array)[index] = values
    return array
