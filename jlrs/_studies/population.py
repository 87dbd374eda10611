"""Where a study's data come from: the truth, the design and the distribution of outcomes."""

from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs import losses
from jlrs._api import factor_errors
from jlrs._data import covariates as coding
from jlrs._data.checks import non_negative, require
from jlrs._data.frames import axes
from jlrs._data.layout import Layout
from jlrs._jax.tracing import as_pytree, cast_floats, concrete
from jlrs._jax.types import Directions, Flat, Key, Numbers, PerMeasurement, Scalar
from jlrs._measurements import Measurements
from jlrs._measurements.realified import is_paired
from jlrs._model import assembly
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._studies import designs, hermitian_designs
from jlrs._studies.truth import Effects, true_factor, true_parameters
from jlrs.losses import Loss, LossLike

Sampler: TypeAlias = Callable[[Key, PerMeasurement], PerMeasurement]


class Population(eqx.Module):
    """Everything that a data set depends on, apart from its key."""

    x: Flat  # the true parameters
    design: designs.Design
    loss: Loss
    noise: Scalar
    sampler: Sampler | None
    covariates: Array | None
    parameters: Parameters = eqx.field(static=True)
    n: int = eqx.field(static=True)

    def predictor(self, X: Measurements) -> Predictor:
        X = assembly.for_structure(self.parameters.structure, X)
        return Predictor(cast_floats(X, self.x.dtype), self.parameters, self.covariates)

    def support(self) -> tuple[Predictor, PerMeasurement] | None:
        """Every possible measurement and its probability, which both parts of a complex one have."""
        if (found := self.design.support()) is None:
            return None
        predictor = self.predictor(found[0])
        return predictor, jnp.repeat(found[1].astype(self.x.dtype), 1 + is_paired(predictor.X))

    def basis(self) -> Directions:
        """Of the horizontal space at the truth, each direction in the factor's shape."""
        return factor_errors.horizontal_basis(self.parameters, self.parameters.theta(self.x))

    def outcomes(self, key: Key, z: PerMeasurement) -> PerMeasurement:
        y = self.loss.sample(key, z, self.noise) if self.sampler is None else self.sampler(key, z)
        return jnp.asarray(y, z.dtype)

    def draw(self, key: Key) -> tuple[Predictor, PerMeasurement]:
        """The measurements and outcomes of one data set."""
        for_design, for_outcomes = jax.random.split(key)
        structure = self.parameters.structure
        X = assembly.for_structure(structure, self.design.draw(for_design))
        predictor = self.predictor(X.kernel(structure.symmetric))
        return predictor, self.outcomes(for_outcomes, predictor(self.x))

    @property
    def dispersion(self) -> Scalar:
        """What the loss is divided by to be a negative log-likelihood."""
        return self.noise**2 if self.loss._has_noise else jnp.ones_like(self.noise)


def population_of(
    theta: Numbers | tuple[Numbers, Numbers],
    design: designs.DesignLike,
    n: int | None,
    loss: LossLike,
    noise: Numbers | None,
    structure: str | None,
    rank: tuple[int, int] | None,
    intercept: float | None,
    effects: Effects | None,
    covariates: Numbers | None,
    coef: Numbers | None,
    sampler: Sampler | None,
    trace: float | None,
) -> Population:
    """From the arguments of `simulate`, checked."""
    own = design._layout() if isinstance(design, Measurements) else None
    sides = theta if isinstance(theta, tuple) else (theta, theta)
    labels = (own and own.labels) or [
        None if (rows := axes(side).index) is None else tuple(rows) for side in sides[:2]
    ]
    kind, theta = true_factor(theta, structure, rank, trace, None if own is None else own.labels)
    if kind.parts == 1 and isinstance(design, str) and design == "pauli":
        raise ValueError('design="pauli" measures a complex matrix: pass structure="hermitian".')
    resolved, n = designs.resolve(
        design, n, kind, theta.dtype, (designs if kind.parts == 1 else hermitian_designs).NAMED
    )
    layout = (own or Layout(n)).beside(None, *coding.containers(covariates))
    (terms, matrix), loss = coding.learn(covariates, layout), losses._resolve(loss)._aligned(layout)
    covariates = None if matrix is None else assembly.regressors(matrix, None, theta.dtype)
    names = coding.names_of(terms) if any(term.name != f"x{j}" for j, term in enumerate(terms)) else None
    X = jax.eval_shape(lambda key: assembly.for_structure(kind, resolved.draw(key)), jax.random.key(0))
    if is_paired(X):
        assembly.check_complex_entries(loss, intercept is not None or covariates is not None)
    parameters, x = true_parameters(kind, theta, X, intercept, effects, covariates, coef, (*labels, names))
    noise = non_negative("noise", loss._dispersion**0.5 if noise is None else noise, x.dtype)
    found = Population(x, resolved, loss, noise, sampler and as_pytree(sampler), covariates, parameters, n)
    found = cast_floats(found, x.dtype)
    if loss._needs_positive_z and sampler is None and concrete(found):
        predictor, y = found.draw(jax.random.key(0))
        require("The mean count of measurement", predictor(x), y == y, "use a design that keeps z positive")
    return found
