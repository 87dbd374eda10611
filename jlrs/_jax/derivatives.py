"""Control over what JAX differentiates: derivatives given to a value, withheld from it, or refused."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, PyTree

from jlrs._jax.host import on_host
from jlrs._jax.loops import select
from jlrs._jax.tracing import as_pytree, concrete, precise
from jlrs._jax.types import Operator

T = TypeVar("T")
C = TypeVar("C", bound=Callable[..., object])
F = TypeVar("F", bound=Callable[..., Array])

HIDDEN = (  # what `refuse_derivatives` says of iterations that a derivative has reached in spite of `constant`
    "in an array that a loss, solver or kind of measurement holds outside its fields",
    "make the array a field of its class",
)


def constant(tree: T) -> T:
    """The same values with no derivatives. Under an eager `grad` they are concrete again."""
    if on_host():
        return tree
    return jax.tree.map(lambda leaf: leaf if concrete(leaf) else lax.stop_gradient(leaf), tree)


def keeping_rules(function: C) -> C:
    """The function, with the custom derivatives in it safe inside a `scan` or a `map`.

    Reverse mode there inlines a custom rule's primal as it hoists constants, and a second derivative is then wrong
    in silence. It does not look inside a checkpoint. A rule that calls its own function must go through this too.
    """
    return cast(C, jax.checkpoint(function, prevent_cse=False))


@jax.custom_batching.custom_vmap
def _batched_like(value: T, others: PyTree[Array]) -> T:
    """Under `vmap`, a value and its custom derivative must have the batch's axis together."""
    return value


@_batched_like.def_vmap
def _(size: int, batched: list[Any], value: T, others: PyTree[Array]) -> tuple[T, T]:
    spread = jax.tree.map(lambda a, has: a if has else lax.broadcast(a, (size,)), value, batched[0])
    return _batched_like(spread, others), jax.tree.map(lambda _: True, spread)


def _attach(function: Callable[..., T], value: T, arguments: tuple[PyTree[Array], ...]) -> T:
    return keeping_rules(functools.partial(_attached, function))(value, arguments)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(function: Callable[..., T], value: T, arguments: tuple[PyTree[Array], ...]) -> T:
    return value


@functools.partial(_attached.defjvp, symbolic_zeros=True)
@precise
def _(function: Callable[..., T], primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[T, T]:
    leaves, tree = jax.tree.flatten(primals[1])
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[1])) if not isinstance(t, SymbolicZero)}

    def of_moving(some: dict[int, Array]) -> T:
        return function(*jax.tree.unflatten(tree, [some.get(i, leaf) for i, leaf in enumerate(leaves)]))

    tangent = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]
    return _attach(function, *primals), tangent


def with_derivatives_of(function: Callable[..., T], value: T, *arguments: PyTree[Array]) -> T:
    """The value, with the derivatives of `function(*arguments)`, which must equal it.

    The function is traced only if something is differentiated, so it may hold no traced values of its own.
    """
    if concrete(arguments):
        return value
    return _attach(function, _batched_like(*constant((value, arguments))), arguments)


def refuse_derivatives(tree: T, what: str, mend: str = "put jax.lax.stop_gradient on its inputs") -> T:
    """The tree, which raises `ValueError` if it is differentiated."""

    def refuse(_: T) -> T:
        raise ValueError(f"JAX cannot differentiate {what}: {mend}.")

    return tree if concrete(tree) else _attached(refuse, constant(tree), (tree,))


def _poisoned(tangent: Array, where: Array, always: bool) -> Array:
    """NaN where the mask holds. In reverse mode, and unless `always` in forward mode, a zero stays zero.

    That is not linear, as JAX needs a tangent's map to be, but it never looks into the solver of a linear system.
    """

    def unless_zero(_: object, t: Array) -> Array:
        return jnp.where(where & (t != 0), jnp.nan, t)

    forward = (lambda _, t: jnp.where(where, jnp.nan, t)) if always else unless_zero
    return lax.custom_linear_solve(lambda t: t, tangent, forward, unless_zero)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _marked(value: Array, where: Array, always: bool) -> Array:
    return value


