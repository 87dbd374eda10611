"""The inverse of the information off its flat directions, in full or matrix-free."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._inference.ambiguity import without_mirror_ambiguity
from jlrs._inference.robust import Scores
from jlrs._lapack import eigh
from jlrs._linalg import (
    Operator,
    conjugate_gradients,
    eps,
    map_in_batches,
    probe,
    ratio,
    root,
    sum_in_batches,
)
from jlrs._measurements.rough import Rough
from jlrs._model.preconditioner import Preconditioner
from jlrs._model.problem import Information, Predictor
from jlrs._model.solution import Solution
from jlrs._tracing import replace

DIRECT_SIZE = 1500
_CG_STEPS = 1000
_ROUGH_ACCURACY = 1e-3
_EXACT_WORK = 2**28  # parameters times measurements, above which sums over all directions are sampled


def _scale(diagonal: Array) -> Array:
    """What makes a diagonal all ones. A coordinate with no information gets a typical scale."""
    typical = jnp.maximum(jnp.mean(diagonal), jnp.finfo(diagonal.dtype).tiny)
    return 1 / root(jnp.where(diagonal > 0, diagonal, typical))


class Inverse(eqx.Module):
    """A generalised inverse of the information. A determined target gets the same result from any."""

    @abc.abstractmethod
    def covariances(self, linear: Operator, cost: int) -> tuple[Array, Array]:
        """For a linear map of the parameters to shape (groups, m): the (groups, m, m) covariances, and
        which of the (groups, m) values the data determine. `cost` is the map's working memory."""

    @abc.abstractmethod
    def solve(self, g: Array) -> Array:
        """The inverse times g, to a few digits at least."""

    @abc.abstractmethod
    def directions(self, work: int) -> Array:
        """Rows whose outer products sum to the inverse. `work` is the cost of using one of them."""

    def samples(self, work: int) -> bool:
        """Whether those directions give the inverse only on average."""
        return True

    @abc.abstractmethod
    def sandwich(self, scores: Scores) -> "Inverse":
        """This with `covariances` giving inverse @ (covariance of the scores) @ inverse."""

    def root(self) -> Array | None:
        """Rows whose outer products sum to what `covariances` gives, if they are at hand."""
        return None


class Spectral(Inverse):
    """An eigendecomposition. The gauge, and whatever else the data leave free, is its null space."""

    basis: Array  # one direction a row
    deviations: Array  # along each direction; zero in the null space
    null: Array
    robust_root: Array | None

    def __init__(self, matrix: Array) -> None:
        scale = _scale(jnp.diagonal(matrix))
        values, vectors = eigh(scale[:, None] * matrix * scale)
        self.null = ~(values > 10 * len(values) ** 0.5 * eps(values) * values[-1])
        self.deviations = ratio(1.0, root(jnp.where(self.null, 0, values)))
        self.basis, self.robust_root = vectors.T * scale, None

    def root(self) -> Array:
        return self.deviations[:, None] * self.basis if self.robust_root is None else self.robust_root

    def covariances(self, linear: Operator, cost: int) -> tuple[Array, Array]:
        def terms(item: tuple[Array, Array, Array, Array | None]) -> tuple[Array, Array, Array]:
            direction, deviation, null, robust = item
            a = linear(direction)
            b = deviation * a if robust is None else linear(robust)
            return b[:, :, None] * b[:, None, :], null * a * a, a * a

        groups, m = jax.eval_shape(linear, self.basis[0]).shape
        items = (self.basis, self.deviations, self.null.astype(self.basis.dtype), self.robust_root)
        covariance, leak, total = sum_in_batches(terms, items, cost + groups * m * m)
        return covariance, leak < eps(leak) ** (2 / 3) * total

    def solve(self, g: Array) -> Array:
        return (self.deviations**2 * (self.basis @ g)) @ self.basis

    def directions(self, work: int) -> Array:
        rows = self.deviations[:, None] * self.basis
        return probe((32, len(rows)), rows.dtype) @ rows / 32**0.5 if self.samples(work) else rows

    def samples(self, work: int) -> bool:
        return len(self.basis) * work > _EXACT_WORK

    def sandwich(self, scores: Scores) -> Inverse:
        rows = self.root()
        values, vectors = eigh(scores.covariance(rows))
        return replace(self, robust_root=(vectors * root(values)).T @ rows)


