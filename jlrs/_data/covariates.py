"""Covariates as numbers: a slope for each number, date or duration, and a dummy for each level but the first."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, Union

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jlrs._data.checks import numbers, warn
from jlrs._data.columns import Values, as_floats, in_order, read
from jlrs._data.frames import FrameLike, columns_of, holds_numbers, is_frame, line_labels, shape_of
from jlrs._data.labels import warn_of_variants
from jlrs._data.layout import Layout
from jlrs._jax.imports import pd
from jlrs._jax.memory import require_memory
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray, Numbers

CovariatesLike: TypeAlias = Union[Numbers, FrameLike, Sequence[str], Mapping[str, "CovariatesLike"]]  # noqa: UP007
_KINDS = {
    "numbers": "numbers",
    "booleans": "numbers",
    "ordered": "levels",
    "text": "levels",
    "dates or times": "dates",
    "durations": "durations",
}
_MOST_CODES = 30  # different whole numbers, written as text, that stand for levels


def _spells_numbers(name: Hashable, levels: Sequence[Hashable]) -> bool:
    """Whether text is a measured quantity, and not codes or words."""
    spelled = pd.to_numeric(pd.Series(list(map(str, levels)), dtype=object), errors="coerce").to_numpy(float)
    count = np.isfinite(spelled).sum()
    if len(levels) > max(count, 3) and 2 * count > len(levels):
        raise ValueError(
            f"The covariate {name!r} is mostly numbers, but has {levels[int(np.isfinite(spelled).argmin())]!r}: "
            "convert it to numbers for a slope, or make it a category."
        )
    if count < len(levels) or (spelled % 1).any():
        return count == len(levels)
    if count > _MOST_CODES:
        warn(f"The covariate {name!r} is text, read as numbers: for codes, make it a category.")
    return count > _MOST_CODES


@dataclasses.dataclass(frozen=True)
class Term:
    """One covariate as the caller has it. `kind` is "numbers", "dates", "durations" or "levels"."""

    name: str
    kind: str = "numbers"
    levels: tuple[Hashable, ...] = ()

    @classmethod
    def of(cls, values: Values) -> "Term":
        name = str(values.name)
        if values.kind not in _KINDS:
            raise ValueError(
                f"The covariate {name!r} holds {values.kind}: give real numbers, categories, text or dates."
            )
        if (kind := _KINDS[values.kind]) != "levels":
            return cls(name, kind)
        found = dict.fromkeys(values.values[values.seen])
        levels = tuple(level for level in values.order if level in found) or tuple(in_order(found))
        if not values.order and _spells_numbers(name, levels):
            return cls(name)
        if len(levels) < 2:
            raise ValueError(f"The covariate {name!r} has fewer than two levels: leave it out.")
        warn_of_variants(f"levels of {name!r}", levels)
        if 2 * len(levels) > len(values.seen) + 2:
            raise ValueError(
                f"The covariate {name!r} has {len(levels):,} levels on {len(values.seen):,} lines, as "
                "identifiers do: leave it out."
            )
        return cls(name, kind, levels)

    @property
    def names(self) -> list[str]:
        """Of its coefficients."""
        return [f"{self.name}[{level}]" for level in self.levels[1:]] or [self.name]

    def coded(self, values: Values) -> Float[np.ndarray, "n coefficients"]:
        """NaN where the value is missing."""
        if self.levels:
            given = pd.Series(values.values, dtype=object).where(values.seen, self.levels[0])
            if len(unseen := given[~given.isin(self.levels)]):
                raise ValueError(
                    f"The covariate {self.name!r} has the level {unseen.iloc[0]!r}, which the fit has not "
                    f"seen; its levels are {', '.join(map(repr, self.levels[:20]))}."
                )
            dummies = pd.get_dummies(pd.Categorical(given, pd.Index(self.levels, object)), drop_first=True)
            return np.where(values.seen[:, None], dummies, np.nan)
        if _KINDS.get(values.kind) in (self.kind, "levels" if self.kind == "numbers" else self.kind):
            with contextlib.suppress(TypeError, ValueError):
                return as_floats(values)[:, None]
        raise ValueError(
            f"The covariate {self.name!r} holds {values.kind}, which cannot be read as {self.kind}."
        )

    def coded_traced(self, values: AnyArray) -> AnyArray:
        """A level that the fit has not seen is NaN."""
        if not all(isinstance(level, Real) for level in self.levels):
            raise ValueError(
                f"The covariate {self.name!r} has levels that are no numbers, so it cannot be traced."
            )
        values = jnp.asarray(values, float)[:, None]
        found = values == np.array(self.levels, float)
        return jnp.where(found.any(1, keepdims=True), found[:, 1:], jnp.nan) if self.levels else values


def names_of(terms: Iterable[Term]) -> tuple[str, ...]:
    return tuple(name for term in terms for name in term.names)


def coded(terms: Sequence[Term], columns: Sequence[Values]) -> Float[np.ndarray, "n coefficients"]:
    """The matrix for one or more columns, each under its term."""
    count = len(names_of(terms))
    size = 24 * count * len(columns[0].seen)
    require_memory(f"A matrix of {count:,} covariates", size, "merge some levels", host=True)
    parts = [
        term.coded(values) if concrete(values.values) else term.coded_traced(values.values)
        for term, values in zip(terms, columns, strict=True)
    ]
    return (np if concrete(parts) else jnp).hstack(parts)


def containers(covariates: object) -> Iterable[object]:
    """Those that may carry labels."""
    return covariates.values() if isinstance(covariates, Mapping) else [covariates]


def _require_lines(name: str, shape: tuple[int, ...], n: int, most_axes: int = 2) -> None:
    if not 0 < len(shape) <= most_axes or shape[0] != n:
        raise ValueError(
            f"{name} has shape {shape}, but it needs one row for each of {n} measurements, or for entries "
            "the matrix's own shape."
        )


def _column(name: Hashable, given: Any, layout: Layout, frame: object = None) -> Values:
    """One covariate, at the measurements. If it is a column of a frame, that has the index."""
    argument = f"covariates[{name!r}]"
    if layout.is_matrix(given):
        given, places = layout.at_cells(argument, given, as_numbers=False), None
    elif shape := shape_of(given):
        places = layout.places(argument, shape[0], line_labels(given if frame is None else frame))
    else:  # one value for all
        given, places = [given] if concrete(given) else given[None], np.zeros(layout.count, int)
    _require_lines(argument, shape := shape_of(given), layout.count if places is None else shape[0], 1)
    values = read(given) if concrete(given) else Values(name, "numbers", given, np.ones(shape, bool))
    return (values if places is None else values.at(places))._replace(name=name)


def columns(covariates: Any, layout: Layout, terms: Sequence[Term] | None = None) -> AnyArray | list[Values]:
    """An (n, m) array if they are plain numbers, and otherwise their columns: those of any terms, in their order.

    A frame in the shape of M is several covariates only if it has a line for each measurement, and their width.
    """
    shape, fields = shape_of(covariates), getattr(getattr(covariates, "dtype", None), "names", None)
    listed = len(shape) == 2 and shape[0] == layout.length
    listed = listed and (terms is None or shape[1] in (len(terms), len(names_of(terms))))
    frame, given = None, list[tuple[Hashable, Any]]()
    if isinstance(covariates, Mapping):
        given = list(covariates.items())
    elif (is_matrix := layout.is_matrix(covariates) and not listed) or not (fields or is_frame(covariates)):
        return _unnamed(covariates, layout, is_matrix)
    elif fields:
        given = [(name, covariates[name]) for name in fields]
    else:
        frame, given = covariates, list(columns_of(covariates))
    names, by_name = [term.name for term in terms or ()], {str(name): (name, each) for name, each in given}
    if absent := [name for name in names if name not in by_name]:
        if names != [f"x{j}" for j in range(len(names))]:
            raise ValueError(f"covariates has no column {absent[0]!r}; its columns are {list(by_name)}.")
    elif terms is not None and [str(name) for name, _ in given] != names:  # they may repeat
        given = [by_name[name] for name in names]
    return [_column(name, each, layout, frame) for name, each in given]


def _unnamed(covariates: Any, layout: Layout, is_matrix: bool) -> AnyArray | list[Values]:
    """An (n, m) array if they are plain numbers, and otherwise their columns."""
    shape, name = shape_of(covariates), getattr(covariates, "name", None) or "x0"
    plain = not concrete(covariates) or hasattr(covariates, "tocsr") or holds_numbers(covariates)
    if not plain and (len(shape) < 2 or (is_matrix and len(shape) == 2)):
        return [_column(name, covariates, layout)]
    if not plain and len(shape) == 2:
        return [_column(f"x{j}", each, layout) for j, each in enumerate(np.array(covariates, object).T)]
    if is_matrix:
        array = numbers("covariates", layout.at_cells("covariates", covariates))
    else:
        array = numbers("covariates", covariates)
        places = layout.places("covariates", shape[0], line_labels(covariates)) if shape else None
        array = array if places is None else array[places]
    _require_lines("covariates", array.shape, layout.count)
    return host_if_whole(array).reshape(layout.count, -1)


def learn(covariates: CovariatesLike | None, layout: Layout) -> tuple[tuple[Term, ...], AnyArray | None]:
    """How they are coded, and their matrix in the caller's own precision. A missing value is NaN."""
    if covariates is None:
        return (), None
    if isinstance(found := columns(covariates, layout), list):
        terms = tuple(map(Term.of, found))
        return terms, coded(terms, found) if terms else None
    name = getattr(covariates, "name", None) if found.shape[1] == 1 else None
    return tuple(Term(f"x{j}" if name in (None, "") else str(name)) for j in range(found.shape[1])), found


