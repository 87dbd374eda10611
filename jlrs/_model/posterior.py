"""A fit with learned priors: draws from the posterior, and an estimate that is their mean."""

from collections.abc import Callable
from typing import ClassVar, Self, TypeVar, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.driver import map_in_batches, sum_in_batches
from jlrs._jax.host import Module, xp
from jlrs._jax.memo import memoised
from jlrs._jax.programs import portable
from jlrs._jax.tracing import replace
from jlrs._jax.types import Coefficients, ComponentMask, Flat, PerMeasurement, PerRow, Scalar
from jlrs._measurements import Entries, Measurements
from jlrs._model.features import Features
from jlrs._model.parameters import Parameters
from jlrs._model.penalty import Ridge
from jlrs._model.predictor import Predictor
from jlrs._model.prior import NormalPenalty
from jlrs._model.solution import Estimate, Solution, expected_outcome

T = TypeVar("T")


class Draws(Module):
    """Stacked in the order of the chain. Each has its own gauge, with the factor centred where effects allow.

    A side's row is `features @ slopes + normals @ roots` under that draw's prior.
    """

    embedding: Float[Array, "*draws height width"]  # in float32
    level: Float[
        Array, "*draws"
    ]  # the intercept; without one, what the first effects hold beyond the embedding's
    coefficients: Float[Array, "*draws covariates"]
    slopes: tuple[Float[Array, "*draws features width"], ...]
    roots: Float[Array, "*draws sides width width"]
    dispersion: Float[Array, "*draws"]  # the mean over the entries
    shapes: Float[Array, "*draws sides 2"]  # of the gamma factors on the noise's precision and on the prior's

    def __len__(self) -> int:
        return self.level.shape[-1]

    def flat(self, parameters: Parameters) -> Flat:
        """The parameters of one draw."""
        dtype, level = self.level.dtype, parameters.level()
        coefficients = xp.concatenate([xp.zeros(int(parameters.intercept), dtype), self.coefficients])
        x = parameters.join(self.embedding.astype(dtype), coefficients)
        return x if level is None else x + self.level * level.astype(dtype)


class Posterior(Solution):
    """The penalty holds the priors' mean variances, and the estimate's `score_ratio` the mean dispersion."""

    draws: Draws
    features: tuple[Features, ...]
    noise: PerRow  # an entry's variance is the mean dispersion times those of its row and its column
    diagonal: PerRow  # by how much the mean of a symmetric `M[i, i]` exceeds the estimate's
    proven: ComponentMask
    free: Flat  # a generic direction of the coefficients along which no z moves
    effective_draws: Scalar
    is_minimiser: ClassVar[bool] = False

    @property
    def _portable(self) -> bool:
        return self.problem.predictor._portable

    @property
    def prior(self) -> NormalPenalty:
        return cast(NormalPenalty, self.problem.penalty)

    def at_draws(self, function: Callable[[Flat], T], cost: int) -> T:
        """A function of the parameters, which holds about `cost` numbers, at every draw."""
        parameters = self.parameters
        return map_in_batches(lambda one: function(one.flat(parameters)), self.draws, cost + parameters.size)

    def predictions(self, predictor: Predictor, response: bool) -> PerMeasurement:
        X, parameters = predictor.X, self.parameters
        if response and not self.loss._has_noise:
            return self.mean_of(
                lambda x: expected_outcome(self.loss, predictor(x)), X.workspace() * (parameters.width + 1)
            )
        z = predictor(self.estimate.x)
        if parameters.structure.symmetric and isinstance(X, Entries):
            z = z + xp.where(X.rows == X.cols, self.diagonal[X.rows], 0)
        elif parameters.structure.symmetric:
            z = z + X.apply(xp.diag(self.diagonal), xp.eye(X.shape[0], dtype=z.dtype))
        return expected_outcome(self.loss, z) if response else z

    def mean_of(self, function: Callable[[Flat], Array], cost: int) -> Array:
        """`at_draws(...).mean(0)`, which holds few of them at a time."""
        parameters = self.parameters

        def term(item: tuple[Draws, Array]) -> Array:
            return xp.where(item[1], function(item[0].flat(parameters)), 0)

        items = self.draws, xp.ones(len(self.draws), bool)
        return sum_in_batches(term, items, cost + parameters.size) / len(self.draws)

    def z_for_checks(self) -> PerMeasurement:
        return self.problem.predictor(jax.tree.map(lambda a: a[-1], self.draws).flat(self.parameters))

    def noise_at(self, X: Measurements) -> PerMeasurement:
        if (cells := X._cells()) is None:
            return super().noise_at(X)
        left, right = self.parameters.structure.split(self.noise)
        return left[cells.rows] * right[cells.cols]

    def of_proven_components(self) -> Solution:
        """The estimate without the rest, as a minimiser's analysis takes it."""
        return Solution(self.problem, _proven_estimate(self))

    def without_penalty(self) -> Solution:
        return self.of_proven_components().without_penalty()

    def moved(self, change: Coefficients) -> Self:
        draws, first = self.draws, int(self.parameters.intercept)
        draws = replace(
            draws, level=draws.level + change[:first].sum(), coefficients=draws.coefficients + change[first:]
        )
        return replace(super().moved(change), draws=draws)

    def transposed(self) -> Self:
        found, draws, own = super().transposed(), self.draws, self.parameters
        embedding, slopes = self._swapped(draws.embedding, 1), draws.slopes[::-1]
        if own.row_effects and own.column_effects and not own.intercept:  # the level stays with the same side
            signs = np.repeat(np.array([-1, 1], np.float32), own.structure.shape[::-1])
            embedding = embedding.at[:, :, -1].add(draws.level[:, None].astype(np.float32) * signs)
            slopes = slopes[0].at[:, 0, -1].add(-draws.level), slopes[1].at[:, 0, -1].add(draws.level)
        penalty = NormalPenalty(self.prior.variances[::-1], self.prior.dispersion, found.parameters)
        return replace(
            found,
            problem=replace(found.problem, penalty=penalty),
            draws=replace(
                draws,
                embedding=embedding,
                slopes=slopes,
                roots=draws.roots[:, ::-1],
                shapes=draws.shapes[:, ::-1],
            ),
            features=self.features[::-1],
            noise=self._swapped(self.noise),
        )


@memoised(most=8)
@portable()
def _proven_estimate(posterior: Posterior) -> Estimate:
    problem, estimate = posterior.problem, posterior.estimate
    x = problem.parameters.with_theta(estimate.x, problem.parameters.theta(estimate.x) * posterior.proven)
    z, free = problem.predictor(x), replace(problem, penalty=Ridge(xp.zeros((), x.dtype)))
    df = free.residual_df(x, z, estimate.effective_rank)
    return replace(estimate, x=x, z=z, df=df, score_ratio=problem.likelihood.score_ratio(z, df))
