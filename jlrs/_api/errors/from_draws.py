"""The errors of a fit with learned priors."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jlrs._api import new_measurements
from jlrs._api.errors.interface import Drawn, Errors, Found, Given, Noise, Request
from jlrs._engines.sampler.sample import resample
from jlrs._inference import credible, credible_rows, edges, intervals, quantiles
from jlrs._inference.bottlenecks import cuts_of, with_turned_groups
from jlrs._inference.credible import Question
from jlrs._inference.edges import Curve
from jlrs._inference.new_row import RowScores
from jlrs._inference.results import Interval, TestResult
from jlrs._inference.rivals import Rivals, rivals
from jlrs._inference.targets import OfMatrix, Target
from jlrs._jax.derivatives import branch, refuse_derivatives
from jlrs._jax.driver import map_over
from jlrs._jax.memo import memoised
from jlrs._jax.tracing import as_array, concrete, eager
from jlrs._jax.types import Count, Covariances, Key, PerTarget, Positions, Scalar
from jlrs._model.posterior import Posterior
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem

T = TypeVar("T")
_DRAWS_A_CONTRAST, _MOST_CHAINS = 20, 20  # for a test
_RIVAL_CHAINS = 3
_NOTICEABLE = 1.02  # an excess of variance


@memoised(most=2)
def _other_chains(posterior: Posterior) -> Rivals | None:
    """The estimate and those of chains from other starts, if the entries fall into groups that hardly touch."""
    cuts, x = cuts_of(posterior.padded()), posterior.estimate.x
    if not len(cuts.narrow) or (concrete(cuts) and not np.any(np.asarray(cuts.narrow))):
        return None

    def estimate(seed: Array) -> Array:
        return resample(posterior, jax.random.wrap_key_data(seed)).estimate.x

    def found(_: Array) -> Array:
        seeds = jax.random.key_data(jax.random.split(jax.random.key(1), _RIVAL_CHAINS))
        return jnp.asarray(map_over(estimate, seeds, eager(posterior)))

    others = branch(jnp.any(cuts.narrow), found, jnp.tile(x, (_RIVAL_CHAINS, 1)))
    others = with_turned_groups(posterior.padded(), cuts, jnp.vstack([x, others]))
    return Rivals(others, jnp.zeros(len(others), x.dtype))


@dataclasses.dataclass(frozen=True)
class FromDraws(Errors):
    solution: Posterior

    def _rivals(self) -> Rivals | None:
        """Estimates from other modes of the posterior, which one chain would not reach."""
        if (posterior := self.solution.padded()).parameters.structure.symmetric:
            return rivals(posterior.of_proven_components(), True)
        return _other_chains(self.solution)

    def _estimates(
        self, function: Target, count: int, level: Scalar, simultaneous: bool
    ) -> intervals.Estimates:
        posterior, function = (
            self.solution.padded(),
            refuse_derivatives(function, "an interval under a prior"),
        )
        others = self._rivals()
        return credible.estimates(
            posterior, others, Question(function), level, as_array(count, np.int32), simultaneous=simultaneous
        )

    def intervals(self, function: Target, count: int, level: Scalar, request: Request) -> Found:
        function = new_measurements.padded(function, self.solution, request.scale)
        found = self._estimates(function, count, level, bool(request.simultaneous))
        df = as_array(np.inf, level.dtype)
        return Found(found, edges.limits(found.curve, quantiles.critical(found.tail, df)), df, False)

    def in_chains(self, read: Callable[[Posterior], T], chains: int, key: Key) -> T:
        """What is read off the fit's own chain and off further ones, stacked. It is NaN for one that failed."""

        def further(key: Key) -> T:
            posterior = resample(self.solution, key).padded()
            return jax.tree.map(lambda each: jnp.where(posterior.converged, each, jnp.nan), read(posterior))

        found, keys = [read(self.solution.padded())], jax.random.split(key, chains - 1)
        if chains > 1 and not eager(self.solution, key):
            return jax.tree.map(
                lambda own, rest: jnp.vstack([own[None], rest]), found[0], lax.map(further, keys)
            )
        return jax.tree.map(lambda *each: jnp.stack(each), *found, *map(further, keys))

    def _values(self, function: Target, chains: int, key: Key) -> Drawn:
        found = self.in_chains(lambda posterior: credible.values(posterior, Question(function)), chains, key)
        return found.reshape(-1, found.shape[-1])

    def test(
        self, function: Target, value: Array, count: int, fixed: Bool[Array, " targets"] | None
    ) -> tuple[TestResult, Count]:
        kept = len(self.solution.draws)
        if (chains := -(-_DRAWS_A_CONTRAST * count // kept)) > _MOST_CHAINS:
            most = _MOST_CHAINS * kept // _DRAWS_A_CONTRAST
            raise ValueError(
                f"The draws cannot show the covariance of {count:,} contrasts: test at most {most}."
            )
        found = self._estimates(function, count, as_array(0.5, value.dtype), False)
        values = self._values(function, chains, jax.random.key(1))
        errors = values - values.mean(0)
        scales = jnp.where(jnp.isfinite(found.stderr), found.stderr, jnp.nan) / jnp.where(
            errors.any(0), errors.std(0), 1
        )
        covariance = (errors * scales).T @ (errors * scales) / len(errors)
        # Hotelling's allowance for a covariance that is itself estimated.
        draws = chains * self.solution.effective_draws
        df = jnp.maximum(draws - count + 1, 1) if count > 1 else jnp.full_like(draws, jnp.inf)
        difference = (found.estimate - value.ravel()) * jnp.sqrt(jnp.minimum(df / draws, 1))
        return intervals.chi_squared(difference, covariance, df), found.doubts

    def draws(self, function: Target, summary: Interval, curve: Curve, number: int, key: Key) -> Drawn:
        for_chains, for_order = jax.random.split(key)
        values = self._values(function, -(-number // len(self.solution.draws)), for_chains)
        # A function that is the same in every draw has no interval, but its draws are right.
        flat = self.solution.converged & isinstance(function, OfMatrix) & jnp.all(values == values[0], axis=0)
        known = jnp.isfinite(summary.stderr.ravel()) | flat
        return jnp.where(known, jax.random.permutation(for_order, values)[:number], jnp.nan)

    def factor_covariance(self, readout: Target, rows: Positions | None) -> tuple[Covariances, Count]:
        if rows is None:
            raise ValueError(
                "With a prior the rank is learned and the factor is shrunk, so it has only its rows' posterior "
                "covariances: use row_covariance, or draw for what M determines."
            )
        return credible.row_covariances(self.solution.padded(), rows), jnp.int32(0)

    def absorbed(self) -> Bool[Array, " coefficients"]:
        posterior = self.solution.padded()
        draws, first = posterior.draws, int(posterior.parameters.intercept)
        variances = jnp.append(jnp.var(draws.level)[None][:first], jnp.var(draws.coefficients, axis=0))
        return intervals.collinear(posterior) | intervals.inflated(
            posterior, variances / posterior.estimate.score_ratio
        )

    def noise(self, new: Predictor, z: PerTarget) -> Noise:
        posterior = self.solution
        if not posterior.loss.estimates_dispersion:
            excess = posterior.estimate.score_ratio / posterior.dispersion
            slight = concrete(excess) and excess < _NOTICEABLE
            return Noise(None if slight else jnp.where(excess < _NOTICEABLE, 1, excess))
        return Noise(posterior.noise_at(new.X), posterior.noise_at(posterior.problem.X) ** 0.5)

    def row_scores(self, row: Problem, given: Given) -> RowScores:
        posterior = self.solution.padded()
        return credible_rows.scores(posterior, credible_rows.under_each_draw(posterior, row, given))

    def row_cells(self, row: Problem, given: Given, wanted: Predictor) -> tuple[PerTarget, PerTarget]:
        posterior = self.solution.padded()
        return credible_rows.cells(posterior, credible_rows.under_each_draw(posterior, row, given), wanted)

    def refitted(self, problem: Problem, key: Key) -> Posterior:
        return resample(self.solution, key, problem)
