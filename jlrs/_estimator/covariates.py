"""A caller's covariates as a matrix of numbers, for a fit and in the same way for its questions."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TypeAlias, Union, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jlrs import _frames
from jlrs._checks import finite, numbers
from jlrs._coding import Term, coded, names_of
from jlrs._derivatives import constant
from jlrs._frames import Axes, FrameLike, Values
from jlrs._lines import remembering, same_order
from jlrs._measurements.labels import Sides
from jlrs._pairing import Pairing
from jlrs._sharding import host_if_whole, sharded
from jlrs._tracing import concrete
from jlrs._types import AnyArray, Numbers

CovariatesLike: TypeAlias = Union[Numbers, FrameLike, Sequence[str], Mapping[str, "CovariatesLike"]]  # noqa: UP007
_FAR = 2  # standard deviations from zero; a nearer mean costs no digit, and a rare dummy keeps its zeros


def covariate_matrix(
    covariates: Numbers | None, n: int, dtype: DTypeLike
) -> Float[Array, "n covariates"] | None:
    """Numbers as an (n, m) array, or None."""
    return None if covariates is None else _as_matrix(finite("covariates", covariates, dtype), n)


def _as_matrix(values: AnyArray, n: int) -> Float[Array, "n covariates"]:
    _require_lines(values.shape, n)
    return host_if_whole(cast(Array, values)).reshape(n, -1)


def _require_lines(shape: tuple[int, ...], n: int) -> None:
    if len(shape) not in (1, 2) or shape[0] != n:
        raise ValueError(
            f"covariates has shape {shape}, but it needs one row for each of {n} measurements, or for entries "
            "the matrix's own shape."
        )


def _unpacked(covariates: object, pairing: Pairing) -> tuple[list[tuple[Hashable, object]], bool] | None:
    """The columns of anything but a plain array of numbers, and whether they have names of their own."""
    if isinstance(covariates, Mapping):
        same_order(**{repr(name): each for name, each in covariates.items() if not pairing.is_matrix(each)})
        return list(covariates.items()), True
    if isinstance(covariates, np.ndarray) and covariates.dtype.names:
        return [(name, covariates[name]) for name in covariates.dtype.names], True
    shape = _frames.shape_of(covariates)
    if pairing.is_matrix(covariates) and (shape[0] != pairing.count or len(shape) > 2):
        plain = len(shape) > 2 or _frames.holds_numbers(covariates)
        return None if plain else ([("x0", covariates)], False)
    if _frames.is_frame(covariates):
        columns = _frames.items(covariates)
        if not hasattr(covariates, "iloc") and (index := _frames.axes(covariates).index) is not None:
            columns = [(name, remembering(column, Axes(index))) for name, column in columns]
        return columns, True
    if _frames.is_series(covariates):
        name = getattr(covariates, "name", None)
        return [(name or "x0", covariates)], bool(name)
    listed = isinstance(covariates, np.ndarray | list | tuple) or hasattr(covariates, "categories")
    if listed and concrete(covariates) and len(shape) in (1, 2) and not _frames.holds_numbers(covariates):
        if len(shape) == 1:
            return [("x0", covariates)], False
        array = covariates if isinstance(covariates, np.ndarray) else np.array(covariates, object)
        return [(f"x{j}", column) for j, column in enumerate(array.T)], False
    return None


def _column(name: Hashable, given: object, pairing: Pairing) -> Values:
    if pairing.is_matrix(given):
        given = pairing.column_of(f"covariates[{name!r}]", given)
    if len(shape := _frames.shape_of(given)) != 1:
        raise ValueError(f"The covariate {name!r} has shape {shape}: give a value for each measurement.")
    values = _frames.read(given)
    if (kept := pairing.positions("covariates", shape[0], given)) is not None:
        values = values._replace(values=values.values[kept], seen=values.seen[kept])
    _require_lines(values.seen.shape, pairing.count)
    if not values.seen.all():
        raise ValueError(
            f"covariates[{name!r}] is missing for measurement {np.argmin(values.seen)}: every value must be "
            "finite; fill it in, or leave the measurement out."
        )
    return values._replace(name=name)


def _plain(covariates: Numbers, pairing: Pairing) -> AnyArray:
    shape = _frames.shape_of(covariates)
    has_a_row_for_each = len(shape) == 2 and shape[0] == pairing.count  # whatever else it could be
    if not has_a_row_for_each:
        return _as_matrix(numbers("covariates", pairing.paired("covariates", covariates)), pairing.count)
    kept = pairing.positions("covariates", shape[0], covariates)
    lined_up = covariates if kept is None else numbers("covariates", covariates)[kept]
    return _as_matrix(numbers("covariates", lined_up), pairing.count)


def _traced(terms: Sequence[Term], columns: Iterable[object], pairing: Pairing) -> Array:
    """`coded`, for columns of numbers of which some are traced. A level that the fit has not seen is NaN."""
    parts = []
    for term, given in zip(terms, columns, strict=True):
        values = jnp.asarray(_plain(cast(Numbers, given), pairing), float)
        if not all(isinstance(level, Real) for level in term.levels):
            raise ValueError(
                f"The covariate {term.name!r} has levels that are no numbers, so it cannot be traced."
            )
        found = values == np.array(term.levels, float)
        parts.append(jnp.where(found.any(1, keepdims=True), found[:, 1:], jnp.nan) if term.levels else values)
    return jnp.hstack(parts)


def learn(covariates: CovariatesLike | None, pairing: Pairing) -> tuple[tuple[Term, ...], AnyArray | None]:
    """How they are coded, and their matrix in the caller's own precision."""
    if covariates is None:
        return (), None
    if (found := _unpacked(covariates, pairing)) is None:
        matrix, name = _plain(cast(Numbers, covariates), pairing), getattr(covariates, "name", None)
        return tuple(
            Term(name if isinstance(name, str) and matrix.shape[1] == 1 else f"x{j}")
            for j in range(matrix.shape[1])
        ), matrix
    if not concrete([given for _, given in found[0]]):
        terms = tuple(Term(str(name)) for name, _ in found[0])
        return terms, _traced(terms, (given for _, given in found[0]), pairing)
    columns = [_column(name, given, pairing) for name, given in found[0]]
    terms = tuple(map(Term.of, columns))
    return terms, coded(terms, columns) if terms else None


