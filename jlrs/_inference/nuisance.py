"""What the parameters' errors gain from those of a loss's own, where the two are correlated."""

import jax
import jax.numpy as jnp

from jlrs._inference.factorisation import Factorisation
from jlrs._jax.derivatives import constant
from jlrs._jax.types import Directions
from jlrs._linalg.arithmetic import conjugate_basis, eps, ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.solution import Solution


def nuisance_directions(solution: Solution, factorisation: Factorisation) -> Directions | None:
    """Rows whose outer products add to the covariance that holds the loss's parameters fixed. None if none do."""
    problem, x = solution.problem, solution.estimate.x
    if (
        found := solution.loss._own_information(solution.estimate.z, problem.observations.precisions())
    ) is None:
        return None
    cross, own = found
    couplings = jax.lax.map(lambda each: problem.predictor.transpose(x, each), cross)
    responses = jax.lax.map(lambda each: factorisation.solve(each, eps(x) ** 0.5), couplings)
    left = own - (couplings @ responses.T + responses @ couplings.T) / 2
    # A change that the parameters can undo entirely, such as a shift that effects take up, is only a convention.
    values, vectors = eigh(constant(left))
    deviations = ratio(1.0, root(jnp.where(values > eps(x) ** (1 / 3) * jnp.trace(constant(own)), values, 0)))
    return deviations[:, None] * conjugate_basis(vectors.T, deviations, left) @ responses
