"""Rank-one measurements."""

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jlrs._data.alignment import Source
from jlrs._data.checks import finite
from jlrs._data.frames import axes
from jlrs._data.labels import Labels
from jlrs._data.layout import in_order_of
from jlrs._jax.host import xp
from jlrs._jax.padding import pad
from jlrs._jax.tracing import Untraced, on_device, precise, replace
from jlrs._jax.types import Left, Numbers, Pair, PerMeasurement, Positions, Products, Right
from jlrs._linalg.arithmetic import row_dot
from jlrs._measurements.base import LARGEST_COPY, Measurements, pick


class RankOne(Measurements):
    """Measurements `a[i] @ M @ b[i]`, for a of shape (n, d1) and b of shape (n, d2). By default b is a.

    Phase retrieval and covariance sketching are of this kind. For a Hermitian M the vectors may be complex,
    and z is the real part of `a[i].conj() @ M @ b[i]`.
    """

    a: Float[Array, "n rows"]
    b: Float[Array, "n columns"] | None
    _source: Untraced[Source] = eqx.field(default=Untraced(), kw_only=True, repr=False)

    def __init__(self, a: Numbers, b: Numbers | None = None) -> None:
        source = Source(None, axes(a).columns, axes(a if b is None else b).columns)
        order, lines = in_order_of(a, "b", b)
        self._source = Untraced(source._replace(lines=lines))
        self.a = on_device(finite("a", a, real=False))
        self.b = None if b is None else on_device(finite("b", b, real=False)[... if order is None else order])
        for name, vectors in (("a", self.a), ("b", self._right)):
            if vectors.ndim < 2 or 0 in vectors.shape:
                raise ValueError(f"{name} must have shape (n, d), one vector a row, not {vectors.shape}.")
        if self.a.shape[:-1] != self._right.shape[:-1]:
            raise ValueError(f"a and b need the same number of rows: {self.a.shape} and {self._right.shape}.")

    @property
    def _right(self) -> Array:
        return self.a if self.b is None else self.b

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of M."""
        return self.a.shape[-1], self._right.shape[-1]

    def __len__(self) -> int:
        return self.a.shape[-2]

    def _at(self, positions: Positions) -> Measurements:
        if type(self) is not RankOne:
            return super()._at(positions)
        return jax.tree.map(lambda vectors: pick(vectors, positions, -2), self)

    @property
    def _portable(self) -> bool:
        return type(self) is RankOne

    def _is_complex(self) -> bool:
        return xp.iscomplexobj(self.a) or xp.iscomplexobj(self._right)

    def _for_labels(self, labels: Labels) -> Measurements:
        if (found := (self._known() or Source()).places(labels)) is None:
            return self
        return replace(self, a=self.a[..., found[0]], b=self._right[..., found[1]])

    def _padded(self) -> Measurements | None:
        known = type(self) is RankOne and self.a.size + self._right.size <= LARGEST_COPY
        return jax.tree.map(pad, self) if known else None

    @precise
    def apply(self, L: Left, R: Right) -> PerMeasurement:
        return row_dot(self.a.conj() @ L, self._right @ R).real

    def adjoint(self, w: PerMeasurement) -> Products:
        return lambda L, R: self._spread(w, self.a @ L, self._right @ R)

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        left, right = self.a @ L, self._right @ R

        def product(dL: Left, dR: Right) -> Pair:
            return self._spread(
                w * (row_dot(self.a @ dL, right) + row_dot(left, self._right @ dR)), left, right
            )

        return product

    def _spread(self, w: PerMeasurement, left: Array, right: Array) -> Pair:
        return ((w * right.T) @ self.a).T, ((w * left.T) @ self._right).T

    def squared(self, w: PerMeasurement) -> Products:
        # As if the squares of a and of b were uncorrelated.
        left, right = w @ self.a**2, xp.mean(self._right**2, axis=0)
        return lambda L, R: (xp.outer(left, right @ R), xp.outer(right, left @ L))

    def norms(self) -> Array:
        return xp.linalg.norm(self.a, axis=1) * xp.linalg.norm(self._right, axis=1)

    def workspace(self) -> int:
        return 8 * len(self)
