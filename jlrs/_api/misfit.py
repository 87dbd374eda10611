"""Signs in the residuals that the data want another model altogether."""

from collections.abc import Iterator

import numpy as np
import scipy

from jlrs._data.metadata import Metadata
from jlrs._jax.memo import memoised
from jlrs._jax.programs import portable
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import concrete
from jlrs._linalg.arithmetic import resolution
from jlrs._measurements import Entries
from jlrs._model.solution import Solution

_FEWEST = 10  # entries in a row or a column, or mirrored pairs, whose spread means anything
_OUTCOME_RATIO, _RESIDUAL_RATIO = 30, 10  # of standard deviations; chance gives ratios of a few
_CLEAR = 1.25  # over the largest of some draws from chance, which vary by a few percent


_slopes = portable()(Solution.slopes)


def _plain_entries(solution: Solution) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:
    """The rows, columns and weighted outcomes of the real entries in use, and which those are. None if exact."""
    problem = solution.problem
    if type(X := problem.X) is not Entries or sharded(problem) or solution.parameters.structure.parts > 1:
        return None
    y, z = (np.asarray(each, float) for each in (problem.observations.y, solution.estimate.z))
    weights = (
        np.ones(len(y)) if problem.observations.weights is None else np.asarray(problem.observations.weights)
    )
    used = weights > 0
    if (
        not np.isfinite(z).all()
        or np.abs(z - y)[used].max(initial=0) <= 100 * resolution(problem.dtype) * np.abs(y).max()
    ):
        return None
    return np.asarray(X.rows)[used], np.asarray(X.cols)[used], (y * weights**0.5)[used], used


def _with_a_mirror_image(rows: np.ndarray, cols: np.ndarray, size: int) -> np.ndarray:
    """The places of the entries off the diagonal whose mirror image is measured too."""
    if not (np.any(rows < cols) and np.any(rows > cols)):
        return np.zeros(0, int)

    pairs = np.minimum(rows, cols).astype(np.int64) * size + np.maximum(rows, cols)
    ordered = np.sort(2 * pairs + (rows > cols))
    both = ordered[:-1][(np.diff(ordered) == 1) & (ordered[:-1] % 2 == 0)] // 2
    return np.flatnonzero(np.append(both, -1)[np.searchsorted(both, pairs)] == pairs)


def asymmetric(solution: Solution, metadata: Metadata) -> Iterator[str]:
    """Cells that differ from their mirror images by noise would differ as much in a pattern with random signs."""
    if not solution.parameters.structure.symmetric or (found := _plain_entries(solution)) is None:
        return
    (rows, cols, _, used), size = found, solution.parameters.structure.shape[0]
    if len(paired := _with_a_mirror_image(rows, cols, size)) < 2 * _FEWEST:
        return

    rows, cols, rng = rows[paired], cols[paired], np.random.default_rng(0)
    slopes = np.asarray(_slopes(solution.padded()), float)[np.flatnonzero(used)[paired]]
    counts = scipy.sparse.csr_array((np.ones(len(rows)), (rows, cols)), (size, size))
    means = scipy.sparse.csr_array((slopes, (rows, cols)), (size, size)) * counts.power(-1.0)
    gaps = scipy.sparse.triu(means - means.T, 1).tocsr()
    if gaps.count_nonzero() < _FEWEST:
        return

    def norm(upper: "scipy.sparse.csr_array") -> float:
        vector, matrix = rng.normal(size=size), upper - upper.T
        for _ in range(30):
            vector = matrix @ (vector / np.linalg.norm(vector))
        return float(np.linalg.norm(vector))

    def flipped() -> "scipy.sparse.csr_array":
        return scipy.sparse.csr_array(
            (gaps.data * rng.choice([-1, 1], gaps.nnz), gaps.indices, gaps.indptr), gaps.shape
        )

    if norm(gaps) > _CLEAR * max(norm(flipped()) for _ in range(10)):
        yield (
            f'The data are far from symmetric, and structure="{solution.parameters.structure.name}" fits a '
            'symmetric matrix: if rows and columns are different things, use structure="rectangular".'
        )


@memoised(most=8)
def _unequal(solution: Solution) -> tuple[int, int, int, float] | None:
    """The axis, two lines and their ratio, if one's outcomes and residuals both dwarf the other's.

    A component would be fitted to such a line's noise, which then leaves no trace.
    """
    gaussian = solution.loss._has_noise and solution.loss.likelihood
    pooled = solution.is_minimiser and solution.parameters.rank > 0
    if solution.parameters.structure.symmetric or not (gaussian and pooled):
        return None
    if (found := _plain_entries(solution)) is None:
        return None
    *sides, y, used = found
    weights = solution.problem.observations.weights
    residuals = (
        y - (np.asarray(solution.estimate.z) * (1 if weights is None else np.asarray(weights) ** 0.5))[used]
    )
    for axis in (1, 0):
        at, counts = sides[axis], np.maximum(np.bincount(sides[axis]), 1)
        spread, noise = (
            np.sqrt(np.bincount(at, (v - (np.bincount(at, v) / counts)[at]) ** 2) / counts)
            for v in (y, residuals)
        )
        varies = spread > 1e-6 * np.abs(np.bincount(at, y)) / counts
        if len(known := np.flatnonzero((counts >= _FEWEST) & varies)) < 2:
            continue
        order = known[np.argsort(spread[known])]
        low, high = order[len(order) // 20], order[-1]  # among thousands, a few hardly vary by chance
        bulk = 2 * np.median(np.abs(y[at == high] - np.median(y[at == high])))  # outliers do not widen it
        uneven = noise[known].max() > _RESIDUAL_RATIO * np.quantile(noise[known], 0.05, method="lower")
        if uneven and min(spread[high], bulk) > _OUTCOME_RATIO * spread[low]:
            return axis, int(high), int(low), float(spread[high] / spread[low])
    return None


def unequal_scales(solution: Solution, metadata: Metadata) -> Iterator[str]:
    if found := _unequal(solution):
        axis, *lines, times = found
        high, low = (metadata.labels[axis][int(j)] if metadata.labels else j for j in lines)
        yield (
            f"{('Row', 'Column')[axis]} {high!r} varies {times:,.0f} times as much as {low!r}, but the fit gives "
            "all one noise, so no interval is finite: use jlrs.fit_table, with such variables as its columns, or "
            "rescale them."
        )


def withholds(solution: Solution, covariance: str) -> bool:
    """Whether the default intervals are withheld for `unequal_scales`."""
    return covariance == "auto" and concrete(solution) and _unequal(solution) is not None
