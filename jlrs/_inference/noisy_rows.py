"""Rows so noisy that a fit with equal weights takes their noise for a component.

Sizes are compared as energies: the weighted sums of squares that they would add to the deviance.
"""

import numpy as np
from jaxtyping import Array

from jlrs._jax.derivatives import branch
from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.types import Flag, PerMeasurement, PerRow, Scalar
from jlrs._linalg.arithmetic import norm, probe, ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.solution import Solution

_NOISY, _RIVALS = 2.5, 0.25  # a row's noise over the mean, and its energy over the weakest component's
_OWNS = 0.5  # the mean leverage of a row's entries, beyond which its residuals show little of its noise
_OWNS_PLAINLY = 0.85
_FEWEST, _FEWEST_A_PARAMETER = 10, 4  # entries of such a row; a thin one has a high leverage anyway
_CLEAR = 10  # what the other rows hold of a component, over the most that the residuals hold of one
_POWER_STEPS = 12


def _weakest(solution: Solution, w: PerMeasurement, totals: PerRow) -> Scalar:
    """The energy of the weakest component, among rows that count by these totals of w."""
    theta = solution.parameters.theta(solution.estimate.x)
    sides = (solution.parameters.structure.split(each) for each in (theta, totals))
    left, right = (ratio((rows.T * total) @ rows, xp.sum(total)) for rows, total in zip(*sides, strict=True))
    values, vectors = eigh(left)
    half = vectors * root(values)
    energies = eigh(half.T @ right @ half)[0] * xp.sum(w)
    return energies[xp.minimum(len(energies) - solution.estimate.effective_rank, len(energies) - 1)]


def _left_over(solution: Solution, w: PerMeasurement, slopes: PerMeasurement) -> Scalar:
    """The energy of the residuals' leading component."""
    structure, X = solution.parameters.structure, solution.problem.X
    products = X.adjoint(slopes)

    def improve(_: Array, vector: Array) -> Array:
        image = structure.join(*products(*structure.split(vector)))
        return xp.vstack([ratio(image[side], norm(image[side])) for side in structure.sides])

    left, right = structure.split(fori_loop(_POWER_STEPS, improve, probe((structure.height, 1), w.dtype)))
    if not structure.symmetric:  # the two sides' iterations run apart
        left = products(left, right)[0]
    z = X.apply(left, right)
    return ratio((slopes @ z) ** 2, w @ z**2)


def may_have_fitted_noise(
    solution: Solution, slopes: PerMeasurement, leverage: PerMeasurement, uneven: Flag
) -> Flag:
    """Whether one row's noise rivals a component, or has become one that the other rows do not bear out."""
    problem, parameters = solution.problem, solution.parameters
    if parameters.rank == 0 or problem.X._cells() is None:
        return xp.array(False)
    used = problem.observations.used()
    counts = problem.row_totals(used)
    enough = counts >= max(_FEWEST, _FEWEST_A_PARAMETER * parameters.width)
    ownership = ratio(problem.row_totals(leverage), counts) * enough

    def look(_: Flag) -> Flag:
        w = xp.abs(solution.information_weights())
        totals, squares = problem.row_totals(w), ratio(slopes**2, w + problem.observations.mean(w) / 10)
        energies = problem.row_totals(squares)
        noisy = enough & (energies > _NOISY * counts * problem.observations.mean(squares))
        weakest = _weakest(solution, w, totals)
        # Repeats of a cell average their noise out, so a component can take up only one in each.
        shape = parameters.structure.shape
        cells = np.resize(np.repeat(shape[::-1], shape), len(counts)).astype(w.dtype)
        energies = energies * xp.minimum(ratio(cells, counts), 1)
        rivals = uneven & (xp.max(energies * noisy) > _RIVALS * weakest)
        without_it = _weakest(solution, w, totals * (ownership < xp.max(ownership)))
        # Among thin columns a row that is merely well measured has a high leverage too.
        rests_on_it = owned & ((without_it < weakest / 2) | (xp.max(ownership) > _OWNS_PLAINLY))
        return rivals | (rests_on_it & (without_it < _CLEAR * _left_over(solution, w, slopes)))

    owned = xp.max(ownership) > xp.maximum(_OWNS, 2 * problem.observations.mean(leverage))
    return branch((owned | uneven) & (solution.estimate.effective_rank > 0), look, xp.array(False))
