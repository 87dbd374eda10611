"""Starts other than zeros: where those break a constraint or make the loss infinite, and `GradientStart`."""

from jlrs._engines.minimiser.growth import grow
from jlrs._jax.host import xp
from jlrs._jax.loops import when
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import replace
from jlrs._jax.types import ComponentMask, Flat, Scalar
from jlrs._linalg.arithmetic import probe, ratio, root
from jlrs._linalg.krylov import ritz_pairs
from jlrs._model.penalty import Ridge
from jlrs._model.problem import Problem
from jlrs.solvers._gradient_start import GradientStart


def seeded(problem: Problem, x: Flat, components: ComponentMask, tol: Scalar) -> Flat:
    """x, with some of the components filled if all were empty and must not be."""
    parameters, loss = problem.parameters, problem.likelihood.loss
    if parameters.rank == 0 or (loss._for_a_start is loss and not parameters.structure.constrained):
        return x
    relaxed = problem.with_structure(parameters.structure.relaxed()).with_loss(loss._for_a_start)
    relaxed = replace(relaxed, penalty=Ridge(xp.zeros_like(tol)))

    def fill(x: Flat) -> Flat:
        point, filled = grow(relaxed, relaxed.evaluate(x), components, tol, xp.array(False))
        theta = parameters.theta(point.x)
        if parameters.structure.constrained:  # it needs a component even if the data ask for none
            first = xp.arange(parameters.rank) == xp.argmax(components)
            theta = xp.where(xp.any(filled), theta, first * probe(theta.shape, x.dtype))
        return parameters.with_theta(x, parameters.structure.constrain(theta))

    return when(xp.all(parameters.theta(x) == 0) & xp.any(components), fill, x)


@compiled()
def gradient_start(problem: Problem, start: GradientStart) -> Flat:
    """The flat parameters of that start."""
    parameters, x = problem.parameters, xp.zeros(problem.parameters.size, problem.dtype)
    if not parameters.structure.orthogonal:
        raise ValueError('The gradient start is defined only for structure="psd": leave init out.')
    if parameters.rank == 0:
        return x
    z, k = problem.predictor(x), parameters.rank
    gradient = problem.X.adjoint(problem.likelihood.slopes(z))
    block = probe((parameters.structure.height, k + 1), x.dtype)
    values, vectors = ritz_pairs(lambda V: -xp.add(*gradient(V, V)) / 2, block, 30)
    values = xp.maximum(values[:k], 1e-3 * xp.max(xp.abs(values)))
    U, smoothness = vectors[:, :k] * root(values), start.smoothness
    if smoothness is None:
        smoothness = ratio(
            problem.likelihood.safe_curvatures(z) @ problem.X.apply(U, U) ** 2, values @ values
        )
    return parameters.with_theta(x, (U * ratio(1.0, root(smoothness))).astype(x.dtype))
