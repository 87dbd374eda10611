"""What is added to the losses: a function of the factor and the effects."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlrs._jax.host import Module, xp
from jlrs._jax.types import Factor, Flag, Flat, Scalar
from jlrs._model.parameters import Invariances, Parameters


class Penalty(Module):
    """A sum of smooth convex terms, one for each coordinate, that is least at zero.

    A subclass defines `__call__`. The gradient, the curvature and what is left free follow by autodiff.
    `isotropic` promises that the factor counts only through its norm, so that a fit may rotate and balance it.
    """

    isotropic: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, factor: Factor, effects: Float[Array, "height kinds"]) -> Scalar:
        """The value. `effects` has one column, or none if the model has no effects."""

    def value(self, parameters: Parameters, x: Flat) -> Scalar:
        embedding = parameters.split(x)[0]
        return self(embedding[:, : parameters.rank], embedding[:, parameters.rank :])

    def gradient(self, parameters: Parameters, x: Flat) -> Flat:
        return jax.grad(self.value, 1)(parameters, xp.asarray(x))

    def curvature(self, parameters: Parameters, x: Flat) -> Flat:
        """The diagonal of the Hessian, which has nothing else."""
        return jax.jvp(lambda x: self.gradient(parameters, x), (x,), (xp.ones_like(x),))[1]

    def invariances(self, parameters: Parameters, dtype: jnp.dtype) -> Invariances:
        """What the penalty leaves free."""
        free = parameters.split(self.curvature(parameters, xp.zeros(parameters.size, dtype)))[0] == 0
        factor = xp.all(free[:, : parameters.rank])
        return Invariances(factor, factor | self.isotropic, xp.all(free[:, parameters.rank :]))

    def valid(self) -> Flag:
        """False if there is bad input that could not be refused because it was traced."""
        return xp.array(True)

    def as_ridge(self) -> Scalar:
        """The ridge that this is; NaN if it is none."""
        return xp.array(xp.nan)

    def plus_ridge(self, extra: Scalar) -> "Penalty":
        return _Sum(self, Ridge(extra))


class Ridge(Penalty):
    """`strength / 2 * |factor|^2`."""

    strength: Scalar
    isotropic = True

    def __call__(self, factor: Factor, effects: Float[Array, "height kinds"]) -> Scalar:
        return self.strength / 2 * xp.sum(factor**2)

    # Closed forms, since a fit asks dozens of times and autodiff is slow to trace.
    def gradient(self, parameters: Parameters, x: Flat) -> Flat:
        return self.curvature(parameters, x) * x

    def curvature(self, parameters: Parameters, x: Flat) -> Flat:
        return self.strength * parameters.in_factor(x.dtype)

    def invariances(self, parameters: Parameters, dtype: jnp.dtype) -> Invariances:
        return Invariances((self.strength == 0) | (parameters.rank == 0), True, True)

    def valid(self) -> Flag:
        return xp.isfinite(self.strength) & (self.strength >= 0)

    def as_ridge(self) -> Scalar:
        return self.strength

    def plus_ridge(self, extra: Scalar) -> Penalty:
        return Ridge(self.strength + extra)


class _Sum(Penalty):
    """A penalty and a ridge."""

    penalty: Penalty
    ridge: Ridge

    def __call__(self, factor: Factor, effects: Float[Array, "height kinds"]) -> Scalar:
        return self.penalty(factor, effects) + self.ridge(factor, effects)

    @property
    def isotropic(self) -> bool:  # type: ignore[override]
        return self.penalty.isotropic