def apply(terms: Sequence[Term], covariates: CovariatesLike, pairing: Pairing) -> AnyArray:
    """New ones under a fit's coding: by name if both have names, and otherwise by position."""
    count, names = len(names_of(terms)), [term.name for term in terms]
    shape = _frames.shape_of(covariates)
    if len(terms) == 1 and pairing.is_matrix(covariates) and len(shape) == 2 and shape[1] not in (1, count):
        covariates = {names[0]: covariates}  # though it may also have a row for each measurement
    if (found := _unpacked(covariates, pairing)) is None:
        matrix = _plain(cast(Numbers, covariates), pairing)
        if all(term.kind == "numbers" for term in terms) or matrix.shape[1] != len(terms):
            if matrix.shape[1] != count:
                raise ValueError(f"covariates has {matrix.shape[1]} columns, but the fit has {len(terms)}.")
            return matrix
        found = list(zip(names, host_if_whole(matrix).T, strict=True)), False
        pairing = Pairing(pairing.count, None, None, None, Sides())  # they are lined up already
    given, named = found
    by_name = {str(name): column for name, column in given}
    if not (missing := [name for name in names if name not in by_name]):
        given = (
            given
            if list(map(str, (name for name, _ in given))) == names
            else [(n, by_name[n]) for n in names]
        )
    elif named and not _frames.is_series(covariates) and names != [f"x{j}" for j in range(len(names))]:
        raise ValueError(f"covariates has no column {missing[0]!r}; its columns are {list(by_name)}.")
    if len(given) != len(terms) or not terms:
        raise ValueError(f"covariates has {len(given)} columns, but the fit has {len(terms)}.")
    if not concrete([column for _, column in given]):
        return _traced(terms, (column for _, column in given), pairing)
    return coded(terms, [_column(name, column, pairing) for name, column in given])


def origin_of(matrix: AnyArray, weights: AnyArray | None, dtype: DTypeLike) -> Float[Array, " covariates"]:
    """The mean of each covariate that lies far from zero, and 0 for the rest. Any nearby value would do."""
    xp = np if concrete(matrix) and not sharded(matrix, weights) else jnp
    matrix = np.asarray(matrix, float) if xp is np else constant(matrix)
    unknown = weights is None or (xp is np and not concrete(weights))
    options = {} if unknown else {"where": xp.asarray(weights)[:, None] > 0}
    mean, spread = xp.mean(matrix, axis=0, **options), xp.std(matrix, axis=0, **options)
    return xp.where((xp.abs(mean) > _FAR * spread) & (spread > 0), mean, 0).astype(dtype)


def centred(matrix: AnyArray, origin: AnyArray) -> AnyArray:
    """Less the origin, in the caller's precision even where the origin is traced in a lower one."""
    if concrete(origin) or not isinstance(matrix, np.ndarray):
        return matrix - host_if_whole(origin)
    high = matrix.astype(origin.dtype)
    return jax.lax.optimization_barrier(high - origin) + (matrix - high).astype(origin.dtype)
