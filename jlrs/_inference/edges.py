"""Limits for a value that curves along its own error, as a variance does near zero.

Its standard error then follows its estimate, and symmetric limits fall short on the side toward which it bends.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jlrs._inference.analysis import Analysis
from jlrs._inference.contrast import Combination
from jlrs._inference.curvature import mean_bend
from jlrs._inference.targets import LinearTerms, Target, linearised, workspace
from jlrs._jax.derivatives import branch, constant, transposed
from jlrs._jax.driver import map_in_batches
from jlrs._jax.host import xp
from jlrs._jax.loops import each
from jlrs._jax.programs import portable
from jlrs._jax.types import Directions, Flag, Flat, Operator, PerTarget
from jlrs._linalg.arithmetic import ratio
from jlrs._measurements import Entries
from jlrs._model.parameters import Parameters
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

# A curvature is a second derivative along the value's own error, in standard errors.
_SLIGHT = 0.1  # it costs a symmetric 95% interval 0.4 points of coverage; from twice this it counts in full
_BATCH = 16  # values whose curvatures are found together


class Curve(NamedTuple):
    """What a value is at t standard errors from its `centre`. `bend` is the second derivative in t.

    Toward the bend it is a parabola, which is exact for a square. Away from it, it levels off as an exponential
    does, and so never turns back.
    """

    centre: PerTarget
    stderr: PerTarget
    bend: PerTarget

    def _finite(self) -> tuple[PerTarget, PerTarget]:
        stderr = xp.where(xp.isinf(self.stderr), 0, self.stderr)
        return stderr, ratio(self.bend, stderr)

    def at(self, t: Array) -> PerTarget:
        stderr, curvature = self._finite()
        turn = curvature * t
        inward = xp.where(turn < 0, turn, -1)
        return self.centre + stderr * t * xp.where(turn < 0, xp.expm1(inward) / inward, 1 + turn / 2)

    def deviate(self, value: PerTarget) -> PerTarget:
        """The inverse of `at`. A value beyond its reach is very many standard errors away."""
        stderr, curvature = self._finite()
        t = ratio(value - self.centre, stderr)
        turn = curvature * t
        inward = xp.where(turn < 0, xp.maximum(turn, -1 + xp.finfo(t.dtype).eps), -0.5)
        outward = 2 / (1 + xp.sqrt(1 + 2 * xp.maximum(turn, 0)))
        return t * xp.where(turn < 0, xp.log1p(inward) / inward, outward)


@portable()
def limits(curve: Curve, critical: Array) -> tuple[PerTarget, PerTarget]:
    """The whole line where the standard error is infinite."""
    unbounded = xp.isinf(curve.stderr)
    return xp.where(unbounded, -xp.inf, curve.at(-critical)), xp.where(unbounded, xp.inf, curve.at(critical))


def has_edges(parameters: Parameters, target: Target) -> bool:
    """Whether the target's range may be bounded. That of a coefficient, or a form in a rectangular M, is not."""
    predictor = target.predictor if isinstance(target, Combination) else target
    free = isinstance(predictor, Predictor) and not parameters.structure.symmetric
    return parameters.rank > 0 and not free and not isinstance(target, LinearTerms)


def most_bend(target: Target, x: Flat, directions: Directions) -> PerTarget:
    """At an edge a value curves one way in every direction, so the sum over them all bounds its own bend."""
    most = xp.nan_to_num(2 * mean_bend(target, x, directions), posinf=0, neginf=0)
    if isinstance(target, Predictor) and isinstance(target.X, Entries):
        return most * (target.X.rows == target.X.cols)
    return most


def own_bends(target: Target, x: Flat, solve: Operator, stderr: PerTarget, wanted: Array) -> PerTarget:
    """The bend of each wanted value, and 0 for the rest."""
    count, gradient = len(stderr), transposed(linearised(target, x), x)

    def one(index: Array) -> Array:
        g = gradient((xp.arange(count) == index).astype(x.dtype))
        v = solve(g)
        return 2 * mean_bend(target, x, ratio(v * stderr[index], g @ v)[None])[index]

    def several(indices: Int[Array, " batch"]) -> Array:
        cost, blank = workspace(target) + 4 * len(x), xp.zeros(len(indices), x.dtype)
        return branch(wanted[indices[0]], lambda _: map_in_batches(one, indices, cost), blank)

    order, size = xp.argsort(~wanted, stable=True), min(count, _BATCH)
    places = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    found = each(several, order[places]).ravel()[xp.cumsum(wanted) - 1]
    return xp.where(wanted & xp.isfinite(found), found, 0)


class Screen(NamedTuple):
    """The values that may bend enough to matter."""

    most: PerTarget  # `most_bend`, and 0 for the rest
    share: PerTarget  # of a bend that is the value's own, and not that of the factor as a coordinate of M
    removed: PerTarget  # from the estimate, as its bias
    any: Flag


def screened(
    solution: Solution, analysis: Analysis, target: Target, estimate: PerTarget, stderr: PerTarget
) -> Screen | None:
    """None if every value keeps symmetric limits."""
    if not (analysis.curved and has_edges(solution.parameters, target) and len(stderr)):
        return None
    x = solution.estimate.x
    most = most_bend(target, x, analysis.directions)
    most = most * (xp.abs(most) > _SLIGHT * stderr)
    # An estimate that is linear in the data has no bias, however it curves in the factor.
    share = xp.ones_like(most)
    if analysis.bias is not None:
        drift = xp.nan_to_num(linearised(target, x)(analysis.bias)) * xp.sign(most)
        share = xp.clip(1 + ratio(2 * drift, xp.abs(most)), 0, 1)
    return Screen(most, share, target(x).ravel() - estimate, xp.any(constant(most * share) != 0))


@portable("local")
def curved(
    solution: Solution, analysis: Analysis, target: Target, screen: Screen, local: bool, straight: Curve
) -> Curve:
    """With the bends of the screened values. `local` is for so many entries that none may cost a solve."""
    x, wanted = solution.estimate.x, screen.most != 0
    stderr = xp.where(wanted, straight.stderr, 0)
    if local:  # as for the squared norm of a row whose error is round
        assert isinstance(target, Predictor)
        squares = xp.abs(target.X.apply(*solution.parameters.structure.factors(solution.parameters.theta(x))))
        own = xp.sign(screen.most) * ratio(stderr**2, 2 * squares)
    else:
        own = own_bends(target, x, analysis.factorisation.solve, stderr, wanted)
    bend = screen.share * xp.clip(own, xp.minimum(screen.most, 0), xp.maximum(screen.most, 0))
    bend = bend * xp.clip(ratio(xp.abs(bend), _SLIGHT * stderr) - 1, 0, 1)
    # The curve has this bend's share of the bias in it, so that share is not removed.
    back = xp.clip(xp.nan_to_num(screen.removed), xp.minimum(bend / 2, 0), xp.maximum(bend / 2, 0))
    return Curve(straight.centre + back, straight.stderr, bend)
