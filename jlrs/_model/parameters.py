"""The flat real vector that solvers and inference work on, and the pair (L, R) that it stands for."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jlrs._jax.host import xp
from jlrs._jax.memory import require_memory
from jlrs._jax.types import (
    Coefficients,
    Count,
    Directions,
    Embedding,
    Factor,
    Flag,
    Flat,
    Left,
    Pair,
    Right,
    RowMask,
)
from jlrs._linalg.arithmetic import ratio
from jlrs.manifold._coordinates import Complement
from jlrs.manifold._structures import Structure


class Invariances(NamedTuple):
    """What a penalty does not depend on."""

    factor: Flag | bool
    rotations: Flag | bool  # of the factor
    effects: Flag | bool


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A flat vector is an embedding, with one row for each row of the factor, followed by the coefficients.

    With effects the embedding has one more column, and (L, R) have one more for each kind of effect: a row
    effect is a column of L whose partner in R is all ones. So measurements need no code for effects.
    The intercept, if there is one, is the first coefficient.
    """

    structure: Structure
    row_effects: bool = False
    column_effects: bool = False
    intercept: bool = False
    covariates: int = 0
    cellwise: bool = False  # whether the measurements are entries, so that effects can act as the intercept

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
    def embedding_size(self) -> int:
        return self.structure.height * self.width

    @property
    def size(self) -> int:
        return self.embedding_size + self.intercept + self.covariates

    @property
    def has_linear_terms(self) -> bool:
        return self.size > self.structure.height * self.rank

    def split(self, x: Flat) -> tuple[Embedding, Coefficients]:
        """The embedding and the coefficients."""
        embedding = x[..., : self.embedding_size].reshape(*x.shape[:-1], self.structure.height, self.width)
        return embedding, x[..., self.embedding_size :]

    def join(self, embedding: Embedding, coef: Coefficients) -> Flat:
        return xp.concatenate([embedding.reshape(*embedding.shape[:-2], self.embedding_size), coef], axis=-1)

    def theta(self, x: Flat) -> Factor:
        """The stacked factor."""
        return self.split(x)[0][..., : self.rank]

    def with_theta(self, x: Flat, theta: Factor) -> Flat:
        embedding, coef = self.split(x)
        return self.join(xp.hstack([theta, embedding[:, self.rank :]]), coef)

    def in_factor(self, dtype: DTypeLike) -> Flat:
        """1 at the factor's coordinates, else 0."""
        return self.with_theta(xp.zeros(self.size, dtype), xp.ones((self.structure.height, self.rank), dtype))

    def _constrain(self, embedding: Embedding) -> Embedding:
        return xp.hstack([self.structure.constrain(embedding[:, : self.rank]), embedding[:, self.rank :]])

    def _sides(self, embedding: Embedding, one: float) -> Pair:
        """The affine part of the map to (L, R); with `one=0`, its linear part."""
        left, right = self.structure.split(embedding)
        if self.width == 0:  # measurements are never asked about a pair without columns
            return xp.zeros((len(left), 1), left.dtype), xp.zeros((len(right), 1), left.dtype)
        k = self.rank
        L, R = [left[:, :k]], [self.structure.signed(right[:, :k])]
        if self.row_effects:
            L, R = [*L, left[:, k:]], [*R, xp.full_like(right[:, k:], one)]
        if self.column_effects:
            L, R = [*L, xp.full_like(left[:, k:], one)], [*R, right[:, k:]]
        return xp.hstack(L), xp.hstack(R)

    def factors(self, x: Flat) -> Pair:
        """(L, R), effects included."""
        embedding = self.split(x)[0]
        return self._sides(self._constrain(embedding) if self.structure.constrained else embedding, 1.0)

    def pushforward(self, x: Flat, v: Flat) -> Pair:
        """The change in (L, R) along v, which may stop after the embedding."""
        change = self.split(v)[0]
        if self.structure.constrained:
            change = jax.jvp(self._constrain, (self.split(x)[0],), (change,))[1]
        return self._sides(change, 0.0)

    def second_order_change(self, x: Flat, directions: Directions) -> Pair:
        """Half the second derivative of (L, R), summed over the directions. Only a constraint gives any."""

        def second(v: Embedding) -> Embedding:
            return jax.jvp(lambda at: jax.jvp(self._constrain, (at,), (v,))[1], (self.split(x)[0],), (v,))[1]

        return self._sides(jax.vmap(second)(self.split(directions)[0]).sum(0) / 2, 0.0)

    def _from_left(self, A: Array) -> Array:
        k = self.rank
        return xp.concatenate([A[..., :k], A[..., k : self.width] * float(self.row_effects)], -1)

    def _from_right(self, A: Array) -> Array:
        effect = A[..., A.shape[-1] - self.effects :] * float(self.column_effects)
        return xp.concatenate([self.structure.signed(A[..., : self.rank]), effect], -1)

    def pullback(self, x: Flat, dL: Left, dR: Right) -> Float[Array, " embedding"]:
        """The transpose of `pushforward`, as a flat embedding."""
        change = self.structure.join(self._from_left(dL), self._from_right(dR))
        if self.structure.constrained:
            (change,) = jax.vjp(self._constrain, self.split(x)[0])[1](change)
        return change.ravel()

    def jacobian_rows(self, x: Flat) -> tuple[Float[Array, "rows width"], Float[Array, "columns width"]]:
        """The derivative of M[i, j] in the embedding's row for j, by i; and in its row for i, by j."""
        L, R = self.factors(x)
        return self._from_right(L), self._from_left(R)

    @property
    def has_effect(self) -> np.ndarray:
        """Which rows of the embedding have an effect."""
        if self.structure.symmetric:
            return np.full(self.structure.height, self.effects)
        return np.repeat([self.row_effects, self.column_effects], self.structure.shape)

    @property
    def has_parameters(self) -> np.ndarray:
        """Which rows of the embedding hold anything to estimate."""
        return self.has_effect | (self.rank > 0)

    @property
    def in_use(self) -> np.ndarray:
        """Which flat coordinates are parameters: all but the effect slots of rows that have no effect."""
        embedding = np.ones((self.structure.height, self.width), bool)
        embedding[:, self.rank :] = self.has_effect[:, None]
        return np.append(embedding, np.ones(self.size - self.embedding_size, bool))

    def gauge_size(self, rank: Count | int) -> Count | int:
        """How many directions leave every z unchanged at the given rank."""
        kinds = self.effects if self.structure.symmetric else self.row_effects + self.column_effects
        shifts = kinds + (self.intercept and self.cellwise) - 1 if self.effects else 0
        return self.structure.gauge_size(rank) + kinds * rank + shifts

    def _effect_sides(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each kind of effect: the rows of the embedding that have it, and those that they are paired with."""
        is_row = np.arange(self.structure.height) < self.structure.shape[0]
        if self.structure.symmetric:
            return [(is_row, is_row)] * self.effects
        return [(is_row, ~is_row)] * self.row_effects + [(~is_row, is_row)] * self.column_effects

    def _shifts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The constant trades between effects and the intercept, each with the rows whose effects rise by 1."""
        sides, shifts = [own for own, _ in self._effect_sides()], []

        def direction(effects: np.ndarray, intercept: float) -> np.ndarray:
            embedding = np.pad(effects[:, None], ((0, 0), (self.rank, 0)))
            return np.append(embedding, intercept * np.eye(1, self.size - self.embedding_size))

        if len(sides) == 2:
            shifts.append((direction(1.0 * sides[1] - sides[0], 0), sides[1]))
        if sides and self.intercept and self.cellwise:
            shifts.append((direction(1.0 * sides[0], -1 - self.structure.symmetric), sides[0]))
        return shifts

    def level(self) -> np.ndarray | None:
        """A direction that raises every z by 1: the intercept's, or else that of the first kind of effect."""
        if self.intercept:
            return np.eye(1, self.size, self.embedding_size)[0]
        if not (self.effects and self.cellwise):
            return None
        effects = self._effect_sides()[0][0] / (1 + self.structure.symmetric)
        return np.append(np.pad(effects[:, None], ((0, 0), (self.rank, 0))), np.zeros(self.covariates))

    def uncentred(self, x: Flat, origin: Float[Array, " covariates"] | None) -> Flat:
        """From parameters for covariates less their origin, those that give the same z without that."""
        if origin is None:
            return x
        return x - xp.sum(x[self.size - self.covariates :] * origin) * xp.asarray(self.level(), x.dtype)

    def factor_gauge(self, theta: Factor) -> Float[Array, "directions height rank"]:
        """The factor's part of every gauge direction that moves it."""
        units = np.eye(self.rank, dtype=theta.dtype)[:, None, :]
        translations = [units * other[:, None] for _, other in self._effect_sides()]
        return xp.concatenate([self.structure.gauge(theta)[0], *translations])

    def gauge(self, x: Flat, free: Invariances) -> Directions:
        """The directions, one a row, along which the objective is constant. Some rows may be zero."""
        size = 3 * int(self.gauge_size(self.rank)) * self.size * x.dtype.itemsize
        require_memory(f"The gauge at rank {self.rank}", size, "lower the rank")
        theta = self.theta(x)
        motions, keeps_norm = self.factor_gauge(theta), self.structure.gauge(theta)[1]
        if self.effects:  # adding a vector to all of one factor's rows is undone by the other side's effects
            undo = [-self.structure.signed(theta).T * own for own, _ in self._effect_sides()]
            effects = xp.concatenate([xp.zeros((len(keeps_norm), len(theta)), x.dtype), *undo])
            motions = xp.concatenate([motions, effects[:, :, None]], axis=2)
        rotates = np.append(keeps_norm, np.zeros(len(motions) - len(keeps_norm), bool))
        spares_effects = np.arange(len(motions)) < len(keeps_norm)
        flat = xp.asarray(rotates & free.rotations | free.factor) & (spares_effects | free.effects)
        directions = self.join(motions, xp.zeros((len(motions), self.size - self.embedding_size), x.dtype))
        return xp.vstack(
            [
                directions * flat[:, None],
                *(shift.astype(x.dtype) * free.effects for shift, _ in self._shifts()),
            ]
        )

    def centred(self, x: Flat, anchors: RowMask | None) -> Flat:
        """The parameters with the same z whose factors and effects have mean zero over the anchor rows,
        wherever an effect or the intercept can take the mean."""
        if anchors is None or not self.effects:
            return x
        embedding, coef = self.split(x)
        theta, effects = embedding[:, :-1], embedding[:, -1]

        def mean(rows: np.ndarray, values: Array) -> Array:
            weights = (anchors & rows).astype(x.dtype)
            return ratio(weights @ values, xp.sum(weights))

        for own, other in self._effect_sides():
            centre = mean(other, theta)
            theta = theta - other[:, None] * centre
            effects = effects + own * (
                (theta + self.structure.symmetric * centre / 2) @ self.structure.signed(centre)
            )
        x = self.join(xp.column_stack([theta, effects]), coef)
        for shift, rows in self._shifts():
            x = x - mean(rows, self.split(x)[0][:, -1]) * shift.astype(x.dtype)
        return x

    def horizontal_basis(self, theta: Factor) -> Float[Array, "free height rank"]:
        """An orthonormal basis of the changes in the factor that are orthogonal to the gauge."""
        if self.rank == 0:
            return xp.zeros((0, *theta.shape), theta.dtype)
        return Complement(self.factor_gauge(theta).reshape(-1, theta.size)).basis().reshape(-1, *theta.shape)
