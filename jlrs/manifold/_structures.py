"""Structures: how one stacked factor of shape (height, rank) stands for `M = L @ R.T`."""

import abc
import dataclasses
from typing import ClassVar, TypeVar, cast

import numpy as np
from jaxtyping import Array, Bool, Float

from jlrs._data.checks import whole
from jlrs._jax.host import xp
from jlrs._jax.types import Count, Factor, Numbers, Pair, PerComponent, Rank, Scalar
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.lapack import eigh, qr, svd
from jlrs.manifold._geometry import align, omega, skew_basis, two_sided_sylvester

Rows = TypeVar("Rows", Array, np.ndarray)
_TIE = 0.999  # entries this close to a column's largest count as tied with it, so that rounding picks no sign


def leading_entries(factor: Array) -> Array:
    """The first of each column's largest entries."""
    first = xp.argmax(xp.abs(factor) >= _TIE * xp.max(xp.abs(factor), axis=0), axis=0)
    return factor[first, xp.arange(factor.shape[1])]


def component_signs(theta: Factor) -> PerComponent:
    """What makes the leading entries positive."""
    return xp.where(leading_entries(theta) < 0, -1, 1).astype(theta.dtype)


@dataclasses.dataclass(frozen=True)
class Structure(abc.ABC):
    """`M = left @ diag(signs) @ right.T`, where `left, right = split(constrain(theta))`.

    A structure with a constraint defines `constrain` and `relaxed`, and counts the directions that
    `constrain` ignores among those of its `gauge`. One whose numbers have several `parts` stacks them, and
    defines `natural`, `stacked` and `orbit`.
    """

    shape: tuple[int, int]
    signs: tuple[int, ...]
    trace: float | None = None  # of M, where a structure holds it
    name: ClassVar[str]
    symmetric: ClassVar[bool] = True
    orthogonal: ClassVar[bool] = False  # whether M is theta @ theta.T and every gauge motion a rotation
    parts: ClassVar[int] = 1  # real numbers in each entry of the factor

    @classmethod
    def checked(cls, shape: tuple[int, int], rank: Rank) -> "Structure":
        """The structure of the rank that a user asked for."""
        if isinstance(rank, tuple | list):
            raise ValueError(f'rank={rank!r} is a pair, which needs structure="indefinite".')
        return cls(shape, (1,) * whole("rank", rank, 0))

    def with_rank(self, rank: int) -> "Structure":
        """The same kind with so many columns, shared evenly among the signs that it allows."""
        return dataclasses.replace(self, signs=(1,) * rank)

    def with_trace(self, trace: Numbers) -> "Structure":
        """The same with the trace of M held."""
        raise ValueError(f'trace is for structure="hermitian", not "{self.name}".')

    def __post_init__(self) -> None:
        rows, columns = self.shape
        if self.symmetric and rows != columns:
            raise ValueError(
                f'structure="{self.name}" needs a square matrix, but X measures a {rows} x {columns} one: '
                'use structure="rectangular".'
            )
        if self.rank > min(self.shape):
            raise ValueError(
                f"rank is {self.rank}, but a {rows} x {columns} matrix allows 1 to {min(self.shape)}, "
                "or 0 for no factor."
            )

    def __str__(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, {self.name}, rank {self.rank_argument}"

    @property
    def rank(self) -> int:
        return len(self.signs)

    @property
    def rank_argument(self) -> Rank:
        """The rank as `fit` takes it."""
        return self.rank

    @property
    def height(self) -> int:
        return self.parts * self.natural_height

    @property
    def natural_height(self) -> int:
        """Of the factor as users see it."""
        return self.shape[0] if self.symmetric else sum(self.shape)

    @property
    def sides(self) -> list[slice]:
        """The rows of the stacked factor for each side of M that has its own."""
        return [slice(None)] if self.symmetric else [slice(self.shape[0]), slice(self.shape[0], None)]

    @property
    def precedes(self) -> Bool[np.ndarray, "rank rank"]:
        """At [a, b], whether column b has the sign of column a and comes before it."""
        return np.tril(np.equal.outer(self.signs, self.signs), -1)

    def split(self, theta: Rows) -> tuple[Rows, Rows]:
        """What belongs to the rows of M and what to its columns, along the first axis."""
        return theta, theta

    def join(self, left: Array, right: Array) -> Array:
        """The transpose of `split`."""
        return left + right

    def natural(self, theta: Factor) -> Array:
        """The factor as users see it."""
        return theta

    def stacked(self, factor: Array) -> Factor:
        """The inverse of `natural`."""
        return factor

    def orbit(self, theta: Factor) -> Factor:
        """Real columns that span what theta's do, `parts` for each."""
        return theta

    def oriented(self, theta: Factor) -> Factor:
        """The equivalent factor whose leading entries are positive."""
        return theta * component_signs(theta)

    def constrain(self, theta: Factor) -> Factor:
        """The factor that meets the constraint and that theta stands for. It must be smooth and idempotent."""
        return theta

    def relaxed(self) -> "Structure":
        """The structure without its constraint, in which a fit finds its start."""
        return self

    @property
    def constrained(self) -> bool:
        return self.relaxed() is not self

    def multiplier(self, theta: Factor, gradient: Factor) -> Scalar:
        """What a constraint adds to the curvature along a new column. This is that of one on theta's norm."""
        return -ratio(xp.sum(gradient * theta), xp.sum(theta**2))

    def natural_factors(self, theta: Factor) -> Pair:
        """The pair with `M = L @ R.T` as users see it."""
        L, R = map(self.natural, self.factors(theta))
        return L, R.conj()

    def matrix(self, theta: Factor) -> Array:
        L, R = self.natural_factors(theta)
        return L @ R.T

    def factors(self, theta: Factor) -> Pair:
        """(L, R), as measurements take them."""
        left, right = self.split(self.constrain(theta))
        return left, self.signed(right)

    def signed(self, A: Array) -> Array:
        """A with its last axis multiplied by the signs."""
        return A if -1 not in self.signs else A * np.array(self.signs, A.dtype)

    def gauge_size(self, rank: Count | int) -> Count | int:
        """How many directions leave M unchanged at the given rank."""
        return rank * (rank - 1) // 2

    def gauge(
        self, theta: Factor
    ) -> tuple[Float[Array, "directions height rank"], Bool[np.ndarray, " directions"]]:
        """The directions that leave M unchanged, and which of them also keep the norm of theta.

        On each side, each direction must be theta times a fixed matrix.
        """
        skew = skew_basis(self.rank).astype(theta.dtype)
        return self.signed(theta @ skew), np.einsum("gab,a,b->g", np.abs(skew), self.signs, self.signs) > 0

    def vertical(self, theta: Factor, anchored: Factor, V: Factor) -> Factor:
        """The motion along the built-in gauge that is closest to V in the rows that `anchored` keeps of theta."""
        return self.signed(theta @ omega(anchored, anchored, self.signed(V)))

    def align(self, V: Factor, theta: Factor) -> Factor:
        """The equivalent of V that is closest to theta."""
        return align(V, theta) if self.rank else V

    @abc.abstractmethod
    def canonical(self, theta: Factor) -> tuple[Factor, PerComponent]:
        """The equivalent factor of least norm with orthogonal columns, and M's absolute singular values.

        Columns of one sign come in order of falling size.
        """


class Psd(Structure):
    """`M = theta @ theta.T`, with gauge group O(k)."""

    name = "psd"
    orthogonal = True

    def canonical(self, theta: Factor) -> tuple[Factor, PerComponent]:
        theta = theta @ eigh(theta.T @ theta)[1][:, ::-1]
        return theta, xp.sum(theta**2, axis=0)


def _significant(values: Array) -> Array:
    """Without rounding error, whose square root would be a column that is not zero."""
    return xp.where(values > 4 * eps(values) * xp.max(values), values, 0)


class Rectangular(Structure):
    """`M = A @ B.T`, with A stacked on B and gauge group GL(k). Canonical factors have `A'A = B'B`."""

    name = "rectangular"
    symmetric = False

    def split(self, theta: Rows) -> tuple[Rows, Rows]:
        return theta[: self.shape[0]], theta[self.shape[0] :]

    def join(self, left: Array, right: Array) -> Array:
        return xp.concatenate([left, right])

    def gauge_size(self, rank: Count | int) -> Count | int:
        return rank * rank

    def gauge(
        self, theta: Factor
    ) -> tuple[Float[Array, "directions height rank"], Bool[np.ndarray, " directions"]]:
        (A, B), skew = self.split(theta), skew_basis(self.rank)
        stretches = np.concatenate([np.abs(skew), np.eye(self.rank)[:, :, None] * np.eye(self.rank)])
        W = np.concatenate([skew, stretches]).astype(theta.dtype)
        return xp.concatenate([A @ W, -B @ W.mT], axis=1), np.arange(len(W)) < len(skew)

    def vertical(self, theta: Factor, anchored: Factor, V: Factor) -> Factor:
        (A, B), (a, b), (dA, dB) = map(self.split, (theta, anchored, V))
        W = two_sided_sylvester(a.T @ a, b.T @ b, a.T @ dA - dB.T @ b)
        return self.join(A @ W, -B @ W.T)

    def canonical(self, theta: Factor) -> tuple[Factor, PerComponent]:
        (left, A), (right, B) = map(qr, self.split(theta))
        U, values, Vt = svd(A @ B.T)
        values = _significant(values)
        return self.join(left @ U, right @ Vt.T) * root(values), values


class Indefinite(Structure):
    """`M = theta @ diag(+1 p times, -1 q times) @ theta.T`, with gauge group O(p, q)."""

    name = "indefinite"

    @classmethod
    def checked(cls, shape: tuple[int, int], rank: Rank) -> Structure:
        if np.shape(rank) == () and rank == 0:
            return cls(shape, ())
        if np.shape(rank) != (2,):
            raise ValueError(
                f'structure="indefinite" needs rank=(positive, negative) eigenvalues, not {rank!r}.'
            )
        p, q = cast(tuple[int, int], rank)
        return cls(shape, (1,) * whole("rank[0]", p, 0) + (-1,) * whole("rank[1]", q, 0))

    def with_rank(self, rank: int) -> Structure:
        return self.checked(self.shape, (rank - rank // 2, rank // 2))

    @property
    def rank_argument(self) -> tuple[int, int]:
        return self.signs.count(1), self.signs.count(-1)

    def align(self, V: Factor, theta: Factor) -> Factor:
        p, q = self.rank_argument
        parts = [part for part, size in ((np.s_[:, :p], p), (np.s_[:, p:], q)) if size]
        return xp.hstack([align(V[part], theta[part]) for part in parts])

    def canonical(self, theta: Factor) -> tuple[Factor, PerComponent]:
        (p, q), (Q, R) = self.rank_argument, qr(theta)
        values, E = eigh(self.signed(R) @ R.T)
        order = np.r_[p + q - 1 : q - 1 : -1, :q]
        values = _significant(self.signed(values[order]))
        return Q @ E[:, order] * root(values), values
