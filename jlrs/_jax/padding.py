"""A few lengths that stand for all, so that a slightly different number of measurements compiles nothing.

Concrete arrays are padded and trimmed on the host, since doing so on a device would itself compile.
"""

import jax
import numpy as np
from jaxtyping import Array

from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray

_COARSEST_STEP = 256  # up to here a step is a half of the length; the waste is too small to time
_STEPS_TO_DOUBLE = 16  # beyond, so that long data grow by 6% at most


def capacity(count: int) -> int:
    """The least padded length that holds `count`. A padded length is its own capacity."""
    power = 1 << (count.bit_length() - 1)
    step = max(power // _STEPS_TO_DOUBLE, min(power // 2, _COARSEST_STEP), 1)
    return -(-count // step) * step


def beside(values: AnyArray, array: Array) -> Array:
    """On the device to which the array is committed, if there is one."""
    own = getattr(array, "committed", False) and len(array.devices()) == 1
    return jax.device_put(values, *array.devices()) if own else jax.device_put(values)


def pad(array: Array, axis: int = 0) -> Array:
    """The array at its capacity, with copies of its last line: they are as valid as it is."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, capacity(array.shape[axis]) - array.shape[axis])
    if not concrete(array):
        return jax.numpy.pad(array, widths, "edge")
    return beside(np.pad(np.asarray(array), widths, "edge") if widths[axis][1] else array, array)


def trim(array: Array, count: int, axis: int = -1) -> Array:
    """The first `count` lines."""
    if array.shape[axis] == count:
        return array
    index = (*[slice(None)] * (axis % array.ndim), slice(count))
    return beside(np.asarray(array)[index], array) if concrete(array) else array[index]
