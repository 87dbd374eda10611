"""Results kept for as long as the arrays that they came from.

JAX arrays never change, so a result that is looked up by their identity cannot go stale, as a copy kept in a
pytree beside its source does when `tree_at` or `grad` acts on the source.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np

from jlrs._jax.host import on_host, source_of
from jlrs._jax.tracing import concrete

P = ParamSpec("P")
T = TypeVar("T")
_Array: TypeAlias = jax.Array | np.ndarray


def memoised(most: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keep the latest `most` results of a function of pytrees, each until one of its arrays is freed.

    A result must not hold all of those arrays itself. Traced arrays are never looked up, and NumPy's only on
    the host, where none changes.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        kept: dict[Hashable, tuple[T, list[weakref.ref[_Array]]]] = {}

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            leaves, tree = jax.tree.flatten((args, kwargs))
            leaves = list(map(source_of, leaves))
            if not on_host() and (
                not concrete(leaves) or any(isinstance(leaf, np.ndarray) for leaf in leaves)
            ):
                return function(*args, **kwargs)
            key = (tree, on_host(), *(id(leaf) if isinstance(leaf, _Array) else leaf for leaf in leaves))
            if (entry := kept.pop(key, None)) is None:
                result = function(*args, **kwargs)
                if not concrete(result):  # an enclosing `jit` has staged the work
                    return result
                arrays = (leaf for leaf in leaves if isinstance(leaf, _Array))
                entry = result, [weakref.ref(array, lambda _: kept.pop(key, None)) for array in arrays]
            kept[key] = entry
            for oldest in list(kept)[:-most]:
                kept.pop(oldest, None)
            return entry[0]

        return call

    return decorate
