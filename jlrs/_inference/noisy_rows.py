"""Rows that are noisier than the rest, in a fit that weighs all alike.

A row's partners are fitted to its noise, and the row to them in turn. That feedback inflates it, and at a gain
of 1 makes its noise a component. Sizes are compared as energies: what they would add to the deviance.
"""

from jaxtyping import Array

from jlrs._jax.derivatives import branch
from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.types import Factor, Flag, Flat, PerMeasurement, PerRow, Scalar
from jlrs._linalg.arithmetic import eps, norm, probe, ratio, root
from jlrs._linalg.lapack import eigh
from jlrs._model.solution import Solution

_NOISY = 4  # standard errors of a row's mean square
_FOLLOWED = 0.8  # the share of a row's degrees of freedom that its partners take up
_RUNAWAY = 0.5  # a gain
_OWNS, _OWNS_PLAINLY = 0.5, 0.85  # the mean leverage of a row's entries, which then show little of its noise
_FEWEST_A_PARAMETER = 5  # entries of such a row; a thin one has a high leverage anyway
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


def _gains(solution: Solution, slopes: PerMeasurement, leverage: PerMeasurement, freedom: PerRow) -> Factor:
    """Of each row's feedback in each component; 0 unless its studentised residuals are plainly large."""
    problem, parameters, x = solution.problem, solution.parameters, solution.estimate.x
    structure, theta, w = parameters.structure, parameters.theta(x), xp.abs(solution.information_weights())
    totals, left = problem.row_totals(w), xp.maximum(1 - leverage, 1e-3)
    expected = w * left * ratio(xp.sum(slopes**2), w @ left)
    level = ratio(problem.row_totals(slopes**2), problem.row_totals(expected))
    noisy = (freedom > 0) & (level > 1 + xp.maximum(_NOISY * root(ratio(2.0, freedom)), 1))
    products = problem.X.squared((slopes**2 - expected) / left**2)
    sums = structure.join(*products(*structure.split(ratio(1.0, totals)[:, None])))[:, 0]
    sizes = [
        ratio(t @ rows**2, xp.sum(t)) for rows, t in zip(*map(structure.split, (theta, totals)), strict=True)
    ]
    live = sizes[0] * sizes[1] > eps(x) * xp.max(sizes[0] * sizes[1])
    return ratio((noisy * ratio(xp.maximum(sums, 0), totals))[:, None], sizes[0] * sizes[1] * live)


def feedback(
    solution: Solution, slopes: PerMeasurement, leverage: PerMeasurement, uneven: Flag
) -> tuple[Flat, Flag]:
    """How far noisy rows have inflated themselves, and whether one has run away."""
    problem, parameters, x = solution.problem, solution.parameters, solution.estimate.x
    if parameters.rank == 0 or problem.X._cells() is None:
        return xp.zeros_like(x), xp.array(False)
    freedom, theta = problem.row_totals(problem.observations.used()) - parameters.width, parameters.theta(x)
    # A row that its partners have followed leaves residuals too small to show that the noise is uneven.
    followed = (freedom > 1) & (problem.row_totals(leverage) - parameters.width > _FOLLOWED * freedom)
    suspects = followed | uneven
    gains = branch(
        xp.any(suspects),
        lambda _: _gains(solution, slopes, leverage, freedom * suspects),
        xp.zeros_like(theta),
    )
    return parameters.with_theta(xp.zeros_like(x), xp.minimum(gains, 1) * theta), xp.max(gains) > _RUNAWAY


def rests_on_one_row(solution: Solution, slopes: PerMeasurement, leverage: PerMeasurement) -> Flag:
    """Whether a component that other rows do not bear out may be one row's noise, which leaves no residual."""
    problem, parameters = solution.problem, solution.parameters
    if parameters.rank == 0 or problem.X._cells() is None:
        return xp.array(False)
    counts = problem.row_totals(problem.observations.used())
    ownership = ratio(problem.row_totals(leverage), counts) * (
        counts >= _FEWEST_A_PARAMETER * parameters.width
    )

    def look(_: Flag) -> Flag:
        w = xp.abs(solution.information_weights())
        totals = problem.row_totals(w)
        without_it = _weakest(solution, w, totals * (ownership < xp.max(ownership)))
        # Among thin columns a row that is merely well measured has a high leverage too.
        rests = (without_it < _weakest(solution, w, totals) / 2) | (xp.max(ownership) > _OWNS_PLAINLY)
        noise = ratio(xp.sum(slopes**2), w @ (1 - leverage)) * xp.sum(counts > 0).astype(w.dtype)
        left_over = _left_over(solution, w, slopes)
        return rests & (without_it < xp.maximum(_CLEAR * (left_over - noise), left_over))

    owned = xp.max(ownership) > xp.maximum(_OWNS, 2 * problem.observations.mean(leverage))
    return branch(owned & (solution.estimate.effective_rank > 0), look, xp.array(False))
