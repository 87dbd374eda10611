"""The result of a fit."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs import _status, _tables
from jlrs._checks import one_of
from jlrs._estimator import inputs, queries
from jlrs._estimator.new_row import score_row
from jlrs._estimator.summary import factor_table, summarise
from jlrs._inference import intervals, targets
from jlrs._inference.certificate import Certificate, certify
from jlrs._inference.intervals import Interval, absorbed
from jlrs._inference.inverse import Inverse, invert
from jlrs._measurements import Entries, Labels, Measurements
from jlrs._model.layout import Layout
from jlrs._model.problem import Predictor
from jlrs._model.solution import Solution
from jlrs._status import Status
from jlrs._tracing import compiled, precise
from jlrs.losses import Loss
from jlrs.solvers._history import History

if TYPE_CHECKING:
    import pandas as pd


@compiled()
def _predict(predictor: Predictor, x: Array) -> Array:
    return jnp.where(predictor.X.valid(), predictor(x), jnp.nan)


class Fit(eqx.Module):
    """A fitted model. It is a pytree, and keeps its data so that intervals can be asked for later.

    The factor's columns are orthogonal and in order of falling norm, and each has its largest entry
    positive (the first, among ties). With effects, the factors are centred so that M holds no part of them;
    with an intercept too, the effects have mean zero. For entry (i, j), z is
    `offset + intercept + row_effects[i] + column_effects[j] + covariates @ coef + matrix()[i, j]`.
    """

    _solution: Solution
    _labels: Labels | None = eqx.field(static=True)
    _names: tuple[str, ...] = eqx.field(static=True)  # of the intercept and the covariates
    _penalised: bool = eqx.field(static=True)
    history: History | None = None

    @property
    def _layout(self) -> Layout:
        return self._solution.problem.layout

    @property
    def factor(self) -> Array:
        """theta, of shape (d, k); for a rectangular matrix, A stacked on B."""
        return self._layout.theta(self._solution.estimate.x)

    @property
    def factors(self) -> tuple[Array, Array]:
        """(L, R), with `M = L @ R.T`."""
        return jnp.vectorize(self._layout.structure.factors, signature="(h,k)->(a,k),(b,k)")(self.factor)

    @precise
    def matrix(self) -> Array:
        """The low-rank matrix M, without the intercept, effects and covariates."""
        L, R = self.factors
        return L @ R.mT

    @property
    def intercept(self) -> Array:
        """The intercept; 0 if the model has none."""
        coefficients = self._layout.split(self._solution.estimate.x)[1]
        return coefficients[..., : int(self._layout.intercept)].sum(-1)

    @property
    def coef(self) -> Array:
        """The coefficients of the covariates."""
        return self._layout.split(self._solution.estimate.x)[1][..., int(self._layout.intercept) :]

    @property
    def row_effects(self) -> Array:
        """The effect of each row; zeros if the model has none."""
        return (
            self._solution.estimate.x[..., queries.effect_positions(self._layout, 0)]
            * self._layout.row_effects
        )

    @property
    def column_effects(self) -> Array:
        """The effect of each column; zeros if the model has none."""
        return (
            self._solution.estimate.x[..., queries.effect_positions(self._layout, 1)]
            * self._layout.column_effects
        )

    @property
    def absorbed(self) -> Array:
        """For each covariate, whether the rest of the model can imitate it: whether its coefficient's
        variance is over 25 times what it would be if the factors and effects were known."""
        return absorbed(self._solution)[self._layout.intercept :]

    @property
    def ridge(self) -> Array:
        """The ridge that was given or chosen."""
        return self._solution.problem.ridge

    @property
    def loss(self) -> Loss:
        """The loss, with any parameters that the fit estimated."""
        return self._solution.problem.loss

    @property
    def objective(self) -> Array:
        """The minimised value, penalty included."""
        return self._solution.estimate.value

    @property
    def dispersion(self) -> Array:
        """The noise variance, RSS / (n - free parameters), for the Gaussian loss; 1 where it is fixed."""
        return self._solution.dispersion

    @property
    def effective_rank(self) -> Array:
        """How many columns of the factor are not zero."""
        return self._solution.estimate.effective_rank

    @property
    def steps(self) -> Array:
        """The number of solver steps."""
        return self._solution.estimate.steps

    @property
    def status(self) -> Status:
        """Why the solver stopped, and what to try if it failed."""
        return Status(self._solution.estimate.status)

    @property
    def converged(self) -> Array:
        """Whether the estimate is a finite local minimiser to the tolerance."""
        return self._solution.estimate.status == _status.CONVERGED

    def cells(self, rows: Any, cols: Any) -> Entries:
        """The entries with the given labels, as measurements for `predict` and `interval`.

        Give two lists of one length, or one label and a list. If the data had no labels, give positions.
        """
        return queries.cells(self, rows, cols)

    def predict(
        self,
        X: Measurements | None = None,
        *,
        scale: str = "link",
        covariates: Any = None,
        offset: Any = None,
    ) -> Array:
        """z for the measurements, or the expected outcome with `scale="response"`.

        Without X it gives the fitted values. Covariates and an offset that the fit had are taken as 0, with
        a warning, unless they are given; an offset that was one number carries over.
        """
        one_of("scale", scale, ("link", "response"))
        if self.steps.ndim:
            return jax.vmap(lambda fit: fit.predict(X, scale=scale, covariates=covariates, offset=offset))(
                self
            )
        z = _predict(queries.predictor(self, X, covariates, offset), self._solution.estimate.x)
        return self.loss.mean(z) if scale == "response" else z

    def _inverse(self, method: str) -> tuple[Inverse, str]:
        one_of("method", method, ("auto", "wald", "posterior"))
        if method == "auto":
            method = "posterior" if self._penalised else "wald"
        return invert(self._solution, self.ridge * (method == "posterior")), method

    def interval(
        self,
        target: Any,
        *,
        level: Any = 0.95,
        method: str = "auto",
        covariance: Any = "model",
        covariates: Any = None,
        offset: Any = None,
    ) -> Interval:
        """Confidence intervals.

        Args:
            target: measurements, for their z as in `predict`; a JAX function of M, such as `jnp.trace`; or
                "coef", "intercept", "row_effects" or "column_effects".
            level: the confidence level.
            method: "wald" inverts the expected information at the estimate; "posterior" adds the ridge to
                it first; "auto" is "posterior" for a fit with a ridge and "wald" otherwise.
            covariance: "model".
            covariates, offset: those of the target measurements.
        """
        one_of("covariance", covariance, ("model",))
        level = inputs.confidence(level, self.factor.dtype)
        function, index = queries.target(self, target, covariates, offset)
        inverse, method = self._inverse(method)
        return Interval(*intervals.wald(self._solution, inverse, function, level), level, method, index)

    def _factor_covariance(self, readout: Any, method: str) -> Array:
        target = targets.HorizontalChange(self._solution, readout)
        return intervals.covariances(self._solution, self._inverse(method)[0], target)

    def row_covariance(self, rows: Any = None, *, method: str = "auto") -> Array:
        """The (k, k) covariance of each row of the aligned `factor`, or of the rows at the given positions."""
        return self._factor_covariance(queries.factor_rows(self._layout, rows), method)

    def covariance(self, *, method: str = "auto") -> Array:
        """The (d', d') covariance of the factor's horizontal coordinates.

        For "psd" without effects they are those of `manifold.horizontal_basis(fit.factor)`.
        """
        return self._factor_covariance(queries.factor_coordinates(self._layout, self.factor), method)[0]

    def new_row(
        self,
        cols: Any,
        y: Any,
        *,
        level: Any = 0.95,
        loss: Any = None,
        covariates: Any = None,
        offset: Any = None,
        weights: Any = None,
    ) -> Interval:
        """The scores of a new row, and its effect if rows have them, from its outcomes y in the given columns.

        Nothing else is refitted. The intervals allow for the new outcomes' noise and for the error in the
        fitted columns. `cols` holds labels if the data had them. Give `loss` for new binomial trials.
        """
        return score_row(self, cols, y, level, loss, covariates, offset, weights)

    def to_frame(self) -> "pd.DataFrame":
        """The factor and the effects, with one line for each row of M and, unless it is symmetric, each column."""
        return factor_table(self)

    def certify(self) -> Certificate:
        """What can be proved about the estimate: that a local minimiser is near, and that it is global."""
        return certify(self._solution)

    def summary(self, level: float = 0.95) -> _tables.Report:
        """The model, how the fit went, and its main estimates, as text that also displays in a notebook."""
        return summarise(self, level)
