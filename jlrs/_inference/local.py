"""Many entries' variances at the cost of a few solves, when the data are sparse entries themselves.

A sparse sample looks like a tree from any one row, and on a tree Gaussian belief propagation gives each row's
covariance exactly. The result is checked against exact solves for a few of the targets.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._inference.inverse import Iterative
from jlrs._linalg import Operator, eps, from_triangles, outer_triangles, probe, ratio, root, sweep_inverse
from jlrs._measurements import Entries
from jlrs._tracing import when

MANY = 24  # with fewer targets, exact solves are about as quick
_CHECKED = 6
_TOLERANCE = 0.007  # of a checked standard error
_EXACT_AT_MOST = 2000


def _own_variances(inverse: Iterative, X: Entries, blocks: Array) -> tuple[Array, Array]:
    """What the errors of its row and of its column each add to an entry's variance."""
    layout = inverse.predictor.layout
    a, b = np.triu_indices(layout.width)
    for_rows, for_columns = layout.structure.split(
        blocks[:, a, b] * np.where(a == b, 1, 2).astype(blocks.dtype)
    )
    left, right = map(outer_triangles, layout.jacobian_rows(inverse.x))
    return X.apply(for_rows, right), X.apply(left, for_columns)


def row_blocks(inverse: Iterative) -> Array:
    """The covariance of each row of the table."""
    layout, X, w = inverse.predictor.layout, inverse.predictor.X, inverse.w
    assert isinstance(X, Entries)
    left, right = map(outer_triangles, layout.jacobian_rows(inverse.x))
    ridge = layout.split(inverse.information().penalty)[0][:, :, None] * jnp.eye(layout.width, dtype=w.dtype)

    def update(_: Array, blocks: Array) -> Array:
        # A measurement tells its row less by the uncertainty that its column would have without it.
        row, column = (w * jnp.maximum(1 - w * own, 0.01) for own in _own_variances(inverse, X, blocks))
        sums = layout.structure.join(X.adjoint(column)(left, right)[0], X.adjoint(row)(left, right)[1])
        return sweep_inverse(from_triangles(sums, layout.width) + ridge)

    return lax.fori_loop(0, 2, update, inverse.preconditioner.blocks.rows)


def entry_variances(inverse: Iterative, targets: Entries) -> Array:
    """The approximate variances of the targets' z, with shape (targets, 1, 1)."""
    layout, X = inverse.predictor.layout, inverse.predictor.X
    row, column = _own_variances(inverse, targets, row_blocks(inverse))
    # A target that was itself measured has its row's and its column's errors tied by that measurement.
    wanted, keys = (entries.shuffle_keys(layout.structure.symmetric) for entries in (targets, X))
    ordered = jnp.sort(wanted)
    found = jnp.minimum(jnp.searchsorted(ordered, keys), len(ordered) - 1)
    measured = jnp.zeros_like(row).at[found].add(jnp.where(ordered[found] == keys, inverse.w, 0))
    tie = jnp.minimum(2 * measured[jnp.searchsorted(ordered, wanted)] * row * column, (row + column) / 2)
    diagonal = (targets.rows == targets.cols) & layout.structure.symmetric
    return jnp.where(diagonal, 4 * row, row + column - tie)[:, None, None]


def checked(inverse: Iterative, linear: Operator, cost: int, guess: Array) -> tuple[Array, Array, Array]:
    """The covariances, which are determined, and whether the guess was kept in spite of failing its check."""
    # What a solve cannot recover of a random vector lies in the null space.
    accuracy, vector = max(1e-6, 300 * eps(guess)), inverse.scale * probe(inverse.x.shape, guess.dtype)
    free = linear(vector - inverse.solve(inverse.information().operator()(vector), accuracy))
    typical = root(jnp.diagonal(guess, axis1=1, axis2=2))
    determined = jnp.abs(free) < 100 * accuracy * typical

    order = jnp.argsort(jnp.where(determined.all(axis=1), typical[:, 0], jnp.inf))
    last = jnp.maximum(jnp.sum(determined.all(axis=1)) - 1, 0)
    chosen = order[jnp.append(jnp.arange(_CHECKED - 1) * last // (_CHECKED - 2), len(order) - 1)]
    exact, solved = inverse.covariances(linear, cost, chosen)
    errors = jnp.abs(ratio(typical[chosen], root(jnp.diagonal(exact, axis1=1, axis2=2))) - 1)
    failed = jnp.any((solved != determined[chosen]) | (solved & (errors > _TOLERANCE)))
    if determined.size > _EXACT_AT_MOST:
        return guess, determined, failed
    return *when(failed, lambda _: inverse.covariances(linear, cost), (guess, determined)), jnp.array(False)
