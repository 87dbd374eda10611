"""Sets of rows that spread over the graph of measured entries, from one row to all.

On a poorly connected design, such as a band, a spectral start settles distant parts in rotations that disagree,
and no small step reconciles them. A fit that spreads from one place has one rotation throughout.
"""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jlrs._linalg import ratio
from jlrs._measurements import Entries
from jlrs._model.problem import Problem
from jlrs._types import Count, Flag, PerRow, RowMask

_FIRST_SHARE = 5  # the first set is this fraction of the rows: enough to fix a factor, too few to hold a seam
_WALK = 4  # steps of the random walk that finds it
_HOPS = 8  # within which a well-connected design reaches nearly all of its entries, however large it is


def _from_neighbours(problem: Problem, values: PerRow) -> PerRow:
    """For each row, the mean of the values over the rows that it shares an entry with."""
    X, structure, used = cast(Entries, problem.X), problem.parameters.structure, problem.observations.used()
    left, right = structure.split(values)
    sums = structure.join(X._margins(used * right[X.cols])[0], X._margins(used * left[X.rows])[1])
    return ratio(sums, jnp.asarray(problem.counts))


def _seed(problem: Problem) -> PerRow:
    """1 at the most measured row."""
    counts = jnp.asarray(problem.counts)
    return jax.nn.one_hot(jnp.argmax(counts), len(counts), dtype=counts.dtype)


def first_rows(problem: Problem) -> RowMask:
    """Those closest to the most measured row."""
    heat = lax.fori_loop(0, _WALK, lambda _, heat: heat + _from_neighbours(problem, heat), _seed(problem))
    return (heat > 0) & (heat >= jnp.sort(heat)[-len(heat) // _FIRST_SHARE])


def next_rows(problem: Problem, rows: RowMask) -> RowMask:
    """With the rows that are at least half as well tied to them as the best is; with all, if none is tied."""
    ties = jnp.where(rows, 0, _from_neighbours(problem, rows.astype(problem.dtype)))
    return rows | (ties >= jnp.max(ties) / 2)


def poorly_connected(problem: Problem) -> Flag:
    """Whether a few hops from the most measured row leave over a tenth of the entries unreached."""

    def hop(_: Count, reached: PerRow) -> PerRow:
        return jnp.sign(reached + _from_neighbours(problem, reached))

    counts = jnp.asarray(problem.counts)
    return lax.fori_loop(0, _HOPS, hop, _seed(problem)) @ counts < 0.9 * jnp.sum(counts)
