"""Whether the slopes vary as the likelihood says, and how they vary if not.

A slope's variance is `dispersion * information`. The default errors keep the model's dispersion unless the
residuals show more, and keep it the same for every measurement unless they show otherwise.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.derivatives import constant
from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.programs import portable
from jlrs._jax.types import Flag, PerMeasurement, PerRow, Positions, RowMask, Scalar
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._measurements import Measurements
from jlrs._model.solution import Solution

_OVER = 1.645  # standard errors of a dispersion: a one-sided test at 5%
_UNEVEN = 3.0  # standard errors of each test for unequal dispersions, of which there are a few
_MATTERS = 0.15  # a relative spread of the dispersions, at which a 95% interval may cover 93%
_ROUNDS = 8  # of fitting the trend and the rows' levels in turn


class Squares(NamedTuple):
    """Each slope's square and its expectation at a dispersion of 1, scaled as if it were normal.

    So `expected` is the share of a degree of freedom that a measurement gives: little for a rare count.
    """

    observed: PerMeasurement
    expected: PerMeasurement
    copies: PerMeasurement  # how often each measurement was given

    @classmethod
    def of(
        cls,
        solution: Solution,
        slopes: PerMeasurement,
        leverage: PerMeasurement,
        copies: PerMeasurement | None,
    ) -> "Squares":
        loss, observations, w = solution.loss, solution.problem.observations, solution.information_weights()
        if loss._has_noise:
            scale = ratio(1.0, observations.precisions())
        elif loss._needs_positive_z:
            z = xp.maximum(solution.estimate.z, 0)
            scale = z * z / (1 + observations.precisions() * z)
        else:
            scale = ratio(1.0, xp.abs(w) + (1 if loss._built_in else observations.mean(xp.abs(w))))
        expected = scale * xp.maximum(w, 0) * xp.maximum(1 - leverage, 0)
        return cls(scale * slopes**2, expected, xp.ones_like(w) if copies is None else copies)

    def dispersion(self) -> Scalar:
        return ratio(xp.sum(self.observed), xp.sum(self.expected))

    def excess(self) -> tuple[PerMeasurement, Scalar]:
        """Over what one dispersion would give, and its variance for each degree of freedom."""
        excess = ratio(self.observed, self.dispersion()) - self.expected
        return excess, ratio(self.copies @ excess**2, xp.sum(self.expected))


def can_vary(solution: Solution) -> Flag | bool:
    """False if each outcome is one category, whose variance follows from its chances."""
    weights = solution.problem.observations.weights
    if not solution.loss._categorical:
        return True
    return weights is not None and xp.any((weights != 0) & (weights != 1))


def may_be_uneven(solution: Solution) -> bool:
    """False too in a study of even Gaussian noise that kept only its sums."""
    return can_vary(solution) is not False and not solution.problem.observations.summarised


def dispersion_shown(solution: Solution, squares: Squares) -> tuple[Scalar, Flag]:
    """The dispersion to use, and whether it was estimated. Only a function of unknown scale may get less."""
    stated, loss, estimate = solution.dispersion, solution.loss, solution.estimate
    found, freedom = squares.dispersion(), xp.sum(squares.expected / squares.copies)
    if loss.estimates_dispersion:
        copied = xp.any(squares.copies > 1) & xp.isfinite(stated)
        return xp.where(copied, xp.where(freedom > 0.5, found, xp.inf), stated), xp.array(True)
    if solution.problem.observations.summarised:
        found, freedom = estimate.score_ratio, estimate.df
    error, excess = root(ratio(2.0, freedom)), ratio(found, stated)
    under = (excess < xp.exp(-xp.maximum(0.1, 4 * error))) & (not loss.likelihood)
    estimated = ((excess > 1 + _OVER * error) | under) & (freedom > 1) & can_vary(solution)
    return xp.where(estimated, found, stated), estimated


def _trends(solution: Solution, squares: Squares, leverage: PerMeasurement) -> Flag:
    """Koenker's tests against the fitted value, the information, the leverage and each covariate."""
    (excess, variance), shares = squares.excess(), squares.expected / xp.sum(squares.expected)
    covariates, z = solution.problem.predictor.covariates, solution.estimate.z
    first = z[None] if covariates is None else xp.vstack([z, covariates.T])

    def standardised(features: Array) -> Array:
        features = xp.where(shares > 0, features, 0)
        centred = features - (features @ shares)[:, None]
        spread = root(centred**2 @ shares)
        return ratio(centred, (spread * (spread > eps(z) ** 0.5 * (xp.abs(features) @ shares)))[:, None])

    first = standardised(first)
    rest = standardised(xp.vstack([first**2, solution.information_weights(), leverage]))
    freedom, tests = xp.sum(squares.expected), len(first) + len(rest)
    slopes = xp.abs(xp.concatenate([first @ excess, rest @ excess])) / freedom
    critical = float(_UNEVEN**2 + 2 * np.log(tests / 4)) ** 0.5
    return xp.max(slopes) > xp.maximum(critical * root(variance / freedom), _MATTERS)


