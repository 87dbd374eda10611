"""Where each parameter stands in the flat vector that solvers and inference work on."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._linalg import ratio
from jlrs.manifold._coordinates import Complement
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
    cellwise: bool = (
        False  # whether the measurements are entries, so that effects can stand in for the intercept
    )

    @property
    def rank(self) -> int:
        return self.structure.rank

    @property
    def effects(self) -> bool:
        return self.row_effects or self.column_effects

    @property
    def effects_argument(self) -> str | None:
        """The effects as `fit` takes them."""
        return (None, "rows", "columns", "both")[self.row_effects + 2 * self.column_effects]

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
        shifts = kinds + (self.intercept and self.cellwise) - 1 if self.effects else 0
        return self.structure.gauge_size(rank) + kinds * rank + shifts

    def _effect_sides(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each kind of effect: the rows of the table that have it, and those that they are paired with."""
        is_row = np.arange(self.structure.height) < self.structure.shape[0]
        if self.structure.symmetric:
            return [(is_row, is_row)] * self.effects
        return [(is_row, ~is_row)] * self.row_effects + [(~is_row, is_row)] * self.column_effects

    def _shifts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The constant trades between effects and the intercept, each with the rows whose effects rise by 1."""
        sides, shifts = [own for own, _ in self._effect_sides()], []

        def direction(effects: np.ndarray, intercept: float) -> np.ndarray:
            table = np.pad(effects[:, None], ((0, 0), (self.rank, 0)))
            return np.append(table, intercept * np.eye(1, self.size - self.table_size))

        if len(sides) == 2:
            shifts.append((direction(1.0 * sides[1] - sides[0], 0), sides[1]))
        if sides and self.intercept and self.cellwise:
            shifts.append((direction(1.0 * sides[0], -1 - self.structure.symmetric), sides[0]))
        return shifts

    def factor_gauge(self, theta: Array) -> Array:
        """The factor's part of every gauge direction that moves it."""
        units = np.eye(self.rank, dtype=theta.dtype)[:, None, :]
        translations = [units * other[:, None] for _, other in self._effect_sides()]
        return jnp.concatenate([self.structure.gauge(theta)[0], *translations])

    def gauge(self, x: Array, penalty: Array) -> Array:
        """The directions, one a row, along which the objective is constant. Some rows may be zero."""
        theta = self.theta(x)
        tables, keeps_norm = self.factor_gauge(theta), self.structure.gauge(theta)[1]
        if self.effects:  # adding a vector to all of one factor's rows is undone by the other side's effects
            undo = [-self.structure.signed(theta).T * own for own, _ in self._effect_sides()]
            effects = jnp.concatenate([jnp.zeros((len(keeps_norm), len(theta)), x.dtype), *undo])
            tables = jnp.concatenate([tables, effects[:, :, None]], axis=2)
        flat = np.append(keeps_norm, np.zeros(len(tables) - len(keeps_norm), bool)) | (penalty == 0)
        directions = self.join(tables, jnp.zeros((len(tables), self.size - self.table_size), x.dtype))
        return jnp.vstack(
            [directions * flat[:, None], *(shift.astype(x.dtype) for shift, _ in self._shifts())]
        )

    def centred(self, x: Array, anchors: Array | None) -> Array:
        """The parameters with the same z whose factors and effects have mean zero over the anchor rows,
        wherever an effect or the intercept can take the mean."""
        if anchors is None or not self.effects:
            return x
        table, coef = self.split(x)
        theta, effects = table[:, :-1], table[:, -1]

        def mean(rows: np.ndarray, values: Array) -> Array:
            weights = (anchors & rows).astype(x.dtype)
            return ratio(weights @ values, jnp.sum(weights))

        for own, other in self._effect_sides():
            centre = mean(other, theta)
            theta -= other[:, None] * centre
            effects += own * ((theta + self.structure.symmetric * centre / 2) @ self.structure.signed(centre))
        x = self.join(jnp.column_stack([theta, effects]), coef)
        for shift, rows in self._shifts():
            x -= mean(rows, self.split(x)[0][:, -1]) * shift.astype(x.dtype)
        return x

    def horizontal_basis(self, theta: Array) -> Array:
        """An orthonormal basis of the changes in the factor that are orthogonal to the gauge."""
        return Complement(self.factor_gauge(theta).reshape(-1, theta.size)).basis().reshape(-1, *theta.shape)
