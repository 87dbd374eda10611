"""Sets of rows that spread over the graph of measured entries, from one row to all.

On a poorly connected design, such as a band, a spectral start settles distant parts in rotations that disagree,
and no small step reconciles them. A fit that spreads from one place has one rotation throughout.
"""

from typing import cast

from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.types import Count, Flag, PerRow, RowMask, Scalar
from jlrs._linalg.arithmetic import probe, ratio
from jlrs._measurements import Entries
from jlrs._model.problem import Problem

_FIRST_SHARE = 5  # the first set is this fraction of the rows: enough to fix a factor, too few to hold a seam
_WALK = 4  # steps of the random walk that finds it
_SMOOTHINGS = 10  # steps of a lazy walk, after which little is left of a generic vector but its slowest part
# That part's eigenvalue: about 2 / sqrt(entries a row) for a random design, and near 1 for a band.
_SLOW = 0.75


def _from_neighbours(problem: Problem, values: PerRow) -> PerRow:
    """For each row, the mean of the values over the rows that it shares an entry with."""
    X, structure, used = cast(Entries, problem.X), problem.parameters.structure, problem.observations.used()
    left, right = structure.split(values)
    sums = structure.join(X._margins(used * right[X.cols])[0], X._margins(used * left[X.rows])[1])
    return ratio(sums, xp.asarray(problem.counts))


def _seed(problem: Problem) -> PerRow:
    """1 at the most measured row."""
    counts = xp.asarray(problem.counts)
    return (xp.arange(len(counts)) == xp.argmax(counts)).astype(counts.dtype)


def can_spread(problem: Problem) -> bool:
    """Whether the measurements are entries, of a matrix so large that the first set of rows can fix a factor."""
    parameters = problem.parameters
    return problem.X.cellwise and parameters.structure.height > 2 * _FIRST_SHARE * parameters.rank


def first_rows(problem: Problem) -> RowMask:
    """Those closest to the most measured row."""
    heat = fori_loop(_WALK, lambda _, heat: heat + _from_neighbours(problem, heat), _seed(problem))
    return (heat > 0) & (heat >= xp.sort(heat)[-len(heat) // _FIRST_SHARE])


def next_rows(problem: Problem, rows: RowMask) -> RowMask:
    """With the rows that are at least half as well tied to them as the best is; with all, if none is tied."""
    ties = xp.where(rows, 0, _from_neighbours(problem, rows.astype(problem.dtype)))
    return rows | (ties >= xp.max(ties) / 2)


def poorly_connected(problem: Problem) -> Flag:
    """Whether a random walk over the entries mixes slowly."""
    counts = xp.asarray(problem.counts)
    if not can_spread(problem):
        return xp.array(False)

    def smooth(_: Count, state: tuple[PerRow, Scalar]) -> tuple[PerRow, Scalar]:
        v = state[0] - ratio(counts @ state[0], xp.sum(counts))
        walked = _from_neighbours(problem, v)
        return (v + walked) / 2, ratio(counts @ (v * walked), counts @ v**2)

    start = (probe(counts.shape, counts.dtype), xp.zeros((), counts.dtype))
    return fori_loop(_SMOOTHINGS, smooth, start)[1] > _SLOW
