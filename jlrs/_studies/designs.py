"""Distributions of measurements, with their exact information where there is a formula."""

import abc
from collections.abc import Callable, Mapping
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs._data.checks import finite, one_of, require, whole
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import as_pytree, cast_floats, concrete
from jlrs._jax.types import AnyArray, Count, Key, Numbers
from jlrs._measurements import Dense, Entries, Measurements, Packed, RankOne
from jlrs._measurements.realified import count_of
from jlrs._model.assembly import for_structure
from jlrs._studies.normals import normals
from jlrs.manifold._structures import Structure

Curvature: TypeAlias = Callable[[np.ndarray], np.ndarray]
DesignLike: TypeAlias = str | Measurements | Callable[[Key], Measurements] | Numbers
_UNSEEN, _PARTNERS = 1e-3, 10  # cells that a draw is expected to miss; a row's partners for each component


class Design(eqx.Module):
    """A way to draw n measurements."""

    @property
    def identifies(self) -> bool:
        """Whether a draw with more measurements than parameters is all but sure to leave one solution."""
        return False

    @abc.abstractmethod
    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        """With a `count`, it begins with the draw of that many. Normals depend on their place alone."""

    def support(self) -> tuple[Measurements, Array] | None:
        """Every possible measurement and its probability, if there are finitely many."""
        return None

    def information(self, B: np.ndarray, M: np.ndarray, curvature: Curvature | None) -> np.ndarray | None:
        """`E[curvature(<X, M>) <X, B_a> <X, B_b>]` if it has a formula. A curvature of None stands for 1."""
        return None


class Fixed(Design):
    X: Measurements

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        return self.X

    def support(self) -> tuple[Measurements, Array]:
        return self.X, jnp.full(count_of(self.X), 1 / count_of(self.X))


class Drawn(Design):
    function: Callable[[Key], Measurements]

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        X = self.function(key)
        if not isinstance(X, Measurements):
            raise ValueError(f"design must return measurements such as jlrs.Dense, not {type(X).__name__}.")
        return X


class _Named(Design):
    n: int = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)


