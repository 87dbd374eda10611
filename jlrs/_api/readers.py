"""Entries from matrices with gaps, long tables, sparse matrices and graphs."""

from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Float

from jlrs._data import entries
from jlrs._data.alignment import Source
from jlrs._data.frames import FrameLike
from jlrs._data.labels import LabelPair
from jlrs._jax.imports import nx
from jlrs._jax.tracing import Untraced, on_device, replace
from jlrs._jax.types import Numbers, PerMeasurement
from jlrs._measurements import Entries

Data: TypeAlias = tuple[Entries, Float[np.ndarray, " n"]]


def _measured(listing: entries.Listing) -> Data:
    X = Entries(listing.rows, listing.cols, listing.shape, listing.labels)
    return replace(X, _sides=listing.sides, _source=Untraced(Source(listing.lines))), listing.y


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
    X remembers the frame's index, so other arguments of a fit are aligned with it, and lose the same lines.

    Args:
        row, col: the columns that hold the labels, which are sorted. A pandas category keeps all its levels.
        value: the column of outcomes, or None for an edge list, in which every listed pair is 1, however
            often it is listed.
        absent: "zero" or "missing": what a pair with no line means. It has no default. With "zero" every pair
            has one value, so a pair with several is refused.
        symmetric: whether rows and columns are the same things and a pair has no order. A pair listed in
            both orders with one value then counts once. A complex value is conjugated with its pair.
        diagonal: whether absent pairs (i, i) are zeros too; by default they are unless `symmetric`. False
            also gives rows and columns one set of labels, as a directed network needs.
    """
    listing = entries.of_frame(
        frame, (row, col), value, symmetric, symmetric or diagonal is False, absent == "zero"
    )
    return _measured(entries.completed(listing, absent, diagonal, edges=value is None))


def from_sparse(
    matrix: "scipy.sparse.sparray | scipy.sparse.spmatrix",
    *,
    absent: str | None = None,
    symmetric: bool = False,
    diagonal: bool | None = None,
    labels: LabelPair | None = None,
) -> Data:
    """`(X, y)` from a SciPy sparse matrix. A stored zero is observed, and repeats are summed as SciPy does.

    The options are those of `from_frame`; `labels` is as in `Entries`.
    """
    listing = entries.of_sparse(matrix, labels, symmetric, absent == "missing")
    return _measured(entries.completed(listing, absent, diagonal))


def from_networkx(graph: "nx.Graph", *, absent: str | None = None, weight: str | None = None) -> Data:
    """`(X, y)` from a networkx graph, labelled by its nodes. An undirected pair counts once.

    An edge's value is its attribute named by `weight`, or 1; parallel edges add up. `absent` is "zero" or
    "missing". A node is paired with itself only where it has a loop.
    """
    return _measured(entries.completed(entries.of_graph(graph, weight), absent, False))


def observed(Y: Numbers) -> tuple[Entries, PerMeasurement]:
    """The measurements and outcomes `(X, y)` of a matrix that has NaN where it is missing.

    A frame or an xarray keeps its labels. If Y is symmetric by construction, as an adjacency matrix is, set one
    triangle to NaN: a mirrored copy would count as a second, independent measurement.
    """
    X, y = _measured(entries.of_matrix(Y))
    return X, on_device(y)
