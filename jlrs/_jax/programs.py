"""Which functions are compiled, and how."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax

from jlrs._jax.host import from_host, on_host, to_host
from jlrs._jax.tracing import eager, platform, precise

F = TypeVar("F", bound=Callable[..., object])
LARGE = 2**15  # numbers, from which a program's speed matters more than its compilation
# Where XLA still has its older code generator, that compiles in half the time, and its code is no slower.
CPU_OPTIONS: dict[str, int | str] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
_UNOPTIMISED: dict[str, int | str] = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,simplify-while-loops",
}


def compiled(*static: str) -> Callable[[F], F]:
    """`jax.jit` with full-precision products and the named arguments static."""

    def decorate(function: F) -> F:
        return cast(F, jax.jit(precise(function), static_argnames=static))

    return decorate


def compiled_quickly(*static: str) -> Callable[[F], F]:
    """Like `compiled`, but an eager call on a CPU has `CPU_OPTIONS`, and no optimiser for small arguments.

    Optimising would take seconds and save microseconds.
    """

    def decorate(function: F) -> F:
        traced, large, small = (
            jax.jit(precise(function), static_argnames=static, compiler_options=options)
            for options in (None, CPU_OPTIONS, CPU_OPTIONS | _UNOPTIMISED)
        )

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            if platform() != "cpu" or not eager(args, kwargs):
                return traced(*args, **kwargs)  # `jit` allows no compiler options below the top
            size = max(sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(each)) for each in args)
            program = small if size <= LARGE else large
            return (from_host(program) if on_host() else program)(*args, **kwargs)

        return cast(F, call)

    return decorate


def always_compiled(*static: int) -> Callable[[F], F]:
    """`needs_jax` for a small kernel that the host calls thousands of times: optimised, and quick to call."""

    def decorate(function: F) -> F:
        program = from_host(jax.jit(function, static_argnums=static, compiler_options=CPU_OPTIONS))
        return cast(F, functools.wraps(function)(lambda *args: (program if on_host() else function)(*args)))

    return decorate


def needs_jax(function: F) -> F:
    """A function that NumPy cannot run, so the host compiles it. Elsewhere it is traced with its caller."""
    program = compiled_quickly()(function)
    return cast(F, functools.wraps(function)(lambda *args: (program if on_host() else function)(*args)))


def fused(function: F) -> F:
    """A pass over arrays, which the host compiles if one is large: NumPy would make a pass for each operation."""
    program = from_host(jax.jit(precise(function), compiler_options=CPU_OPTIONS))

    @functools.wraps(function)
    def call(*args: object) -> object:
        large = on_host() and any(getattr(each, "size", 0) >= LARGE for each in args)
        return (program if large else function)(*args)

    return cast(F, call)


def traced_once(function: F, static_argnums: int | None = None) -> F:
    """For a function that a program uses in many places."""
    jitted = jax.jit(function, static_argnums=static_argnums)
    return cast(F, functools.wraps(function)(lambda *args: (function if on_host() else jitted)(*args)))


def _on_one_cpu(args: tuple[object, ...]) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    devices = {device for array in arrays for device in array.sharding.device_set}
    return len(devices) <= 1 and devices <= set(jax.local_devices(backend="cpu"))


def hosted(function: F, otherwise: F | None = None) -> F:
    """The function, run on the host in an eager call on one CPU device, unless a positional argument needs JAX.

    Any callable does, and an argument can say so by `_portable`. Then `otherwise` runs, if it is given.
    """

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        suits = all(getattr(each, "_portable", not callable(each)) for each in args)
        if on_host():
            return (function if suits else from_host(otherwise or function))(*args, **kwargs)
        suits = suits and platform() == "cpu" and eager(args) and _on_one_cpu(args)
        return (to_host(function) if suits else otherwise or function)(*args, **kwargs)

    return cast(F, call)


def portable(*static: str) -> Callable[[F], F]:
    """`hosted`, and otherwise `compiled_quickly`."""
    return lambda function: hosted(function, compiled_quickly(*static)(function))
