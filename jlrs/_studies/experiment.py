"""One replicate: draw, fit, align, and compute intervals."""

import dataclasses
from collections.abc import Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._api import inputs, queries
from jlrs._api.confidence import answer
from jlrs._api.errors.interface import Request
from jlrs._api.fitting import Settings, fitted
from jlrs._api.queries import TargetLike
from jlrs._api.result import Fit
from jlrs._data.arguments import KnownParts
from jlrs._engines.batching import numbers_held
from jlrs._engines.sampler import sample
from jlrs._inference import parts
from jlrs._inference.contrast import Contrast
from jlrs._inference.doubts import within_tolerance
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import Target
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Directions, Factor, Flat, Key, PerTarget, Rank, Scalar
from jlrs._measurements import Measurements
from jlrs._model.parameters import Parameters
from jlrs._studies.designs import Fixed
from jlrs._studies.population import Population
from jlrs._studies.sufficient import Rotation
from jlrs.solvers import Solver


class Experiment(eqx.Module):
    """Everything that a replicate depends on, apart from its number."""

    population: Population
    basis: Directions  # the population's
    targets: TargetLike
    level: Scalar
    key: Array  # as raw data, which can be sent to several hosts
    solver: Solver | None
    tol: Scalar | None
    ridge: Scalar | None  # if it is positive: one program then serves every value
    cluster: Cluster | None
    generator: str = eqx.field(static=True)
    method: str = eqx.field(static=True)
    covariance: str = eqx.field(static=True)
    static_ridge: float | str = eqx.field(static=True)  # otherwise: 0 or "auto"
    prior: str | None = eqx.field(static=True)
    fit_rank: Rank = eqx.field(static=True)
    rotation: Rotation | None = None  # to sufficient statistics
    unique: bool = eqx.field(static=True, default=False)  # as in `Problem`
    # Where several n share a program: all of them, and how many of the population's measurements are used.
    counts: tuple[int, ...] = eqx.field(static=True, default=())
    count: Count | None = None

    @property
    def parameters(self) -> Parameters:
        return self.population.parameters

    @property
    def is_plain(self) -> bool:
        """Whether the fit has the true rank and no penalty, as the theory assumes."""
        penalised = self.ridge is not None or self.static_ridge or self.prior
        return not penalised and self.fit_rank == self.parameters.structure.rank_argument

    def settings(self) -> tuple[Hashable, ...]:
        """Those of the fit and its intervals that may not go together."""
        structure = jax.tree.structure((self.solver, self.ridge))
        return self.method, self.covariance, self.static_ridge, self.prior, structure

    def target(self) -> Target:
        anchors = jnp.ones(self.parameters.structure.height, bool)
        return queries.function_for(self.parameters, anchors, self.targets, self.population.x)

    def targets_at(self, x: Flat) -> PerTarget:
        target = self.target()
        values, fixed = target(x).ravel(), parts.fixed_values(self.parameters, target, x)
        return values if fixed is None else jnp.where(*fixed, values)

    def _leading(self, result: Fit) -> Factor:
        """The fitted factor in the truth's shape: the strongest components of each sign, then any zeros."""
        true, found = self.parameters.structure, result._parameters.structure
        factor = found.stacked(result.factor)
        if true.signs == found.signs:
            return factor
        same_turn = np.equal.outer(found.precedes.sum(1), true.precedes.sum(1))
        return factor @ (np.equal.outer(found.signs, true.signs) & same_turn).astype(self.basis.dtype)

    def _comparable(self, values: PerTarget, absent: float) -> PerTarget:
        """A fit's values, one for each of the truth's, though its spectrum may be longer or shorter."""
        name = self.targets.name if isinstance(self.targets, queries.Named) else None
        if name not in ("eigenvalues", "singular_values"):
            return values
        true = self.parameters.structure
        low, fitted_low = (
            each.signs.count(-1) * (name == "eigenvalues")
            for each in (true, true.checked(true.shape, self.fit_rank))
        )
        filler = jnp.full(true.rank, absent, values.dtype)
        high = jnp.append(values[: len(values) - fitted_low], filler)[: true.rank - low]
        return jnp.append(
            high, jnp.append(filler, values[len(values) - fitted_low :])[true.rank + fitted_low - low :]
        )

    def _fit(self, key: Key) -> Fit:
        """To the data set that the key draws."""
        population, parameters = self.population, self.parameters
        predictor, y = population.draw(key, self.count, self.counts)
        ridge = self.static_ridge if self.ridge is None else self.ridge
        problem, metadata = inputs.read_problem(
            predictor.X,
            y,
            self.fit_rank,
            prior=self.prior is not None,
            loss=population.loss,
            structure=parameters.structure.name,
            trace=parameters.structure.trace,
            intercept=parameters.intercept,
            effects=parameters.effects_argument,
            covariates=population.covariates,
            weights=None if self.count is None else jnp.arange(population.n) < self.count,
            ridge=ridge,
        )
        observations = replace(problem.observations, least=min(self.counts, default=None))
        problem = replace(problem.with_observations(observations), unique=self.unique)
        settings = Settings(ridge, self.prior, self.solver, tol=self.tol, key=jax.random.fold_in(key, 3))
        return fitted(self.rotation(problem) if self.rotation else problem, metadata, settings)

    def replicate(self, number: Array) -> dict[str, Array]:
        """What is kept of one replicate. The fit sees only its own data, never the truth.

        Only a profile's limits are kept, as a curve gives the others at every level.
        """
        key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl=self.generator), number)
        population, parameters = self.population, self.parameters
        structure = parameters.structure
        theta = parameters.theta(population.x)
        result = self._fit(key)
        asks_covariates = parameters.covariates and isinstance(self.targets, Measurements | Contrast)
        request = Request(
            self.level,
            self.method,
            self.cluster or self.covariance,
            key=jax.random.split(key, 3)[2],
            terms=KnownParts(0 if asks_covariates else None),
        )
        interval, _, curve = result._each(answer, self.targets, request)
        if self.method == "profile":
            limits = {"lower": (interval.lower, -jnp.inf), "upper": (interval.upper, jnp.inf)}
        else:
            centres = jnp.where(curve.bend == 0, interval.estimate.ravel(), curve.centre)
            limits = {"centres": (centres, 0), "bends": (curve.bend, 0)}
        n = jnp.asarray(population.n if self.count is None else self.count, theta.dtype)
        return {
            name: self._comparable(values.ravel(), absent) for name, (values, absent) in limits.items()
        } | {
            "errors": jnp.sqrt(n)
            * jnp.tensordot(self.basis, structure.align(self._leading(result), theta) - theta, 2),
            "estimates": self._comparable(interval.estimate.ravel(), 0),
            "stderrs": self._comparable(interval.stderr.ravel(), jnp.inf),
            "freedom": interval.df,
            "doubtful": interval.doubtful
            | (self.tol is not None and not self.prior and within_tolerance(result._solution, self.tol)),
            "status": jnp.asarray(result.status.code),
            "steps": result.steps,
        }

    def numbers_held(self) -> int:
        """About how many numbers a replicate holds while it runs."""
        drawn = (
            self.rotation.X
            if self.rotation
            else jax.eval_shape(self.population.design.draw, jax.random.key(0))
        )
        structure = type(self.parameters.structure).checked(self.parameters.structure.shape, self.fit_rank)
        wide = dataclasses.replace(self.parameters, structure=structure)
        if self.prior is not None and self.method != "debiased":
            return sample.numbers_held(wide, self.population.n)
        return numbers_held(drawn, wide.size, isinstance(self.population.design, Fixed)) + (
            2 * self.population.n if self.rotation else 0
        )
