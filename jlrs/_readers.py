"""Entries from matrices with gaps, long tables, sparse matrices and graphs."""

import dataclasses
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jlrs import _frames
from jlrs._checks import numbers, one_of, require, warn
from jlrs._frames import Categories, Frame, FrameLike
from jlrs._lines import Lines, remembering
from jlrs._measurements import Entries
from jlrs._measurements.labels import LabelPair, Sides
from jlrs._memory import require_memory
from jlrs._tracing import concrete, on_device, replace
from jlrs._types import Numbers, PerMeasurement

if TYPE_CHECKING:
    import networkx as nx
    from scipy import sparse

Data: TypeAlias = tuple[Entries, Float[np.ndarray, " n"]]
_ROUNDING = 8  # units in the last place, by which two ways to compute one value may differ


def _mirrored_copies(cells: Int[np.ndarray, " listed"], y: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Which values from below the diagonal were also listed above it, exactly or but for rounding."""
    import pandas as pd

    triples = pd.MultiIndex.from_arrays([cells, y.real, y.imag])
    above = pd.Series(y[~below], cells[~below])
    mirrored = above[~above.index.duplicated()].reindex(cells).to_numpy()
    rounding = _ROUNDING * np.finfo(y.dtype).eps * (np.abs(y) + pd.Series(np.abs(y)).median())
    return below & (triples.isin(triples[~below]) | (np.abs(y - mirrored) <= rounding))


def _entries(
    rows: Int[np.ndarray, " listed"],
    cols: Int[np.ndarray, " listed"],
    values: Numbers,
    shape: tuple[int, int],
    labels: LabelPair | None,
    absent: str | None,
    symmetric: bool,
    diagonal: bool | None,
    lines: Lines | None = None,
    names: tuple[str | None, str | None] = (None, None),
) -> Data:
    """The listed pairs that have a value, in their order, and then any absent ones as zeros."""
    if absent is None:
        raise ValueError('Say what a pair that is not listed means: absent="zero" or absent="missing".')
    one_of("absent", absent, ("zero", "missing"))
    y = np.asarray(numbers("value", values, real=False))
    y = y if y.dtype.kind in "fc" else y.astype(float)
    require("value", y, ~np.isinf(y), "mark a missing value with NaN")
    keep = ~np.isnan(y)
    if symmetric:
        if shape[0] != shape[1]:
            raise ValueError(f"symmetric=True needs a square matrix, not shape {shape}.")
        below, rows, cols = rows > cols, np.minimum(rows, cols), np.maximum(rows, cols)
        y = np.where(below, y.conj(), y)
        keep &= ~_mirrored_copies(rows.astype(np.int64) * shape[1] + cols, y, below)
    parts = [(rows[keep], cols[keep], y[keep])]
    if absent == "zero":
        require_memory(
            'absent="zero"', 32 * shape[0] * shape[1], 'sample the zeros, and pass absent="missing"'
        )
        unlisted = np.triu(np.ones(shape, bool)) if symmetric else np.ones(shape, bool)
        if not (diagonal or (diagonal is None and not symmetric)):
            np.fill_diagonal(unlisted, False)
        unlisted[rows, cols] = False
        parts.append((*np.nonzero(unlisted), np.zeros(unlisted.sum(), y.dtype)))  # type: ignore[arg-type]
    rows, cols, y = map(np.concatenate, zip(*parts, strict=True))
    if len(y) == 0:
        raise ValueError("No pair has a value.")
    lines = lines and dataclasses.replace(lines, kept=None if keep.all() else np.flatnonzero(keep))
    return remembering(
        replace(Entries(rows, cols, shape, labels), _sides=Sides.named(names, symmetric)), lines
    ), y


def _expect(name: str, value: object, method: str, kind: str) -> None:
    if not hasattr(value, method):
        raise ValueError(
            f"{name} must be {kind}, not {type(value).__name__}; for a matrix use jlrs.observed."
        )


def _warn_of_unused(sides: list[Categories], names: tuple[str, str], shared: bool) -> None:
    """A categorical keeps its levels when its lines are filtered out, and each would come back as zeros."""
    for name, side in zip(names[: 2 - shared], sides, strict=False):
        used = np.concatenate([each.codes for each in sides]) if shared else side.codes
        if len(unused := np.flatnonzero(np.bincount(used, minlength=len(side.levels)) == 0)):
            warn(
                f"Column {name!r} has {len(unused):,} categories with no line, such as "
                f"{side.levels[unused[0]]!r}, and all their pairs count as zeros. If they were filtered out, "
                "remove the unused categories."
            )


def from_frame(
    frame: FrameLike,
    row: str = "row",
    col: str = "col",
    value: str | None = "value",
    *,
    absent: str | None = None,
    symmetric: bool = False,
    diagonal: bool | None = None,
) -> Data:
    """`(X, y)` from a long frame, with one line for each measurement. For a wide one use `observed`.

    Measurements keep the frame's order, less the lines whose value is NaN; absent zeros follow them.
    Whatever else is taken from the frame for a fit to this X loses the same lines.

    Args:
        row, col: the columns that hold the labels, which are sorted. A pandas category keeps all its levels.
        value: the column of outcomes, or None for an edge list, in which every listed pair is 1.
        absent: "zero" or "missing": what a pair with no line means. It has no default.
        symmetric: whether rows and columns are the same things and a pair has no order. A pair listed in
            both orders with one value then counts once. A complex value is conjugated with its pair.
        diagonal: whether absent pairs (i, i) are zeros too; by default they are unless `symmetric`. False
            also gives rows and columns one set of labels, as a directed network needs.
    """
    if isinstance(frame, np.ndarray) and not frame.dtype.names:
        raise ValueError("frame must be a long table, not ndarray; for a matrix use jlrs.observed.")
    table = Frame(frame, [row, col, *[value] * (value is not None)])
    if symmetric or diagonal is False:
        both = _frames.categories(table[row], table[col])
        sides = [both._replace(codes=codes) for codes in np.split(both.codes, 2)]
    else:
        sides = [_frames.categories(table[name]) for name in (row, col)]
    for name, side in zip((row, col), sides, strict=True):
        if (side.codes < 0).any():
            raise ValueError(
                f"The label in column {name!r} is missing at {table.index[np.argmin(side.codes)]}."
            )
    if absent == "zero":
        _warn_of_unused(sides, (row, col), symmetric or diagonal is False)
    (rows, cols), labels = (side.codes for side in sides), [side.levels for side in sides]
    values = np.ones(len(table)) if value is None else table[value].to_native()
    shape, lines = (len(labels[0]), len(labels[1])), Lines.of(table.native) or Lines(len(table))
    return _entries(rows, cols, values, shape, labels, absent, symmetric, diagonal, lines, (row, col))


def from_sparse(
    matrix: "sparse.sparray | sparse.spmatrix",
    *,
    absent: str | None = None,
    symmetric: bool = False,
    diagonal: bool | None = None,
    labels: LabelPair | None = None,
) -> Data:
    """`(X, y)` from a SciPy sparse matrix. A stored zero is observed, and repeats are summed as SciPy does.

    The options are those of `from_frame`; `labels` is as in `Entries`.
    """
    _expect("matrix", matrix, "tocoo", "a SciPy sparse matrix")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have rows and columns, not shape {matrix.shape}.")
    stored = matrix.tocoo(copy=True)
    padded = matrix.format == "dia" or (matrix.format == "bsr" and matrix.blocksize != (1, 1))
    if absent == "missing" and padded and np.count_nonzero(stored.data) < matrix.nnz:
        raise ValueError(
            f"The {matrix.format.upper()} format pads with zeros, so an observed zero cannot be told from a gap. "
            "If none was observed, pass m = matrix.tocsr() after m.eliminate_zeros(); else build a COO matrix."
        )
    stored.sum_duplicates()
    return _entries(stored.row, stored.col, stored.data, stored.shape, labels, absent, symmetric, diagonal)


def from_networkx(graph: "nx.Graph", *, absent: str | None = None, weight: str | None = None) -> Data:
    """`(X, y)` from a networkx graph, labelled by its nodes. An undirected pair counts once.

    An edge's value is its attribute named by `weight`, or 1; parallel edges add up. `absent` is "zero" or
    "missing". A node is paired with itself only where it has a loop.
    """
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
    shape, values = (len(nodes), len(nodes)), list(totals.values())
    return _entries(rows, cols, values, shape, (nodes, nodes), absent, not graph.is_directed(), False)


def observed(Y: Numbers) -> tuple[Entries, PerMeasurement]:
    """The measurements and outcomes `(X, y)` of a matrix that has NaN where it is missing.

    A frame or an xarray keeps its labels. If Y is symmetric by construction, as an adjacency matrix is, set one
    triangle to NaN: a mirrored copy would count as a second, independent measurement.
    """
    if not concrete(Y):
        raise ValueError("Y is traced, so its gaps are unknown: use Entries, with weights of 0 in the gaps.")
    values = np.asarray(numbers("Y", Y, real=False))
    if values.ndim != 2:
        raise ValueError(f"Y must be a matrix, not of shape {values.shape}.")
    require("Y", values, ~np.isinf(values), "mark a missing cell with NaN")
    rows, cols = np.nonzero(~np.isnan(values))
    if len(rows) == 0:
        raise ValueError("Y has no observed cell.")
    axes, y = _frames.axes(Y), values[rows, cols]
    sides = [range(size) if axis is None else axis for axis, size in zip(axes, values.shape, strict=True)]
    X = Entries(rows, cols, values.shape, None if axes.columns is None else sides)
    return replace(X, _sides=Sides.named(axes.names)), on_device(
        y if y.dtype.kind in "fc" else y.astype(float)
    )