class _Rows(NamedTuple):
    """Sums of the excess over each row and column of entries."""

    excess: PerRow
    freedom: PerRow
    spread: Scalar  # the variance of their relative dispersions
    error: Scalar  # of that, were they all alike

    @classmethod
    def of(cls, solution: Solution, squares: Squares, among: RowMask | bool = True) -> "_Rows":
        excess, variance = squares.excess()
        total, freedom, own = map(
            solution.problem.row_totals, (excess, squares.expected, squares.copies * excess**2)
        )
        # The fit of a row's own parameters ties its residuals together.
        problem, parameters = solution.problem, solution.parameters
        counts = problem.row_totals((squares.expected > 0).astype(total.dtype))
        own = own + variance * xp.asarray(parameters.rank + parameters.has_effect, total.dtype) * ratio(
            freedom, counts
        )
        total, freedom, own = total * among, freedom * among, own * among
        rows, pooled = xp.sum(freedom > 0).astype(total.dtype), xp.sum(freedom)
        spread = ratio(xp.sum(ratio(total**2 - own, freedom)), pooled)
        return cls(total, freedom, spread, ratio(variance * root(2 * rows), pooled))


def _rows_differ(solution: Solution, squares: Squares) -> Flag:
    """Whether many rows differ a little, or one a lot. The cube root of a mean square is nearly normal."""
    rows, variance = _Rows.of(solution, squares), squares.excess()[1]
    level, wobble = 1 + ratio(rows.excess, rows.freedom), ratio(xp.maximum(variance, 2), 9 * rows.freedom)
    deviates = ratio(xp.cbrt(level) - 1 + wobble, root(wobble)) * (level > 1 + 2 * _MATTERS)
    critical = float(_UNEVEN**2 + 2 * np.log(len(level) / 4)) ** 0.5
    return (rows.spread > xp.maximum(_UNEVEN * rows.error, _MATTERS**2)) | (xp.max(deviates) > critical)


def is_uneven(solution: Solution, squares: Squares, leverage: PerMeasurement) -> Flag:
    """Whether the dispersion differs between measurements, beyond chance and by enough to matter."""
    solution, squares, leverage = constant((solution, squares, leverage))
    if not may_be_uneven(solution):
        return xp.array(False)
    found = _trends(solution, squares, leverage)
    found = found | _rows_differ(solution, squares) if solution.problem.X._cells() else found
    return found & can_vary(solution)


