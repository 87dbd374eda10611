"""Wald's test for a fit."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._api import queries
from jlrs._api.confidence import shape_of
from jlrs._api.errors.choice import errors_for, warn_of
from jlrs._api.new_measurements import layout_for
from jlrs._api.queries import TargetLike
from jlrs._data.alignment import by_label
from jlrs._data.arguments import KnownParts
from jlrs._data.checks import finite, require, warn
from jlrs._data.metadata import Metadata
from jlrs._display.reports import Names
from jlrs._inference import parts
from jlrs._inference.contrast import Contrast
from jlrs._inference.results import TestResult
from jlrs._inference.robust import Cluster
from jlrs._jax.memory import require_memory
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Numbers
from jlrs._linalg.arithmetic import eps
from jlrs._linalg.complex import in_parts
from jlrs._measurements import Entries
from jlrs._model.solution import Solution


def _check_attainable(target: TargetLike, value: Array) -> None:
    """Refuse values that dependent contrasts can never have together: the test would not see that."""
    if isinstance(target, Contrast) and concrete(target.weights, value):
        weights = np.atleast_2d(np.asarray(target.weights, float))
        wanted, rounding = np.broadcast_to(np.asarray(value, float), len(weights)), eps(target.weights) ** 0.5
        lengths = np.linalg.norm(weights, axis=1)
        weights = (weights.T / np.where(lengths, lengths, 1)).T
        wanted = wanted / np.where(lengths, lengths, 1)
        if (
            np.abs(weights @ np.linalg.lstsq(weights, wanted)[0] - wanted).max()
            > rounding * np.abs(wanted).max()
        ):
            raise ValueError("The contrasts depend on each other, and no z gives them these values together.")


def wald_test(
    solution: Solution,
    metadata: Metadata,
    target: TargetLike,
    value: Numbers,
    method: str,
    covariance: str | Cluster,
    terms: KnownParts,
) -> TestResult:
    """`Fit.wald_test`."""
    errors = errors_for(solution, metadata, method, covariance)
    function, index = queries.target(errors.analysed, metadata, target, terms)
    if isinstance(target, Entries):
        value = layout_for(solution, metadata, target).aligned("value", value)
    elif isinstance(index, Names):
        value = by_label("value", value, index.names)
    x = solution.estimate.x
    shape, value = shape_of(function, x), finite("value", value, x.dtype, real=not parts.is_complex(function))
    given = parts.joined_shape(function, shape)
    if value.ndim and value.shape != given:
        raise ValueError(f"value has shape {value.shape}, but the target has shape {given}.")
    _check_attainable(target, value.real)
    count, fixed = math.prod(shape), parts.fixed_values(solution.parameters, function, x)
    if parts.is_complex(function):
        _check_attainable(target, value.imag)
        value = in_parts(jnp.broadcast_to(value, given))
    if fixed:
        agrees = jnp.abs(value.ravel() - fixed.values) <= eps(x) ** 0.5 * (
            jnp.abs(fixed.values) + jnp.max(jnp.abs(value))
        )
        rule = "no matrix of this structure gives the target that value there"
        require("value", value.ravel(), agrees | ~fixed.where, rule)
    require_memory("The contrasts' covariance", 4 * count**2 * x.dtype.itemsize, "test fewer contrasts")
    if isinstance(covariance := errors.covariance, Cluster) and count >= covariance.slots:
        raise ValueError(
            f"{count} contrasts cannot be tested with {covariance.slots} groups: test fewer than that."
        )
    result, doubts = errors.test(function, value, count, fixed and fixed.where)
    warn_of(doubts, solution)
    if concrete(result) and jnp.isnan(result.pvalue):
        warn("The data do not determine every contrast, so the test has no p-value.")
    return result
