"""The named designs for a Hermitian matrix."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._jax.types import AnyArray, Count, Key
from jlrs._measurements import Measurements, Pauli, RankOne
from jlrs._measurements.realified import Realified
from jlrs._studies import designs
from jlrs._studies.designs import Curvature, Design
from jlrs._studies.normals import normals
from jlrs.manifold._structures import Rectangular, Structure

_MOST_LISTED = 2**20  # Pauli strings, above which the information is averaged over draws


class OfBothParts(Design):
    """A real design on `M.real + M.imag`. A normal one is the same as one whose two parts are both standard."""

    design: Design

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        X = self.design.draw(key, count)
        return Realified(X, X.shape)

    def information(self, B: np.ndarray, M: np.ndarray, curvature: Curvature | None) -> np.ndarray | None:
        return self.design.information(B.real + B.imag, M.real + M.imag, curvature)


class ComplexRankOne(Design):
    """Vectors of circular normal entries, with a mean square of 1."""

    n: int = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        height = self.structure.height
        vectors = designs.in_rows(normals(key, (height * self.n,)), height, count)
        return Realified(RankOne(vectors.T * 0.5**0.5), self.structure.shape)

    def information(self, B: np.ndarray, M: np.ndarray, curvature: Curvature | None) -> np.ndarray | None:
        traces = np.trace(B, axis1=1, axis2=2).real
        return (
            None if curvature else np.tensordot(B.conj(), B, ((1, 2), (1, 2))).real + np.outer(traces, traces)
        )


class SampledPauli(Design):
    """Pauli strings drawn evenly, with replacement, from all but the identity."""

    n: int = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)

    def __check_init__(self) -> None:
        if (d := self.structure.shape[0]).bit_count() != 1 or not 2 <= d <= 2**15:
            raise ValueError(f'design="pauli" needs 1 to 15 qubits, but theta has {d} rows, not 2, 4, 8, ...')

    def _at(self, numbers: AnyArray) -> Pauli:
        return Pauli._of_masks(
            *divmod(jnp.asarray(numbers, jnp.int32), self.structure.shape[0]), self.structure.shape
        )

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        return self._at(jax.random.randint(key, (self.n,), 1, self.structure.shape[0] ** 2, jnp.int32))

    def support(self) -> tuple[Measurements, Array] | None:
        count = self.structure.shape[0] ** 2 - 1
        return (self._at(np.arange(count) + 1), jnp.full(count, 1 / count)) if count <= _MOST_LISTED else None


def _of_both_parts(name: str) -> Callable[[int, Structure], Design]:
    return lambda n, structure: OfBothParts(designs.NAMED[name](n, Rectangular(structure.shape, ())))


NAMED: dict[str, Callable[[int, Structure], Design]] = {
    **{name: _of_both_parts(name) for name in ("gaussian", "rademacher")},
    **{name: designs.NAMED[name] for name in ("entries", "uneven_entries")},
    "rank_one": ComplexRankOne,
    "pauli": SampledPauli,
}