class Dispersions(NamedTuple):
    """A smooth model of uneven dispersions: a trend in z, times a level for each row and each column."""

    ends: Float[Array, " 2"]  # of the fitted z, beyond which the trend is flat
    trend: Float[Array, " 3"]  # the logarithm's coefficients
    levels: PerRow

    def _powers(self, z: PerMeasurement) -> Float[Array, "3 n"]:
        place = xp.clip(ratio(2 * z - xp.sum(self.ends), self.ends[1] - self.ends[0]), -1, 1)
        return xp.stack([xp.ones_like(place), place, place**2])

    def at(self, solution: Solution, X: Measurements, z: PerMeasurement) -> PerMeasurement:
        """For measurements with these fitted values."""
        found = xp.exp(self.trend @ self._powers(z))
        if (cells := X._cells()) is None or solution.problem.X._cells() is None:
            return found
        left, right = self._sides(solution)
        return found * left[cells.rows] * right[cells.cols]

    def _sides(self, solution: Solution) -> tuple[Array, Array]:
        structure = solution.parameters.structure
        rows, columns = structure.shape
        return self.levels[:rows], self.levels[:columns] if structure.symmetric else self.levels[rows:]

    def in_a_new_row(self, solution: Solution, cols: Positions, z: PerMeasurement) -> PerMeasurement:
        left, right = self._sides(solution)
        return xp.exp(self.trend @ self._powers(z)) * xp.mean(left) * right[cols]

    @classmethod
    def even(cls, solution: Solution) -> "Dispersions":
        dtype, height = solution.problem.dtype, solution.parameters.structure.height
        return cls(xp.zeros(2, dtype), xp.zeros(3, dtype), xp.ones(height, dtype))

    @classmethod
    def of(cls, solution: Solution, squares: Squares) -> "Dispersions":
        """From squares whose mean dispersion is near 1."""
        problem, z, used = solution.problem, solution.estimate.z, squares.expected > 0
        ends = xp.stack([xp.min(xp.where(used, z, xp.inf)), xp.max(xp.where(used, z, -xp.inf))])
        start = cls.even(solution)._replace(ends=xp.nan_to_num(ends, posinf=0, neginf=0))
        places = np.arange(len(start.levels))

        def relative(model: Dispersions) -> Squares:
            return squares._replace(observed=ratio(squares.observed, model.at(solution, problem.X, z)))

        def levels(model: Dispersions, among: RowMask) -> PerRow:
            """Each has a gamma prior, of the spread that its side shows about the rest of the model."""
            flat, now = relative(model._replace(levels=xp.where(among, 1, model.levels))), relative(model)
            spread = xp.maximum(_Rows.of(solution, flat, among).spread, 0)
            observed, expected = (spread * problem.row_totals(each) for each in now[:2])
            variance = xp.maximum(now.excess()[1], 2)
            best = (model.levels * observed + variance) / (expected + variance)
            # In a symmetric matrix both of an entry's levels move, so each takes half a step.
            return root(model.levels * best) if problem.parameters.structure.symmetric else best

        def improve(_: Array, model: Dispersions) -> Dispersions:
            powers, now = model._powers(z), relative(model)
            # Weighted so that the sums of the squares are matched, since those are what errors are made of.
            weighted = powers * xp.exp(model.trend @ powers)
            step = sweep_inverse(weighted * (now.expected + now.observed) @ powers.T / 2)
            model = model._replace(trend=model.trend + step @ (weighted @ (now.observed - now.expected)))
            if problem.X._cells() is None:
                return model
            for side in problem.parameters.structure.sides:
                among = xp.asarray(np.isin(places, places[side]))
                model = model._replace(levels=xp.where(among, levels(model, among), model.levels))
            return model

        return fori_loop(_ROUNDS, improve, start)


@portable()
def spreads(solution: Solution, X: Measurements, z: PerMeasurement) -> tuple[PerMeasurement, PerMeasurement]:
    """The relative scale of additive noise, in the data and in new outcomes. An outlier sways it little."""
    observations, fitted = solution.problem.observations, solution.estimate.z
    sizes, used = xp.abs(observations.y - fitted) * root(observations.precisions()), observations.used()
    sizes = ratio(sizes, xp.sum(sizes) / observations.size())
    # An absolute normal has this variance for its squared mean, where a square has 2.
    share = 2 / (np.pi / 2 - 1)
    model = Dispersions.of(solution, Squares(share * sizes, share * used, xp.ones_like(used)))
    return model.at(solution, solution.problem.X, fitted), model.at(solution, X, z)
