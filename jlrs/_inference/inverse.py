"""The inverse of the information off its flat directions, in full or matrix-free."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._lapack import eigh
from jlrs._linalg import Operator, conjugate_gradients, eps, map_in_batches, ratio, root, sum_in_batches
from jlrs._model.objective import Metric
from jlrs._model.problem import Information, Predictor
from jlrs._model.solution import Solution
from jlrs._tracing import compiled

DIRECT_SIZE = 1500
_CG_STEPS = 1000


def _scale(diagonal: Array) -> Array:
    """What makes a diagonal all ones. A coordinate with no information gets a typical scale."""
    return 1 / root(
        jnp.where(diagonal > 0, diagonal, jnp.maximum(jnp.mean(diagonal), jnp.finfo(diagonal.dtype).tiny))
    )


class Inverse(eqx.Module):
    """A generalised inverse of the information. A determined target gets the same result from any."""

    @abc.abstractmethod
    def covariances(self, linear: Operator, cost: int) -> tuple[Array, Array]:
        """For a linear map of the parameters to shape (groups, m): the (groups, m, m) covariances, and
        which of the (groups, m) values the data determine. `cost` is the map's working memory."""


class Spectral(Inverse):
    """An eigendecomposition. The gauge, and whatever else the data leave free, is its null space."""

    basis: Array  # one direction a row
    variances: Array  # along each direction; zero in the null space
    null: Array

    def __init__(self, matrix: Array) -> None:
        scale = _scale(jnp.diagonal(matrix))
        values, vectors = eigh(scale[:, None] * matrix * scale)
        self.null = ~(values > 10 * len(values) ** 0.5 * eps(values) * values[-1])
        self.variances = ratio(1.0, jnp.where(self.null, 0, values))
        self.basis = vectors.T * scale

    def covariances(self, linear: Operator, cost: int) -> tuple[Array, Array]:
        def terms(item: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            direction, variance, null = item
            a = linear(direction)
            return variance * a[:, :, None] * a[:, None, :], null * a * a, a * a

        groups, m = jax.eval_shape(linear, self.basis[0]).shape
        items = (self.basis, self.variances, self.null.astype(self.basis.dtype))
        covariance, leak, total = sum_in_batches(terms, items, cost + groups * m * m)
        return covariance, leak <= eps(leak) ** (2 / 3) * total


class Iterative(Inverse):
    """Preconditioned CG for each target. Where it finds no solution, the target is not determined."""

    predictor: Predictor
    x: Array
    w: Array
    ridge: Array
    preconditioner: Metric
    scale: Array

    def __init__(self, predictor: Predictor, x: Array, w: Array, ridge: Array) -> None:
        self.predictor, self.x, self.w, self.ridge = predictor, x, w, ridge
        metric = Information(predictor, x, w, ridge).metric()
        self.preconditioner, self.scale = metric.inverse(), _scale(metric.diagonal())

    def covariances(self, linear: Operator, cost: int) -> tuple[Array, Array]:
        operator = Information(self.predictor, self.x, self.w, self.ridge).operator()
        transpose, (groups, m) = jax.linear_transpose(linear, self.x), jax.eval_shape(linear, self.x).shape
        accuracy = eps(self.x) ** (1 / 3)

        def solve(index: Array) -> tuple[Array, Array, Array]:
            (g,) = transpose(jax.nn.one_hot(index, groups * m, dtype=self.x.dtype).reshape(groups, m))
            v = conjugate_gradients(operator, g, self.preconditioner, accuracy / 30, _CG_STEPS).x
            missed = jnp.linalg.norm(self.scale * (operator(v) - g))
            return g, v, missed <= 3 * accuracy * jnp.linalg.norm(self.scale * g)

        def group(first: Array) -> tuple[Array, Array]:
            g, v, determined = map_in_batches(solve, first + jnp.arange(m), work)
            return (g @ v.T + v @ g.T) / 2, determined

        work = cost + 4 * self.predictor.X.workspace() + 8 * len(self.x)
        return map_in_batches(group, m * jnp.arange(groups), m * work)


@compiled("direct")
def invert(solution: Solution, ridge: Array, direct: bool | None = None) -> Inverse:
    """Invert the expected information at the estimate plus a ridge; in full, by default, when it is small."""
    problem, x = solution.problem, solution.estimate.x
    w = problem.weigh(problem.loss.information(problem.predictor(x), problem.y))
    # A row that was never measured would get the prior's variance, which the data do not back.
    ridges = jnp.where(solution.measured, ridge, 0)[:, None]
    if len(x) <= DIRECT_SIZE and problem.fits_in_full if direct is None else direct:
        return Spectral(Information(problem.predictor, x, w, ridges).matrices()[0])
    return Iterative(problem.predictor, x, w, ridges)
