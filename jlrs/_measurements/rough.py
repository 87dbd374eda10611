"""Products in float32, for the start and the inner iterations of a float64 solve."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._measurements.base import Measurements, Pair, Products


def _unit(values: Array, axis: int | None = None) -> Array:
    largest = jnp.max(jnp.abs(values), axis)
    return jnp.where(largest > 0, largest, 1)


def _single(values: Array, unit: Array) -> Array:
    return (values * (1 / unit)).astype(jnp.float32)


class Rough(eqx.Module):
    """Measurements in float32, divided by `unit`. Their products read half the bytes.

    Every operand is scaled into float32's range, the factors column by column, so units do not matter.
    """

    X: Measurements
    unit: Array

    @classmethod
    def of(cls, X: Measurements, dtype: Any) -> "Rough | None":
        """None unless the problem is in float64 and X gains from such a version."""
        found = X.single() if dtype == jnp.float64 else None
        return found and cls(*found)

    def adjoint(self, w: Array) -> Products:
        """`Measurements.adjoint`, to float32's precision."""
        largest = _unit(w)
        multiply = self.X.adjoint(_single(w, largest))

        def product(L: Array, R: Array) -> Pair:
            left, right = _unit(L, 0), _unit(R, 0)
            GR, GL = multiply(_single(L, left), _single(R, right))
            return GR * (largest * self.unit * right), GL * (largest * self.unit * left)

        return product

    def curvature(self, w: Array, L: Array, R: Array) -> Products:
        """`Measurements.curvature`, to float32's precision."""
        heaviest, left, right = _unit(w), jnp.max(jnp.abs(L), 0), jnp.max(jnp.abs(R), 0)
        units = (jnp.where(side > 0, side, 1) for side in (left, right))
        multiply = self.X.curvature(_single(w, heaviest), *map(_single, (L, R), units))

        def product(dL: Array, dR: Array) -> Pair:
            dL, dR = dL * right, dR * left
            largest = _unit(jnp.vstack([dL, dR]))
            GR, GL = multiply(_single(dL, largest), _single(dR, largest))
            scale = heaviest * self.unit * largest * self.unit
            return GR * (scale * right), GL * (scale * left)

        return product
