"""Expectations over a normal z, by Gauss-Hermite quadrature."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs._jax.tracing import zeros_of

T = TypeVar("T")

PREDICTING_NODES = 32  # they give a logit's mean to 1e-3 up to a standard deviation of 5


def expectation(function: Callable[[Array, Array], T], mean: Array, deviation: Array, nodes: int) -> T:
    """The mean of `function(z, e)`, where `z = mean + deviation * e` and e is standard normal."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    rule = np.array([points, weights / weights.sum()], mean.dtype).T

    def add(total: T, node: Array) -> tuple[T, None]:
        values = function(mean + deviation * node[0], node[0])
        return jax.tree.map(lambda sofar, value: sofar + node[1] * value, total, values), None

    shapes = jax.eval_shape(function, mean, rule[0, 0])
    return lax.scan(add, zeros_of(shapes), jnp.asarray(rule))[0]
