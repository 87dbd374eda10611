"""The `objective` function."""

from typing import cast

import equinox as eqx
import jax.numpy as jnp

from jlrs._api import inputs
from jlrs._data.alignment import factor_sides
from jlrs._data.labels import Labels
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import Untraced
from jlrs._jax.types import Factor, Numbers, Positions, Rank, Scalar
from jlrs._measurements import Measurements
from jlrs._measurements.base import Indices, chosen
from jlrs._model.parameters import Parameters
from jlrs._model.problem import Problem
from jlrs.losses import LossLike
from jlrs.manifold._names import structure_named


@compiled("parameters")
def _value(problem: Problem, parameters: Parameters, theta: Factor, batch: Positions | None) -> Scalar:
    n, valid = len(problem.X), problem.valid()
    problem = problem.with_structure(parameters.structure)
    predictor, likelihood = problem.predictor, problem.likelihood
    if batch is not None:
        valid &= jnp.all((batch >= -n) & (batch < n))
        predictor, likelihood = predictor.at(batch), likelihood.at(batch)
    losses = n / len(predictor.X) * jnp.sum(likelihood.losses(predictor(theta.ravel())))
    # A factor, so that the gradient is NaN too.
    return (losses + problem.penalty.value(parameters, theta.ravel())) * jnp.where(valid, 1, jnp.nan)


class FactorObjective(eqx.Module):
    """What `objective` returns: a pytree, and a function of the factor."""

    _problem: Problem
    _labels: Untraced[Labels]
    _fixed_rank: bool = eqx.field(static=True)

    # `jax.jit` keeps its programs by the function's hash, and arrays have none.
    __hash__ = object.__hash__
    __eq__ = object.__eq__  # type: ignore[assignment]

    def __len__(self) -> int:
        """The number of measurements."""
        return len(self._problem.X)

    def __call__(self, theta: Numbers | tuple[Numbers, Numbers], batch: Indices | None = None) -> Scalar:
        """The value at a factor, which for a rectangular matrix is a pair (A, B), or A stacked on B.

        With `batch`, some positions of measurements, it is their losses times `n / len(batch)`, and the whole
        penalty: unbiased if every measurement is as likely to be drawn as any other.
        """
        structure = self._problem.parameters.structure
        sides = factor_sides("theta", theta, self._labels.value, structure.symmetric, structure.parts == 1)
        heights = (
            structure.shape if len(sides) == 2 and not structure.symmetric else (structure.natural_height,)
        )
        k = structure.rank if self._fixed_rank or not sides[0].ndim else sides[0].shape[-1]
        if (shapes := [side.shape for side in sides]) != [(height, k) for height in heights]:
            wanted = " and ".join(f"({height}, {k if self._fixed_rank else 'k'})" for height in heights)
            raise ValueError(f"theta must have shape {wanted}, not {' and '.join(map(str, shapes))}.")
        parameters = Parameters(structure if self._fixed_rank else structure.with_rank(k))
        positions = None if batch is None else chosen("batch", batch, len(self))
        stacked = structure.stacked(jnp.concatenate(sides))
        stacked = stacked.astype(jnp.result_type(stacked, self._problem.dtype))
        return _value(self._problem, parameters, stacked, positions)

    def __repr__(self) -> str:
        X, loss = self._problem.X, self._problem.likelihood.loss
        return f"objective({len(X)} measurements of a {X.shape[0]} x {X.shape[1]} matrix, {loss.name} loss)"


def objective(
    X: Measurements,
    y: Numbers,
    *,
    loss: LossLike = "gaussian",
    structure: str = "psd",
    trace: float | None = None,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    ridge: inputs.RidgeLike = 0.0,
    rank: Rank | None = None,
) -> FactorObjective:
    """What `fit` minimises, as a function f of the factor: `sum(weights * loss(z, y)) + ridge / 2 * |theta|^2`.

    f is a pure function and a pytree, with exact derivatives of every order in the factor and in its own arrays.
    `f(theta, batch=indices)` is an unbiased estimate from some of the measurements. The rank is that of the factor
    that f is given; only "indefinite" needs `rank=(p, q)`. The other arguments are as in `fit`, but nothing is
    estimated: for the threshold or the dispersion that a fit chose, pass `loss=fit.loss`. With a `trace`, f first
    scales the factor to it.
    """
    if isinstance(ridge, str):
        raise ValueError(f"ridge must be a number here, not {ridge!r}: pass the ridge of a fit.")
    if rank is None and structure == "indefinite":
        structure_named(structure, inputs.measurements(X).shape, cast(Rank, rank))  # which says what it needs
    problem, metadata = inputs.read_problem(
        X,
        y,
        int(trace is not None) if rank is None else rank,
        loss=loss,
        structure=structure,
        offset=offset,
        weights=weights,
        ridge=ridge,
        trace=trace,
    )
    return FactorObjective(problem, Untraced(metadata.labels), rank is not None)
