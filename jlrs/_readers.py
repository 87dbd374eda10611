"""Entries from long tables, sparse matrices and graphs. Each reader must be told what an absent pair means."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jlrs._checks import numbers, one_of, require, require_memory
from jlrs._measurements import Entries
from jlrs._measurements.labels import LabelPair
from jlrs._types import Numbers

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd
    from scipy import sparse

Data: TypeAlias = tuple[Entries, Float[np.ndarray, " n"]]


def _entries(
    rows: Int[np.ndarray, " listed"],
    cols: Int[np.ndarray, " listed"],
    values: Numbers,
    shape: tuple[int, int],
    labels: LabelPair | None,
    absent: str | None,
    symmetric: bool,
    diagonal: bool | None,
) -> Data:
    """The listed pairs that have a value, in their order, and then any absent ones as zeros."""
    if absent is None:
        raise ValueError('Say what a pair that is not listed means: absent="zero" or absent="missing".')
    one_of("absent", absent, ("zero", "missing"))
    y = np.asarray(numbers("value", values))
    y = y if y.dtype.kind == "f" else y.astype(float)
    require("value", y, ~np.isinf(y), "mark a missing value with NaN")
    keep = ~np.isnan(y)
    if symmetric:
        import pandas as pd

        if shape[0] != shape[1]:
            raise ValueError(f"symmetric=True needs a square matrix, not shape {shape}.")
        below, rows, cols = rows > cols, np.minimum(rows, cols), np.maximum(rows, cols)
        triples = pd.MultiIndex.from_arrays([rows, cols, y])
        keep &= ~(below & triples.isin(triples[~below]))  # a mirrored copy is the same measurement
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
    return Entries(rows, cols, shape, labels), y


def _expect(name: str, value: object, method: str, kind: str) -> None:
    if not hasattr(value, method):
        raise ValueError(
            f"{name} must be {kind}, not {type(value).__name__}; for a matrix use jlrs.observed."
        )


def _distinct(column: "pd.Series") -> list[Hashable]:
    """A categorical's categories; else the values, sorted if they can be."""
    if hasattr(column, "cat"):
        return list(column.cat.categories)
    try:
        return sorted(column.unique())
    except TypeError:
        return list(column.unique())


def from_frame(
    frame: "pd.DataFrame",
    row: str = "row",
    col: str = "col",
    value: str | None = "value",
    *,
    absent: str | None = None,
    symmetric: bool = False,
    diagonal: bool | None = None,
) -> Data:
    """`(X, y)` from a long DataFrame, with one line for each measurement. For a wide one use `observed`.

    Measurements keep the frame's order, less the lines whose value is NaN; absent zeros follow them.

    Args:
        row, col: the columns that hold the labels, which are sorted.
        value: the column of outcomes, or None for an edge list, in which every listed pair is 1.
        absent: "zero" or "missing": what a pair with no line means. It has no default.
        symmetric: whether rows and columns are the same things and a pair has no order. A pair listed in
            both orders with one value then counts once.
        diagonal: whether absent pairs (i, i) are zeros too; by default they are unless `symmetric`. False
            also gives rows and columns one set of labels, as a directed network needs.
    """
    import pandas as pd

    _expect("frame", frame, "iterrows", "a pandas DataFrame")
    for name in (row, col, value):
        if name is not None and (count := list(frame.columns).count(name)) != 1:
            found = "more than one" if count else "no"
            raise ValueError(f"The table has {found} column {name!r}; its columns are {list(frame.columns)}.")
    for name in (row, col):
        if frame[name].isna().any():
            raise ValueError(
                f"The label in column {name!r} is missing at {frame.index[frame[name].isna()][0]}."
            )
    shared = symmetric or diagonal is False
    labels = [
        _distinct(pd.concat([frame[row], frame[col]]) if shared else frame[name]) for name in (row, col)
    ]
    rows, cols = (
        pd.Index(side, tupleize_cols=False).get_indexer(frame[name])
        for side, name in zip(labels, (row, col), strict=True)
    )
    values = np.ones(len(frame)) if value is None else frame[value]
    shape = len(labels[0]), len(labels[1])
    return _entries(rows, cols, values, shape, labels, absent, symmetric, diagonal)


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
    stored = matrix.tocoo(copy=True)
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
        pair = position[a], position[b]
        totals[pair] = totals.get(pair, 0) + (1 if weight is None else attributes[weight])
    rows, cols = np.array(list(totals), int).reshape(-1, 2).T
    shape, values = (len(nodes), len(nodes)), list(totals.values())
    return _entries(rows, cols, values, shape, (nodes, nodes), absent, not graph.is_directed(), False)
