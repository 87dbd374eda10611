"""Where a study's data come from: the truth, the design and the distribution of outcomes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs import losses
from jlrs._api import factor_errors
from jlrs._data import covariates as coding
from jlrs._data.alignment import by_label, factor_sides
from jlrs._data.checks import finite, non_negative, require
from jlrs._data.frames import axes
from jlrs._data.labels import Labels
from jlrs._data.layout import Layout
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import as_array, as_pytree, cast_floats, concrete, on_device, precise
from jlrs._jax.types import Count, Directions, Flat, Key, Numbers, PerMeasurement, Rank, Scalar
from jlrs._linalg.arithmetic import eps
from jlrs._measurements import Measurements
from jlrs._measurements.realified import is_paired
from jlrs._model import assembly
from jlrs._model.assembly import parameters_for
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._studies import designs, hermitian_designs
from jlrs.losses import Loss, LossLike
from jlrs.manifold._names import structure_named
from jlrs.manifold._structures import Structure

Effects: TypeAlias = Numbers | tuple[Numbers | None, Numbers | None]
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

    def draw(
        self, key: Key, count: Count | None = None, counts: Sequence[int] = ()
    ) -> tuple[Predictor, PerMeasurement]:
        """The measurements and outcomes of one data set.

        With a `count`, which is among the rising `counts`, it begins with the data set of so many measurements.
        """
        for_design, for_outcomes = jax.random.split(key)
        structure = self.parameters.structure
        X = self.design.draw(for_design, count)
        predictor = self.predictor(assembly.for_structure(structure, X).kernel(structure.symmetric))
        z = predictor(self.x)
        if count is None:
            return predictor, self.outcomes(for_outcomes, z)

        def first(n: int) -> PerMeasurement:  # a draw by rejection depends on all the others
            y = self.outcomes(for_outcomes, z[: n * len(z) // self.n])
            return jnp.pad(y, (0, len(z) - len(y)), "edge")

        branches = [functools.partial(first, n) for n in counts]
        return predictor, jax.lax.switch(jnp.sum(np.array(counts) < count), branches)

    @property
    def dispersion(self) -> Scalar:
        """What the loss is divided by to be a negative log-likelihood."""
        return self.noise**2 if self.loss._has_noise else jnp.ones_like(self.noise)


def _true_factor(
    theta: Numbers | tuple[Numbers, Numbers],
    structure: str | None,
    rank: Rank | None,
    trace: float | None,
    labels: Labels | None,
) -> tuple[Structure, Array]:
    """The structure and the stacked factor."""
    sides = [finite("theta", side, real=False) for side in factor_sides("theta", theta, labels, True, False)]
    pair = len(sides) == 2
    for side in sides:
        if (
            side.ndim != 2
            or (concrete(side) and np.linalg.matrix_rank(side) != sides[0].shape[-1])
            or side.shape[1] != sides[0].shape[1]
        ):
            raise ValueError(
                "theta is the truth's factor, and not the matrix itself: a (d, k) array with independent columns, "
                f"or a pair (A, B) such as fit.factors. This one has the shape {side.shape}."
            )
    is_complex = any(map(jnp.iscomplexobj, sides))
    name = structure or ("rectangular" if pair else "hermitian" if is_complex or trace is not None else "psd")
    kind = structure_named(
        name, (len(sides[0]), len(sides[-1])), sides[0].shape[1] if rank is None else rank, trace
    )
    if kind.symmetric == pair or kind.rank != sides[0].shape[1]:
        raise ValueError(
            f"theta must be {'one matrix' if kind.symmetric else 'a pair'} with {kind.rank} columns."
        )
    if is_complex and kind.parts == 1:
        raise ValueError(f'theta is complex, and structure="{kind.name}" is real: use structure="hermitian".')
    factor = kind.stacked(jnp.concatenate(sides) if pair else on_device(sides[0]))
    if kind.trace is not None:
        own = jnp.sum(factor**2)
        require(
            "The trace of theta's matrix",
            own,
            abs(own / kind.trace - 1) <= max(1e-4, 100 * eps(own)),
            f"scale theta to the trace of {kind.trace:g}",
        )
    return kind, kind.constrain(factor)


def _vector(name: str, values: Numbers | None, size: int, dtype: DTypeLike) -> Array:
    vector = as_array(np.zeros(size), dtype) if values is None else finite(name, values, dtype)
    vector = vector if vector.ndim else vector[None]
    if vector.shape != (size,):
        raise ValueError(f"{name} has shape {vector.shape}, but it needs {size} values.")
    return vector


@precise
def _true_parameters(
    structure: Structure,
    theta: Array,
    X: Measurements,
    intercept: float | None,
    effects: Effects | None,
    covariates: Array | None,
    coef: Numbers | None,
    labels: Sequence[Sequence[Hashable] | None],
) -> tuple[Parameters, Array]:
    """The parameters, and the flat truth in the form that a fit would give it.

    The labels are those of the rows, the columns and the coefficients.
    """
    dtype, names = theta.dtype, None
    if effects is not None:
        sides = list(cast(Sequence[Numbers | None], [effects] if structure.symmetric else effects))
        if len(sides) != 2 - structure.symmetric:
            raise ValueError(
                "effects must be a pair (rows, columns) for a rectangular matrix; one may be None."
            )
        names = "columns" if sides[0] is None else "rows" if sides[-1] is None else "both"
        vectors = [
            _vector("effects", by_label("effects", side, own), size, dtype)
            for side, size, own in zip(sides, structure.shape, labels, strict=False)
        ]
        theta = jnp.column_stack([theta, jnp.concatenate(vectors)])
    parameters = parameters_for(structure, X, intercept is not None, names, covariates)
    linear = [
        _vector("intercept", intercept, int(parameters.intercept), dtype),
        _vector("coef", by_label("coef", coef, labels[2]), parameters.covariates, dtype),
    ]
    return parameters, _as_fitted(theta, linear, parameters=parameters)


@compiled_quickly("parameters")
def _as_fitted(embedding: Array, linear: list[Array], parameters: Parameters) -> Flat:
    structure, x = parameters.structure, parameters.join(embedding, jnp.concatenate(linear))
    x = parameters.centred(x, jnp.ones(len(embedding), bool))
    return (
        x if structure.orthogonal else parameters.with_theta(x, structure.canonical(parameters.theta(x))[0])
    )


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
    kind, theta = _true_factor(theta, structure, rank, trace, None if own is None else own.labels)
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
    parameters, x = _true_parameters(kind, theta, X, intercept, effects, covariates, coef, (*labels, names))
    noise = non_negative("noise", loss._dispersion**0.5 if noise is None else noise, x.dtype)
    found = Population(x, resolved, loss, noise, sampler and as_pytree(sampler), covariates, parameters, n)
    found = cast_floats(found, x.dtype)
    if loss._needs_positive_z and sampler is None and concrete(found):
        predictor, y = found.draw(jax.random.key(0))
        require("The mean count of measurement", predictor(x), y == y, "use a design that keeps z positive")
    return found
