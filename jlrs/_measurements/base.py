"""What every kind of measurement provides, with defaults derived from `apply`."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, TypeAlias, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jlrs._data.alignment import Source
from jlrs._data.checks import numbers, require
from jlrs._data.labels import Labels
from jlrs._data.layout import Layout
from jlrs._jax.arrays import largest
from jlrs._jax.driver import map_in_batches, sum_in_batches
from jlrs._jax.host import Module, on_host, xp
from jlrs._jax.sharding import host_if_whole, outside_any_mesh
from jlrs._jax.tracing import Untraced, as_pytree, concrete, replace, written
from jlrs._jax.types import Flat, Left, Numbers, Pair, PerMeasurement, Positions, Products, Right, Square
from jlrs._linalg.arithmetic import probe, scramble
from jlrs._linalg.lapack import one_at_a_time

if TYPE_CHECKING:
    from jlrs._measurements.entries import Entries

Indices: TypeAlias = Numbers | slice
Pushforward: TypeAlias = Callable[[Flat], Pair]

LARGEST_COPY = 2**22  # numbers; measurements that hold more are not copied for the sake of padding


def products(G: Array) -> Products:
    """The products of an explicit matrix, in the form that `Measurements.adjoint` returns."""
    return lambda L, R: (G @ R, G.T @ L)


def side_by_side(factors: Array) -> Array:
    """A stack of factors as one wide factor."""
    return factors.swapaxes(0, 1).reshape(factors.shape[1], -1)


def unit_of(values: Array, axis: int | None = None) -> Array:
    """The largest absolute value, or 1 where all are zero."""
    size = largest(values, axis)
    return xp.where(size > 0, size, 1)


def to_single(values: Array, unit: Array) -> Array:
    """The values in float32, in a unit that brings them into its range."""
    if on_host():  # with no copy in float64 on the way
        source = np.asarray(values)
        return cast(
            Array, written(lambda part, out: np.multiply(part, 1 / unit, out=out), source, np.float32)
        )
    return (values * (1 / unit)).astype(xp.float32)


def chosen(name: str, indices: Indices, n: int) -> Positions:
    """The positions among n that an index picks, as NumPy reads it. Traced ones are not checked."""
    if isinstance(indices, slice):
        indices = np.arange(n)[indices]
    index = numbers(name, indices)
    if index.dtype == bool:
        if index.shape != (n,) or not concrete(index):
            raise ValueError(
                f"{name}, as a mask, must be concrete and have shape ({n},); or use weights of 0."
            )
        index = np.flatnonzero(index)
    if index.ndim > 1 or index.size == 0 or index.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must pick one or more measurements by integer positions, a slice or a mask."
        )
    host = host_if_whole(index)
    require(name, host, (host >= -n * (index.dtype.kind == "i")) & (host < n), f"there are {n} measurements")
    return cast(Positions, host.reshape(-1).astype(np.int32))


class Measurements(Module):
    """Base class of n linear measurements `<X_i, M>` of a matrix given as `M = L @ R.T`.

    `X[indices]` picks some of them. A subclass defines `shape`, `__len__` and `apply`. The other methods are
    internal kernels, with defaults derived from `apply`.
    """

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, int]: ...

    else:
        shape: eqx.AbstractVar[tuple[int, int]]
    cellwise: ClassVar[bool] = False  # whether each measurement is one entry of M

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of measurements."""

    @abc.abstractmethod
    def apply(self, L: Left, R: Right) -> PerMeasurement:
        """`<X_i, L @ R.T>` for every i. L and R may have any number of columns."""

    @outside_any_mesh
    def __getitem__(self, indices: Indices) -> "Measurements":
        """Some of the measurements, by positions, a slice or a mask."""
        positions = chosen("indices", indices, len(self))
        found, source = self._at(positions), self._known()
        if source is None or type(found) is Subset:
            return found
        lines = (
            source.lines.at(np.asarray(positions) % len(self))
            if source.lines and concrete(positions)
            else None
        )
        return replace(found, _source=Untraced(source._replace(lines=lines)))

    __iter__ = None  # or NumPy would read measurements as nested lists without end

    def _at(self, positions: Positions) -> "Measurements":
        return Subset(self, positions)

    @property
    def _portable(self) -> bool:
        """Whether NumPy can run the kernels, as it cannot those of a subclass."""
        return False

    def _is_complex(self) -> bool:
        """Whether they are known to need a Hermitian matrix."""
        return False

    def _known(self) -> Source | None:
        """The labels of the containers that these were made from, until a transformation drops them."""
        return getattr(self, "_source", Untraced()).value

    def _layout(self) -> Layout:
        """What arguments are aligned with."""
        return Layout(len(self), (self._known() or Source()).lines)

    def _for_labels(self, labels: Labels) -> "Measurements":
        """As measurements of a matrix with these labels, if they name its rows and columns themselves."""
        return self

    def kernel(self, symmetric: bool) -> "Measurements":
        """The same measurements in the form that fits fastest. `symmetric` promises that M is."""
        return self

    def as_target(self, symmetric: bool) -> "Measurements":
        """Like `kernel`, for measurements that are only applied, so that no index is worth building."""
        return self.kernel(symmetric)

    def _padded(self) -> "Measurements | None":
        """These concrete measurements at their capacity, with copies of the last; None if they cannot be."""
        return None

    def valid(self) -> ArrayLike:
        """False if there is bad input that could not be refused because it was traced."""
        return True

    def tangent(self, L: Left, R: Right, dL: Left, dR: Right) -> PerMeasurement:
        """The derivative of `apply` along (dL, dR)."""
        return self.apply(xp.hstack([dL, L]), xp.hstack([R, dR]))

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        """The sum of `apply` over stacks of factors."""
        return sum_in_batches(lambda pair: self.apply(*pair), (Ls, Rs), self.workspace())

    def adjoint(self, w: PerMeasurement) -> Products:
        """The function `(L, R) -> (G @ R, G.T @ L)` for `G = sum(w_i X_i)`."""
        return lambda L, R: jax.vjp(self.apply, L, R)[1](w)

    def squared(self, w: PerMeasurement) -> Products:
        """Like `adjoint`, with the entries of each X_i squared. It only preconditions, so it may be rough."""
        rows, columns = self.shape
        z = self.apply(probe((rows, 4), w.dtype), probe((columns, 4), w.dtype, 1))
        level = w @ z**2 / (4 * rows * columns)

        def spread(A: Array, count: int) -> Array:
            return xp.broadcast_to(level * A.sum(0), (count, A.shape[1]))

        return lambda L, R: (spread(R, rows), spread(L, columns))

    def _cells(self) -> "Entries | None":
        """The entry of M that each measurement reads, wholly or in part; None if they read more."""
        return None

    def _margins(self, w: PerMeasurement) -> tuple[Float[Array, " rows"], Float[Array, " columns"]]:
        """The sums of `squared` along each row of M and along each column."""
        left, right = self.squared(w)(*(xp.ones((size, 1), w.dtype) for size in self.shape))
        return left[:, 0], right[:, 0]

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        """The Gauss-Newton product: (dL, dR) goes to the adjoint of `w * tangent`, at (L, R)."""
        return lambda dL, dR: self.adjoint(w * self.tangent(L, R, dL, dR))(L, R)

    def single(self) -> "tuple[Measurements, Array] | None":
        """These measurements in float32, and the unit that they were divided by, if that speeds `curvature`."""
        return None

    def jacobian(self, L: Left, R: Right, pushforward: Pushforward, size: int) -> Float[Array, "size n"]:
        """The `tangent` along each of `size` coordinates, which the linear map `pushforward` takes to (dL, dR)."""
        units = xp.eye(size, dtype=L.dtype)
        return map_in_batches(lambda v: self.tangent(L, R, *pushforward(v)), units, self.workspace())

    def gram(self, w: PerMeasurement, L: Left, R: Right, pushforward: Pushforward, size: int) -> Square:
        """`J @ diag(w) @ J.T`, for the `jacobian` J."""

        @one_at_a_time
        def product(X: Measurements, w: PerMeasurement, L: Left, R: Right, pushforward: Pushforward) -> Array:
            J = X.jacobian(L, R, pushforward, size)
            return (J * w) @ J.T

        return product(self, w, L, R, as_pytree(pushforward))

    def norms(self) -> PerMeasurement | None:
        """Upper bounds on the Frobenius norms of the X_i, which certificates need; None if unknown."""
        return None

    def workspace(self) -> int:
        """About how many numbers one `apply` holds at a time, which sizes batches."""
        return len(self)

    def shuffle_keys(self, symmetric: bool) -> Array:
        """Pseudo-random integers that assign folds. Copies of one measurement should share theirs."""
        return scramble(xp.arange(1, len(self) + 1, dtype=xp.uint32))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self)} measurements of a {self.shape[0]} x {self.shape[1]} matrix)"
        )


def pick(array: Array, positions: Positions, axis: int = 0) -> Array:
    """Lines of an array. One that is out of range, as a traced position may be, is NaN or a negative integer."""
    return xp.take(array, positions, axis, mode="fill")


class Subset(Measurements):
    """Some of a user's own measurements. All of them are applied, since their arrays mean nothing here."""

    whole: Measurements
    positions: Positions

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape

    def __len__(self) -> int:
        return self.positions.shape[-1]

    def apply(self, L: Left, R: Right) -> PerMeasurement:
        return pick(self.whole.apply(L, R), self.positions)

    def valid(self) -> ArrayLike:
        return self.whole.valid()

    def workspace(self) -> int:
        return self.whole.workspace()
