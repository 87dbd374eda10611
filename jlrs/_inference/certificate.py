"""Proofs that an estimate is near a local minimiser, and that it is a global one."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jlrs import _status, _tables
from jlrs._linalg import eps, extreme_eigenvalues, norm, off_span, ratio
from jlrs._model.objective import Point
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs._tracing import compiled, concrete

_EXACT_SIZE = 3000  # above this, eigenvalues are Lanczos estimates and prove nothing


class Certificate(eqx.Module):
    """What is proved about a fit. False means "not certified", which is not the same as disproved.

    Attributes:
        smallest_eigenvalue: of the objective's Hessian on the horizontal space.
        gradient_norm: of the objective.
        distance: an exact local minimiser lies within this distance; infinite if that is not certified.
        locally_optimal: whether `distance` is finite.
        globally_optimal: whether the estimate minimises the objective over all ranks, to rounding.
        dual_eigenvalue: the least curvature along a new column; global optimality needs it to be 0.
    """

    smallest_eigenvalue: Array
    gradient_norm: Array
    distance: Array
    locally_optimal: Array
    globally_optimal: Array
    dual_eigenvalue: Array

    def __repr__(self) -> str:
        if not concrete(self) or self.distance.ndim:
            return eqx.tree_pformat(self)
        local = f"certified, within {float(self.distance):.2g}" if self.locally_optimal else "not certified"
        facts = {
            "smallest horizontal eigenvalue": f"{float(self.smallest_eigenvalue):.4g}",
            "gradient norm": f"{float(self.gradient_norm):.2g}",
            "local minimiser": local,
            "least curvature of a new column": f"{float(self.dual_eigenvalue):.4g}",
            "global minimiser": "certified" if self.globally_optimal else "not certified",
        }
        return _tables.Report.of("Certificate", facts)


def _distance(problem: Problem, point: Point, gradient: Array, least: Array) -> Array:
    """Kantorovich's radius on the flat slice through the estimate that is orthogonal to the gauge.

    On that slice the third derivative is at most the sum of `c3 a^3 + 3 c2 a b`, where a and b bound the
    first and second derivatives of z, and c2 and c3 the loss's. No curvature term enters.
    """
    norms, concordance, layout = problem.X.norms(), problem.loss.concordance, problem.layout
    if norms is None or concordance is None:
        return jnp.full_like(least, jnp.inf)
    L, R = layout.factors(point.x)
    b = 2 * norms.astype(least.dtype)
    a = b * jnp.maximum(norm(L), norm(R)) + jnp.linalg.norm(problem.predictor.columns(least.dtype), axis=0)
    slope, curvature = problem.slope(point.z), problem.slope(point.z, 2)
    gradient += eps(a) * norm(a * (jnp.abs(slope) + curvature * jnp.abs(point.z)))  # its own rounding error
    radius = 2 * gradient / least
    a += b * radius
    c2 = curvature * jnp.exp(concordance * a * radius)
    K = jnp.sum(c2 * (concordance * a**3 + 3 * a * b))
    full_rank = radius**2 < jnp.min(jnp.sum(layout.theta(point.x) ** 2, axis=0))
    return jnp.where((least > 0) & (2 * K * gradient <= least**2) & full_rank, radius, jnp.inf)


@compiled()
def certify(solution: Solution) -> Certificate:
    """Both certificates. With noise and no ridge the global one usually fails at the true rank."""
    problem, x, status = solution.problem, solution.estimate.x, solution.estimate.status
    structure, point = problem.layout.structure, problem.evaluate(x)
    curvature, horizontal = problem.curvature(point), off_span(problem.gauge(x))
    multiply = curvature.operator(1.0)
    middle = jnp.max(curvature.metric().diagonal())

    def hessian(v: Array) -> Array:  # with the gauge and the table's unused slots moved off the bottom
        u = horizontal(v * problem.layout.in_use)
        return horizontal(multiply(u)) + middle * (v - u)

    least, greatest = extreme_eigenvalues(hessian, len(x), x.dtype, _EXACT_SIZE)
    gradient = norm(problem.gradient(point))
    distance = _distance(problem, point, gradient, least - 10 * eps(x) * len(x) ** 0.5 * greatest)
    distance = jnp.where(len(x) <= _EXACT_SIZE, distance, jnp.inf)

    # The objective is convex in M, so a critical point that no new column improves is a global minimiser.
    residual = problem.X.adjoint(problem.slope(point.z))
    ends = extreme_eigenvalues(
        lambda v: structure.join(*residual(*structure.split(v[:, None])))[:, 0],
        structure.height,
        x.dtype,
        _EXACT_SIZE,
    )
    dual = problem.ridge + jnp.min(jnp.array([ends[sign < 0] * sign for sign in set(structure.signs)]))
    critical = (status == _status.CONVERGED) | (status == _status.COLLAPSED)
    rounding = (
        10 * eps(x) ** (2 / 3) * ratio(problem.sizes(point)[0] ** 2, norm(problem.layout.theta(x)) ** 2)
    )
    provable = problem.loss.concordance is not None and structure.height <= _EXACT_SIZE
    is_global = critical & (dual >= -rounding) & provable
    return Certificate(least, gradient, distance, jnp.isfinite(distance), is_global, dual)
