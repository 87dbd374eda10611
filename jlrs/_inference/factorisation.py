"""The information, factorised once for each fit: in full, or as a preconditioner for matrix-free solves."""

import abc
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jlrs._inference.ambiguity import without_mirror_ambiguity
from jlrs._inference.robust import Scores
from jlrs._jax.derivatives import branch, constant, image_shape, transposed, without_derivative_in
from jlrs._jax.driver import AT_ONCE, map_in_batches, sum_in_batches
from jlrs._jax.host import Module, on_host, xp
from jlrs._jax.memo import memoised
from jlrs._jax.programs import portable
from jlrs._jax.tracing import replace
from jlrs._jax.types import (
    Count,
    Covariances,
    Determined,
    Directions,
    Flag,
    Flat,
    Key,
    Operator,
    PerMeasurement,
    Square,
)
from jlrs._linalg.arithmetic import conjugate_basis, eps, probe, ratio, resolution, root, scramble
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._linalg.lapack import eigh, one_at_a_time
from jlrs._measurements.single_precision import SinglePrecision
from jlrs._model.information import Information
from jlrs._model.objective import Metric
from jlrs._model.preconditioner import Preconditioner
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

DIRECT_SIZE = 1500  # parameters; an eigendecomposition of this size takes about a second
CG_STEPS = 1000  # a determined target takes tens
_SINGLE_ACCURACY = 1e-3  # of a solve, down to which products in float32 suffice
SAMPLE_ACCURACY = 0.03  # of a solve whose error counts only by its square, or beside a sample's own
_FULL_SAMPLES, _MATRIX_FREE_SAMPLES = 32, 8  # directions that stand for all; a matrix-free one costs a solve
_SUM_ROUNDING = 1e-13  # in float64, of a sum of many like terms, whose errors do not cancel
_EXACT_WORK = 2**28  # parameters times measurements, above which sums over all directions are sampled


def unit_scale(diagonal: Flat) -> Flat:
    """What makes a diagonal all ones. A coordinate with no information gets a typical scale."""
    typical = xp.maximum(xp.sum(diagonal) / max(len(diagonal), 1), jnp.finfo(diagonal.dtype).tiny)
    return 1 / root(xp.where(diagonal > 0, diagonal, typical))


@one_at_a_time
def _fitted_variances(predictor: Predictor, x: Flat, directions: Directions) -> PerMeasurement:
    return sum_in_batches(lambda v: predictor.change(x, v) ** 2, directions, predictor.X.workspace())


class Factorisation(Module):
    """A generalised inverse of the information. A determined target gets the same result from any."""

    @abc.abstractmethod
    def covariances(self, linear: Operator, cost: int) -> tuple[Covariances, Determined]:
        """For a linear map of the parameters to shape (groups, m): the (groups, m, m) covariances, and
        which of the (groups, m) values the data determine. `cost` is the map's working memory."""

    @abc.abstractmethod
    def solve(self, g: Flat, accuracy: float = 1e-2) -> Array:
        """The inverse times g, to this relative accuracy at least."""

    @abc.abstractmethod
    def sample(self, key: Key) -> Flat:
        """A normal vector with the covariance that `covariances` gives."""

    def work(self) -> int:
        """The memory of one solve or sample."""
        return 0

    @abc.abstractmethod
    def directions(self, work: int) -> Directions:
        """Rows whose outer products sum to the inverse. `work` is the cost of using one of them."""

    def fitted_variances(self, predictor: Predictor, x: Flat, directions: Directions) -> PerMeasurement:
        """The variance of each measurement's z."""
        return _fitted_variances(predictor, x, directions)

    def with_data(self, predictor: Predictor | None) -> "Factorisation":
        """With or without the measurements, which a compiled program would hand back as a copy."""
        return self

    def samples(self, work: int) -> bool:
        """Whether those directions give the inverse only on average."""
        return True

    @abc.abstractmethod
    def sandwich(self, scores: Scores, predictor: Predictor, wanted: Flag | bool = True) -> "Factorisation":
        """This with `covariances` giving inverse @ (covariance of the scores) @ inverse, where that is wanted."""

    def square_root(self) -> Array | None:
        """Rows whose outer products sum to what `covariances` gives, if they are at hand."""
        return None


