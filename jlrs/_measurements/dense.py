"""Measurements given as explicit matrices."""

import abc
import functools
from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._data.alignment import Lines, Source
from jlrs._data.checks import finite
from jlrs._data.labels import Labels
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.memo import memoised
from jlrs._jax.padding import beside, pad
from jlrs._jax.programs import LARGE, compiled
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import (
    Untraced,
    aligned_empty,
    concrete,
    in_blocks,
    on_device,
    platform,
    precise,
    replace,
)
from jlrs._jax.types import Count, Left, Numbers, PerMeasurement, Positions, Products, Right
from jlrs._linalg.blocks import from_triangles
from jlrs._measurements.base import (
    LARGEST_COPY,
    Measurements,
    pick,
    products,
    side_by_side,
    to_single,
    unit_of,
)

_RUNS, _RUN = 8, 16  # a sample of the measurements is this many runs of this many
_BLOCK = 16  # matrices that are packed at a time, which stay in the cache while they are transposed
_HOST_BLOCK = 64  # and by NumPy, whose writes are then whole lines of the cache
_SINGLE_FROM = 2**16  # numbers in the design, from which halving its bytes repays the copy


class _Explicit(Measurements):
    """Measurements that are the lines of one design matrix, applied to a vector of coordinates of M."""

    axes: ClassVar[str]  # of the design: n runs over the measurements and q over the coordinates

    @property
    @abc.abstractmethod
    def design(self) -> Array:
        """The measurements' coordinates."""

    @abc.abstractmethod
    def coordinates(self, M: Array) -> Array:
        """The vector that the design multiplies."""

    @abc.abstractmethod
    def matrix(self, line: Array) -> Array:
        """The measurement matrix that a line of the design matrix stands for."""

    def _along(self, vector: Array) -> Array:
        """The vector, batched if the design is: XLA would transpose a batch of designs to meet a shared one."""
        return vector if on_host() else vector + 0 * self.design[0, 0]

    def _product(self, vector: Array, axis: str) -> Array:
        """The design contracted with a vector along the named axis."""
        vector, design = self._along(vector), self.design
        return vector @ design if self.axes[0] == axis else design @ vector

    @precise
    def apply(self, L: Left, R: Right) -> PerMeasurement:
        return self._product(self.coordinates(L @ R.T).conj(), "q").real

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return self.apply(side_by_side(Ls), side_by_side(Rs))

    def adjoint(self, w: PerMeasurement) -> Products:
        return products(self.matrix(self._product(w, "n")))

    def _copies(self) -> Array:
        """How many cells of M each coordinate stands for."""
        return self.coordinates(xp.ones(self.shape, self.design.dtype))

    def _sample(self) -> Array:
        """Evenly spread runs of the measurements. A run is read far sooner than as many single ones."""
        if len(self) <= _RUNS * _RUN:
            return self.design
        lines, stride = xp.moveaxis(self.design, axis := self.axes.index("n"), -1), len(self) // _RUNS
        runs = lines[:, : _RUNS * stride].reshape(-1, _RUNS, stride)[:, :, :_RUN]
        return xp.moveaxis(runs.reshape(len(runs), -1), -1, axis)

    @memoised(most=8)
    def _mean_squares(self) -> Array:
        """Of each cell. The added mean keeps one that the sample misses from dropping out."""
        squares = xp.mean(self._sample() ** 2, axis=self.axes.index("n")) * self._copies()
        return self.matrix(squares + 0.01 * xp.mean(squares))

    def squared(self, w: PerMeasurement) -> Products:
        return products(xp.sum(w) * self._mean_squares())

    def norms(self) -> Array:
        return xp.sqrt(xp.einsum(f"q,{self.axes}->n", self._copies(), self.design**2))

    def workspace(self) -> int:
        return len(self) + self.shape[0] * self.shape[1]

    @memoised(most=1)
    def single(self) -> tuple[Measurements, Array] | None:
        if self.design.size < _SINGLE_FROM:
            return None
        unit = unit_of(self._sample())
        return jax.tree.map(lambda a: to_single(a, unit), self), unit


