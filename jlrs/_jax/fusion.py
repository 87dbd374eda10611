"""Keeping a CPU's compiler from fusing kernels that run faster apart."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlrs._jax import programs
from jlrs._jax.host import on_host
from jlrs._jax.programs import LARGE
from jlrs._jax.tracing import platform

_compiled = functools.cache(programs.fused)


def large_on_a_cpu(array: Array) -> bool:
    return array.size >= LARGE and platform() == "cpu"


def unfused(kernel: Callable[..., Array], *arguments: Array) -> Array:
    """Run a kernel as a compilation unit of its own, if its last argument is large.

    On a CPU, XLA otherwise fuses an operand's computation into a gather and repeats it for every read, or fuses
    the kernel into a concatenation and no longer vectorises it. Either is ten times slower. It fuses across
    `optimization_barrier` there, but not across a conditional. The host compiles it, and keeps the program.
    """
    if not large_on_a_cpu(arguments[-1]):
        return kernel(*arguments)
    if on_host():
        return _compiled(kernel)(*arguments)
    out = jax.eval_shape(kernel, *arguments)
    always = lax.optimization_barrier(True)
    return lax.cond(always, kernel, lambda *_: jnp.zeros(out.shape, out.dtype), *arguments)