def apply(terms: Sequence[Term], covariates: CovariatesLike, layout: Layout) -> AnyArray:
    """New ones under a fit's coding: by name if both have names, and otherwise by position."""
    count = len(names_of(terms))
    if isinstance(covariates, Real) and (covariates == 0 or count == len(terms) == 1):
        return np.full((layout.count, count), float(covariates))
    if not isinstance(found := columns(covariates, layout, terms), list):
        if found.shape[1] == count and (count != len(terms) or all(term.kind == "numbers" for term in terms)):
            return found
        found = [_column(f"x{j}", each, Layout(layout.count)) for j, each in enumerate(found.T)]
    if len(found) != len(terms) or not terms:
        raise ValueError(f"covariates has {len(found)} columns, but the fit has {len(terms)}.")
    return coded(terms, found)


def require_complete(terms: Sequence[Term], matrix: AnyArray | None) -> None:
    """Refuse a value that is missing or infinite, by the covariate's name."""
    if matrix is None or not concrete(matrix):
        return
    xp = matrix.__array_namespace__()
    if not xp.all(good := xp.isfinite(matrix)):
        line, column = np.unravel_index(int(xp.argmin(good)), matrix.shape)
        name = [term.name for term in terms for _ in term.names][column]
        raise ValueError(
            f"covariates[{name!r}] is missing for measurement {line}, or is infinite there: every value must be "
            "finite; fill it in, or leave the measurement out."
        )
