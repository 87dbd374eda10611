"""Orthonormal coordinates on the horizontal space, by Householder reflections of the vertical directions."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled
from jlrs._jax.types import Count, Directions, Factor, Flat, Numbers
from jlrs._linalg.arithmetic import norm, ratio
from jlrs.manifold._geometry import Matrix, Tangent, floats, from_real_form, real_form, rotations_of

_Coordinates: TypeAlias = Float[Array, " free"]


class Complement:
    """Orthonormal coordinates on the orthogonal complement of some independent flat directions."""

    def __init__(self, directions: Directions) -> None:
        self.count, size = directions.shape
        self.size = size - self.count

        def eliminate(rest: Directions, j: Count) -> tuple[Directions, Flat]:
            u = jnp.where(jnp.arange(size) >= j, rest[j], 0)
            u = u.at[j].add(jnp.where(u[j] < 0, -1, 1) * norm(u))
            u = u * ratio(2**0.5, norm(u))
            return rest - jnp.outer(rest @ u, u), u

        self.mirrors = (
            lax.scan(eliminate, directions, jnp.arange(self.count))[1] if self.count else directions
        )

    def _reflect(self, z: Flat, reverse: bool) -> Flat:
        return lax.scan(lambda z, u: (z - (z @ u) * u, None), z, self.mirrors, reverse=reverse)[0]

    def coordinates(self, z: Flat | Tangent) -> _Coordinates:
        return self._reflect(z.ravel(), False)[self.count :]

    def vector(self, coordinates: _Coordinates) -> Flat:
        return self._reflect(jnp.pad(coordinates, (self.count, 0)), True)

    def basis(self) -> Float[Array, "free size"]:
        size = 3 * self.size**2 * self.mirrors.dtype.itemsize
        require_memory("The horizontal basis", size, "manifold.coordinates and from_coordinates need none")
        return jax.vmap(self.vector)(jnp.eye(self.size, dtype=self.mirrors.dtype))


def horizontal_frame(theta: Factor) -> Complement:
    return Complement(real_form(rotations_of(theta)).reshape(-1, real_form(theta).size))


@compiled()
def horizontal_basis(theta: Matrix) -> Float[Array, "free height rank"]:
    """An orthonormal basis of the horizontal space: shape (d', d, k), with d' = dk - k(k-1)/2.

    For a complex theta it is a basis over the reals, and d' = 2dk - k^2.
    For the same coordinates at `theta @ Q`, use this basis times Q: a basis computed there is another one.
    """
    (theta,) = floats(theta)
    return from_real_form(horizontal_frame(theta).basis(), theta)


@compiled()
def coordinates(theta: Matrix, Z: Matrix) -> _Coordinates:
    """The d' inner products of Z with `horizontal_basis(theta)`, without forming the basis."""
    theta, Z = floats(theta, Z)
    return horizontal_frame(theta).coordinates(real_form(Z))


@compiled()
def from_coordinates(theta: Matrix, coordinates: Numbers) -> Tangent:
    """The horizontal vector with the given coordinates, without forming the basis."""
    (theta,) = floats(theta)
    frame = horizontal_frame(theta)
    values = jnp.asarray(coordinates, theta.real.dtype)
    if values.shape != (frame.size,):
        raise ValueError(f"coordinates must have shape ({frame.size},), not {values.shape}.")
    return from_real_form(frame.vector(values), theta)
