"""The result of a fit."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._api import confidence, factor_errors, new_measurements, prediction, queries, ranking, wald
from jlrs._api import draws as drawing
from jlrs._api.errors.choice import errors_for
from jlrs._api.errors.interface import Request
from jlrs._api.new_measurements import Selection
from jlrs._api.new_row import Outcomes, predict_new, score_column, score_row
from jlrs._api.queries import TargetLike
from jlrs._api.summary import factor_table, overview, summarise
from jlrs._api.to_arviz import to_arviz
from jlrs._data.arguments import KnownParts
from jlrs._data.covariates import CovariatesLike
from jlrs._data.metadata import Metadata
from jlrs._display import reports
from jlrs._inference import readout
from jlrs._inference.certificate import Certificate, certify
from jlrs._inference.results import Ellipses, Interval, TestResult
from jlrs._inference.robust import Cluster
from jlrs._io import archive, fits
from jlrs._jax.derivatives import refuse_derivatives
from jlrs._jax.driver import filling_the_device
from jlrs._jax.imports import pd
from jlrs._jax.memory import require_memory
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.types import Numbers, Path, Positions, Seed
from jlrs._measurements import Entries, Measurements
from jlrs._model.parameters import Parameters
from jlrs._model.prior import NormalPenalty, Prior
from jlrs._model.solution import Solution
from jlrs._model.statuses import Status
from jlrs.losses import Loss, LossLike
from jlrs.solvers._history import History

P = ParamSpec("P")
T = TypeVar("T")


class Fit(reports.Shown, eqx.Module):
    """A fitted model. It is a pytree, and keeps its data so that intervals can be asked for later.

    The factor's components, its columns, are orthogonal and in order of falling norm, and each has its largest
    entry positive (the first, among ties). With effects, the factors are centred so that M holds no part of them;
    with an intercept too, the effects have mean zero. For entry (i, j), z is
    `offset + intercept + row_effects[i] + column_effects[j] + covariates @ coef + matrix()[i, j]`.

    With a prior these are posterior means: the factor holds the leading components of the mean of M, and the
    effects have mean zero only in expectation. Components that do not stand out from the noise are called
    unproven. They are small, and come last among those of their sign.
    """

    _solution: Solution
    _metadata: Metadata = eqx.field(static=True)
    history: History | None = None

    @property
    def _parameters(self) -> Parameters:
        return self._solution.parameters

    @outside_any_mesh
    def _each(
        self, function: Callable[Concatenate[Solution, Metadata, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Apply a function to this fit, or to each of the fits that `vmap` has stacked into it."""
        if self.steps.ndim:
            return jax.vmap(lambda fit: fit._each(function, *args, **kwargs))(self)
        with filling_the_device(self, args, kwargs):
            return function(self._solution, self._metadata, *args, **kwargs)

    def _read(
        self, function: Callable[Concatenate[Solution, P], Array], *args: P.args, **kwargs: P.kwargs
    ) -> Array:
        return self._each(lambda solution, _: function(solution, *args, **kwargs))

    def _factor_rows(self, rows: Selection | None, cols: Selection | None) -> Positions:
        """Where those of some rows and columns of M stand in the factor."""
        return factor_errors.factor_rows(self._solution, self._metadata, rows, cols).selector

    def _contents(self) -> tuple[dict[str, archive.Json], dict[str, np.ndarray]]:
        return fits.contents(self._solution, self._metadata, self.history)

    def _effects(self, axis: int, present: bool) -> Array:
        x, places = self._solution.estimate.x, queries.effect_positions(self._parameters, axis)
        return (
            self._read(readout.linear_terms, places)
            if present
            else jnp.zeros((*x.shape[:-1], len(places)), x.dtype)
        )

    @property
    def factor(self) -> Array:
        """theta, of shape (d, k); for a rectangular matrix, A stacked on B."""
        return self._read(readout.factor)

    @property
    def factors(self) -> tuple[Array, Array]:
        """(L, R), with `M = L @ R.T`. For a Hermitian matrix R is the conjugate of L."""
        structure = self._parameters.structure
        return jnp.vectorize(structure.natural_factors, signature="(h,k)->(a,k),(b,k)")(
            structure.stacked(self.factor)
        )

    def matrix(self) -> Array:
        """The low-rank matrix M, without the intercept, effects and covariates."""
        size = self.steps.size * math.prod(self._parameters.structure.shape) * self.objective.dtype.itemsize
        require_memory("The matrix", size, "use fit.factors, or fit.predict for the entries that you need")
        return self._read(readout.matrix)

    @property
    def intercept(self) -> Array:
        """The intercept; 0 if the model has none."""
        return self._read(readout.linear_terms, queries.coefficient_positions(self._parameters)[0]).sum(-1)

    @property
    def coef(self) -> Array:
        """The coefficients of the covariates."""
        return self._read(readout.linear_terms, queries.coefficient_positions(self._parameters)[1])

    @property
    def row_effects(self) -> Array:
        """The effect of each row; zeros if the model has none."""
        return self._effects(0, self._parameters.row_effects)

    @property
    def column_effects(self) -> Array:
        """The effect of each column; zeros if the model has none."""
        return self._effects(1, self._parameters.column_effects)

    @property
    def absorbed(self) -> Array:
        """For each covariate, whether the rest of the model can imitate it, so that the data say little about it.

        Its coefficient's variance is then over 25 times what it would be with known factors and effects.
        """
        return self._each(lambda *fit: errors_for(*fit).absorbed())[..., self._parameters.intercept :]

    @property
    def ridge(self) -> Array:
        """The ridge that was given or chosen; NaN with a prior."""
        return self._solution.problem.penalty.as_ridge()

    @property
    def prior(self) -> Prior | None:
        """The standard deviations that `prior="auto"` learned; None without it."""
        penalty = self._solution.problem.penalty
        return penalty.deviations() if isinstance(penalty, NormalPenalty) else None

    @property
    def y(self) -> Array:
        """The outcomes that were fitted."""
        return self._read(readout.outcomes)

    @property
    def loss(self) -> Loss:
        """The loss, with any parameters that the fit estimated."""
        return self._solution.loss

    @property
    def objective(self) -> Array:
        """The minimised value, penalty included; with a prior, the sum of the losses at the estimate."""
        return self._solution.estimate.value

    @property
    def dispersion(self) -> Array:
        """The noise variance, RSS / (n - free parameters), for the Gaussian loss; 1 where it is fixed.

        With a prior it is the posterior mean of the entries' average noise variance. Under Huber's loss it
        comes from residuals that are cut off at `delta`, so it is below the variance even of normal noise.
        """
        return self._solution.dispersion

    @property
    def effective_rank(self) -> Array:
        """How many components of the factor are not zero; with a prior, how many stand out from the noise."""
        return self._solution.estimate.effective_rank

    @property
    def steps(self) -> Array:
        """The number of solver steps; with a prior, of sweeps."""
        return self._solution.estimate.steps

    @property
    def status(self) -> Status:
        """Why the solver stopped, and what to try if it failed."""
        return Status(self._solution.estimate.status)

    @property
    def converged(self) -> Array:
        """Whether the estimate is a finite local minimiser to the tolerance, or a prior's draws have mixed."""
        return self._solution.converged

    def cells(self, rows: Selection, cols: Selection) -> Entries:
        """The entries with the given labels, as measurements for `predict` and `interval`.

        Give two lists of one length, or one label and a list. If the data had no labels, give positions.
        """
        return new_measurements.cells(self._solution, self._metadata, rows, cols)

    def predict(
        self,
        X: Measurements | None = None,
        *,
        scale: str = "link",
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
    ) -> Array:
        """z for the measurements, or the expected outcome with `scale="response"`.

        Without X it gives the fitted values. With X, give the covariates and the offset if the fit had them,
        or 0 to leave one out; an offset that was one number carries over. With a prior both scales give
        posterior means.
        """
        return self._each(prediction.predict, X, scale, KnownParts(covariates, offset))

    def residuals(self) -> Array:
        """Pearson residuals: each outcome less its fitted mean, over its standard deviation.

        For a general loss that is minus its derivative in z, scaled likewise. If the model holds they have mean 0
        and a variance near 1. A measurement with a weight of 0 gets NaN.
        """
        return self._read(readout.residuals)

    def interval(
        self,
        target: TargetLike,
        *,
        level: Numbers = 0.95,
        method: str = "auto",
        covariance: str | Cluster = "auto",
        scale: str = "link",
        simultaneous: bool = False,
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
        exact: bool = False,
        replicates: int = 400,
        key: Seed = 0,
    ) -> Interval:
        """Confidence intervals.

        Args:
            target: measurements, for their z as in `predict`; a `Contrast` of them; a JAX function of M; or
                "coef", "intercept", "row_effects", "column_effects", "eigenvalues" or "singular_values".
            level: the confidence level.
            method: "wald" inverts the expected information at the estimate and uses normal quantiles.
                "corrected" also removes the second-order bias, and uses Student's quantiles where the noise
                is estimated. "posterior" adds the ridge to the information. Near the edge of a value's range
                the limits of these two lean away from it. "bootstrap" takes the bias and the standard error
                from refits. "debiased" undoes a ridge's or a prior's shrinkage by one step.
                "profile" gives likelihood-ratio limits, which need not be symmetric, for a few refits each.
                "auto" is "corrected", or "posterior" if the fit has a prior, a ridge or a traced one.
            covariance: "auto" gives the model's errors unless the residuals show more noise, or uneven noise,
                and then follows them. "model" always trusts the likelihood, "sandwich" uses the residuals alone,
                and `Cluster(groups)` allows dependence. With the last two, a bootstrap reweights the data.
            scale: "response" maps the intervals through the loss's mean.
            simultaneous: whether the level is the chance that all the intervals hold together.
            covariates, offset: those of the target measurements.
            exact: solve for every standard error, even for many entries of a large fit.
            replicates, key: the bootstrap's number of refits and its random key or seed.
        """
        terms = KnownParts(covariates, offset)
        request = Request(level, method, covariance, scale, simultaneous, exact, replicates, key, terms)
        return self._each(confidence.interval, target, request)

    def prediction_interval(
        self,
        X: Measurements,
        *,
        level: Numbers = 0.95,
        method: str = "auto",
        covariance: str | Cluster = "auto",
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
        weights: Numbers | None = None,
        loss: LossLike | None = None,
        key: Seed = 0,
    ) -> Interval:
        """Intervals for new outcomes of the measurements, allowing for their noise and for the error in z.

        They have a closed form for the Gaussian loss, and come from 4,000 draws otherwise. `weights` are the
        new outcomes' precisions, and `loss` gives new binomial trials. The rest are as in `interval`.

        With a prior, `method="conformal"` refits to most of the data, split by `key`, and takes the width from the
        errors on the rest. The intervals are centred on that refit, and hold whether or not the model does.
        """
        request = Request(level, method, covariance, key=key, terms=KnownParts(covariates, offset))
        return self._each(prediction.prediction_interval, X, request, weights, loss)

    def draw(
        self,
        target: TargetLike,
        draws: int,
        key: Seed = 0,
        *,
        method: str = "auto",
        covariance: str | Cluster = "auto",
        scale: str = "link",
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
    ) -> Array:
        """Joint draws of a target, of shape (draws, *its shape). The arguments are those of `interval`.

        With a prior they are the chain's, in random order; more than the fit kept take further chains, which
        each cost a fit. Otherwise they are from the normal or Student's distribution that `interval` rests on,
        bent as its limits are. A value without a finite interval is NaN.
        """
        request = Request(0.95, method, covariance, scale, key=key, terms=KnownParts(covariates, offset))
        return self._each(drawing.draw, target, draws, request)

    def wald_test(
        self,
        target: TargetLike,
        value: Numbers = 0.0,
        *,
        method: str = "auto",
        covariance: str | Cluster = "auto",
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
    ) -> TestResult:
        """Test that every value of a target equals `value`. The arguments are those of `interval`.

        Where that would use Student's quantiles, the p-value is from the F distribution.
        """
        return self._each(wald.wald_test, target, value, method, covariance, KnownParts(covariates, offset))

    def row_covariance(
        self,
        rows: Selection | None = None,
        cols: Selection | None = None,
        *,
        method: str = "auto",
        covariance: str | Cluster = "auto",
    ) -> Array:
        """The (k, k) covariance of each row of the aligned `factor`.

        `rows` and `cols` pick those that belong to some rows and some columns of M, by label as in `cells`.
        For many rows of a large fit it is the checked approximation that `interval` uses for entries.
        """
        chosen = factor_errors.factor_rows(self._solution, self._metadata, rows, cols)
        return self._each(factor_errors.factor_covariance, chosen, method, covariance, chosen.selector)

    def row_ellipses(
        self,
        rows: Selection | None = None,
        cols: Selection | None = None,
        *,
        level: float = 0.95,
        method: str = "auto",
        covariance: str | Cluster = "auto",
    ) -> Ellipses:
        """Confidence ellipsoids for rows of the factor, up to its rotation. The rest go to `row_covariance`."""
        radius = factor_errors.radius(self._solution, level)
        covariances = self.row_covariance(rows, cols, method=method, covariance=covariance)
        centres = self.factor[..., self._factor_rows(rows, cols), :]
        proven = 1 if self.prior is None else self.prior.factor[..., None, :] > 0
        return Ellipses(centres * proven, covariances, radius)

    def covariance(self, *, method: str = "auto", covariance: str | Cluster = "auto") -> Array:
        """The (d', d') covariance of the factor's horizontal coordinates.

        For "psd" without effects they are those of `manifold.horizontal_basis(fit.factor)`.
        """
        return self._each(factor_errors.coordinate_covariance, method, covariance)

    def new_row(
        self,
        cols: Selection,
        y: Numbers,
        features: CovariatesLike | None = None,
        *,
        level: Numbers = 0.95,
        loss: LossLike | None = None,
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> Interval:
        """The scores of a new row, and its effect if rows have them, from its outcomes y in the given columns.

        Nothing else is refitted. The intervals allow for the new outcomes' noise and for the error in the
        fitted columns. `cols` holds labels if the data had them. Give `loss` for new binomial trials.
        With a prior or a ridge they are posterior intervals, and a row with no outcomes gets the prior.
        NaN in y is skipped, and a matrix or a frame of outcomes gives a line for each of its rows. `features` are
        the row's own, if the fit had any; without them it counts as average.
        """
        return self._each(
            score_row, cols, Outcomes(y, features, loss, KnownParts(covariates, offset), weights), level
        )

    def new_column(
        self,
        rows: Selection,
        y: Numbers,
        features: CovariatesLike | None = None,
        *,
        level: Numbers = 0.95,
        loss: LossLike | None = None,
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> Interval:
        """As `new_row`, for a new column with outcomes y in the given rows. For several, y is a matrix."""
        new = Outcomes(y, features, loss, KnownParts(covariates, offset), weights)
        return self._each(score_column, rows, new, level)

    def predict_new(
        self,
        Y: Numbers,
        features: CovariatesLike | None = None,
        *,
        level: Numbers = 0.95,
        scale: str = "link",
        loss: LossLike | None = None,
        covariates: CovariatesLike | None = None,
        offset: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> Interval:
        """With a prior, intervals for z in every cell of new rows, given what Y holds of them, with no refit.

        Y has a line for each new row and NaN for a gap. A frame is matched by its columns' labels, and need not
        have them all. The rest are as in `new_row` and `interval`.
        """
        new = Outcomes(Y, features, loss, KnownParts(covariates, offset), weights)
        return self._each(predict_new, new, level, scale)

    def top(
        self,
        rows: Selection,
        n: int = 10,
        *,
        level: Numbers = 0.95,
        scale: str = "link",
        covariates: Mapping[Hashable, object] | float | None = None,
        offset: float | None = None,
    ) -> "pd.DataFrame":
        """Recommendations: each row's n columns with the highest z, among those that it has no outcome for.

        The frame has `row`, `col`, `estimate`, `lower` and `upper`, best first. For a fit with covariates,
        give a dict with one value of each, or 0. Those values and the offset hold for every column alike.
        """
        request = Request(level, scale=scale)
        return ranking.top(self._solution, self._metadata, rows, n, request, covariates, offset)

    def to_arviz(self, chains: int = 2, key: Seed = 1) -> Any:
        """With a prior, the draws of the coefficients, effects, singular values and dispersion, for ArviZ.

        R-hat needs several chains. The first is the fit's own, and each further one costs a fit.
        """
        return to_arviz(self._solution, self._metadata, chains, key)

    def to_frame(self) -> "pd.DataFrame":
        """The factor and the effects, with one line for each row of M and, unless it is symmetric, each column.

        With a prior it has every component up to the rank's limit. Interpret only those whose `prior.factor`
        is positive.
        """
        return factor_table(self._solution, self._metadata)

    def certify(self) -> Certificate:
        """What can be proved about the estimate: that a local minimiser is near, and that it is global."""
        if not self._solution.is_minimiser:
            raise ValueError(
                "A fit with a prior gives posterior means, and only a minimiser of the losses has a certificate."
            )
        return self._each(lambda solution, _: certify(refuse_derivatives(solution, "a certificate").padded()))

    def summary(self, level: float = 0.95) -> reports.Report:
        """The model, how the fit went, and its main estimates, as text that also displays in a notebook."""
        return summarise(self._solution, self._metadata, level)

    def save(self, path: Path) -> None:
        """Write the fit, with its data and labels, to one file. A crash leaves any old file whole."""
        archive.write(path, "fit", *self._contents())

    def _report(self) -> reports.Report:
        return overview(self._solution)
