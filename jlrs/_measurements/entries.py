"""Measurements of single entries."""

import contextlib
import math

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jlrs._data.alignment import Source
from jlrs._data.checks import numbers, require, whole
from jlrs._data.labels import LabelPair, Labels, Sides
from jlrs._data.layout import Cells, Layout, in_order_of
from jlrs._jax.arrays import sums_at, take
from jlrs._jax.fusion import unfused
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import when
from jlrs._jax.memo import memoised
from jlrs._jax.padding import capacity, pad
from jlrs._jax.programs import LARGE
from jlrs._jax.sharding import host_if_whole, sharded
from jlrs._jax.tracing import Untraced, concrete, on_device, platform, precise, replace
from jlrs._jax.types import AnyArray, Left, Numbers, Pair, PerMeasurement, Positions, Products, Right
from jlrs._linalg.arithmetic import row_dot, scramble
from jlrs._linalg.sparse import MOST_READS, Pattern, cell_products, wide_cell_products
from jlrs._measurements.base import Measurements, Pushforward, pick, products, side_by_side


def checked_positions(name: str, values: Numbers, axis: str, size: int) -> AnyArray:
    """Whole numbers that lie on an axis of the given size."""
    if concrete(values) and not sharded(values) and np.asarray(values).dtype.kind in "USb":
        raise ValueError(
            f"{name} must hold integer positions; a fit to labelled data has fit.cells(rows, cols)."
        )
    index = numbers(name, values)
    if concrete(index):
        index = host_if_whole(index)
        require(name, index, index == index.round(), "positions must be whole numbers")
        rule = f"the matrix has {size} {axis}s, so positions run from 0 to {size - 1}"
        require(name, index, (index >= 0) & (index < size), rule)
    return (index if index.ndim else index[None]).astype(np.int32)


@memoised(most=64)
def _pattern_of(rows: Positions, cols: Positions, shape: tuple[int, int]) -> Pattern:
    with jax.ensure_compile_time_eval() if concrete(rows, cols) else contextlib.nullcontext():
        return Pattern(rows, cols, shape)


