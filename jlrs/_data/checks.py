"""The wording of errors about bad input, and the conversion of users' arrays."""

import contextlib
import operator
import sys
import warnings
from collections.abc import Collection
from typing import SupportsIndex, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from jlrs._data.columns import as_floats, is_series, is_xarray, native, read
from jlrs._data.frames import columns_of, holds_numbers, is_frame
from jlrs._jax.sharding import outside_any_mesh, sharded
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray, Key, Numbers, Scalar, Seed

FINITE = "every value must be finite; leave missing measurements out (jlrs.observed does that for a matrix)"


class FitWarning(UserWarning):
    """Numerical or statistical trouble that does not stop the computation."""


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the first caller outside this package."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("jlrs", "equinox"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


@outside_any_mesh
def _element(values: ArrayLike, position: tuple[int, ...]) -> Array:
    return jnp.asarray(values)[position]


def require(name: str, values: ArrayLike, good: ArrayLike, rule: str) -> None:
    """Raise at the first position where `good` fails. Traced values pass; the status reports those."""
    if not concrete(values, good) or np.all(good):
        return
    position = tuple(map(int, np.unravel_index(int(np.argmin(good)), np.shape(good))))
    where = f"[{', '.join(map(str, position))}]" if position else ""
    value = (
        _element(values, position) if sharded(values) else np.broadcast_to(values, np.shape(good))[position]
    )
    raise ValueError(f"{name}{where} is {value}: {rule}.")


def _from_columns(values: object) -> np.ndarray:
    """From a frame, a series or an array that NumPy would not read as the numbers that it holds."""
    if is_frame(values):
        columns = []
        for label, column in columns_of(values):
            try:
                columns.append(_from_columns(column))
            except (TypeError, ValueError) as error:
                raise ValueError(f"in column {label!r}: {error}") from None
        return np.stack(columns, axis=1)
    if is_series(values) or (is_xarray(values) and np.ndim(values) == 1):  # type: ignore[arg-type]
        return as_floats(read(values))
    array = np.asarray(values)
    return array if array.dtype.kind in "biufc" else as_floats(read(array.ravel())).reshape(array.shape)


def numbers(name: str, values: Numbers, *, real: bool = True) -> AnyArray:
    """An array from an array, a list, a frame or a series. Gaps of every kind are NaN, and time counts in days."""
    if not concrete(values):
        array: AnyArray = jnp.asarray(values)
    elif isinstance(values, jax.Array):
        array = values
    elif hasattr(values, "tocsr"):
        raise ValueError(
            f"{name} is a sparse matrix. jlrs.from_sparse reads outcomes from one, and weights, an offset or a "
            "covariate must have the shape of M."
        )
    else:
        try:
            if isinstance(values, list | tuple) and np.ma.MaskedArray in set(map(type, values)):
                values = np.ma.array(values)
            if np.ma.isMaskedArray(values):
                values = np.where(
                    np.ma.getmaskarray(values), np.nan, numbers(name, np.ma.getdata(values), real=False)
                )
            if not holds_numbers(values) or (array := np.asarray(values)).dtype.kind not in "biufc":
                array = _from_columns(values)
            array = native(np.asarray(array))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers ({error}).") from None
    if real and array.dtype.kind == "c":
        raise ValueError(f"{name} is complex, and must be real: take its .real if the rest is only rounding.")
    return array


def float_dtype(*trees: PyTree[AnyArray]) -> np.dtype:
    """The widest float type among the leaves and their parts, at least float32; JAX's default if there is none."""
    dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(trees)]
    floats = [jnp.finfo(dtype).dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return jnp.result_type(jnp.float32, *floats) if floats else jnp.result_type(float)


def finite(name: str, values: Numbers, dtype: DTypeLike | None = None, *, real: bool = True) -> Array:
    """Like `numbers`, as floats or as complex numbers of their precision, refusing NaN and infinity."""
    array = numbers(name, values, real=real)
    dtype = dtype or float_dtype(array)
    if array.dtype.kind == "c":
        dtype = np.result_type(dtype, np.complex64)
    if isinstance(array, jax.Array) and not concrete(array):
        return array.astype(dtype)
    if sharded(array):
        require(name, array, jnp.isfinite(converted := jnp.asarray(array, dtype)), FINITE)
        return converted
    host = np.asarray(array)
    with np.errstate(all="ignore"):  # one quick pass clears most arrays
        if not np.isfinite(host.sum()):
            require(name, host, np.isfinite(host), FINITE)
    if host.dtype.itemsize > np.dtype(dtype).itemsize:
        rule = "it does not fit in float32; rescale it or set jax_enable_x64"
        require(name, host, np.abs(host) <= jnp.finfo(dtype).max, rule)
    if isinstance(array, jax.Array) and array.dtype == dtype:
        return array
    # A checked host array stands in for a JAX array until it is first used.
    return cast(Array, host.astype(dtype, copy=False))


def whole(name: str, value: object, least: int = 1) -> int:
    """A Python integer of at least `least`."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(cast(SupportsIndex, value))) >= least:
            return number
    raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def one_of(name: str, value: object, choices: Collection[str | None]) -> None:
    """Raise unless the value is among the named choices."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def random_key(key: Seed) -> Key:
    """A typed JAX key from a key of either style or an integer seed."""
    if not isinstance(key, jax.Array):
        return jax.random.key(whole("key", key, 0))
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    return jax.random.wrap_key_data(key) if key.ndim else jax.random.key(key)


def non_negative(name: str, value: Numbers, dtype: DTypeLike) -> Scalar:
    """One finite number, 0 or more."""
    value = finite(name, value, dtype)
    if value.ndim:
        raise ValueError(
            f"{name} must be one number, not of shape {value.shape}; to try several use jax.vmap."
        )
    require(name, value, value >= 0, "it cannot be negative")
    return value


def confidence_level(level: Numbers, dtype: DTypeLike) -> Scalar:
    """A confidence level, strictly between 0 and 1."""
    level = non_negative("level", level, dtype)
    require("level", level, (level > 0) & (level < 1), "it must lie between 0 and 1, as 0.95 does")
    return level


def generator(key: Seed, *stream: int) -> np.random.Generator:
    """NumPy's, seeded by a key and any further numbers."""
    return np.random.default_rng([*jax.random.key_data(random_key(key)).tolist(), *stream])


def require_one_fit(steps: Array, what: str) -> None:
    """Refuse fits that `vmap` has stacked, or that are being traced."""
    if steps.ndim or not concrete(steps):
        raise ValueError(f"{what} one fit, outside jit: take fit i with jax.tree.map(lambda a: a[i], fits).")