_marked.defjvp(
    lambda always, primals, dots: (
        _mark(primals[0], primals[1], always),
        _poisoned(dots[0], primals[1], always),
    )
)


def _mark(value: Array, where: ArrayLike, always: bool) -> Array:
    value = jnp.where(where, value, value)  # so that under `vmap` it has any axis that the mask has
    return keeping_rules(lambda value, where: _marked(value, where, always))(value, jnp.asarray(where))


def without_derivative(value: Array, where: ArrayLike) -> Array:
    """The value, whose derivative is NaN where the mask holds. What does not use those places is unharmed."""
    return value if concrete(value) else _mark(value, where, True)


def without_derivative_in(argument: Array, where: ArrayLike) -> Array:
    """The argument, in which the derivative is NaN where the mask holds. Those in other places are unharmed."""
    return argument if concrete(argument) else _mark(argument, where, False)


def zeros_from(x: Array, like: Array) -> Array:
    """Zeros that depend on x as far as JAX can tell, so that they can carry a missing derivative back to it."""
    zero = with_derivatives_of(lambda x: 0 * jnp.sum(x), jnp.zeros((), x.dtype), x)  # even where x is NaN
    return jnp.broadcast_to(zero, like.shape).astype(like.dtype)


def implicit(residual: Callable[[Array], Array], root: Array, solve: Callable[[Array], Array]) -> Array:
    """The root, moving with whatever the residual closes over so as to keep that residual as it is.

    `solve` inverts the residual's Jacobian at the root, which is symmetric. It is never differentiated.
    """

    def tangent_solve(jacobian: Callable[[Array], Array], b: Array) -> Array:
        return lax.custom_linear_solve(jacobian, b, lambda _, b: solve(b), symmetric=True)

    return lax.custom_root(residual, constant(root), lambda _, at: at, tangent_solve)


@jax.custom_batching.custom_vmap
def _for_any_member(condition: Array) -> Array:
    return condition


_for_any_member.def_vmap(lambda size, batched, condition: (_for_any_member(jnp.any(condition, 0)), False))


def branch(condition: Array | bool, update: Callable[[T], T], value: T) -> T:
    """Like `when`, for code that is differentiated: reverse mode cannot pass through that one's loop.

    A concrete condition is decided in Python, so that an update which is not needed is never compiled.
    """
    if concrete(condition):
        return update(value) if condition else value
    return lax.cond(
        _for_any_member(condition),
        lambda: select(jnp.asarray(condition), update(value), value),
        lambda: value,
    )


class _Lifted(eqx.Module, Generic[F]):
    """A function, and for arguments of one shape a copy that takes what it closed over as leaves."""

    func: F
    held: list[Array]
    converted: Callable[..., Array] = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __call__(self, *arguments: Array) -> Array:
        if tuple(map(jnp.shape, arguments)) != self.shapes:
            return self.func(*arguments)
        return self.converted(self.func, *arguments, *self.held)


def lifted(function: F, *like: jax.ShapeDtypeStruct) -> F:
    """`as_pytree`, with any traced arrays that the function closes over among its leaves.

    Neither `constant` nor `with_derivatives_of` could reach them otherwise.
    """
    function = as_pytree(function)
    converted, held = jax.closure_convert(operator.call, function, *like)
    return (
        cast(F, _Lifted(function, held, converted, tuple(each.shape for each in like))) if held else function
    )


@dataclasses.dataclass(frozen=True)
class Linear:
    """A linear map that knows its transpose, so that the host needs no autodiff for it."""

    forward: Operator
    backward: Operator

    def __call__(self, v: Array, /) -> Array:
        return self.forward(v)


def transposed(linear: Operator, like: Array) -> Operator:
    """The transpose of a linear map on arrays like this one."""
    if isinstance(linear, Linear):
        return linear.backward
    backward = jax.linear_transpose(linear, like)
    return lambda c: backward(c)[0]


def image_shape(function: Operator, like: Array) -> tuple[int, ...]:
    """The shape of a function's value on arrays like this one."""
    return (function(like) if on_host() else jax.eval_shape(lambda x: function(x), like)).shape