@functools.cache
def _triangle(d: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions of the upper triangle and of its mirror image."""
    rows, columns = np.triu_indices(d)
    return (rows * d + columns).astype(np.int32), (columns * d + rows).astype(np.int32)


class Packed(_Explicit):
    """Symmetric measurement matrices, stored as their upper triangles: `columns` is (d(d+1)/2, n).

    Products run along the last axis, and for small d that is twice as fast when the axis is n.
    """

    columns: Float[Array, "triangle n"]
    shape: tuple[int, int] = eqx.field(static=True)
    axes = "qn"

    def __len__(self) -> int:
        return self.columns.shape[-1]

    @property
    def design(self) -> Array:
        return self.columns

    @property
    def upper(self) -> Array:
        """One triangle a row, as files hold them."""
        return self.columns.T

    def coordinates(self, M: Array) -> Array:
        above, below = _triangle(self.shape[0])
        return (M.ravel()[above] + M.ravel()[below]) * np.where(above == below, 0.5, 1).astype(M.dtype)

    def matrix(self, line: Array) -> Array:
        return from_triangles(line)

    def adjoint(self, w: PerMeasurement) -> Products:
        G = self.matrix(self._product(w, "n"))
        return lambda L, R: (G @ R, G @ L)

    @property
    def _portable(self) -> bool:
        return type(self) is Packed

    def _at(self, positions: Positions) -> Measurements:
        return Packed(pick(self.columns, positions, -1), self.shape)

    def _padded(self) -> Measurements | None:
        return Packed(pad(self.columns, 1), self.shape) if self.columns.size <= LARGEST_COPY else None


@compiled()
def _pack_at_once(A: Float[Array, "n d d"]) -> Float[Array, "triangle n"]:
    (above, below), cells = _triangle(A.shape[-1]), A.reshape(len(A), -1).T
    return (cells[above] + cells[below]) / 2


@compiled()
def _pack(A: Float[Array, "n d d"]) -> Float[Array, "triangle n"]:
    block = min(len(A), _BLOCK) if platform() == "cpu" else len(A)

    def fill(i: Count, packed: Array) -> Array:  # the last block overlaps the one before
        some = _pack_at_once(lax.dynamic_slice_in_dim(A, i * block, block))
        return lax.dynamic_update_slice_in_dim(packed, some, i * block, 1)

    blank = xp.zeros((len(_triangle(A.shape[-1])[0]), len(A)), A.dtype)
    return fori_loop(-(-len(A) // block), fill, blank)


def _pack_on_host(A: Float[np.ndarray, "n d d"]) -> Float[np.ndarray, "triangle n"]:
    """By NumPy, so that a new n compiles nothing."""
    (above, below), flat = _triangle(A.shape[-1]), A.reshape(len(A), -1)
    packed = aligned_empty((len(above), len(A)), A.dtype)

    def fill(lines: slice) -> None:
        sums = flat[lines].take(above, 1)
        np.add(sums, flat[lines].take(below, 1), out=sums)
        np.multiply(sums.T, 0.5, out=packed[:, lines])

    in_blocks(fill, len(A), max(_HOST_BLOCK, LARGE // len(above)))
    return packed


@memoised(most=8)
def _packed(A: Float[Array, "n d d"]) -> Float[Array, "triangle n"]:
    if A.ndim > 3:
        raise ValueError(f"A has shape {A.shape}, which is a batch of designs: map over it with jax.vmap.")
    if not concrete(A):
        return _pack(A)
    with jax.ensure_compile_time_eval():  # once, and not in every call of an enclosing `jit`
        if sharded(A):
            return _pack_at_once(A)
        if A.size > LARGEST_COPY and platform() != "cpu":
            return _pack(A)
        return beside(_pack_on_host(np.asarray(A)), A)


class Dense(_Explicit):
    """Measurements `<A[i], M>`, for A of shape (n, d1, d2). The matrices need not be symmetric.

    For a Hermitian M they may be complex, and z is the real part of `tr(A[i].conj().T @ M)`.

    A symmetric fit reads only their packed symmetric parts, which are made once for each concrete A.
    """

    A: Float[Array, "n rows columns"]
    _source: Untraced[Source] = eqx.field(default=Untraced(), kw_only=True, repr=False)
    axes = "nq"

    def __init__(self, A: Numbers) -> None:
        named = getattr(A, "indexes", {})  # of an xarray
        self._source = Untraced(Source(Lines.of(A), *map(named.get, getattr(A, "dims", ())[1:3])))
        A = finite("A", A, real=False)
        if A.ndim < 3 or 0 in A.shape:
            raise ValueError(f"A must have shape (n, d1, d2), not {A.shape}; for one matrix C pass C[None].")
        self.A = on_device(A)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of M."""
        return self.A.shape[-2], self.A.shape[-1]

    def __len__(self) -> int:
        return self.A.shape[-3]

    def kernel(self, symmetric: bool) -> Measurements:
        return Packed(_packed(self.A), self.shape) if symmetric and self.shape[0] == self.shape[1] else self

    def _at(self, positions: Positions) -> Measurements:
        return replace(self, A=pick(self.A, positions, -3)) if type(self) is Dense else super()._at(positions)

    @property
    def _portable(self) -> bool:
        return type(self) is Dense

    def _is_complex(self) -> bool:
        return xp.iscomplexobj(self.A)

    def _for_labels(self, labels: Labels) -> Measurements:
        found = (self._known() or Source()).places(labels)
        return self if found is None else replace(self, A=self.A[..., found[0][:, None], found[1]])

    def _padded(self) -> Measurements | None:
        known = type(self) is Dense and self.A.size <= LARGEST_COPY
        return replace(self, A=pad(self.A)) if known else None

    @property
    def design(self) -> Array:
        return self.A.reshape(len(self), -1)

    def coordinates(self, M: Array) -> Array:
        return M.ravel()

    def matrix(self, line: Array) -> Array:
        return line.reshape(self.shape)
