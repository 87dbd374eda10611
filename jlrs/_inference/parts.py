"""Complex targets as pairs of real ones, and the values that a structure alone fixes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jlrs._inference.contrast import Combination
from jlrs._inference.results import Interval
from jlrs._inference.targets import OfMatrix, Target
from jlrs._jax.derivatives import constant
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import replace
from jlrs._jax.types import Flat, PerTarget
from jlrs._linalg.arithmetic import eps, norm, probe
from jlrs._linalg.complex import from_parts
from jlrs._measurements.realified import is_paired
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor

_ROUNDINGS = 64  # in a value, beside its own size or that of its other part
_SIZES = np.array([1, 1 / 8, 8])  # of the factor
_TIDY = 1024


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


def joined_shape(target: Target, shape: tuple[int, ...]) -> tuple[int, ...]:
    return jax.eval_shape(lambda: joined(target, jnp.zeros(shape))).shape


def joined_interval(target: Target, interval: Interval) -> Interval:
    values = interval.estimate, interval.stderr, interval.lower, interval.upper
    return interval._with_values(*(joined(target, each) for each in values))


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
    structure, free = parameters.structure, _unconstrained(target)

    def at_each_size(x: Flat) -> Array:
        theta = structure.constrain(parameters.theta(x))
        return jax.lax.map(
            lambda size: free(parameters.with_theta(x, size * theta)).ravel(), _SIZES.astype(x.dtype)
        )

    generic = probe((2, len(x)), x.dtype) * norm(x) / len(x) ** 0.5
    values = jax.lax.map(at_each_size, jnp.vstack([generic, x]))
    sizes, reach = jnp.max(jnp.abs(constant(values)), axis=0), jnp.ptp(constant(values), axis=(0, 1))
    if is_complex(target):
        sizes, reach = (
            jnp.repeat(jnp.maximum(each[..., ::2], each[..., 1::2]), 2, -1) for each in (sizes, reach)
        )
    rounding, value = _ROUNDINGS * eps(x) * sizes, values[0, 0]
    alike = jnp.all(jnp.ptp(values, axis=0) <= rounding, axis=0) & (reach > jnp.max(rounding, axis=0))
    tidy = constant(jnp.round(value * _TIDY) / _TIDY - value)  # so that a zero or a trace comes out exactly
    return Fixed(alike, value + jnp.where(jnp.abs(tidy) <= rounding[0], tidy, 0))


def fixed_values(parameters: Parameters, target: Target, x: Flat) -> Fixed | None:
    """Such as a trace that is held, or the imaginary part of an observable. None if the structure fixes none.

    They have no gradient, so inference takes them for values that the data leave free. But a function that is only
    flat, as a threshold is, is not fixed. A value counts only if it is the same at the estimate and at generic
    points, however they are all scaled, and yet it or its other part does vary.
    """
    if not (parameters.structure.constrained or is_complex(target)):
        return None
    return _fixed(target, constant(x), parameters)
