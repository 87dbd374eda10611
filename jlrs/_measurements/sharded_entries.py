"""Entries that are split over devices. Each device indexes its own, and runs the usual kernels on them."""

import functools
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from jlrs._jax.memo import memoised
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import replace
from jlrs._jax.types import Left, PerMeasurement, Positions, Products, Right
from jlrs._linalg.sparse import Pattern
from jlrs._measurements.entries import Entries

T = TypeVar("T")


def _plain(rows: Positions, cols: Positions, shape: tuple[int, int], pattern: Pattern | None) -> Entries:
    return replace(object.__new__(Entries), rows=rows, cols=cols, shape=shape, labels=None, _pattern=pattern)


@memoised(most=8)
@compiled("shape", "sharding")
def _patterns(
    rows: Positions, cols: Positions, shape: tuple[int, int], sharding: NamedSharding
) -> Pattern | None:
    """Those of all the devices, stacked."""

    def local(rows: Positions, cols: Positions) -> Pattern | None:
        return jax.tree.map(lambda leaf: leaf[None], _plain(rows, cols, shape, None).kernel(False)._pattern)

    spec = sharding.spec
    return jax.shard_map(local, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)(
        rows, cols
    )


class ShardedEntries(Entries):
    """What `Entries` become in a fit, if their positions are sharded."""

    sharding: NamedSharding = eqx.field(static=True)

    def __init__(self, X: Entries, sharding: NamedSharding) -> None:
        self.rows, self.cols = jax.device_put((X.rows, X.cols), sharding)
        self.shape, self.labels, self.sharding = X.shape, None, sharding
        self._pattern = _patterns(self.rows, self.cols, X.shape, sharding)

    def _on_each(self, kernel: Callable[..., T], w: PerMeasurement | None, *whole: Array, summed: bool) -> T:
        """`kernel(a device's entries, its part of w, *whole)`: summed over the devices, or joined."""
        spec = self.sharding.spec

        def local(own: PyTree[Array], w: PerMeasurement | None, whole: tuple[Array, ...]) -> T:
            rows, cols, stacked = own
            found = kernel(_plain(rows, cols, self.shape, jax.tree.map(lambda a: a[0], stacked)), w, *whole)
            return lax.psum(found, spec[0]) if summed else found

        return jax.shard_map(
            local,
            mesh=self.sharding.mesh,
            in_specs=(spec, spec, PartitionSpec()),
            out_specs=PartitionSpec() if summed else spec,
            check_vma=False,
        )((self.rows, self.cols, self._pattern), w, whole)

    def plain(self) -> Entries:
        return _plain(self.rows, self.cols, self.shape, None)

    def _enlarged(self, shape: tuple[int, int]) -> Entries:
        return ShardedEntries(_plain(self.rows, self.cols, shape, None), self.sharding)

    def kernel(self, symmetric: bool) -> Entries:
        return self

    def as_target(self, symmetric: bool) -> Entries:
        return self

    def apply(self, L: Left, R: Right) -> PerMeasurement:
        return self._on_each(lambda X, _, L, R: X.apply(L, R), None, L, R, summed=False)

    def _apply_wide(self, L: Left, R: Right) -> PerMeasurement:
        return self._on_each(lambda X, _, L, R: X._apply_wide(L, R), None, L, R, summed=False)

    def adjoint(self, w: PerMeasurement) -> Products:
        return functools.partial(self._on_each, lambda X, w, L, R: X.adjoint(w)(L, R), w, summed=True)

    def _sums(self, axis: int, w: PerMeasurement, partners: Array) -> Array:
        return self._on_each(lambda X, w, partners: X._sums(axis, w, partners), w, partners, summed=True)

    def squared(self, w: PerMeasurement) -> Products:
        return self.adjoint(w)

    def _margins(self, w: PerMeasurement) -> tuple[Float[Array, " rows"], Float[Array, " columns"]]:
        return self._on_each(Entries._margins, w, summed=True)

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        return functools.partial(
            self._on_each, lambda X, w, L, R, dL, dR: X.curvature(w, L, R)(dL, dR), w, L, R, summed=True
        )
