"""The arguments that have a value for each measurement, as checked arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jlrs._data import covariates as coding
from jlrs._data.checks import finite, float_dtype, numbers, require
from jlrs._data.covariates import CovariatesLike, Term
from jlrs._data.layout import Layout
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray, Numbers


class Data(NamedTuple):
    """All are finite and in the measurements' order. Only y and the offset may be complex."""

    y: Array
    weights: Array | None = None
    offset: Array | None = None  # it may be one number
    covariates: AnyArray | None = None  # in the caller's own precision, until they have been centred
    terms: tuple[Term, ...] = ()


class KnownParts(NamedTuple):
    """The known parts of z for new measurements, as the caller gave them."""

    covariates: CovariatesLike | None = None
    offset: Numbers | None = None

    def containers(self) -> list[object]:
        return [*coding.containers(self.covariates), self.offset]

    def aligned(self, terms: Sequence[Term], layout: Layout) -> "KnownParts":
        """With the covariates coded as a fit's were. Gaps are still there."""
        matrix = None if self.covariates is None else coding.apply(terms, self.covariates, layout)
        return KnownParts(matrix, layout.aligned("offset", self.offset))


def each(
    name: str, values: Numbers, n: int, dtype: DTypeLike, *, scalar: bool = True, real: bool = True
) -> Array:
    """One finite number for each of n measurements. If `scalar`, one number may stand for all."""
    array = finite(name, values, dtype, real=real)
    array = array[:, 0] if array.shape == (n, 1) else array  # as a frame of one column is
    if array.shape != (n,) and not (scalar and array.ndim == 0):
        mend = "for a batch of problems use jax.vmap" if array.ndim > 1 else "give one value for each"
        raise ValueError(f"{name} has shape {array.shape}, but there are {n} measurements: {mend}.")
    return array


def _precisions(weights: Numbers, n: int, dtype: DTypeLike) -> Array:
    precisions = each("weights", weights, n, dtype)
    given = host_if_whole(precisions)
    require("weights", given, given >= 0, "weights cannot be negative")
    if concrete(given) and not np.any(given):
        raise ValueError("weights are all zero, so there is nothing to fit.")
    return precisions if precisions.ndim else precisions * np.ones(n, dtype)


def read_data(
    layout: Layout,
    X: object,
    y: Numbers,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    covariates: CovariatesLike | None = None,
) -> Data:
    """Align, code and check them. They get the widest float type among X's arrays and y."""
    n, y = layout.count, numbers("y", layout.aligned("y", y), real=False)
    dtype, (terms, matrix) = float_dtype(X, y), coding.learn(covariates, layout)
    coding.require_complete(terms, matrix)
    return Data(
        each("y", y, n, dtype, scalar=False, real=False),
        None if weights is None else _precisions(layout.aligned("weights", weights), n, dtype),
        None if offset is None else each("offset", layout.aligned("offset", offset), n, dtype, real=False),
        matrix,
        terms,
    )
