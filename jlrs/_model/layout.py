"""Where each parameter stands in the flat vector that solvers and inference work on."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs.manifold._structures import Structure

Pair = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A flat vector is a table with one row for each row of the factor, followed by the coefficients.

    With effects the table has one more column, and (L, R) have one more for each kind of effect: a row
    effect is a column of L whose partner in R is all ones. So measurements need no code for effects.
    The intercept, if there is one, is the first coefficient.
    """

    structure: Structure
    row_effects: bool = False
    column_effects: bool = False
    intercept: bool = False
    covariates: int = 0

    @property
    def rank(self) -> int:
        return self.structure.rank

    @property
    def effects(self) -> bool:
        return self.row_effects or self.column_effects

    @property
    def width(self) -> int:
        return self.rank + self.effects

    @property
    def table_size(self) -> int:
        return self.structure.height * self.width

    @property
    def size(self) -> int:
        return self.table_size + self.intercept + self.covariates

    def split(self, x: Array) -> Pair:
        """The table and the coefficients."""
        table = x[..., : self.table_size].reshape(*x.shape[:-1], self.structure.height, self.width)
        return table, x[..., self.table_size :]

    def join(self, table: Array, coef: Array) -> Array:
        return jnp.concatenate([table.reshape(*table.shape[:-2], self.table_size), coef], axis=-1)

    def theta(self, x: Array) -> Array:
        """The stacked factor."""
        return self.split(x)[0][..., : self.rank]

    def with_theta(self, x: Array, theta: Array) -> Array:
        table, coef = self.split(x)
        return self.join(jnp.hstack([theta, table[:, self.rank :]]), coef)

    def penalised(self, x: Array) -> Array:
        """x with everything but the factor set to zero."""
        return self.with_theta(jnp.zeros_like(x), self.theta(x))

    def factors(self, x: Array, one: float = 1.0) -> Pair:
        """(L, R), effects included. x may stop after the table."""
        left, right = self.structure.split(self.split(x)[0])
        k = self.rank
        L, R = [left[:, :k]], [self.structure.signed(right[:, :k])]
        if self.row_effects:
            L, R = [*L, left[:, k:]], [*R, jnp.full_like(right[:, k:], one)]
        if self.column_effects:
            L, R = [*L, jnp.full_like(left[:, k:], one)], [*R, right[:, k:]]
        return jnp.hstack(L), jnp.hstack(R)

    def lift(self, v: Array) -> Pair:
        """The change in (L, R) along v."""
        return self.factors(v, 0.0)

    def _from_left(self, A: Array) -> Array:
        k = self.rank
        return jnp.concatenate([A[..., :k], A[..., k : self.width] * float(self.row_effects)], -1)

    def _from_right(self, A: Array) -> Array:
        effect = A[..., A.shape[-1] - self.effects :] * float(self.column_effects)
        return jnp.concatenate([self.structure.signed(A[..., : self.rank]), effect], -1)

    def pull(self, dL: Array, dR: Array) -> Array:
        """The transpose of `lift`, as a flat table."""
        return self.structure.join(self._from_left(dL), self._from_right(dR)).ravel()

    def jacobian_rows(self, x: Array) -> Pair:
        """The derivative of M[i, j] in the table's row for j, by i; and in its row for i, by j."""
        L, R = self.factors(x)
        return self._from_right(L), self._from_left(R)

    @property
    def has_effect(self) -> np.ndarray:
        """Which rows of the table have an effect."""
        if self.structure.symmetric:
            return np.full(self.structure.height, self.effects)
        return np.repeat([self.row_effects, self.column_effects], self.structure.shape)

    @property
    def in_use(self) -> np.ndarray:
        """Which flat coordinates are parameters: all but the effect slots of rows that have no effect."""
        table = np.ones((self.structure.height, self.width), bool)
        table[:, self.rank :] = self.has_effect[:, None]
        return np.append(table, np.ones(self.size - self.table_size, bool))

    def gauge_size(self, rank: Any) -> Any:
        """How many directions leave every z unchanged at the given rank."""
        kinds = self.effects if self.structure.symmetric else self.row_effects + self.column_effects
        return self.structure.gauge_size(rank) + kinds * rank + (kinds + self.intercept - 1) * self.effects

    def gauge(self, x: Array, penalty: Array) -> Array:
        """The directions, one a row, along which the objective is constant. Some rows may be zero."""
        directions, keeps_norm = self.structure.gauge(self.theta(x))
        directions = jnp.where((keeps_norm | (penalty == 0))[:, None, None], directions, 0)
        return self.join(directions, jnp.zeros((len(directions), self.size - self.table_size), x.dtype))

    def canonical(self, x: Array) -> Pair:
        """The canonical parameters with the same z, and the absolute singular values of M."""
        theta, strengths = self.structure.canonical(self.theta(x))
        return self.with_theta(x, theta), strengths