class Spectral(Factorisation):
    """An eigendecomposition. The gauge, and whatever else the data leave free, is its null space."""

    basis: Square  # one direction a row
    deviations: Flat  # along each direction; zero in the null space
    null: Bool[Array, " size"]
    robust_root: Square | None
    robust_partner: Square | None  # the sandwich is the plain root's transpose times this, which is smooth
    variances: PerMeasurement | None  # of z, if the Jacobian was at hand

    def __init__(self, matrix: Square) -> None:
        scale = unit_scale(xp.diagonal(fixed := constant(matrix)))
        values, vectors = eigh(scale[:, None] * fixed * scale)
        rounding = max(10 * len(values) ** 0.5 * eps(values), _SUM_ROUNDING)
        self.null = ~(values > rounding * xp.max(values, initial=0))
        self.deviations = ratio(1.0, root(xp.where(self.null, 0, values)))
        self.basis = conjugate_basis(vectors.T * scale, self.deviations, matrix)
        self.robust_root, self.robust_partner, self.variances = None, None, None

    def square_root(self) -> Array:
        return self.deviations[:, None] * self.basis if self.robust_root is None else self.robust_root

    def covariances(self, linear: Operator, cost: int) -> tuple[Covariances, Determined]:
        def terms(item: tuple[Array, Array, Array, Array | None]) -> tuple[Array, Array, Array]:
            direction, deviation, null, partner = item
            a = linear(direction)
            b = deviation * a
            return (
                b[:, :, None] * (b if partner is None else linear(partner))[:, None, :],
                null * a * a,
                a * a,
            )

        groups, m = image_shape(linear, self.deviations)
        items = (self.basis, self.deviations, self.null.astype(self.basis.dtype), self.robust_partner)
        covariance, leak, total = sum_in_batches(terms, items, cost + groups * m * m)
        return (covariance + covariance.mT) / 2, leak < resolution(leak.dtype) * total

    def solve(self, g: Flat, accuracy: float = 1e-2) -> Array:
        return (self.deviations**2 * (self.basis @ g)) @ self.basis

    def sample(self, key: Key) -> Flat:
        # Through the eigenvectors and back, so that a draw does not depend on their signs.
        vectors = self.basis / xp.linalg.norm(self.basis, axis=0)
        return (
            vectors
            @ jax.random.normal(key, self.deviations.shape, self.deviations.dtype)
            @ self.square_root()
        )

    def directions(self, work: int) -> Directions:
        rows = self.deviations[:, None] * self.basis
        if not self.samples(work):
            return rows
        return probe((_FULL_SAMPLES, len(rows)), rows.dtype) @ rows / _FULL_SAMPLES**0.5

    def fitted_variances(self, predictor: Predictor, x: Flat, directions: Directions) -> PerMeasurement:
        return (
            super().fitted_variances(predictor, x, directions) if self.variances is None else self.variances
        )

    def samples(self, work: int) -> bool:
        return len(self.basis) * work > _EXACT_WORK

    def sandwich(self, scores: Scores, predictor: Predictor, wanted: Flag | bool = True) -> Factorisation:
        def robust(plain: tuple[Square, Square]) -> tuple[Square, Square]:
            meat = scores.covariance(predictor, rows := plain[0])
            values, vectors = eigh(constant(meat))
            return (vectors * root(values)).T @ rows, meat @ rows

        found = branch(wanted, robust, (self.square_root(),) * 2)
        return replace(self, robust_root=found[0], robust_partner=found[1])


