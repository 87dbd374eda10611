"""Indices out of range in a user's function, which JAX would clamp in silence.

A read that says what to do out of range, by its `mode`, is left alone: JAX's own functions rely on those.
"""

import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Flag


def _reads(equation: core.JaxprEqn) -> bool:
    name, mode = equation.primitive.name, equation.params.get("mode")
    return name == "dynamic_slice" or (name, mode) == ("gather", jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def _has_reads(program: core.Jaxpr) -> bool:
    return any(
        _has_reads(each.params["jaxpr"].jaxpr) if each.primitive.name == "jit" else _reads(each)
        for each in program.eqns
    )


def _inside(equation: core.JaxprEqn, array: Array, *indices: Array) -> Flag:
    last = np.subtract(array.shape, equation.params["slice_sizes"])
    if equation.primitive.name == "gather":
        starts, last = indices[0], last[list(equation.params["dimension_numbers"].start_index_map)]
    else:
        starts = jnp.array(indices)
    return jnp.all((starts >= 0) & (starts <= last))


def _checks(program: core.ClosedJaxpr, arguments: Sequence[Array]) -> Iterator[Flag]:
    """Run a program, with a flag for each read outside its loops and branches."""
    inputs = (*program.jaxpr.constvars, *program.jaxpr.invars)
    known = dict(zip(inputs, (*program.consts, *arguments), strict=True))
    for each in program.eqns:
        values = [v.val if isinstance(v, core.Literal) else known[v] for v in each.invars]
        if _reads(each):
            yield _inside(each, *values)
        elif each.primitive.name == "jit" and _has_reads(each.params["jaxpr"].jaxpr):
            yield from _checks(each.params["jaxpr"], values)
        inputs = tuple(dict.fromkeys(v for v in each.invars if not isinstance(v, core.Literal)))
        step = core.Jaxpr(
            [], inputs, each.outvars, [each], each.effects, program.jaxpr.debug_info.with_unknown_names()
        )
        results = core.jaxpr_as_fun(core.ClosedJaxpr(step, []))(*map(known.get, inputs))
        known.update(zip(each.outvars, results, strict=True))


@compiled_quickly()
def _valid(function: Callable[[Array], Array], at: Array) -> Flag:
    return jnp.all(jnp.array([*_checks(jax.make_jaxpr(lambda at: function(at))(at), [at])]))


def in_range(
    name: str, function: Callable[[Array], Array], like: jax.ShapeDtypeStruct, at: Callable[[], Array]
) -> Flag | None:
    """Refuse a pytree function that reads outside an array, at a point that is found only if it is needed.

    If the answer is traced, give whether it stays inside.
    """
    if not _has_reads(jax.make_jaxpr(operator.call)(function, like).jaxpr):
        return None
    if not concrete(valid := _valid(function, jax.lax.stop_gradient(at()))):
        return valid
    if not valid:
        raise ValueError(
            f"{name} has an index out of range. Its argument has shape {like.shape}, and indices start at 0."
        )
    return None
