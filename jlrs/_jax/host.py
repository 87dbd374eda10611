"""One source for two array libraries: JAX traces it, and NumPy runs an eager call with nothing to compile.

Code that takes its arrays from `xp` and its loops from `loops` is the same algorithm in both. On the host it
decides in Python, so a path that is not taken costs nothing, and Ctrl-C stops it anywhere. It must not change
an array in place, and NumPy's integers widen float32 where JAX's do not. `programs.py` has the ways in and out.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

F = TypeVar("F", bound=Callable[..., object])


class _Library(threading.local):
    """The array library of this thread."""

    module: ModuleType = jnp
    # The JAX arrays that the host was given, by the ids of its views of them.
    sources: Mapping[int, jax.Array] = MappingProxyType({})

    def __getattr__(self, name: str) -> object:
        return getattr(self.module, name)


_library = _Library()
if TYPE_CHECKING:
    xp = jnp
else:
    xp = _library


class Module(eqx.Module):
    """A pytree whose methods are plain ones. Equinox wraps each as a pytree, which takes longer than most run."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__


def on_host() -> bool:
    """Whether `xp` is NumPy."""
    return _library.module is np


def source_of(leaf: object) -> object:
    """The JAX array that the host sees as this one, if there is one."""
    return _library.sources.get(id(leaf), leaf)


@contextlib.contextmanager
def _using(module: ModuleType, sources: Mapping[int, jax.Array]) -> Iterator[None]:
    before, _library.module, _library.sources = (_library.module, _library.sources), module, sources
    try:
        yield
    finally:
        _library.module, _library.sources = before


def from_host(program: F) -> F:
    """A compiled program as the host calls it, with NumPy's arrays for results."""

    @functools.wraps(program)
    def call(*args: object, **kwargs: object) -> object:
        with _using(jnp, {}):
            return jax.tree.map(np.asarray, program(*args, **kwargs))

    return cast(F, call)


def to_host(function: F) -> F:
    """The function run by NumPy, on JAX's arrays of one CPU device, whose memory it shares."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        leaves, tree = jax.tree.flatten((args, kwargs))
        views = [np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        args, kwargs = jax.tree.unflatten(tree, views)
        given = {id(view): leaf for view, leaf in zip(views, leaves, strict=True) if view is not leaf}
        with _using(np, given), np.errstate(all="ignore"):  # as in JAX, trouble shows in the values
            result = function(*args, **kwargs)
        device = next((leaf.device for leaf in given.values() if leaf.committed), None)
        return jax.tree.map(lambda a: given[id(a)] if id(a) in given else jax.device_put(a, device), result)

    return cast(F, call)


def in_numpy(function: F) -> F:
    """A function of NumPy's arrays alone, for which `xp` is NumPy."""
    return cast(F, np.errstate(all="ignore")(_using(np, {})(function)))
