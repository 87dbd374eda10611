"""Measurements of a Hermitian matrix M, as real measurements of its stacked factor.

If T is the factor stacked, and U is i times it stacked, then `T T' + U U'` is the *real form* of M,
`[[M.real, -M.imag], [M.imag, M.real]]`. Every measurement of M is a real measurement of that.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import concrete, replace
from jlrs._jax.types import AnyArray, Left, Pair, PerMeasurement, Positions, Products, Right
from jlrs._linalg.complex import times_i, unstacked
from jlrs._measurements.base import Measurements
from jlrs._measurements.dense import Dense
from jlrs._measurements.entries import Entries
from jlrs._measurements.pauli import Pauli
from jlrs._measurements.rank_one import RankOne


class Realified(Measurements):
    """X measures the real form of M; or, if it has M's own shape, `M.real + M.imag`, which holds as much.

    L and R are stacked factors, with twice the rows of M. If `paired`, the measurements come in twos: the real and
    the imaginary part of one complex value.
    """

    X: Measurements
    shape: tuple[int, int] = eqx.field(static=True)
    paired: bool = eqx.field(static=True, default=False)

    def __len__(self) -> int:
        return len(self.X)

    def _lift(self, L: Left, R: Right) -> Pair:
        L, R, d = jnp.hstack([L, times_i(L)]), jnp.hstack([R, times_i(R)]), self.shape[0]
        return (L[:d] + L[d:], R[:d]) if self.X.shape == self.shape else (L, R)

    def _lower(self, L: Left, R: Right) -> Pair:
        """The transpose of `_lift`."""
        if self.X.shape == self.shape:
            L, R = jnp.vstack([L, L]), jnp.vstack([R, jnp.zeros_like(R)])
        k = L.shape[1] // 2
        return L[:, :k] - times_i(L[:, k:]), R[:, :k] - times_i(R[:, k:])

    def _through(self, product: Products) -> Products:
        return lambda L, R: self._lower(*product(*self._lift(L, R)))

    def apply(self, L: Left, R: Right) -> PerMeasurement:
        return self.X.apply(*self._lift(L, R))

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return self.X.apply_sum(*eqx.filter_vmap(self._lift)(Ls, Rs))

    def adjoint(self, w: PerMeasurement) -> Products:
        return self._through(self.X.adjoint(w))

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        return self._through(self.X.curvature(w, *self._lift(L, R)))

    def squared(self, w: PerMeasurement) -> Products:
        product, d = self.X.squared(w), self.shape[0]

        def multiply(L: Left, R: Right) -> Pair:  # a row's two halves share their curvature evenly
            L, R = L[:d] + L[d:], R[:d] + R[d:]
            if self.X.shape != self.shape:
                left, right = product(jnp.tile(L, (2, 1)), jnp.tile(R, (2, 1)))
                L, R = (left[:d] + left[d:]) / 2, (right[:d] + right[d:]) / 2
            else:
                L, R = product(L, R)
            return jnp.tile(L, (2, 1)), jnp.tile(R, (2, 1))

        return multiply

    def _margins(self, w: PerMeasurement) -> Pair:
        left, right = self.squared(w)(*[jnp.ones((2 * self.shape[0], 1), w.dtype)] * 2)
        return left[:, 0], right[:, 0]

    def kernel(self, symmetric: bool) -> Measurements:
        return replace(self, X=self.X.kernel(False)) if isinstance(self.X, Entries) else self

    def as_target(self, symmetric: bool) -> Measurements:
        return replace(self, X=self.X.as_target(False)) if isinstance(self.X, Entries) else self

    def _at(self, positions: Positions) -> Measurements:
        return replace(self, X=self.X._at(positions))

    def _padded(self) -> Measurements | None:
        return None if (X := self.X._padded()) is None else replace(self, X=X)

    def single(self) -> tuple[Measurements, Array] | None:
        return None if (found := self.X.single()) is None else (replace(self, X=found[0]), found[1])

    def valid(self) -> ArrayLike:
        return self.X.valid()

    def norms(self) -> PerMeasurement | None:
        return None if (norms := self.X.norms()) is None else 2 * norms

    def workspace(self) -> int:
        return self.X.workspace()

    def shuffle_keys(self, symmetric: bool) -> Array:
        return (self._cells() or self.X).shuffle_keys(symmetric)

    def _cells(self) -> Entries | None:
        if not isinstance(self.X, Entries):
            return None
        return replace(self.X, rows=self.X.rows % self.shape[0], shape=self.shape, _pattern=None)


class _Bilinear(Measurements):
    """A user's own measurements, which are handed complex factors, as measurements of the real form."""

    X: Measurements

    @property
    def shape(self) -> tuple[int, int]:
        return 2 * self.X.shape[0], 2 * self.X.shape[1]

    def __len__(self) -> int:
        return len(self.X)

    def apply(self, L: Left, R: Right) -> PerMeasurement:
        return jnp.real(self.X.apply(unstacked(L), unstacked(R).conj())) / 2  # the real form holds M twice

    def valid(self) -> ArrayLike:
        return self.X.valid()

    def workspace(self) -> int:
        return 2 * self.X.workspace()


def _side_by_side(vectors: Array) -> AnyArray:
    vectors = host_if_whole(vectors)
    return vectors.__array_namespace__().concat([vectors.real, vectors.imag], axis=-1)


def _parts_of(X: Entries) -> Entries:
    d, rows, cols = X.shape[0], host_if_whole(X.rows), host_if_whole(X.cols)
    both = (rows[:, None] + rows.__array_namespace__().asarray([0, d], rows.dtype)).ravel()
    if not concrete(X):  # a position that is out of range must stay so
        both = jnp.where(X.valid(), both, -1)
    return Entries(both, cols.repeat(2), (2 * d, 2 * d))


def realified(X: Measurements) -> Realified:
    """Measurements as users give them, of a Hermitian matrix."""
    if isinstance(X, Realified):
        return X
    if type(X) is Entries:
        return Realified(_parts_of(X), X.shape, paired=True)
    if type(X) is Dense:  # only its Hermitian part counts
        A = host_if_whole(X.A)
        total, difference = A.real + A.imag, A.real - A.imag
        return Realified(Dense((total + difference.swapaxes(-1, -2)) / 2), X.shape)
    if type(X) is RankOne:
        return Realified(RankOne(*(_side_by_side(each) for each in (X.a, X.b) if each is not None)), X.shape)
    return Realified(X if type(X) is Pauli else _Bilinear(X), X.shape)


def is_paired(X: Measurements) -> bool:
    return isinstance(X, Realified) and X.paired


def count_of(X: Measurements) -> int:
    """How many measurements a user gave: a complex one counts once."""
    return len(X) // (1 + is_paired(X))