class Iterative(Inverse):
    """Preconditioned CG for each target. Where it finds no solution, the target is not determined."""

    predictor: Predictor
    x: Array
    w: Array
    ridge: Array
    preconditioner: Preconditioner
    scale: Array
    scores: Scores | None

    def __init__(self, predictor: Predictor, x: Array, w: Array, ridge: Array) -> None:
        self.predictor, self.x, self.w, self.ridge, self.scores = predictor, x, w, ridge, None
        metric = self.information().metric()
        self.preconditioner, self.scale = (
            Preconditioner(predictor.layout, x, metric),
            _scale(metric.diagonal()),
        )

    def information(self) -> Information:
        return Information(self.predictor, self.x, self.w, self.ridge)

    def operator(self, accuracy: float) -> Operator:
        """The information's product, in float32 where that is quicker and the accuracy allows."""
        rough = Rough.of(self.predictor.X, self.x.dtype) if accuracy >= _ROUGH_ACCURACY else None
        return Information(self.predictor, self.x, self.w, self.ridge, rough=rough).operator()

    def work(self) -> int:
        """The memory of one solve."""
        return 8 * self.predictor.X.workspace() + 8 * len(self.x)

    def covariances(self, linear: Operator, cost: int, chosen: Array | None = None) -> tuple[Array, Array]:
        accuracy = eps(self.x) ** (1 / 3)
        transpose, (groups, m) = jax.linear_transpose(linear, self.x), jax.eval_shape(linear, self.x).shape
        if chosen is not None:  # a check on an approximation; a variance's error is the square of the solve's
            accuracy = max(accuracy, 0.03)
        operator = self.operator(accuracy)

        def solve(index: Array) -> tuple[Array, Array, Array]:
            (g,) = transpose(jax.nn.one_hot(index, groups * m, dtype=self.x.dtype).reshape(groups, m))
            v = conjugate_gradients(operator, g, self.preconditioner, accuracy / 10, _CG_STEPS).x
            missed = jnp.linalg.norm(self.scale * (operator(v) - g))
            determined = missed < 3 * accuracy * jnp.linalg.norm(self.scale * g)
            return (g, v, determined) if self.scores is None else (*[self.scores(v)] * 2, determined)  # type: ignore[return-value]

        def group(first: Array) -> tuple[Array, Array]:
            g, v, determined = map_in_batches(solve, first + jnp.arange(m), cost + self.work())
            return (g @ v.T + v @ g.T) / 2, determined

        return map_in_batches(
            group, m * (jnp.arange(groups) if chosen is None else chosen), m * (cost + self.work())
        )

    def solve(self, g: Array, accuracy: float = 1e-2) -> Array:
        return conjugate_gradients(self.operator(accuracy), g, self.preconditioner, accuracy, _CG_STEPS).x

    def directions(self, work: int) -> Array:
        penalty, operator, count = self.information().penalty, self.operator(0.03), 8

        def draw(key: Array) -> Array:  # the estimate's response to simulated noise
            signs = jax.random.rademacher(key, (len(self.w) + len(self.x),), jnp.int8)
            g = self.predictor.transpose(self.x, root(self.w) * signs[: len(self.w)])
            g += root(penalty) * signs[len(self.w) :]
            return conjugate_gradients(operator, g, self.preconditioner, 0.03, _CG_STEPS).x

        return map_in_batches(draw, jax.random.split(jax.random.key(0), count), self.work()) / count**0.5

    def sandwich(self, scores: Scores) -> Inverse:
        return replace(self, scores=scores)


def invert(
    solution: Solution, ridge: Array, direct: bool | None = None, jacobian: Array | None = None
) -> Inverse:
    """Invert the expected information at the estimate plus a ridge; in full, by default, when it is small."""
    problem, x = solution.problem, solution.estimate.x
    # A row that was never measured would get the prior's variance, which the data do not back.
    w = without_mirror_ambiguity(solution, solution.information_weights())
    ridges = jnp.where(solution.measured, ridge, 0)[:, None]
    if jacobian is not None:
        penalty = Information(problem.predictor, x, w, ridges).penalty
        return Spectral((jacobian * w) @ jacobian.T + jnp.diag(penalty))
    if len(x) <= DIRECT_SIZE and problem.fits_in_full if direct is None else direct:
        return Spectral(Information(problem.predictor, x, w, ridges).matrices()[0])
    return Iterative(problem.predictor, x, w, ridges)
