"""The measured cells and their values, from long tables, sparse matrices, graphs and matrices with gaps."""

import dataclasses
from decimal import Decimal
from numbers import Real
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Inexact, Int

from jlrs._data.alignment import Lines
from jlrs._data.checks import numbers, one_of, require, warn
from jlrs._data.columns import Categories, categories
from jlrs._data.frames import Frame, FrameLike, axes
from jlrs._data.labels import LabelPair, Sides
from jlrs._jax.imports import nx, pd
from jlrs._jax.memory import require_memory
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Numbers

_ROUNDING = 8  # units in the last place, by which two ways to compute one value may differ


class Listing(NamedTuple):
    """Some pairs, each with a value that is finite or NaN."""

    rows: Int[np.ndarray, " n"]
    cols: Int[np.ndarray, " n"]
    y: Inexact[np.ndarray, " n"]
    shape: tuple[int, int]
    labels: LabelPair | None
    sides: Sides = Sides()
    lines: Lines | None = None


def _values(name: str, values: Numbers) -> np.ndarray:
    y = np.asarray(numbers(name, values, real=False))
    require(name, y, ~np.isinf(y), "mark a missing value with NaN")
    return y if y.dtype.kind in "fc" else y.astype(float)


def _mirrored_copies(
    cells: Int[np.ndarray, " n"], y: np.ndarray, below: np.ndarray
) -> Bool[np.ndarray, " n"]:
    """Which values from below the diagonal were also listed above it, exactly or but for rounding."""
    triples = pd.MultiIndex.from_arrays([cells, y.real, y.imag])
    above = pd.Series(y[~below], cells[~below])
    mirrored = above[~above.index.duplicated()].reindex(cells).to_numpy()
    rounding = _ROUNDING * np.finfo(y.dtype).eps * (np.abs(y) + pd.Series(np.abs(y)).median())
    return below & (triples.isin(triples[~below]) | (np.abs(y - mirrored) <= rounding))


def completed(listing: Listing, absent: str | None, diagonal: bool | None, *, edges: bool = False) -> Listing:
    """The pairs that have a value, in their order, and then any absent ones as zeros.

    Of `edges` only the presence counts, so a repeat adds nothing.
    """
    if absent is None:
        raise ValueError('Say what a pair that is not listed means: absent="zero" or absent="missing".')
    one_of("absent", absent, ("zero", "missing"))
    (rows, cols, y, shape, labels, sides, lines), keep = listing, ~np.isnan(listing.y)
    if sides.unordered:
        if shape[0] != shape[1]:
            raise ValueError(f"symmetric=True needs a square matrix, not shape {shape}.")
        below, rows, cols = rows > cols, np.minimum(rows, cols), np.maximum(rows, cols)
        y = np.where(below, y.conj(), y)
        keep &= ~_mirrored_copies(rows.astype(np.int64) * shape[1] + cols, y, below)
    if edges or absent == "zero":
        repeats = np.flatnonzero(keep)[
            pd.Index(rows[keep].astype(np.int64) * shape[1] + cols[keep]).duplicated()
        ]
        if len(repeats) and not edges:
            pair = (rows[repeats[0]], cols[repeats[0]])
            named = tuple(list(side)[at] for side, at in zip(labels or map(range, shape), pair, strict=True))
            raise ValueError(
                f'The pair {named} has more than one value, and with absent="zero" every pair has one: '
                "sum or average its values first."
            )
        keep[repeats] = False
    parts = [(rows[keep], cols[keep], y[keep])]
    if absent == "zero":
        require_memory(
            'absent="zero"',
            32 * shape[0] * shape[1],
            'sample the zeros, and pass absent="missing"',
            host=True,
        )
        unlisted = np.triu(np.ones(shape, bool)) if sides.unordered else np.ones(shape, bool)
        if not (diagonal or (diagonal is None and not sides.unordered)):
            np.fill_diagonal(unlisted, False)
        unlisted[rows, cols] = False
        parts.append((*np.nonzero(unlisted), np.zeros(unlisted.sum(), y.dtype)))  # type: ignore[arg-type]
    rows, cols, y = map(np.concatenate, zip(*parts, strict=True))
    if len(y) == 0:
        raise ValueError("No pair has a value.")
    lines = lines and dataclasses.replace(lines, kept=None if keep.all() else np.flatnonzero(keep))
    return Listing(rows, cols, y, shape, labels, sides, lines)


def _expect(name: str, value: object, method: str, kind: str) -> None:
    if not hasattr(value, method):
        raise ValueError(
            f"{name} must be {kind}, not {type(value).__name__}; for a matrix use jlrs.observed."
        )


