"""A normal distribution for each row of the embedding, independent of the others, and what it says of entries.

An entry is `z = u_i' S u_j + effects + ...`, for the signs S. It is linear in row i, with the *features* of row j
as its slope: `f_j = (S u_j, 1)`. So its variance is `f_j' C_i f_j + f_i' C_j f_i + tr(D C_i D C_j)`, for the rows'
covariances C and `D = diag(S, 0)`. On the diagonal of a symmetric matrix one row plays both parts. There the
variance is twice that, and the mean gains `tr(D C_i)`.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.host import Module
from jlrs._jax.types import Blocks, Embedding, Flat, PerMeasurement, PerRow, Triangles
from jlrs._linalg.blocks import diagonals, from_triangles, outer_triangles, triangles
from jlrs._measurements import Entries
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor


class MeanField(Module):
    """The coefficients are points. A slot of the embedding that is not in use has mean and variance zero."""

    x: Flat
    triangles: Triangles  # of the covariances
    parameters: Parameters = eqx.field(static=True)

    @property
    def means(self) -> Embedding:
        return self.parameters.split(self.x)[0]

    @property
    def signs(self) -> Float[np.ndarray, " width"]:
        """The diagonal of D."""
        return np.array(self.parameters.structure.signs + (0,) * self.parameters.effects, self.x.dtype)

    @property
    def covariances(self) -> Blocks:
        return from_triangles(self.triangles)

    def signed(self, packed: Triangles) -> Triangles:
        """`D @ block @ D` for each."""
        return packed * outer_triangles(self.signs)

    def features(self) -> Embedding:
        left, right = (side[:, : self.parameters.width] for side in self.parameters.jacobian_rows(self.x))
        return left if self.parameters.structure.symmetric else jnp.vstack([left, right])

    def on_diagonal(self, X: Entries) -> PerMeasurement | float:
        """1 for an entry whose row and column are one row of the embedding, else 0."""
        return (X.rows == X.cols).astype(self.x.dtype) if self.parameters.structure.symmetric else 0.0

    def diagonal_excess(self) -> PerRow:
        """By how much the mean of `M[i, i]` exceeds its value at the rows' means, if M is symmetric."""
        return diagonals(self.triangles) @ self.signs

    def mean(self, predictor: Predictor) -> PerMeasurement:
        """Of each measurement's z."""
        X, z = predictor.X, predictor(self.x)
        if not self.parameters.structure.symmetric:
            return z
        if isinstance(X, Entries):
            return z + self.on_diagonal(X) * self.diagonal_excess()[X.rows]
        return z + X.apply(jnp.diag(self.diagonal_excess()), jnp.eye(X.shape[0], dtype=z.dtype))

    def packed(self) -> tuple[Array, Array, Array]:
        """C, ff' and DCD for each row, as vectors such that the first's inner product with another is a trace."""
        twice = triangles(2 - np.eye(self.parameters.width, dtype=self.x.dtype))
        return twice * self.triangles, outer_triangles(self.features()), self.signed(self.triangles)

    def variance(self, X: Entries) -> PerMeasurement:
        """Of each entry's z."""
        (covariances, squares, signed), split = self.packed(), self.parameters.structure.split
        left = jnp.hstack([split(covariances)[0], split(squares)[0]])
        right = jnp.hstack([split(squares + signed)[1], split(covariances)[1]])
        return jnp.maximum(X._apply_wide(left, right), 0) * (1 + self.on_diagonal(X))

    def partner_sums(self, X: Entries, h: PerMeasurement, packed: Triangles) -> Triangles:
        """For each row, the sum of h times the triangle of each row that its entries pair it with."""
        structure = self.parameters.structure
        return structure.join(*X.squared(h * (1 + self.on_diagonal(X)))(*structure.split(packed)))