def in_rows(numbers: Array, height: int, count: Count | None) -> Array:
    """A vector as a matrix whose first `count` columns hold its first numbers, row by row."""
    if count is None:
        return numbers.reshape(height, -1)
    return numbers[count * jnp.arange(height)[:, None] + jnp.arange(len(numbers) // height)]


def _inner_products(B: np.ndarray) -> np.ndarray:
    return np.tensordot(B, B, ((1, 2), (1, 2)))


class Gaussian(_Named):
    """Standard normal entries; with `scale` sqrt(2) and a symmetric M, the same as (A + A') / sqrt(2)."""

    scale: float = eqx.field(static=True, default=1.0)

    @property
    def identifies(self) -> bool:
        return True

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        shape = self.structure.shape
        if not self.structure.symmetric:
            return Dense(normals(key, (self.n, *shape)))
        rows, columns = np.triu_indices(shape[0])
        deviations = self.scale * np.where(rows == columns, 1, 0.5**0.5)
        return Packed(normals(key, (self.n, len(rows)), True) * deviations[:, None].astype(np.float32), shape)

    def information(self, B: np.ndarray, M: np.ndarray, curvature: Curvature | None) -> np.ndarray:
        # Given z = <X, M>, the rest of X is independent of it, which leaves two integrals over z.
        B, size = self.scale * B, np.linalg.norm(M)
        along, u = np.tensordot(B, M / size), np.linspace(-16, 16, 6401)
        mass = (
            np.exp(-u * u / 2)
            / np.sum(np.exp(-u * u / 2))
            * (curvature(self.scale * size * u) if curvature else 1)
        )
        return mass.sum() * _inner_products(B) + (mass @ (u * u) - mass.sum()) * np.outer(along, along)


class Rademacher(_Named):
    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        return Dense(jax.random.rademacher(key, (self.n, *self.structure.shape), jnp.float32))

    def information(self, B: np.ndarray, M: np.ndarray, curvature: Curvature | None) -> np.ndarray | None:
        return None if curvature else _inner_products(B)


class GaussianRankOne(_Named):
    @property
    def identifies(self) -> bool:
        return True

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        height = self.structure.height
        a, b = self.structure.split(in_rows(normals(key, (height * self.n,)), height, count))
        return RankOne(a.T, None if self.structure.symmetric else b.T)

    def information(self, B: np.ndarray, M: np.ndarray, curvature: Curvature | None) -> np.ndarray | None:
        if curvature:
            return None
        if not self.structure.symmetric:
            return _inner_products(B)
        traces = np.trace(B, axis1=1, axis2=2)
        return 2 * _inner_products(B) + np.outer(traces, traces)


class SampledEntries(_Named):
    """Cells drawn with replacement, uniformly or with the given probabilities."""

    probabilities: AnyArray | None = None

    @property
    def identifies(self) -> bool:
        """If every cell will be seen, or if cells are uniform and each row will have many partners."""
        shape = self.structure.shape
        rates = (
            np.full(1, 1 / np.prod(shape)) if self.probabilities is None else np.asarray(self.probabilities)
        )
        unseen = np.mean(np.exp(-self.n * rates))
        many = min(shape) * (1 - unseen) >= _PARTNERS * (self.structure.rank + 2)
        return bool(np.prod(shape) * unseen < _UNSEEN or (self.probabilities is None and many))

    def _at(self, cells: AnyArray) -> Entries:
        rows, cols = divmod(cells, self.structure.shape[1])
        return Entries(rows, cols, self.structure.shape)

    def draw(self, key: Key, count: Count | None = None) -> Measurements:
        shape = self.structure.shape
        if self.probabilities is None:
            first = jnp.arange(2 * self.n) < (self.n if count is None else count)
            sizes = jnp.where(first, np.int32(shape[0]), np.int32(shape[1]))
            rows, cols = in_rows(jax.random.randint(key, sizes.shape, 0, sizes, jnp.int32), 2, count)
            return Entries(rows % shape[0], cols % shape[1], shape)  # those beyond the count may be too large
        return self._at(jax.random.choice(key, shape[0] * shape[1], (self.n,), p=self.probabilities.ravel()))

    def support(self) -> tuple[Measurements, Array]:
        size = self.structure.shape[0] * self.structure.shape[1]
        mass = jnp.full(size, 1 / size) if self.probabilities is None else jnp.ravel(self.probabilities)
        return self._at(np.arange(size)), mass


def _symmetric_gaussian(n: int, structure: Structure) -> Design:
    if not structure.symmetric:
        raise ValueError('design="symmetric_gaussian" cannot determine a rectangular matrix: use "gaussian".')
    return Gaussian(n, structure, 2**0.5)


def _uneven_entries(n: int, structure: Structure) -> Design:
    rates = np.outer(*(np.linspace(1, 4, size) for size in structure.shape))
    return SampledEntries(n, structure, rates / rates.sum())


NAMED: dict[str, Callable[[int, Structure], Design]] = {
    "gaussian": Gaussian,
    "symmetric_gaussian": _symmetric_gaussian,
    "rademacher": Rademacher,
    "entries": SampledEntries,
    "uneven_entries": _uneven_entries,
    "rank_one": GaussianRankOne,
}


def fixes_n(design: DesignLike) -> bool:
    """Whether the argument says how many measurements there are."""
    return isinstance(design, Measurements) or callable(design)


def resolve(
    design: DesignLike,
    n: int | None,
    structure: Structure,
    dtype: DTypeLike,
    named: Mapping[str, Callable[[int, Structure], Design]],
) -> tuple[Design, int]:
    """The design that the argument of `simulate` stands for, and its number of measurements."""
    resolved: Design
    if isinstance(design, Measurements):
        resolved = Fixed(for_structure(structure, design).kernel(structure.symmetric))
    elif callable(design):
        resolved = Drawn(as_pytree(design))
    elif isinstance(design, str):
        one_of("design", design, named)
        resolved = named[design](whole("n", n), structure)
    else:
        rates = host_if_whole(finite("design", design))
        require("design", rates, rates >= 0, "sampling rates cannot be negative")
        if rates.shape != structure.shape or (concrete(rates) and not rates.any()):
            raise ValueError(
                f"design, as sampling rates, must have shape {structure.shape} and not be all zero."
            )
        resolved = SampledEntries(whole("n", n), structure, rates / rates.sum())
    X = jax.eval_shape(resolved.draw, jax.random.key(0))
    if X.shape != structure.shape:
        raise ValueError(
            f"design measures a matrix of shape {X.shape}, but theta gives shape {structure.shape}."
        )
    if n is not None and n != count_of(X):
        raise ValueError(f"n is {n}, but the design has {count_of(X)} measurements; leave n out.")
    return cast_floats(resolved, dtype), count_of(X)
