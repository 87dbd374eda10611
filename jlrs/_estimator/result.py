"""The result of a fit."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs import _status, _tables
from jlrs._checks import one_of, require, warn
from jlrs._estimator import inputs
from jlrs._estimator.summary import summarise
from jlrs._inference import intervals, targets
from jlrs._inference.certificate import Certificate, certify
from jlrs._inference.intervals import Interval
from jlrs._inference.inverse import Inverse, invert
from jlrs._measurements import Entries, Labels, Measurements
from jlrs._model.layout import Layout
from jlrs._model.problem import Predictor
from jlrs._model.solution import Solution
from jlrs._status import Status
from jlrs._tracing import as_pytree, cast_floats, compiled, concrete, precise
from jlrs.losses import Loss
from jlrs.manifold import horizontal_basis
from jlrs.solvers._history import History


@compiled()
def _predict(predictor: Predictor, x: Array) -> Array:
    return jnp.where(predictor.X.valid(), predictor(x), jnp.nan)


def _take_rows(rows: Array, change: Array) -> Array:
    return change[rows]


def _coordinates(basis: Array, change: Array) -> Array:
    return jnp.tensordot(basis, change, 2)[None]


class Fit(eqx.Module):
    """A fitted model. It is a pytree, and keeps its data so that intervals can be asked for later.

    The factor's columns are orthogonal and in order of falling norm, and each has its largest entry
    positive (the first, among ties).
    """

    _solution: Solution
    _labels: Labels | None = eqx.field(static=True)
    _penalised: bool = eqx.field(static=True)
    history: History | None = None

    @property
    def _layout(self) -> Layout:
        return self._solution.problem.layout

    @property
    def factor(self) -> Array:
        """theta, of shape (d, k)."""
        return self._layout.theta(self._solution.estimate.x)

    @property
    def factors(self) -> tuple[Array, Array]:
        """(L, R), with `M = L @ R.T`."""
        return jnp.vectorize(self._layout.structure.factors, signature="(h,k)->(a,k),(b,k)")(self.factor)

    @precise
    def matrix(self) -> Array:
        """The low-rank matrix M, without the intercept."""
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

    def _predictor(self, X: Measurements | None, offset: Any) -> Predictor:
        fitted = self._solution.problem.predictor
        if X is None:
            return fitted
        if inputs.measurements(X).shape != fitted.X.shape:
            raise ValueError(
                f"X measures a matrix of shape {X.shape}, but the fit has shape {fitted.X.shape}."
            )
        dtype = self._solution.estimate.x.dtype
        if offset is not None:
            offset = inputs.each("offset", offset, len(X), dtype)
        elif fitted.offset is not None and fitted.offset.ndim == 0:
            offset = fitted.offset
        elif fitted.offset is not None and concrete(self):
            warn("The fit has an offset, which is taken as 0 here. Pass offset= to set it.")
        return cast_floats(
            Predictor(X.as_target(self._layout.structure.symmetric), self._layout, None, offset), dtype
        )

    def predict(self, X: Measurements | None = None, *, scale: str = "link", offset: Any = None) -> Array:
        """z for the measurements, or the expected outcome with `scale="response"`.

        Without X it gives the fitted values. An offset that was one number carries over to new measurements.
        """
        one_of("scale", scale, ("link", "response"))
        if self.steps.ndim:
            return jax.vmap(lambda fit: fit.predict(X, scale=scale, offset=offset))(self)
        z = _predict(self._predictor(X, offset), self._solution.estimate.x)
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
        offset: Any = None,
    ) -> Interval:
        """Confidence intervals.

        Args:
            target: measurements, for their z as in `predict`; a JAX function of M, such as `jnp.trace`; or
                "coef", for the intercept.
            level: the confidence level.
            method: "wald" inverts the expected information at the estimate; "posterior" adds the ridge to
                it first; "auto" is "posterior" for a fit with a ridge and "wald" otherwise.
            covariance: "model".
            offset: the offset of the target measurements.
        """
        one_of("covariance", covariance, ("model",))
        level, index = inputs.confidence(level, self.factor.dtype), None
        if isinstance(target, Measurements):
            function: Any = self._predictor(target, offset)
            if isinstance(target, Entries):
                index = _tables.Cells(target.rows, target.cols, self._labels)
        elif isinstance(target, str) and target == "coef":
            function, index = targets.Coefficients(self._layout), _tables.Names(("intercept",))
        elif callable(target):
            function = targets.OfMatrix(as_pytree(target), self._layout)
        else:
            raise ValueError(
                "target must be measurements or a function of M; for <C, M> use jlrs.Dense(C[None])."
            )
        inverse, method = self._inverse(method)
        return Interval(*intervals.wald(self._solution, inverse, function, level), level, method, index)

    def _factor_covariance(self, readout: Any, method: str) -> Array:
        target = targets.HorizontalChange(self._solution, readout)
        return intervals.covariances(self._solution, self._inverse(method)[0], target)

    def row_covariance(self, rows: Any = None, *, method: str = "auto") -> Array:
        """The (k, k) covariance of each row of the aligned factor, or of the rows at the given positions."""
        height = self._layout.structure.height
        rows = np.arange(height) if rows is None else jnp.atleast_1d(jnp.asarray(rows))
        require("rows", rows, (rows >= 0) & (rows < height), f"the factor has {height} rows")
        return self._factor_covariance(jax.tree_util.Partial(_take_rows, rows), method)

    def covariance(self, *, method: str = "auto") -> Array:
        """The (d', d') covariance of the factor's coordinates in `manifold.horizontal_basis(fit.factor)`."""
        readout = jax.tree_util.Partial(_coordinates, horizontal_basis(self.factor))
        return self._factor_covariance(readout, method)[0]

    def certify(self) -> Certificate:
        """What can be proved about the estimate: that a local minimiser is near, and that it is global."""
        return certify(self._solution)

    def summary(self, level: float = 0.95) -> _tables.Report:
        """The model, how the fit went, and its main estimates, as text that also displays in a notebook."""
        return summarise(self, level)
