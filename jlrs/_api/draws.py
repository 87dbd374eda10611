"""Joint draws of a target."""

import dataclasses

from jaxtyping import Array

from jlrs._api import confidence
from jlrs._api.errors.choice import errors_for
from jlrs._api.errors.interface import Request
from jlrs._api.queries import TargetLike
from jlrs._data.checks import random_key, whole
from jlrs._data.metadata import Metadata
from jlrs._inference import parts
from jlrs._jax.derivatives import refuse_derivatives
from jlrs._jax.memory import require_memory
from jlrs._model.solution import Solution


def draw(solution: Solution, metadata: Metadata, target: TargetLike, number: int, request: Request) -> Array:
    """`Fit.draw`."""
    number, key = whole("draws", number), random_key(request.key)
    confidence.check_scale(solution, target, request.scale)
    errors = errors_for(solution, metadata, request.method, request.covariance)
    summary, function, curve = confidence.answer(
        solution, metadata, target, request._replace(scale="link", covariance=errors.covariance)
    )
    solution, function = refuse_derivatives(
        (solution, function), "draws", "use the estimate and stderr of interval"
    )
    count, itemsize = summary.estimate.size, summary.estimate.dtype.itemsize
    require_memory(
        f"Drawing {count:,} values {number:,} times", (3 * count + 2) * number * itemsize, "ask for fewer"
    )
    values = dataclasses.replace(errors, solution=solution).draws(function, summary, curve, number, key)
    values = values.reshape(number, *summary.estimate.shape)
    return parts.joined(function, solution.loss.mean(values) if request.scale == "response" else values)
