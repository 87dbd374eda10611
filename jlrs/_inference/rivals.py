"""Other parameters that fit the data as well as the estimate, and that no flat direction leads to.

One group of rows may be reflected about the few that tie it to the rest, or a complex matrix conjugated. A
*stress* is a set of weights under which the measurements' gradients sum to zero. Every factor with the same fitted
values lies in the null space of each stress's matrix (Connelly 2005; Singer and Cucuringu 2010). So if that space
holds only the estimate's own components, there is no rival. If it holds more, rivals are looked for there.
"""

from typing import NamedTuple, cast

import numpy as np
import scipy
from jaxtyping import Array, Float

from jlrs._inference.factorisation import DIRECT_SIZE, Factorisation, factorise
from jlrs._inference.targets import Target
from jlrs._jax.derivatives import constant
from jlrs._jax.host import xp
from jlrs._jax.loops import each, when, while_loop
from jlrs._jax.memo import memoised
from jlrs._jax.programs import portable
from jlrs._jax.sharding import sharded
from jlrs._jax.tracing import concrete, replace
from jlrs._jax.types import Count, Factor, Flag, Flat, PerTarget, Scalar
from jlrs._linalg.arithmetic import probe, ratio, resolution, root, scramble
from jlrs._linalg.blocks import off_span
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._measurements import Entries
from jlrs._model.likelihood import Likelihood
from jlrs._model.objective import Point
from jlrs._model.observations import Observations
from jlrs._model.prior import NormalPenalty
from jlrs._model.solution import Solution
from jlrs.losses import Gaussian
from jlrs.solvers._loop import line_search

_STRESSES = 3  # one would do, but the sum of a few squares is far better conditioned
_NULL = 1e-4  # an eigenvalue of that sum, where 1 is typical
_ACCURACY, _CG_STEPS = 1e-3, 300
_VECTORS = 4  # random ones, each of which has a squared norm of about 1 in each null direction
_STEPS, _CRAWL = 60, 0.01  # a step that closes less of the gap is nearing some worse minimum
_AS_GOOD, _SETTLED = 4, 1e-5  # changes in the deviance: from the estimate to a rival, and in its last step
_UNSETTLED, _COARSEST = 1e-3, 1e-3  # what a search may leave: of a variance, and of the largest value
_PARTNERS, _WALK, _SLOW = 4, 20, 0.75  # of a well-knit design: for each component; steps; their eigenvalue


class Rivals(NamedTuple):
    """The first is the minimiser nearest the estimate. It also stands in for a start that found no other."""

    x: Float[Array, "starts size"]
    rises: Float[
        Array, " starts"
    ]  # in the deviance; each moves a value by its root in standard errors, at most


def _mixtures(solution: Solution) -> Float[Array, "starts vectors rank"]:
    """None, and then opposite pairs, mild and bold. Each turns over a given group about half of the time."""
    pairs, dtype = 2 if solution.parameters.size > DIRECT_SIZE else 8, solution.problem.dtype
    sizes = np.resize(np.array([3, 1], dtype), (pairs, 1, 1)) / _VECTORS**0.5
    some = sizes * probe((pairs, _VECTORS, solution.parameters.rank), dtype, 2)
    return xp.concatenate([0 * some[:1], some, -some])


def _well_knit(solution: Solution) -> bool:
    """Whether concrete entries plainly leave no group loose: a small one has few partners, and a large one would
    slow a random walk. For a large fit that is far quicker to see than the stresses."""
    problem, X = solution.problem, solution.problem.X
    if not (isinstance(X, Entries) and concrete(X, problem.observations) and not sharded(problem)):
        return False
    used = np.asarray(problem.observations.precisions()) > 0
    cells = np.asarray(X.rows)[used], np.asarray(X.cols)[used]
    graph = scipy.sparse.csr_array((np.ones(len(cells[0]), bool), cells), X.shape)
    graph = (graph + graph.T).astype(np.float32)
    if (partners := graph.sum(1)).min() < _PARTNERS * (problem.parameters.width + 1):
        return False
    v = np.random.default_rng(0).standard_normal(len(partners), np.float32)
    for _ in range(_WALK):
        v = v - partners @ v / partners.sum()
        v = graph @ (v / (np.linalg.norm(v) or 1)) / partners
    return bool(np.linalg.norm(v) < _SLOW)


@portable()
def _loose(solution: Solution, factorisation: Factorisation) -> tuple[Factor, Flag]:
    """Random vectors in the stresses' null space, off the estimate's components, and whether there are any."""
    problem, parameters, x = solution.problem, solution.parameters, solution.estimate.x
    predictor, structure, w = problem.predictor, parameters.structure, xp.abs(solution.information_weights())
    solve, height = factorisation.with_data(predictor).solve, structure.height
    generic = probe((2**13 + _STRESSES,), x.dtype)
    places = xp.arange(len(w), dtype=xp.uint32)

    def stress(number: Array) -> Array:
        forces = root(w) * generic[(scramble(scramble(places + 1) + number) % len(generic)).astype(xp.int32)]
        return forces - w * predictor.change(x, solve(predictor.transpose(x, forces), _ACCURACY))

    products = list(map(problem.X.adjoint, each(stress, xp.arange(_STRESSES, dtype=xp.uint32))))
    # A row with too few measurements is in the null space by itself, and has its flat directions.
    totals = problem.row_totals(w) * (xp.asarray(problem.counts) > parameters.rank + parameters.has_effect)
    scale = ratio(1.0, root(totals))[:, None]

    def squares(v: Array) -> Array:
        V = scale * v.reshape(height, -1)
        images = (
            structure.join(*G(*structure.split(structure.join(*G(*structure.split(V)))))) for G in products
        )
        return (scale * sum(images)).ravel() / _STRESSES + _NULL * v

    own = xp.hstack(
        [structure.orbit(parameters.theta(x)), xp.ones((height, int(parameters.effects)), x.dtype)]
    )
    if not structure.symmetric:
        first = (xp.arange(height) < structure.shape[0])[:, None]
        own = xp.hstack([own * first, own * ~first])
    outside = off_span((own * root(totals)[:, None]).T)
    b = outside(probe((height, _VECTORS), x.dtype, 1) * (scale > 0)).ravel()
    found = conjugate_gradients(squares, b, lambda r: r, _ACCURACY, _CG_STEPS).x
    found = outside(_NULL * found.reshape(height, -1))
    return found * scale * root(xp.mean(totals)), (xp.sum(found**2) > 0.01) & solution.converged


