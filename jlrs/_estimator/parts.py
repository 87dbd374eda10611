"""Complex targets as pairs of real ones, and the values that a structure alone fixes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jlrs._complex import from_parts
from jlrs._derivatives import constant
from jlrs._inference.contrast import Combination
from jlrs._inference.results import Interval
from jlrs._inference.targets import OfMatrix, Target
from jlrs._linalg import eps, probe
from jlrs._measurements.realified import is_paired
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._tracing import compiled_quickly, replace
from jlrs._types import Flat, PerTarget

_ROUNDINGS = 300  # in a value, beside how much it or its other part can vary


class InParts(eqx.Module):
    """A complex function of M, with its parts along a new last axis."""

    function: Callable[[Array], Array]

    def __call__(self, M: Array) -> Array:
        value = jnp.asarray(self.function(M))
        return jnp.stack([value.real, value.imag], axis=-1)


def is_complex(target: Target) -> bool:
    """Whether its values come in twos, the real part first."""
    if isinstance(target, Combination):
        return is_complex(target.predictor)
    if isinstance(target, Predictor):
        return is_paired(target.X)
    return isinstance(target, OfMatrix) and isinstance(target.function, InParts)


def joined(target: Target, values: Array) -> Array:
    """Values in a target's own shape, after any leading axes, as users see them."""
    if not is_complex(target):
        return values
    return from_parts(values) if isinstance(target, Predictor) else from_parts(values)[..., 0]


def joined_interval(target: Target, interval: Interval) -> Interval:
    names = ("estimate", "stderr", "lower", "upper")
    return replace(interval, **{name: joined(target, getattr(interval, name)) for name in names})


def _unconstrained(target: Target) -> Target:
    if isinstance(target, Combination):
        return replace(target, predictor=_unconstrained(target.predictor))
    parameters = cast(Predictor, target).parameters  # every other target of a user's has them too
    return replace(
        target, parameters=dataclasses.replace(parameters, structure=parameters.structure.relaxed())
    )


class Fixed(NamedTuple):
    """Which values are the same for every matrix of a structure, and what they are."""

    where: Bool[Array, " targets"]
    values: PerTarget


@compiled_quickly("parameters")
def _fixed(target: Target, x: Flat, parameters: Parameters) -> Fixed:
    points = probe((3, len(x)), x.dtype) * jnp.array([[0.5], [1], [2]], x.dtype) / len(x) ** 0.5
    held, free = (
        jax.lax.map(lambda at, f=f: f(at).ravel(), points) for f in (target, _unconstrained(target))
    )
    reach = constant(jnp.ptp(free, axis=0))
    if is_complex(target):
        reach = jnp.repeat(jnp.maximum(reach[::2], reach[1::2]), 2)
    rounding = _ROUNDINGS * eps(x) * reach
    # To a whole number of units, so that a zero or a trace comes out exactly.
    unit = jnp.ldexp(jnp.ones_like(reach), jnp.frexp(rounding)[1])
    exact = held[0] + constant(jnp.round(held[0] / unit) * unit - held[0])
    return Fixed(jnp.ptp(held, axis=0) < rounding, exact)


def fixed_values(parameters: Parameters, target: Target, x: Flat) -> Fixed | None:
    """Such as a trace that is held, or the imaginary part of an observable. None if the structure fixes none.

    They have no gradient, so inference takes them for values that the data leave free. But a function that is only
    flat, as a threshold is, is not fixed: a value counts only if it varies without the constraint, or its other
    part does.
    """
    if not (parameters.structure.constrained or is_complex(target)):
        return None
    return _fixed(target, constant(x), parameters)