class Iterative(Factorisation):
    """Preconditioned CG for each target. Where it finds no solution, the target is not determined."""

    predictor: Predictor
    x: Flat
    w: PerMeasurement
    prior: Flat
    preconditioner: Preconditioner | Metric
    scale: Flat
    scores: Scores | None

    def __init__(self, predictor: Predictor, x: Flat, w: PerMeasurement, prior: Flat) -> None:
        self.predictor, self.x, self.w, self.prior, self.scores = predictor, x, w, prior, None
        metric = self.information().metric()
        self.preconditioner = Preconditioner(predictor.parameters, x, metric)
        self.scale = unit_scale(metric.diagonal())

    def with_data(self, predictor: Predictor | None) -> Factorisation:
        return replace(self, predictor=predictor)

    def information(self) -> Information:
        return Information(self.predictor, self.x, self.w, self.prior)

    def operator(self, accuracy: float) -> Operator:
        """The information's product, in float32 where that is quicker and the accuracy allows."""
        single = SinglePrecision.of(self.predictor.X, self.x.dtype) if accuracy >= _SINGLE_ACCURACY else None
        return Information(self.predictor, self.x, self.w, self.prior, single).operator()

    def _solver(self, accuracy: float, rtol: float) -> Operator:
        """A solve whose derivative is a solve too, and not that of the iterations."""
        fixed = constant(self)
        operator = fixed.operator(accuracy)

        def iterate(_: Operator, g: Flat) -> Flat:
            return conjugate_gradients(operator, g, fixed.preconditioner, rtol, CG_STEPS).x

        if on_host():
            return functools.partial(iterate, operator)
        exact = self.information().operator()
        return lambda g: lax.custom_linear_solve(exact, g, iterate, symmetric=True)

    def work(self) -> int:
        return 8 * self.predictor.X.workspace() + 8 * len(self.x)

    def covariances(
        self, linear: Operator, cost: int, chosen: Array | None = None
    ) -> tuple[Covariances, Determined]:
        accuracy = eps(self.x) ** (1 / 3)
        transpose, (groups, m) = transposed(linear, self.x), image_shape(linear, self.x)
        if chosen is not None:  # a check on an approximation; a variance's error is the square of the solve's
            accuracy = max(accuracy, SAMPLE_ACCURACY)
        operator, inverse = constant(self).operator(accuracy), self._solver(accuracy, accuracy / 10)

        def solve(index: Count) -> tuple[Array, ...]:
            g = transpose((xp.arange(groups * m) == index).astype(self.x.dtype).reshape(groups, m))
            v = inverse(g)
            missed = xp.linalg.norm(self.scale * (operator(v) - g))
            determined = missed < 3 * accuracy * xp.linalg.norm(self.scale * g)
            return (
                (g, v, determined)
                if self.scores is None
                else (*[self.scores(self.predictor, v)] * 2, determined)
            )  # type: ignore[return-value]

        def group(first: Array) -> tuple[Array, Array]:
            g, v, determined = map_in_batches(solve, first + xp.arange(m), cost + self.work())
            return (g @ v.T + v @ g.T) / 2, determined

        return map_in_batches(
            group, m * (xp.arange(groups) if chosen is None else chosen), m * (cost + self.work())
        )

    def solve(self, g: Flat, accuracy: float = 1e-2) -> Array:
        return self._solver(accuracy, accuracy)(g)

    def sample(self, key: Key) -> Flat:
        scores = self.scores or Scores(self.x, root(self.w), self.prior, None)
        g = scores.sample(self.predictor, key)
        return self.solve(g, SAMPLE_ACCURACY / 10)

    def directions(self, work: int) -> Directions:
        inverse, streams = self._solver(SAMPLE_ACCURACY, SAMPLE_ACCURACY), 2 * _MATRIX_FREE_SAMPLES

        def signed(variances: Array, stream: Count) -> Array:
            """By a hash, which compiles far sooner than a generator, and which padding does not change."""
            bits = scramble(scramble(xp.arange(1, len(variances) + 1, dtype=xp.uint32)) + stream)
            return xp.where(bits >> 31, -root(variances), root(variances))

        def draw(pair: Array) -> Flat:  # the estimate's response to simulated noise
            return inverse(
                self.predictor.transpose(self.x, signed(self.w, pair[0])) + signed(self.prior, pair[1])
            )

        pairs = xp.arange(streams, dtype=xp.uint32).reshape(-1, 2)
        return map_in_batches(draw, pairs, self.work()) / len(pairs) ** 0.5

    def sandwich(self, scores: Scores, predictor: Predictor, wanted: Flag | bool = True) -> Factorisation:
        return replace(
            self, scores=replace(scores, residuals=xp.where(wanted, scores.residuals, root(self.w)))
        )


@one_at_a_time
def _through_the_jacobian(predictor: Predictor, x: Flat, w: PerMeasurement, prior: Flat) -> Spectral:
    """Where the Jacobian is small enough to keep, it gives both the information and the variances of z."""
    jacobian = predictor.jacobian(x)
    found = Spectral((jacobian * w) @ jacobian.T + xp.diag(prior))
    return replace(found, variances=xp.ones_like(x) @ (found.square_root() @ jacobian) ** 2)


@memoised(most=8)
@portable("with_prior", "direct")
def factorise(solution: Solution, with_prior: bool, direct: bool | None = None) -> Factorisation:
    """The expected information at the estimate, with or without the penalty's curvature.

    By default it is in full when it is small. A concrete solution's is kept. It comes without its data.
    """
    problem, parameters, x = solution.problem, solution.parameters, solution.estimate.x
    w, prior = without_mirror_ambiguity(solution, solution.information_weights()), xp.zeros_like(x)
    if with_prior:  # a row that was never measured would get the prior's variance, which the data do not back
        # From a ridge of zero, the prior would turn free directions into ones of a huge variance.
        penalty = jax.tree.map(
            lambda a: without_derivative_in(a, problem.invariances.factor), problem.penalty
        )
        rows, coefficients = parameters.split(penalty.curvature(parameters, x))
        prior = parameters.join(rows * solution.problem.measured[:, None], coefficients)
    small = len(x) <= DIRECT_SIZE
    if direct is not False and small and not problem.X.cellwise and len(x) * problem.X.workspace() <= AT_ONCE:
        return _through_the_jacobian(problem.predictor, x, w, prior)
    if small and problem.fits_in_full if direct is None else direct:
        return Spectral(Information(problem.predictor, x, w, prior).matrix())
    return Iterative(problem.predictor, x, w, prior).with_data(None)