class Entries(Measurements):
    """Measurements `M[rows[i], cols[i]]` of a matrix of the given shape. Repeats are separate measurements.

    Of a Hermitian M they are complex, and each part is measured with its own noise.

    Args:
        rows, cols: positions, counted from 0.
        shape: the shape of M.
        labels: optionally `(row labels, column labels)`, which then appear in every table.
    """

    rows: Positions
    cols: Positions
    shape: tuple[int, int] = eqx.field(static=True)
    labels: Labels | None = eqx.field(static=True)
    _pattern: Pattern | None  # an index, which `kernel` checks against rows and cols before it is used
    _sides: Sides = eqx.field(static=True, default=Sides(), kw_only=True)
    _source: Untraced[Source] = eqx.field(default=Untraced(), kw_only=True, repr=False)
    cellwise = True

    def __init__(
        self, rows: Numbers, cols: Numbers, shape: tuple[int, int], labels: LabelPair | None = None
    ) -> None:
        if np.shape(shape) != (2,):
            raise ValueError(f"shape must be (number of rows, number of columns), not {shape!r}.")
        self.shape = (whole("shape[0]", shape[0]), whole("shape[1]", shape[1]))
        order, lines = in_order_of(rows, "cols", cols)
        self._sides, self._source = Sides(), Untraced(Source(lines))
        rows = checked_positions("rows", rows, "row", self.shape[0])
        cols = checked_positions("cols", cols, "column", self.shape[1])
        cols = cols if order is None else cols[order]
        if rows.shape != cols.shape or rows.size == 0:
            raise ValueError(f"rows and cols need the same, non-zero length: {rows.shape} and {cols.shape}.")
        self.rows, self.cols = on_device(rows), on_device(cols)
        self.labels = None if labels is None else Labels.checked(labels, self.shape)
        indexed = (
            concrete(rows, cols) and rows.ndim == 1 and not (self._mostly_observed or sharded(rows, cols))
        )
        self._pattern = _pattern_of(self.rows, self.cols, self.shape) if indexed else None

    def __len__(self) -> int:
        return self.rows.shape[-1]

    @property
    def _mostly_observed(self) -> bool:
        """Whether matrix products over a mask beat gathers. The mask is at most 4 times the data's size."""
        return 4 * capacity(len(self)) >= self.shape[0] * self.shape[1]

    @property
    def _portable(self) -> bool:
        return type(self) is Entries

    def _layout(self) -> Layout:
        cells = Cells(self.rows, self.cols, self.shape)
        return Layout(len(self), super()._layout().lines, cells, self.labels, self._sides)

    def _for_labels(self, labels: Labels) -> "Entries":
        if self.labels in (None, labels):
            return self
        # Features may have given the fit more rows or columns, which come last.
        if all(own == wider[: len(own)] for own, wider in zip(self.labels or (), labels, strict=True)):
            return self._enlarged((len(labels.rows), len(labels.columns)))
        raise ValueError(
            "X has other labels than the fitted data: ask for its cells with fit.cells(rows, cols)."
        )

    def _enlarged(self, shape: tuple[int, int]) -> "Entries":
        """The same cells of a larger matrix."""
        return replace(self, shape=shape, labels=None, _pattern=None)

    def _grouped(self) -> Pattern:
        return Pattern(self.rows, self.cols, self.shape) if self._pattern is None else self._pattern

    def kernel(self, symmetric: bool) -> "Entries":
        rows, cols, kept = self.rows, self.cols, self._pattern
        if self._mostly_observed:
            pattern = None
        elif kept is None or concrete(rows, cols) or kept.room != capacity(len(self)):
            pattern = _pattern_of(rows, cols, self.shape)
        else:  # it came through `jit` or `vmap` beside them, and sorting again would take longer than a fit
            pattern = when(~kept.indexes(rows, cols), lambda _: Pattern(rows, cols, self.shape), kept)
        return replace(self, labels=None, _sides=Sides(), _pattern=pattern)

    def _at(self, positions: Positions) -> Measurements:
        rows, cols = pick(self.rows, positions, -1), pick(self.cols, positions, -1)
        plain = type(self) is Entries
        return replace(self, rows=rows, cols=cols, _pattern=None) if plain else super()._at(positions)

    def _padded(self) -> Measurements | None:
        return replace(self, rows=pad(self.rows), cols=pad(self.cols)) if type(self) is Entries else None

    def as_target(self, symmetric: bool) -> "Entries":
        return replace(self, labels=None, _sides=Sides(), _pattern=None)

    def _cells(self) -> "Entries":
        return self

    def valid(self) -> Array:
        rows, cols = self.rows, self.cols
        return xp.all((rows >= 0) & (rows < self.shape[0]) & (cols >= 0) & (cols < self.shape[1]))

    @precise
    def apply(self, L: Left, R: Right) -> PerMeasurement:
        if self._mostly_observed:
            return unfused(take, (L @ R.T).ravel(), self.rows * self.shape[1] + self.cols)
        if len(self) < LARGE:  # whole rows make far fewer kernels, above all in a derivative
            return row_dot(take(L, self.rows), take(R, self.cols))
        return unfused(cell_products, L, R, self.rows, self.cols)

    def _apply_wide(self, L: Left, R: Right) -> PerMeasurement:
        """`apply` for factors of so many columns that code for each column would be slow to compile."""
        if self._mostly_observed or L.shape[1] <= MOST_READS:
            return self.apply(L, R)
        return wide_cell_products(L, R, self.rows, self.cols)

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        if self._mostly_observed:
            return self.apply(side_by_side(Ls), side_by_side(Rs))
        return super().apply_sum(Ls, Rs)

    def _mask(self, w: PerMeasurement) -> Array:
        return sums_at(self.rows * self.shape[1] + self.cols, w, math.prod(self.shape)).reshape(self.shape)

    def adjoint(self, w: PerMeasurement) -> Products:
        if self._mostly_observed:
            return products(self._mask(w))
        return self._grouped().adjoint(w)

    def _sums(self, axis: int, w: PerMeasurement, partners: Array) -> Array:
        """For each row, or each column, the sum over its entries of w times what the other axis has there."""
        if not self._mostly_observed:
            return self._grouped().sums(axis, w, partners)
        return (self._mask(w).T if axis else self._mask(w)) @ partners

    def _margin(self, axis: int, w: PerMeasurement) -> Array:
        """One of the `_margins`."""
        return (
            sums_at((self.rows, self.cols)[axis], w, self.shape[axis])
            if on_host()
            else self._margins(w)[axis]
        )

    def squared(self, w: PerMeasurement) -> Products:
        return self.adjoint(w) if self._mostly_observed else self._grouped().squared(w)

    def _margins(self, w: PerMeasurement) -> tuple[Float[Array, " rows"], Float[Array, " columns"]]:
        if self._mostly_observed or platform() != "cpu":
            return super()._margins(w)
        # For one column a CPU's scatter is quicker than putting w in order.
        rows, columns = self.shape
        return sums_at(self.rows, w, rows), sums_at(self.cols, w, columns)

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        if not self._mostly_observed:
            return self._grouped().curvature(w, L, R)
        mask = self._mask(w)

        def product(dL: Left, dR: Right) -> Pair:
            return products(mask * (xp.hstack([dL, L]) @ xp.hstack([R, dR]).T))(L, R)

        return product

    def single(self) -> tuple[Measurements, Array] | None:
        return (self, xp.ones((), xp.float32)) if len(self) >= LARGE else None

    def gram(self, w: PerMeasurement, L: Left, R: Right, pushforward: Pushforward, size: int) -> Array:
        pullback = jax.linear_transpose(pushforward, xp.zeros(size, w.dtype))
        mask = self._mask(w)

        def within(A: Array, weights: Array) -> Array:  # blocks on the diagonal
            blocks = xp.tensordot(weights, A[:, :, None] * A[:, None, :], 1)
            return blocks[:, :, None, :] * xp.eye(len(weights), dtype=w.dtype)[:, None, :, None]

        def pull_back_last(left: Array, right: Array) -> Array:
            return jax.vmap(jax.vmap(lambda *pair: pullback(pair)[0]))(left, right)

        across = mask[:, None, :, None] * R.T[None, :, :, None] * L[:, None, None, :]
        top = pull_back_last(within(R, mask), across)
        bottom = pull_back_last(across.transpose(2, 3, 0, 1), within(L, mask.T))
        return jax.vmap(lambda *pair: pullback(pair)[0], in_axes=2)(top, bottom)

    def norms(self) -> Array:
        return xp.ones(len(self))

    def workspace(self) -> int:
        return len(self) + self._mostly_observed * self.shape[0] * self.shape[1]

    def _first_copies(self, symmetric: bool) -> Positions:
        """For each entry, the first that measures the same cell."""
        rows, cols = self.rows, self.cols
        if symmetric:
            rows, cols = xp.minimum(rows, cols), xp.maximum(rows, cols)
        order = xp.lexsort((cols, rows))
        differs = (xp.diff(rows[order], prepend=-1) != 0) | (xp.diff(cols[order], prepend=-1) != 0)
        return order.at[order].set(order[jax.lax.cummax(xp.where(differs, xp.arange(len(self)), 0))])

    def shuffle_keys(self, symmetric: bool) -> Array:
        a, b = self.rows.astype(xp.uint32), self.cols.astype(xp.uint32)
        if symmetric:
            a, b = xp.minimum(a, b), xp.maximum(a, b)
        return scramble(scramble(a + 1) + b)