def _warn_of_unused(name: str, labels: Categories) -> None:
    """A categorical keeps its levels when its lines are filtered out, and each would come back as zeros."""
    if len(unused := np.flatnonzero(np.bincount(labels.codes, minlength=len(labels.levels)) == 0)):
        warn(
            f"Column {name!r} has {len(unused):,} categories with no line, such as {labels.levels[unused[0]]!r}, "
            "and all their pairs count as zeros. If they were filtered out, remove the unused categories."
        )


def of_frame(
    frame: FrameLike, names: tuple[str, str], value: str | None, symmetric: bool, shared: bool, zeros: bool
) -> Listing:
    """With `shared`, rows and columns get one set of labels. With `zeros`, absent pairs are to count."""
    table = Frame(frame, [*names, *[value] * (value is not None)])
    found = [categories(*(table[name] for name in each)) for each in ([names] if shared else zip(names))]
    codes = np.concatenate([each.codes for each in found]).reshape(2, -1)
    for axis, line in np.argwhere(codes < 0)[:1]:
        raise ValueError(f"The label in column {names[axis]!r} is missing at {table.index[line]}.")
    for name, each in zip(names, found if zeros else (), strict=False):
        _warn_of_unused(name, each)
    labels = found[0].levels, found[-1].levels
    y = np.ones(len(table)) if value is None else _values("value", table[value].to_native())
    lines = Lines.of(table.native) or Lines(len(table))
    shape = len(labels[0]), len(labels[1])
    return Listing(codes[0], codes[1], y, shape, labels, Sides.named(names, symmetric), lines)


def of_sparse(
    matrix: "scipy.sparse.sparray | scipy.sparse.spmatrix",
    labels: LabelPair | None,
    symmetric: bool,
    gaps: bool,
) -> Listing:
    """With `gaps`, a stored zero must differ from one that is not."""
    _expect("matrix", matrix, "tocoo", "a SciPy sparse matrix")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have rows and columns, not shape {matrix.shape}.")
    stored = matrix.tocoo(copy=True)
    padded = matrix.format == "dia" or (matrix.format == "bsr" and matrix.blocksize != (1, 1))
    if gaps and padded and np.count_nonzero(stored.data) < matrix.nnz:
        raise ValueError(
            f"The {matrix.format.upper()} format pads with zeros, so an observed zero cannot be told from a gap. "
            "If none was observed, pass m = matrix.tocsr() after m.eliminate_zeros(); else build a COO matrix."
        )
    stored.sum_duplicates()
    y = _values("value", stored.data)
    return Listing(stored.row, stored.col, y, stored.shape, labels, Sides(unordered=symmetric))


def of_graph(graph: "nx.Graph", weight: str | None) -> Listing:
    """Parallel edges add up."""
    _expect("graph", graph, "is_directed", "a networkx graph")
    nodes = list(graph)
    position, totals = {node: i for i, node in enumerate(nodes)}, dict[tuple[int, int], float]()
    for a, b, attributes in graph.edges(data=True):
        if weight is not None and weight not in attributes:
            raise ValueError(f"The edge ({a!r}, {b!r}) has no attribute {weight!r}.")
        if weight is not None and not isinstance(attributes[weight], Real | np.bool_ | Decimal):
            raise ValueError(
                f"The edge ({a!r}, {b!r}) has {weight}={attributes[weight]!r}: convert it to a number."
            )
        pair = position[a], position[b]
        totals[pair] = totals.get(pair, 0) + (1 if weight is None else float(attributes[weight]))
    rows, cols = np.array(list(totals), int).reshape(-1, 2).T
    y, sides = _values("value", list(totals.values())), Sides(unordered=not graph.is_directed())
    return Listing(rows, cols, y, (len(nodes), len(nodes)), (nodes, nodes), sides)


def of_matrix(Y: Numbers) -> Listing:
    """Its cells that are not NaN."""
    if not concrete(Y):
        raise ValueError("Y is traced, so its gaps are unknown: use Entries, with weights of 0 in the gaps.")
    if (values := _values("Y", Y)).ndim != 2:
        raise ValueError(f"Y must be a matrix, not of shape {values.shape}.")
    (rows, cols), own = np.nonzero(~np.isnan(values)), axes(Y)
    if len(rows) == 0:
        raise ValueError("Y has no observed cell.")
    sides = [range(size) if axis is None else axis for axis, size in zip(own, values.shape, strict=True)]
    labels = None if own.columns is None else sides
    return Listing(rows, cols, values[rows, cols], values.shape, labels, Sides.named(own.names))
