"""Telling concrete values from traced ones, and handling either."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jlrs._jax.host import on_host, xp

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")
_ALIGNMENT = 64  # bytes
_BLOCK = 2**21  # numbers that one core copies at a time


@functools.partial(jax.tree_util.register_dataclass, data_fields=[], meta_fields=[], drop_fields=["value"])
@dataclasses.dataclass(frozen=True, eq=False)
class Untraced(Generic[T]):
    """A field that no transformation carries along. So it makes no two pytrees differ, and cannot go stale."""

    value: T | None = None


def platform() -> str:
    """Where a program that is traced now is meant to run. It picks among kernels that give the same result."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def precise(function: F) -> F:
    """Ask for full-precision products: a GPU would otherwise round float32 operands to TF32."""

    @functools.wraps(function)
    def wrapped(*args: object, **kwargs: object) -> object:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return cast(F, wrapped)


def in_float64(function: F) -> F:
    """A frame's numbers are doubles, whatever JAX is set to. Only NumPy arrays may come out."""

    @functools.wraps(function)
    def wrapped(*args: object, **kwargs: object) -> object:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return cast(F, wrapped)


def concrete(*trees: object) -> bool:
    """Whether the values can be read now, as they cannot under `jit` or `vmap`."""
    return on_host() or not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def eager(*trees: object) -> bool:
    """Whether a call on these values runs now. Inside `jit` it does not, however concrete they are."""
    return on_host() or concrete(trees, jax.device_put(0))


def as_pytree(function: T) -> T:
    """Make a function an argument that `jit` accepts: arrays it holds as a pytree stay dynamic."""
    plain = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    return cast(T, jax.tree_util.Partial(function)) if plain else function


def zeros_of(shapes: T) -> T:
    """Zeros for what `jax.eval_shape` gives."""
    return jax.tree.map(lambda each: xp.zeros(each.shape, each.dtype), shapes)


def as_array(value: ArrayLike | Sequence[float], dtype: DTypeLike) -> Array:
    """An argument for a compiled program. A host value stays there, since converting it would itself compile."""
    return value.astype(dtype) if isinstance(value, jax.Array) else cast(Array, np.asarray(value, dtype))


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Memory that a CPU device takes over as it stands."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_blocks(fill: Callable[[slice], object], length: int, block: int) -> None:
    """Call `fill` on each block of lines, on every core, since the first touch of memory is slow."""

    def quietly(first: int) -> None:
        with np.errstate(all="ignore"):
            fill(slice(first, first + block))

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(quietly, range(0, length, block)))


def written(
    function: Callable[[np.ndarray, np.ndarray], object], source: np.ndarray, dtype: DTypeLike
) -> np.ndarray:
    """A new array of the source's shape, which `function(source, out)` fills."""
    out = aligned_empty(source.shape, dtype)
    if source.size <= _BLOCK:
        function(source, out)
    else:
        in_blocks(lambda at: function(source[at], out[at]), len(out), -(-len(out) * _BLOCK // out.size))
    return out


def on_device(array: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Like `jnp.asarray`, which compiles a program for each new shape of host array, as this does not."""
    if isinstance(array, jax.Array):
        return jnp.asarray(array, dtype)
    # A CPU device would share the caller's memory, and is slow to make its own copy.
    given = np.asarray(array, dtype)
    copy = written(lambda source, out: np.copyto(out, source), given, given.dtype)
    with jax.ensure_compile_time_eval():
        return jax.device_put(copy)


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    """Give every floating-point leaf the dtype, and every complex one that precision."""

    def convert(leaf: Array) -> Array:
        if jnp.iscomplexobj(leaf):
            return on_device(leaf, np.result_type(dtype, np.complex64))
        return on_device(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(convert, tree)


def replace(module: T, **changes: object) -> T:
    """A copy of a module with some fields changed, without running its constructor's checks."""
    copy = object.__new__(type(module))
    for field in dataclasses.fields(module):  # type: ignore[arg-type]
        value = changes.pop(field.name) if field.name in changes else getattr(module, field.name)
        object.__setattr__(copy, field.name, value)
    if changes:
        raise TypeError(f"{type(module).__name__} has no field {', '.join(changes)}")
    return copy
