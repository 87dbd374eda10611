"""How each kind of target reads a posterior: its value at the mean, and how errors move it.

Besides the errors that are linear in the rows', each cell of M has one of its own: the product of its row's and
its column's errors, and whatever columns of the factor were too weak to find. Those of distinct cells are
uncorrelated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlrs._inference.contrast import Combination
from jlrs._inference.targets import OfMatrix, Spectrum, Target
from jlrs._jax.driver import map_in_batches
from jlrs._jax.tracing import replace
from jlrs._jax.types import Flat, Key, Operator, PerTarget, Scalar
from jlrs._linalg.arithmetic import root, row_dot
from jlrs._linalg.blocks import block_cholesky, off_span
from jlrs._measurements import Entries
from jlrs._model.mean_field import MeanField
from jlrs._model.predictor import Predictor

_UNFOUND = 3  # components that share the edge's variance in a draw, so that an entry's is not far from normal


class CellErrors(NamedTuple):
    """A linear map from `size` standard normal numbers to the target's error."""

    apply: Operator
    size: int
    variances: PerTarget | None = None  # where they are known without the map

    def loadings(self, like: PerTarget, reduce: Callable[[Array], Array]) -> Array:
        """`reduce` of each of the map's rows."""
        transpose = jax.linear_transpose(self.apply, jnp.zeros(self.size, like.dtype))

        def row(index: Array) -> Array:
            return reduce(transpose(jax.nn.one_hot(index, len(like), dtype=like.dtype))[0])

        return map_in_batches(row, jnp.arange(len(like)), self.size + len(like))


class Reading(NamedTuple):
    """All are flat."""

    value: PerTarget
    linear: Operator  # of an error in the parameters
    cells: CellErrors | None = None
    curved: Operator | None = None  # the whole change, where the target is not linear in M
    drawn: Callable[[Flat, Key], PerTarget] | None = None  # the value at such an error, with the cells' own


def _own_variances(q: MeanField, edge: Scalar, X: Entries) -> PerTarget:
    (covariances, _, signed), split = q.packed(), q.parameters.structure.split
    return (X._apply_wide(split(covariances)[0], split(signed)[1]) + edge) * (1 + q.on_diagonal(X))


def _of_every_cell(
    q: MeanField, edge: Scalar, read: Callable[[Float[Array, "rows columns"]], PerTarget]
) -> CellErrors:
    (covariances, _, signed), structure = q.packed(), q.parameters.structure
    deviations = root(structure.split(covariances)[0] @ structure.split(signed)[1].T + edge)

    def apply(normals: Array) -> PerTarget:
        errors = normals.reshape(structure.shape)
        return read(deviations * ((errors + errors.T) / 2**0.5 if structure.symmetric else errors))

    return CellErrors(apply, deviations.size)


def _of_measurements(q: MeanField, edge: Scalar, predictor: Predictor) -> Reading:
    X, value = predictor.X, q.mean(predictor)
    if isinstance(X, Entries):
        variances, first = _own_variances(q, edge, X), X._first_copies(q.parameters.structure.symmetric)
        cells = CellErrors(lambda normals: root(variances) * normals[first], len(X), variances)
    else:
        cells = _of_every_cell(
            q, edge, lambda errors: X.apply(errors, jnp.eye(X.shape[1], dtype=errors.dtype))
        )
    return Reading(value, jax.linearize(predictor, q.x)[1], cells)


def _of_contrast(q: MeanField, edge: Scalar, target: Combination) -> Reading:
    each, weights = _of_measurements(q, edge, target.predictor), jnp.atleast_2d(target.weights)
    assert (cells := each.cells) is not None
    errors = CellErrors(lambda normals: weights @ cells.apply(normals), cells.size)
    return Reading(weights @ each.value, lambda v: weights @ each.linear(v), errors)


def _drawn_errors(q: MeanField, edge: Scalar, key: Key) -> Float[Array, "rows columns"]:
    """The cells' own errors, of low rank as they really are: a function of M may depend on that."""
    structure, k = q.parameters.structure, q.parameters.rank
    normals = jax.random.normal(key, (2, structure.height, k + _UNFOUND), q.x.dtype)
    own = row_dot(block_cholesky(q.covariances[:, :k, :k]), normals[:, :, None, :k])
    A, B = jnp.concatenate([own, root(root(edge / _UNFOUND)) * normals[:, :, k:]], axis=2)
    errors = structure.split(A)[0] @ structure.split(B.at[:, :k].set(structure.signed(B[:, :k])))[1].T
    return (errors + errors.T) / 2**0.5 if structure.symmetric else errors


def _of_matrix(q: MeanField, edge: Scalar, target: OfMatrix) -> Reading:
    mean, change = jax.linearize(replace(target, function=lambda M: M), q.x)
    if q.parameters.structure.symmetric:
        mean += jnp.diag(q.diagonal_excess())

    def function(M: Array) -> PerTarget:
        return jnp.asarray(target.function(M), M.dtype).ravel()

    value, slope = jax.linearize(function, mean)
    return Reading(
        value,
        lambda v: slope(change(v)),
        _of_every_cell(q, edge, slope),
        lambda v: function(mean + change(v)) - value,
        lambda v, key: function(mean + change(v) + _drawn_errors(q, edge, key)),
    )


def _of_spectrum(q: MeanField, edge: Scalar, target: Spectrum) -> Reading:
    parameters, (value, linear) = q.parameters, jax.linearize(target, q.x)
    theta = parameters.theta(q.x)

    # Errors outside the factor's span lengthen its components, which the means lack.
    def curved(v: Flat) -> PerTarget:
        sides = parameters.structure.sides
        outside = [off_span(theta[side].T)(parameters.theta(v)[side]) for side in sides]
        return linear(v) + target(parameters.with_theta(q.x, theta + jnp.vstack(outside))) - value

    return Reading(value, linear, None, curved)


_READERS: dict[type, Callable[..., Reading]] = {
    Predictor: _of_measurements,
    Combination: _of_contrast,
    OfMatrix: _of_matrix,
    Spectrum: _of_spectrum,
}


def read(q: MeanField, edge: Scalar, target: Target) -> Reading:
    """`edge` is the variance that unfound components add to an entry."""
    if type(target) in _READERS:
        return _READERS[type(target)](q, edge, target)
    return Reading(*jax.linearize(lambda x: target(x).ravel(), q.x))


def cell_variances(reading: Reading) -> PerTarget:
    """What the cells' own errors add to the variance of each value."""
    if reading.cells is None:
        return jnp.zeros_like(reading.value)
    if reading.cells.variances is not None:
        return reading.cells.variances
    return reading.cells.loadings(reading.value, lambda row: row @ row)
