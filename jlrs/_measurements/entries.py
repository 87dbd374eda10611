"""Measurements of single entries."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._checks import numbers, require, whole
from jlrs._measurements.base import Lift, Measurements, Pair, Products, products, scramble, side_by_side
from jlrs._measurements.labels import Labels
from jlrs._measurements.segments import LARGE, Pattern, apart, cell_products, take
from jlrs._tracing import concrete, replace


def checked_positions(name: str, values: Any, axis: str, size: int) -> Any:
    """Whole numbers that lie on an axis of the given size."""
    if concrete(values) and np.asarray(values).dtype.kind in "USb":
        raise ValueError(
            f"{name} must hold integer positions; a fit to labelled data has fit.cells(rows, cols)."
        )
    index = numbers(name, values)
    if concrete(index):
        index = np.asarray(index)
        require(name, index, index == np.floor(index), "positions must be whole numbers")
        rule = f"the matrix has {size} {axis}s, so positions run from 0 to {size - 1}"
        require(name, index, (index >= 0) & (index < size), rule)
    return (index if index.ndim else index[None]).astype(np.int32)


class Entries(Measurements):
    """Measurements `M[rows[i], cols[i]]` of a matrix of the given shape. Repeats are separate measurements.

    Args:
        rows, cols: positions, counted from 0.
        shape: the shape of M.
        labels: optionally `(row labels, column labels)`, which then appear in every table.
    """

    rows: Array
    cols: Array
    shape: tuple[int, int] = eqx.field(static=True)
    labels: Labels | None = eqx.field(static=True)
    _pattern: Pattern | None
    cellwise = True

    def __init__(self, rows: Any, cols: Any, shape: tuple[int, int], labels: Any = None) -> None:
        if np.shape(shape) != (2,):
            raise ValueError(f"shape must be (number of rows, number of columns), not {shape!r}.")
        self.shape = (whole("shape[0]", shape[0]), whole("shape[1]", shape[1]))
        rows = checked_positions("rows", rows, "row", self.shape[0])
        cols = checked_positions("cols", cols, "column", self.shape[1])
        if rows.shape != cols.shape or rows.size == 0:
            raise ValueError(f"rows and cols need the same, non-zero length: {rows.shape} and {cols.shape}.")
        self.rows, self.cols = jnp.asarray(rows), jnp.asarray(cols)
        self.labels = None if labels is None else Labels.checked(labels, self.shape)
        indexed = concrete(rows, cols) and rows.ndim == 1 and not self._mostly_observed
        self._pattern = Pattern(rows, cols, self.shape) if indexed else None

    def __len__(self) -> int:
        return self.rows.shape[-1]

    @property
    def _mostly_observed(self) -> bool:
        """Whether matrix products over a mask beat gathers. The mask is at most 4 times the data's size."""
        return 4 * len(self) >= self.shape[0] * self.shape[1]

    def _grouped(self) -> Pattern:
        return Pattern(self.rows, self.cols, self.shape) if self._pattern is None else self._pattern

    def kernel(self, symmetric: bool) -> "Entries":
        return replace(self, labels=None, _pattern=None if self._mostly_observed else self._grouped())

    def as_target(self, symmetric: bool) -> "Entries":
        return replace(self, labels=None, _pattern=None)

    def valid(self) -> Array:
        rows, cols = self.rows, self.cols
        return jnp.all((rows >= 0) & (rows < self.shape[0]) & (cols >= 0) & (cols < self.shape[1]))

    def apply(self, L: Array, R: Array) -> Array:
        if self._mostly_observed:
            return apart(take, (L @ R.T).ravel(), self.rows * self.shape[1] + self.cols)
        return apart(cell_products, L, R, self.rows, self.cols)

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return (
            self.apply(side_by_side(Ls), side_by_side(Rs))
            if self._mostly_observed
            else super().apply_sum(Ls, Rs)
        )

    def _mask(self, w: Array) -> Array:
        flat = jnp.zeros(self.shape[0] * self.shape[1], w.dtype).at[self.rows * self.shape[1] + self.cols]
        return flat.add(w, wrap_negative_indices=False).reshape(self.shape)

    def adjoint(self, w: Array) -> Products:
        if self._mostly_observed:
            return products(self._mask(w))
        return self._grouped().adjoint(w)

    def squared(self, w: Array) -> Products:
        return self.adjoint(w)

    def curvature(self, w: Array, L: Array, R: Array) -> Products:
        if not self._mostly_observed:
            return self._grouped().curvature(w, L, R)
        mask = self._mask(w)

        def product(dL: Array, dR: Array) -> Pair:
            return products(mask * (jnp.hstack([dL, L]) @ jnp.hstack([R, dR]).T))(L, R)

        return product

    def single(self) -> tuple[Measurements, Array] | None:
        return (self, jnp.ones((), jnp.float32)) if len(self) >= LARGE else None

    def gram(self, w: Array, L: Array, R: Array, lift: Lift, size: int) -> Array:
        pull = jax.linear_transpose(lift, jnp.zeros(size, w.dtype))
        mask = self._mask(w)

        def within(A: Array, weights: Array) -> Array:  # blocks on the diagonal
            blocks = jnp.tensordot(weights, A[:, :, None] * A[:, None, :], 1)
            return blocks[:, :, None, :] * jnp.eye(len(weights), dtype=w.dtype)[:, None, :, None]

        def pull_last(left: Array, right: Array) -> Array:
            return jax.vmap(jax.vmap(lambda *pair: pull(pair)[0]))(left, right)

        across = mask[:, None, :, None] * R.T[None, :, :, None] * L[:, None, None, :]
        top = pull_last(within(R, mask), across)
        bottom = pull_last(across.transpose(2, 3, 0, 1), within(L, mask.T))
        return jax.vmap(lambda *pair: pull(pair)[0], in_axes=2)(top, bottom)

    def norms(self) -> Array:
        return jnp.ones(len(self))

    def workspace(self) -> int:
        return len(self) + self._mostly_observed * self.shape[0] * self.shape[1]

    def shuffle_keys(self, symmetric: bool) -> Array:
        a, b = self.rows.astype(jnp.uint32), self.cols.astype(jnp.uint32)
        if symmetric:
            a, b = jnp.minimum(a, b), jnp.maximum(a, b)
        return scramble(scramble(a + 1) + b)


def observed(Y: Any) -> tuple[Entries, Array]:
    """The measurements and outcomes `(X, y)` of a matrix that has NaN where it is missing.

    A DataFrame keeps its labels. If Y is symmetric by construction, as an adjacency matrix is, set one
    triangle to NaN: a mirrored copy would count as a second, independent measurement.
    """
    if not concrete(Y):
        raise ValueError("Y is traced, so its gaps are unknown: use Entries, with weights of 0 in the gaps.")
    values = np.asarray(numbers("Y", Y))
    if values.ndim != 2:
        raise ValueError(f"Y must be a matrix, not of shape {values.shape}.")
    require("Y", values, ~np.isinf(values), "mark a missing cell with NaN")
    rows, cols = np.nonzero(~np.isnan(values))
    if len(rows) == 0:
        raise ValueError("Y has no observed cell.")
    labels = (Y.index, Y.columns) if hasattr(Y, "columns") else None
    y = values[rows, cols]
    return Entries(rows, cols, values.shape, labels), jnp.asarray(
        y if y.dtype.kind == "f" else y.astype(float)
    )
