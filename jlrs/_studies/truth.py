"""The true parameters of a study, from the arguments of `simulate`."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs._data.alignment import by_label, factor_sides
from jlrs._data.checks import finite, require
from jlrs._data.labels import Labels
from jlrs._jax.tracing import concrete, precise
from jlrs._jax.types import Numbers, Rank
from jlrs._linalg.arithmetic import eps
from jlrs._measurements import Measurements
from jlrs._model.assembly import parameters_for
from jlrs._model.parameters import Parameters
from jlrs.manifold._names import structure_named
from jlrs.manifold._structures import Structure

Effects: TypeAlias = Numbers | tuple[Numbers | None, Numbers | None]


def true_factor(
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
                f"theta must be a (d, k) matrix with independent columns, or two; not {side.shape}."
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
    factor = kind.stacked(jnp.concatenate(sides))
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
    vector = jnp.zeros(size, dtype) if values is None else jnp.atleast_1d(finite(name, values, dtype))
    if vector.shape != (size,):
        raise ValueError(f"{name} has shape {vector.shape}, but it needs {size} values.")
    return vector


@precise
def true_parameters(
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
    x = parameters.centred(parameters.join(theta, jnp.concatenate(linear)), jnp.ones(len(theta), bool))
    return parameters, x if structure.orthogonal else parameters.with_theta(
        x, structure.canonical(parameters.theta(x))[0]
    )
