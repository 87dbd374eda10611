"""Features of a matrix's rows or columns: lined up with them by label, and coded as numbers with NaN for a gap."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jlrs._data import covariates
from jlrs._data.alignment import Places, as_index, find, is_numbered, on_axis, refusal
from jlrs._data.checks import require
from jlrs._data.columns import Values
from jlrs._data.covariates import CovariatesLike, Term
from jlrs._data.frames import line_labels, shape_of
from jlrs._data.labels import listed
from jlrs._data.layout import Layout
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray

_IDENTIFIERS = (
    "identifiers do: leave it out",
    "identifiers do: to match rows by it, make it the index of a pandas frame",
)


class Coded(NamedTuple):
    terms: tuple[Term, ...]
    matrix: AnyArray  # a line for each row
    added: tuple[Hashable, ...]  # the labels that only the features have; their lines come last


def _places(
    name: str, given: Any, labels: Sequence[Hashable] | None, size: int
) -> tuple[Places, tuple[Hashable, ...]]:
    """Each row's line, or -1 if it has none; then the lines of other labels, and those labels."""
    index, count = line_labels(given), shape_of(given)[0]
    # A default index may only be counting the lines, unless each of its numbers is a label.
    if index is None or labels is None or (is_numbered(index) and not index.isin(as_index(labels)).all()):
        if (found := on_axis(name, "line", index, labels)) is None and count != size:
            raise ValueError(
                f"{name} has {count} lines, but it needs {size}, or an index of the data's labels."
            )
        if found is None:
            return np.arange(size), ()
    elif not index.is_unique:
        raise refusal(name, f"it has more than one line {index[index.duplicated()].tolist()[0]!r}")
    elif ((found := find(index, as_index(labels))) < 0).all():
        raise refusal(name, f"it has no line {labels[0]!r}, nor one for any other label")
    assert index is not None
    others = np.setdiff1d(np.arange(count), found)
    return np.append(found, others), tuple(listed(index[others]))


def _at(values: Values, places: Places) -> Values:
    found = values.at(places)
    return found._replace(seen=found.seen & (places >= 0))


def _term(values: Values) -> Term:
    """Text with one level says nothing, and is no error."""
    levels = tuple(dict.fromkeys(values.values[values.seen])) if values.kind in ("text", "ordered") else ()
    return Term(str(values.name), "levels", levels) if len(levels) == 1 else Term.of(values)


def _coded(term: Term, values: Values) -> Float[np.ndarray, "rows features"]:
    """Every level has a dummy, since all are shrunk alike. One that the fit has not seen is a gap."""
    if not term.levels:
        return np.where(values.seen[:, None], term.coded(values), np.nan)
    if len(term.levels) == 1:
        return np.zeros((len(values.seen), 1))
    seen = values.seen & as_index(values.values).isin(term.levels)
    dummies = term.coded(values._replace(seen=seen))
    return np.column_stack([1 - dummies.sum(axis=1), dummies]) if len(term.levels) > 2 else dummies


def read(
    name: str,
    given: CovariatesLike,
    labels: Sequence[Hashable] | None,
    size: int,
    terms: Sequence[Term] | None = None,
) -> Coded:
    """For `size` rows with these labels. With `terms`, under a fit's coding."""
    first = next(iter(given.values()), ()) if isinstance(given, Mapping) else given
    if not shape_of(first):
        raise ValueError(f"{name} must be a frame or an array with a line for each of {size}.")
    places, added = _places(name, first, labels, size)
    lines = Layout(shape_of(first)[0]).beside(None, first)
    matrix: AnyArray
    try:
        columns = covariates.columns(given, lines, terms)
        if isinstance(columns, list):
            columns = [_at(each, places) for each in columns]
            terms = tuple(map(_term, columns)) if terms is None else terms
            matrix = np.hstack([np.zeros((len(places), 0)), *map(_coded, terms, columns)])
        else:
            matrix = np.where(places[:, None] >= 0, columns[places], np.nan) if concrete(columns) else columns
    except ValueError as error:
        raise ValueError(
            str(error).replace("covariates", name).replace("covariate", "feature").replace(*_IDENTIFIERS)
        ) from None
    width = len(columns) if isinstance(columns, list) else columns.shape[1]
    terms = tuple(Term(f"x{j}") for j in range(width)) if terms is None else tuple(terms)
    if width != len(terms) or (not isinstance(columns, list) and any(term.levels for term in terms)):
        raise ValueError(
            f"{name} must have the fit's features: {', '.join(repr(term.name) for term in terms)}."
        )
    require(name, matrix, abs(matrix) != np.inf, "a feature is a finite number, or NaN if it is unknown")
    return Coded(terms, matrix, added)


def width(terms: Sequence[Term]) -> int:
    """Of their coded matrix."""
    return sum(len(term.levels) if len(term.levels) > 2 else 1 for term in terms)
