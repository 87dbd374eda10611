"""JAX's loops and maps, which on the host are Python's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._jax.host import on_host, xp

S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")


def select(condition: Array, yes: T, no: T) -> T:
    """`where` over pytrees."""
    if on_host():
        return yes if condition else no
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), yes, no)


def when(condition: Array, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if the condition holds. Unlike `cond`, a batch skips it when no member needs it."""
    return while_loop(lambda s: s[0], lambda s: (xp.array(False), update(s[1])), (condition, value))[1]


def while_loop(more: Callable[[S], Array | bool], body: Callable[[S], S], state: S, eager: bool = False) -> S:
    """`lax.while_loop`. An `eager` one is in Python off the host too, round compiled programs."""
    if not (eager or on_host()):
        return lax.while_loop(more, body, state)
    while more(state):
        state = body(state)
    return state


def fori_loop(count: int, body: Callable[[Array, S], S], state: S) -> S:
    """`lax.fori_loop` from zero."""
    if not on_host():
        return scan(lambda state, j: (body(j, state), None), state, xp.arange(count))[0]
    for j in xp.arange(count):
        state = body(j, state)
    return state


def repeat(count: int, body: Callable[[S], tuple[S, U]], state: S, eager: bool) -> tuple[S, U]:
    """`lax.scan` with no inputs. An `eager` one is in Python, round compiled programs or on the host."""
    if not eager:
        return lax.scan(lambda state, _: body(state), state, length=count)
    results = []
    for _ in range(count):
        state, result = body(state)
        results.append(result)
    return state, jax.tree.map(lambda *parts: xp.stack(parts), *results)


def members(stacked: S) -> list[S]:
    """Along the first axis of every leaf."""
    leaves, tree = jax.tree.flatten(stacked)
    return [jax.tree.unflatten(tree, [leaf[i] for leaf in leaves]) for i in range(len(leaves[0]))]


def stack(trees: Sequence[T]) -> T:
    """The inverse of `members`, on the host."""
    return jax.tree.map(lambda *parts: np.stack(parts), *trees)


def scan(body: Callable[[S, T], tuple[S, U]], state: S, inputs: T) -> tuple[S, U]:
    """`lax.scan`."""
    if not on_host():
        return lax.scan(body, state, inputs)
    if len(jax.tree.leaves(inputs)[0]) == 0:  # only a call can tell the shapes
        result = body(state, jax.tree.map(lambda a: np.zeros(a.shape[1:], a.dtype), inputs))[1]
        return state, jax.tree.map(lambda a: a[None][:0], result)
    results = []
    for one in members(inputs):
        state, result = body(state, one)
        results.append(result)
    return state, stack(results)


def each(function: Callable[[S], T], inputs: S) -> T:
    """`lax.map`."""
    return scan(lambda _, one: (None, function(one)), None, inputs)[1]


def at_once(function: Callable[[S], T], inputs: S) -> T:
    """`jax.vmap`."""
    return each(function, inputs) if on_host() else jax.vmap(function)(inputs)
