"""Loops: in batches of modest memory, and driven from Python where they can be, so that Ctrl-C stops them.

A compiled program cannot be interrupted. So an eager call runs its work in short slices, with the loops
around them in Python. Under `jit` or `vmap` the same loops are compiled, and nothing is sliced.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import ArrayLike

from jlrs._jax.host import on_host
from jlrs._jax.loops import at_once, members, stack
from jlrs._jax.memory import total_memory
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import eager, platform, zeros_of

S = TypeVar("S")
T = TypeVar("T")

_SLICE_SECONDS = 0.6  # each call pays for fresh working memory, which can take a twentieth of this
_GROWTH = 8  # of a slice over the one before, whose time says little of one much longer
AT_ONCE = 2**22  # numbers that one batch may hold on a CPU
_LONGEST = 2**24  # passes, so that a budget stays far inside int32


_room = jax.make_user_context(AT_ONCE)  # `jit` keeps programs apart by it
_SHARE = 256  # of an accelerator's bytes for each number of a batch, since a number has several copies


def filling_the_device(*arguments: object) -> contextlib.AbstractContextManager[None]:
    """For an eager call, batches that follow an accelerator's memory. Under `vmap` each member has its own."""
    if platform() == "cpu" or not eager(arguments):
        return contextlib.nullcontext()
    return _room(max(AT_ONCE, total_memory() // _SHARE))


def in_slices(advance: Callable[[S, np.int32], S], done: Callable[[S], ArrayLike], state: S, first: int) -> S:
    """Call `advance(state, budget)` until it is done, from a budget of `first`, at about 0.6 s a call."""
    budget = max(first, 1)
    while True:
        start = time.perf_counter()
        state = advance(state, np.int32(budget))
        if np.asarray(done(state)):
            return state
        pace = _SLICE_SECONDS / max(time.perf_counter() - start, _SLICE_SECONDS / _GROWTH)
        if jax.process_count() == 1:  # several hosts must make the same calls, whatever their clocks say
            budget = int(np.clip(budget * pace, 1, _LONGEST))


def map_over(function: Callable[[S], T], stacked: S, eager: bool) -> T:
    """`lax.map`, in Python and on the host for an eager call."""
    if not eager:
        return lax.map(function, stacked)
    if sharded(stacked):
        return jax.tree.map(lambda *parts: jnp.stack(parts), *map(function, members(stacked)))
    return stack([jax.device_get(function(item)) for item in members(jax.device_get(stacked))])


def map_in_batches(function: Callable[[S], T], inputs: S, cost: int) -> T:
    """`vmap`, in batches small enough that `cost` numbers for each input stay in modest memory."""
    count, batch = len(jax.tree.leaves(inputs)[0]), max(1, _room.value // max(cost, 1))
    if count <= batch or on_host():
        return at_once(function, inputs)
    if batch == 1:
        return lax.map(function, inputs)
    padded = jax.tree.map(lambda a: jnp.concatenate([a, a[: -count % batch]]), inputs)
    batches = jax.tree.map(lambda a: a.reshape(len(a) // batch, batch, *a.shape[1:]), padded)
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:count], lax.map(jax.vmap(function), batches))


def sum_in_batches(function: Callable[[S], T], inputs: S, cost: int) -> T:
    """The sum of a function over inputs, batched likewise. It must be zero on an input of zeros."""
    count, batch = len(jax.tree.leaves(inputs)[0]), max(1, _room.value // max(cost, 1))
    if on_host() and count:
        return functools.reduce(functools.partial(jax.tree.map, np.add), map(function, members(inputs)))

    def total(some: S) -> T:
        return jax.tree.map(lambda a: a.sum(0), at_once(function, some))

    if count <= batch:
        return total(inputs)
    padded = jax.tree.map(lambda a: jnp.concatenate([a, jnp.zeros_like(a[: -count % batch])]), inputs)
    batches = jax.tree.map(lambda a: a.reshape(len(a) // batch, batch, *a.shape[1:]), padded)
    shapes = jax.eval_shape(total, jax.tree.map(lambda a: a[0], batches))
    zero = zeros_of(shapes)
    return lax.scan(lambda sums, some: (jax.tree.map(jnp.add, sums, total(some)), None), zero, batches)[0]