def resolved_dispersion(solution: Solution, dispersion: Scalar) -> Scalar:
    """At least what the fit's numerical error amounts to, when it is spread over the parameters."""
    goal = constant(solution).norms().goal(xp.asarray(resolution(dispersion.dtype), dispersion.dtype))
    return xp.maximum(dispersion, goal**2 / max(solution.parameters.size, 1))


def _unit(solution: Solution) -> Scalar:
    """Of the deviance: the dispersion, or without noise what a search for a rival can resolve."""
    dispersion = xp.nan_to_num(solution.dispersion, posinf=0)
    floor = resolved_dispersion(solution, xp.zeros_like(dispersion)) * solution.parameters.size
    return xp.maximum(dispersion, 100 * floor)


@portable()
def _search(solution: Solution, loose: Factor) -> Rivals:
    """Gauss-Newton steps on the objective's quadratic model in z."""
    parameters, x, z = solution.parameters, solution.estimate.x, solution.estimate.z
    w, theta, unit = solution.problem.likelihood.safe_curvatures(z), parameters.theta(x), _unit(solution)
    model = replace(
        solution.problem, likelihood=Likelihood(Gaussian(), Observations(z, w), solution.slopes())
    )
    least = model.evaluate(x)

    def step(state: tuple[Point, Flag, Count]) -> tuple[Point, Flag, Count]:
        point, _, steps = state
        curvature = model.curvature(point)
        g, blocks = curvature.gradient(), curvature.metric().inverse()
        v = -conjugate_gradients(curvature.operator(0.0), g, blocks, 0.03, _CG_STEPS).x
        new = line_search(lambda t: model.evaluate(point.x + t * v), point, g @ v)[0]
        enough = _SETTLED * unit + _CRAWL * xp.abs(new.value - least.value) + new.rounding
        return new, (point.value - new.value > enough) & (steps < _STEPS), steps + 1

    def descend(mixture: Array) -> tuple[Flat, Scalar]:
        moved = theta + xp.linalg.norm(theta) * (loose @ mixture) * live / root(xp.sum(live))
        start = (model.evaluate(parameters.with_theta(x, moved)), xp.array(True), xp.int32(0))
        found = while_loop(lambda state: state[1], step, start)[0]
        return found.x, found.value

    live = xp.any(theta != 0, axis=0).astype(x.dtype)
    found, values = each(descend, _mixtures(solution))
    rises, rounding = 2 * ratio(values - values[0], unit), 2 * ratio(least.rounding, unit)
    good = rises < _AS_GOOD + 10 * rounding
    rises = xp.where(good, xp.clip(rises, 0, _AS_GOOD), 0) + rounding
    return Rivals(xp.where(good[:, None], found, found[0]), rises)


def may_have_rivals(solution: Solution) -> Flag | bool:
    """False if the design leaves none. Between rows and columns a reflection is one of a flat family, so only a
    barely determined rectangular matrix has rivals, and they are looked for if it is small and has no penalty."""
    return _loose_if_any(constant(solution))[1]


def _loose_if_any(solution: Solution) -> tuple[Factor | None, Flag | bool]:
    parameters, large = solution.parameters, solution.parameters.size > DIRECT_SIZE
    if parameters.rank == 0 or solution.problem.unique:
        return None, False
    large = large or isinstance(
        solution.problem.penalty, NormalPenalty
    )  # whose stresses would have to be compiled
    if large and (not parameters.structure.symmetric or _well_knit(solution)):
        return None, False
    return _loose(solution, factorise(solution, False, None))


@memoised(most=8)
def rivals(solution: Solution, penalised: bool) -> Rivals | None:
    """None if there plainly are none. A concrete solution's are kept."""
    if penalised and not solution.parameters.structure.symmetric:
        return None
    solution = solution if concrete(solution) else constant(solution)
    loose, found = _loose_if_any(solution)
    if loose is None:
        return None
    if concrete(found):
        return _search(solution, loose) if found else None
    starts = len(_mixtures(solution))
    alike = Rivals(xp.tile(solution.estimate.x, (starts, 1)), xp.zeros(starts, solution.problem.dtype))
    return when(cast(Flag, found), lambda _: _search(solution, loose), alike)


def disputed(others: Rivals, target: Target, variances: PerTarget, slack: float = 0.0) -> Array:
    """Which values a rival puts far from the estimate's. `slack` is in standard errors."""
    target, variances = constant((target, variances))

    def compare(_: Array) -> Array:
        values = each(lambda other: target(other).ravel(), others.x)
        allowed = (2 * others.rises[:, None] + _UNSETTLED + slack**2) * variances.ravel()
        allowed = allowed + min(resolution(others.x.dtype), _COARSEST**2) * xp.nanmax(values[0] ** 2)
        return xp.any((values - values[0]) ** 2 > allowed, axis=0)

    found = when(xp.any(others.x != others.x[0]), compare, xp.zeros(variances.size, bool))
    return found.reshape(variances.shape)
