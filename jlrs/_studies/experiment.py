"""One replicate: draw, fit, align, and compute intervals."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._batching import numbers_held
from jlrs._estimator import queries
from jlrs._estimator.fitting import fit
from jlrs._estimator.queries import TargetLike
from jlrs._estimator.result import Fit
from jlrs._fitting.variational.limits import numbers_held_with_priors
from jlrs._inference.robust import Cluster
from jlrs._measurements import Measurements
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._studies.designs import Design, Fixed
from jlrs._tracing import cast_floats
from jlrs._types import Factor, Flat, PerTarget, Rank
from jlrs.losses import Loss
from jlrs.solvers import Solver


class Experiment(eqx.Module):
    """Everything that a replicate depends on, apart from its number."""

    x: Flat  # the true parameters
    basis: Array  # of the horizontal space at the truth
    design: Design
    loss: Loss
    noise: Array
    sampler: Callable[[Array, Array], Array] | None
    targets: TargetLike
    key: Array  # as raw data, which can be sent to several hosts
    solver: Solver | None
    tol: Array | None
    covariates: Array | None
    cluster: Cluster | None
    parameters: Parameters = eqx.field(static=True)
    n: int = eqx.field(static=True)
    generator: str = eqx.field(static=True)
    method: str = eqx.field(static=True)
    covariance: str = eqx.field(static=True)
    ridge: float | str = eqx.field(static=True)
    prior: str | None = eqx.field(static=True)
    fit_rank: Rank = eqx.field(static=True)

    def predictor(self, X: Measurements) -> Predictor:
        return Predictor(cast_floats(X, self.x.dtype), self.parameters, self.covariates)

    def true_targets(self) -> Array:
        anchors = jnp.ones(self.parameters.structure.height, bool)
        return queries.function_for(self.parameters, anchors, self.targets, self.x.dtype)(self.x).ravel()

    def outcomes(self, key: Array, z: Array) -> Array:
        y = self.loss.sample(key, z, self.noise) if self.sampler is None else self.sampler(key, z)
        return jnp.asarray(y, z.dtype)

    def draw(self, key: Array) -> tuple[Predictor, Array]:
        """The measurements and outcomes of one replicate."""
        for_design, for_outcomes = jax.random.split(key)
        predictor = self.predictor(self.design.draw(for_design).kernel(self.parameters.structure.symmetric))
        return predictor, self.outcomes(for_outcomes, predictor(self.x))

    def _leading(self, result: Fit) -> Factor:
        """The fitted factor in the truth's shape: the strongest columns of each sign, then any zeros."""
        true, fitted = self.parameters.structure, result._parameters.structure
        if true.signs == fitted.signs:
            return result.factor
        same_turn = np.equal.outer(fitted.precedes.sum(1), true.precedes.sum(1))
        return result.factor @ (np.equal.outer(fitted.signs, true.signs) & same_turn).astype(self.x.dtype)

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

    def replicate(self, number: Array) -> dict[str, Array]:
        """What is kept of one replicate. The fit sees only its own data, never the truth."""
        key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl=self.generator), number)
        predictor, y = self.draw(key)
        structure, theta = self.parameters.structure, self.parameters.theta(self.x)
        parameters = self.parameters
        result = fit(
            predictor.X,
            y,
            self.fit_rank,
            loss=self.loss,
            structure=structure.name,
            intercept=parameters.intercept,
            effects=parameters.effects_argument,
            covariates=self.covariates,
            ridge=self.ridge,
            prior=self.prior,
            solver=self.solver,
            tol=self.tol,
        )
        interval = result.interval(
            self.targets,
            method=self.method,
            covariance=self.cluster or self.covariance,
            key=jax.random.split(key, 3)[2],
        )
        return {
            "errors": self.n**0.5
            * jnp.tensordot(self.basis, structure.align(self._leading(result), theta) - theta, 2),
            "estimates": self._comparable(interval.estimate.ravel(), 0),
            "stderrs": self._comparable(interval.stderr.ravel(), jnp.inf),
            "freedom": interval.df,
            "doubtful": interval.doubtful,
            "status": result.status.code,
            "steps": result.steps,
        }

    def numbers_held(self) -> int:
        """About how many numbers a replicate holds while it runs."""
        drawn = jax.eval_shape(self.design.draw, jax.random.key(0))
        structure = type(self.parameters.structure).checked(self.parameters.structure.shape, self.fit_rank)
        fitted = dataclasses.replace(self.parameters, structure=structure)
        if self.prior is not None and self.method != "debiased":
            return numbers_held_with_priors(fitted, self.n)
        return numbers_held(drawn, fitted.size, isinstance(self.design, Fixed))
