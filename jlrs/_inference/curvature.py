"""What a target's curvature does to its interval: a bias to remove, and a limit to what an expansion can say."""

import jax
import numpy as np
from jaxtyping import Array

from jlrs._inference.analysis import Analysis
from jlrs._inference.targets import (
    HorizontalChange,
    OfMatrix,
    Spectrum,
    Target,
    linearised,
    workspace,
)
from jlrs._jax.derivatives import branch, constant
from jlrs._jax.driver import sum_in_batches
from jlrs._jax.host import xp
from jlrs._jax.types import Directions, Flat, PerTarget
from jlrs._linalg.arithmetic import probe, ratio, root
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution

# Curvatures are in standard errors, of the target and of the parameters alike.
_HARMLESS = 0.25  # a shift that costs a 95% interval under one point of coverage
_SHARP = 0.6  # the Hessian's norm; a singular value that a large fit just trusts has 2 * sqrt(0.08)
_ALL_PAIRS, _MIXTURES = 64, 32  # directions, above which some random mixtures stand for them


def _second(target: Target, x: Array, u: Array, v: Array) -> Array:
    return jax.jvp(lambda at: jax.jvp(target, (at,), (u,))[1], (x,), (v,))[1].ravel()


def mean_bend(target: Target, x: Flat, directions: Directions) -> PerTarget:
    """The mean of the second-order term in the target's error, whose covariance the directions span."""
    if isinstance(target, Predictor):
        return target.second_order_change(x, directions)
    return sum_in_batches(lambda v: _second(target, x, v, v), directions, workspace(target)) / 2


def _hessian_norm(solution: Solution, analysis: Analysis, target: Target) -> PerTarget:
    """The Frobenius norm of each value's Hessian, where the parameters' errors are white."""
    x, directions, sampled = solution.estimate.x, analysis.directions, analysis.sampled
    if len(directions) > _ALL_PAIRS:
        directions, sampled = probe((_MIXTURES, len(directions)), x.dtype) @ directions / _MIXTURES**0.5, True
    count, directions = len(directions), jax.vmap(HorizontalChange(solution, xp.asarray))(directions)
    first, second = np.triu_indices(count, int(sampled))
    weights = np.where(first == second, 1, 2 * count / (count - sampled)).astype(x.dtype)

    def square(pair: tuple[Array, Array, Array]) -> Array:
        return pair[2] * _second(target, x, directions[pair[0]], directions[pair[1]]) ** 2

    pairs = (xp.asarray(first), xp.asarray(second), xp.asarray(weights))
    return root(sum_in_batches(square, pairs, workspace(target) + 2 * len(x)))


def _is_nonlinear(target: OfMatrix | Spectrum, x: Flat) -> Array | bool:
    """Which values curve as functions of M."""
    if isinstance(target, Spectrum):
        return True
    M = constant(target.matrix(x))
    v = probe(M.shape, x.dtype).astype(M.dtype)
    function = constant(target).function
    return _second(lambda M: xp.asarray(function(M), x.dtype), M, v, v) != 0


def corrected(
    solution: Solution, analysis: Analysis, target: Target, stderr: PerTarget
) -> tuple[PerTarget, PerTarget]:
    """The estimate less its bias, wherever that is finite, and the variance that its curvature in M adds.

    Beside a kink, such as a tie between eigenvalues, the expansion grows without bound and the bias does not. So a
    sharply curved function of M keeps only the part of its correction that stands clear of that curvature.
    """
    x, nothing = solution.estimate.x, xp.zeros_like(stderr)
    if analysis.bias is None:
        return target(x).ravel(), nothing
    estimate, bias = target(x).ravel(), linearised(target, x)(analysis.bias)
    bend = mean_bend(target, x, analysis.directions) if analysis.second_order else nothing
    sound = xp.isfinite(bias + bend) & solution.converged
    bias, bend = xp.where(sound, bias + bend, 0), xp.where(sound, bend, 0)
    if not (analysis.second_order and solution.parameters.rank and isinstance(target, OfMatrix | Spectrum)):
        return estimate - bias, nothing
    known = xp.isfinite(stderr)
    stderr = xp.where(known, stderr, 0)
    excess = xp.where(known, xp.maximum(xp.abs(bias) - _HARMLESS * stderr, 0), 0)
    share = xp.clip(ratio(2 * xp.abs(bend), _HARMLESS * stderr) - 1, 0, 1) * _is_nonlinear(target, x)
    wanted = xp.any((excess > 0) | (share > 0))
    size = branch(wanted, lambda _: xp.nan_to_num(_hessian_norm(solution, analysis, target)), nothing)
    unreliable = xp.minimum(size * xp.clip(ratio(size, _SHARP * stderr) - 1, 0, 1), excess)
    return estimate - bias + xp.sign(bias) * unreliable, share * xp.minimum(size, stderr) ** 2 / 2
