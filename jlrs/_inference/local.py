"""Many entries' variances at the cost of a few solves, when the data are sparse entries themselves.

A sparse sample looks like a tree from any one row, and on a tree Gaussian belief propagation gives each row's
covariance exactly. The result is checked against exact solves for a few of the targets.
"""

import numpy as np
from jaxtyping import Array

from jlrs._inference.factorisation import Iterative
from jlrs._jax.arrays import sums_at
from jlrs._jax.derivatives import branch, constant
from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.types import Count, Covariances, Determined, Flag, Operator
from jlrs._linalg.arithmetic import eps, probe, ratio, root
from jlrs._linalg.blocks import from_triangles, outer_triangles, sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.preconditioner import Preconditioner

MANY = 24  # with fewer targets, exact solves are about as quick
_CHECKED = 6  # targets, spread from the least variance to the greatest
_TOLERANCE = 0.007  # of a checked standard error, so that the unchecked ones stay within 1%
_ROBUST_TOLERANCE = 0.03  # and of a sandwich's, whose own sampling error is larger
_MOST_WIDENING = 1.1
_EXACT_AT_MOST = 2048  # values that are solved for one by one if the check fails; it is a padded length


def _own_variances(inverse: Iterative, X: Entries, blocks: Array) -> tuple[Array, Array]:
    """What the errors of its row and of its column each add to an entry's variance."""
    parameters = inverse.predictor.parameters
    a, b = np.triu_indices(parameters.width)
    for_rows, for_columns = parameters.structure.split(
        blocks[:, a, b] * np.where(a == b, 1, 2).astype(blocks.dtype)
    )
    left, right = map(outer_triangles, parameters.jacobian_rows(inverse.x))
    return X._apply_wide(for_rows, right), X._apply_wide(left, for_columns)


def row_blocks(inverse: Iterative) -> Array:
    """The covariance of each row of the embedding."""
    parameters, X, w = inverse.predictor.parameters, inverse.predictor.X, inverse.w
    assert isinstance(X, Entries)
    left, right = map(outer_triangles, parameters.jacobian_rows(inverse.x))
    prior = parameters.split(inverse.prior)[0][:, :, None] * xp.eye(parameters.width, dtype=w.dtype)

    def update(_: Array, blocks: Array) -> Array:
        # A measurement tells its row less by the uncertainty that its column would have without it.
        row, column = (w * xp.maximum(1 - w * own, 0.01) for own in _own_variances(inverse, X, blocks))
        sums = parameters.structure.join(X.adjoint(column)(left, right)[0], X.adjoint(row)(left, right)[1])
        return sweep_inverse(from_triangles(sums) + prior)

    assert isinstance(inverse.preconditioner, Preconditioner)
    blocks = fori_loop(2, update, inverse.preconditioner.blocks.rows)
    if inverse.scores is None:
        return blocks
    # A row hears each measurement's own noise, and the error that its column would have without it.
    shares = [xp.maximum(1 - w * own, 0.01) for own in _own_variances(inverse, X, blocks)]
    noise, before = inverse.scores.residuals**2, parameters.split(inverse.scores.prior)[0]

    def sandwich(_: Array, robust: Array) -> Array:
        pairs = zip(shares, _own_variances(inverse, X, robust), strict=True)
        row, column = (noise * share**2 + w * w * own * share for share, own in pairs)
        sums = parameters.structure.join(X.adjoint(column)(left, right)[0], X.adjoint(row)(left, right)[1])
        return (
            blocks
            @ (from_triangles(sums) + before[:, :, None] * xp.eye(parameters.width, dtype=w.dtype))
            @ blocks
        )

    return fori_loop(3, sandwich, xp.zeros_like(blocks))


def entry_variances(inverse: Iterative, targets: Entries) -> Array:
    """The approximate variances of the targets' z, with shape (targets, 1, 1)."""
    parameters, X = inverse.predictor.parameters, inverse.predictor.X
    row, column = _own_variances(inverse, targets, row_blocks(inverse))
    # A target that was itself measured has its row's and its column's errors tied by that measurement.
    wanted, keys = (entries.shuffle_keys(parameters.structure.symmetric) for entries in (targets, X))
    ordered = xp.sort(wanted)
    found = xp.minimum(xp.searchsorted(ordered, keys), len(ordered) - 1)
    measured = sums_at(found, xp.where(ordered[found] == keys, inverse.w, 0), len(row))
    tie = xp.minimum(2 * measured[xp.searchsorted(ordered, wanted)] * row * column, (row + column) / 2)
    diagonal = (targets.rows == targets.cols) & parameters.structure.symmetric
    return xp.where(diagonal, 4 * row, row + column - tie)[:, None, None]


def has_fallback(count: int) -> bool:
    """Whether so many values are solved for if the approximation fails its check."""
    return count <= _EXACT_AT_MOST


def checked(
    inverse: Iterative, linear: Operator, cost: int, guess: Covariances, count: Count | int, fallback: bool
) -> tuple[Covariances, Determined, Flag]:
    """The covariances, which are determined, and whether the guess failed its check.

    Whatever follows the first `count` groups is padding. With `fallback`, a failed guess gives way to solves, or
    among too many for that it is widened, and then fails only if that is not enough.
    """
    # What a solve cannot recover of a random vector lies in the null space.
    accuracy, vector = max(1e-6, 300 * eps(guess)), inverse.scale * probe(inverse.x.shape, guess.dtype)
    fixed = constant(inverse)
    free = linear(constant(vector) - fixed.solve(fixed.information().operator()(constant(vector)), accuracy))
    typical = root(xp.diagonal(guess, axis1=1, axis2=2))
    determined = xp.abs(free) < 100 * accuracy * typical

    real, known = xp.arange(len(guess)) < count, determined.all(axis=1)
    order = xp.lexsort((xp.where(known, typical[:, 0], xp.inf), ~real))
    last = xp.maximum(xp.sum(known & real) - 1, 0)
    chosen = order[xp.append(xp.arange(_CHECKED - 1) * last // (_CHECKED - 2), count - 1)]
    exact, solved = inverse.covariances(linear, cost, chosen)
    errors = xp.abs(ratio(typical[chosen], root(xp.diagonal(exact, axis1=1, axis2=2))) - 1)
    tolerance = _TOLERANCE if inverse.scores is None else _ROBUST_TOLERANCE
    failed = xp.any((solved != determined[chosen]) | (solved & (errors > tolerance)))
    if not (fallback and has_fallback(determined.size)):
        # The worst checked error allows for the unchecked ones.
        worst = xp.max(
            xp.where(solved, ratio(root(xp.diagonal(exact, axis1=1, axis2=2)), typical[chosen]), 1)
        )
        hopeless = xp.any(~solved & determined[chosen]) | (worst > _MOST_WIDENING)
        widening = xp.where(failed, xp.maximum(constant(worst), 1), 1)
        return guess * widening**2, determined & ~hopeless, hopeless if fallback else failed
    return *branch(failed, lambda _: inverse.covariances(linear, cost), (guess, determined)), xp.array(False)
