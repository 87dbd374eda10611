"""Expectations of Pauli strings.

A string is `P = i**y X**x Z**z`, for bit masks x and z with y bits in common. So column j of P has one entry,
in row `j ^ x`, with the parity of `j & z` for its sign. P is real and symmetric, or imaginary and antisymmetric.
So for a Hermitian M, `tr(P M)` is the real inner product of `P.real + P.imag` with `M.real + M.imag`.
"""

import re
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jlrs._jax.arrays import take
from jlrs._jax.driver import map_in_batches
from jlrs._jax.fusion import unfused
from jlrs._jax.padding import pad
from jlrs._jax.tracing import concrete, on_device, precise, replace
from jlrs._jax.types import Left, PerMeasurement, Positions, Products, Right
from jlrs._measurements.base import Measurements, pick, scramble, side_by_side

_MOST_QUBITS = 30  # the masks are 32-bit integers
_LARGEST_TABLE = 2**24  # numbers: 12 qubits
_RADIX = 32  # of a transform's stages, each of which is one matrix product


def _signs(masks: ArrayLike) -> Array:
    """-1 for an odd number of bits, else 1."""
    return 1 - 2 * (lax.population_count(jnp.asarray(masks)) & 1)


def _walsh_hadamard(table: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Of each column."""
    d, done = len(table), 1
    while done < d:
        bits = np.arange(radix := min(_RADIX, d // done), dtype=np.int32)
        table = _signs(bits[:, None] & bits).astype(table.dtype) @ table.reshape(done, radix, -1)
        done *= radix
    return table.reshape(d, d)


def _by_flip(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """`matrix[j, j ^ x]` at [j, x]. It is its own inverse."""

    def permute(matrix: Array) -> Array:
        j = jnp.arange(len(matrix), dtype=jnp.int32)
        return take(matrix.ravel(), j[:, None] * len(j) + (j[:, None] ^ j))

    return unfused(permute, matrix)


class Pauli(Measurements):
    """Measurements `tr(P M)` of a Hermitian or symmetric M, for strings such as "XIZ" over the letters I, X, Y, Z.

    The first letter is the leftmost Kronecker factor, so it acts on the highest bit of a row's number. No P is
    ever formed. Many strings share one fast transform of M.
    """

    _flips: Positions  # the mask x of each string
    _phases: Positions  # its mask z
    shape: tuple[int, int] = eqx.field(static=True)

    def __init__(self, strings: Iterable[str]) -> None:
        if isinstance(strings, str) or not isinstance(strings, Iterable) or not (strings := list(strings)):
            raise ValueError('strings must list one or more Pauli strings, as ["XI", "ZZ"] does.')
        for i, string in enumerate(strings):
            if not (isinstance(string, str) and re.fullmatch("[IXYZ]+", string)):
                raise ValueError(
                    f"strings[{i}] is {string!r}: a Pauli string has only the letters I, X, Y and Z."
                )
            if len(string) != len(strings[0]):
                raise ValueError(
                    f"strings[{i}] has {len(string)} letters and strings[0] has {len(strings[0])}: "
                    "give every qubit a letter, with I for one that is not measured."
                )
        if (qubits := len(strings[0])) > _MOST_QUBITS:
            raise ValueError(
                f"strings have {qubits} letters, and a state of over {_MOST_QUBITS} qubits is too large."
            )
        letters, bits = np.array([list(string) for string in strings]), 1 << np.arange(qubits)[::-1]
        self._flips, self._phases = (
            on_device(np.isin(letters, [*pair]) @ bits, np.int32) for pair in ("XY", "YZ")
        )
        self.shape = (2**qubits, 2**qubits)

    @classmethod
    def _of_masks(cls, flips: Positions, phases: Positions, shape: tuple[int, int]) -> "Pauli":
        return replace(object.__new__(cls), _flips=flips, _phases=phases, shape=shape)

    def __len__(self) -> int:
        return self._flips.shape[-1]

    @property
    def _shares_a_table(self) -> bool:
        """Whether transforming all of M costs less than summing each string's own cells."""
        return 4 * len(self) >= self.shape[0] and self.shape[0] ** 2 <= _LARGEST_TABLE

    @property
    def _units(self) -> Array:
        """The real part of `i**y` plus its imaginary part."""
        return 1 - (lax.population_count(self._flips & self._phases) & 2)

    @property
    def _places(self) -> Positions:
        return self._phases * self.shape[0] + self._flips

    def _imaginary(self) -> np.ndarray:
        """Which concrete strings have an odd number of Y's, and so see nothing of a real matrix."""
        return np.bitwise_count(np.asarray(self._flips) & np.asarray(self._phases)) % 2 == 1

    def _is_complex(self) -> bool:
        return concrete(self) and bool(self._imaginary().any())

    def kernel(self, symmetric: bool) -> Measurements:
        if not symmetric:
            raise ValueError('Pauli strings measure a Hermitian matrix: use structure="hermitian".')
        return self

    def valid(self) -> Array:
        return jnp.all(self._flips >= 0)

    def _at(self, positions: Positions) -> Measurements:
        if type(self) is not Pauli:
            return super()._at(positions)
        return jax.tree.map(lambda masks: pick(masks, positions, -1), self)

    def _padded(self) -> Measurements | None:
        return jax.tree.map(pad, self) if type(self) is Pauli else None

    @precise
    def apply(self, L: Left, R: Right) -> PerMeasurement:
        L, R = jnp.asarray(L), jnp.asarray(R)
        if jnp.iscomplexobj(L) or jnp.iscomplexobj(R):
            L, R = jnp.hstack([L.real + L.imag, L.real - L.imag]), jnp.hstack([R.real, R.imag])
        if self._shares_a_table:
            return self._units * take(_walsh_hadamard(_by_flip(R @ L.T)).ravel(), self._places)
        j = jnp.arange(len(L), dtype=jnp.int32)

        @jax.checkpoint  # or a derivative would keep every string's copy of L
        def one(masks: tuple[Array, Array]) -> Array:
            return jnp.sum(_signs(j & masks[1])[:, None] * take(L, j ^ masks[0]) * R)

        return self._units * map_in_batches(one, (self._flips, self._phases), 4 * L.size)

    def apply_sum(self, Ls: Array, Rs: Array) -> Array:
        return self.apply(side_by_side(Ls), side_by_side(Rs))

    def adjoint(self, w: PerMeasurement) -> Products:
        if not self._shares_a_table:
            return super().adjoint(w)
        table = jnp.zeros(self.shape[0] ** 2, w.dtype).at[self._places].add(self._units * w)
        G = _by_flip(_walsh_hadamard(table.reshape(self.shape)))  # the transpose of their sum
        return lambda L, R: (unfused(jnp.matmul, R.T, G).T, G @ L)  # or XLA would transpose G, which is slow

    def squared(self, w: PerMeasurement) -> Products:
        # Each string has one cell in each row, taken here as spread evenly.
        level = jnp.sum(w) / self.shape[0]
        return lambda L, R: (
            jnp.broadcast_to(level * R.sum(0), R.shape),
            jnp.broadcast_to(level * L.sum(0), L.shape),
        )

    def single(self) -> tuple[Measurements, Array] | None:
        return (self, jnp.ones((), jnp.float32)) if self._shares_a_table and self.shape[0] > _RADIX else None

    def norms(self) -> Array:
        return jnp.full(len(self), self.shape[0] ** 0.5)

    def workspace(self) -> int:
        return len(self) + (
            2 * self.shape[0] ** 2 if self._shares_a_table else min(len(self) * self.shape[0], 2**22)
        )

    def shuffle_keys(self, symmetric: bool) -> Array:
        return scramble(scramble(self._flips.astype(jnp.uint32) + 1) + self._phases.astype(jnp.uint32))
