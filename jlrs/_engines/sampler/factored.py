"""Many small precision matrices, factored. The batch is the last axis, so every step is a vector operation."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.arrays import written_at
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import fori_loop
from jlrs._linalg.arithmetic import eps
from jlrs._linalg.blocks import from_triangles

Vectors: TypeAlias = Float[Array, "width batch"]
Matrices: TypeAlias = Float[Array, "width width batch"]


def _times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return xp.einsum("abn,bn->an", matrices, vectors) if on_host() else xp.sum(matrices * vectors, axis=1)


class Factored(NamedTuple):
    """The inverse of each precision's Cholesky factor."""

    inverse: Matrices

    @classmethod
    def of(cls, triangles: Float[Array, "triangle batch"]) -> "Factored":
        """A row at a time. The diagonal is raised by its rounding error, which only shortens a move."""
        places = xp.asarray(from_triangles(np.arange(len(triangles), dtype=np.int32)))
        width, rounding = len(places), 16 * len(places) * eps(triangles)

        def border(k: Array, found: Matrices) -> Matrices:
            done = slice(k if on_host() else width)  # the rest are zeros, which a program cannot skip
            row, own = _times(found[done, done], triangles[places[k, done]]), triangles[places[k, k]]
            scale = xp.maximum((1 + rounding) * own - (row * row).sum(0), rounding * own) ** -0.5
            found = written_at(found, (k, done), _times(found[done, done].swapaxes(0, 1), row) * -scale)
            return written_at(found, (k, k), scale)

        return cls(fori_loop(width, border, xp.zeros((width, width, triangles.shape[1]), triangles.dtype)))

    def whiten(self, gradients: Vectors) -> Vectors:
        own = np.ascontiguousarray(gradients, self.inverse.dtype) if on_host() else gradients
        return _times(self.inverse, xp.asarray(own)).astype(gradients.dtype)

    def colour(self, whitened: Vectors) -> Vectors:
        """It turns standard normals into errors of the precision."""
        return _times(self.inverse.swapaxes(0, 1), whitened.astype(self.inverse.dtype)).astype(whitened.dtype)
