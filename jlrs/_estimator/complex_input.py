"""Complex measurements and outcomes, put in the real form that the core works on."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs._checks import finite
from jlrs._complex import in_parts
from jlrs._measurements import Dense, Entries, Measurements, Pauli, RankOne
from jlrs._measurements.realified import realified
from jlrs._model.observations import Observations
from jlrs._sharding import host_if_whole, sharded
from jlrs._tracing import concrete, on_device
from jlrs._types import Numbers, PerMeasurement
from jlrs.losses import Loss
from jlrs.manifold._structures import Structure


def _holds_complex(X: Measurements) -> bool:
    if isinstance(X, Pauli):
        return concrete(X) and bool(X._imaginary().any())
    if isinstance(X, RankOne):
        return jnp.iscomplexobj(X.a) or jnp.iscomplexobj(X._right)
    return isinstance(X, Dense) and jnp.iscomplexobj(X.A)


def for_structure(structure: Structure, X: Measurements) -> Measurements:
    """The measurements, in the form that takes this structure's stacked factor."""
    if structure.parts == 1:
        if _holds_complex(X):
            raise ValueError(
                f'X is complex, and structure="{structure.name}" is real: use structure="hermitian".'
            )
        return X
    if sharded(X):
        raise ValueError('structure="hermitian" cannot be fitted over several devices: put X and y on one.')
    return realified(X)


def each_part(name: str, values: Numbers, n: int, dtype: DTypeLike, *, real: bool = False) -> PerMeasurement:
    """For n complex entries, the parts of a value for each; or a `real` value for each, twice."""
    array = finite(name, values, dtype, real=real)
    if array.shape not in ((n,), ()) or (name == "y" and not array.ndim):
        raise ValueError(
            f"{name} has shape {array.shape}, but there are {n} measurements: give one value for each."
        )
    array = jnp.broadcast_to(on_device(array), (n,))
    return jnp.repeat(array, 2) if real else in_parts(array)


def check_model(loss: Loss, has_linear_terms: bool) -> None:
    """Refuse what has no meaning for the parts of a complex entry."""
    if loss._built_in and not loss._has_noise:
        raise ValueError(
            f"Entries of a Hermitian matrix are complex, and the {loss.name} loss takes {loss.outcomes}: "
            "use the Gaussian or Huber's, or measure with RankOne, Dense or Pauli."
        )
    if has_linear_terms:
        raise ValueError(
            "An intercept and coefficients are real, and complex entries can have none: pass an offset."
        )


def without_known_zeros(X: Measurements, observations: Observations) -> Observations:
    """An imaginary part of exactly 0 on the diagonal was not measured: it is that of any Hermitian matrix.

    Any other is pure noise, and tells its size.
    """
    entries = cast(Entries, X._cells())
    rows, cols, y = map(host_if_whole, (entries.rows, entries.cols, observations.y))
    known: Array = (rows == cols) & (np.arange(len(y)) % 2 == 1) & (y == 0)
    return observations if concrete(known) and not known.any() else observations.reweighted(on_device(~known))
