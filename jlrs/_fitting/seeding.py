"""A first column for a model that cannot start from zeros: they break its constraint, or its loss is infinite."""

import jax.numpy as jnp

from jlrs._fitting.growth import grow
from jlrs._linalg import probe
from jlrs._model.penalty import Ridge
from jlrs._model.problem import Problem
from jlrs._tracing import replace, when
from jlrs._types import ColumnMask, Flat, Scalar


def seeded(problem: Problem, x: Flat, columns: ColumnMask, tol: Scalar) -> Flat:
    """x, with some of the columns filled if all were empty and must not be."""
    parameters, loss = problem.parameters, problem.likelihood.loss
    if parameters.rank == 0 or (loss._for_a_start is loss and not parameters.structure.constrained):
        return x
    relaxed = problem.with_structure(parameters.structure.relaxed()).with_loss(loss._for_a_start)
    relaxed = replace(relaxed, penalty=Ridge(jnp.zeros_like(tol)))

    def fill(x: Flat) -> Flat:
        point, filled = grow(relaxed, relaxed.evaluate(x), columns, tol, jnp.array(False))
        theta = parameters.theta(point.x)
        if parameters.structure.constrained:  # it needs a column even if the data ask for none
            first = jnp.arange(parameters.rank) == jnp.argmax(columns)
            theta = jnp.where(jnp.any(filled), theta, first * probe(theta.shape, x.dtype))
        return parameters.with_theta(x, parameters.structure.constrain(theta))

    return when(jnp.all(parameters.theta(x) == 0) & jnp.any(columns), fill, x)
