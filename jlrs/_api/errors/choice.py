"""Which errors a method and a covariance stand for. Nothing else asks which engine made a fit's estimate."""

from jlrs._api import new_measurements
from jlrs._api.errors.from_draws import FromDraws
from jlrs._api.errors.from_information import FromInformation
from jlrs._api.errors.interface import Errors, is_robust
from jlrs._data.checks import one_of
from jlrs._data.metadata import Metadata
from jlrs._inference.doubts import announce
from jlrs._inference.robust import Cluster
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Count
from jlrs._model import statuses
from jlrs._model.posterior import Posterior
from jlrs._model.solution import Solution
from jlrs.losses import Ordinal

METHODS = ("auto", "wald", "corrected", "posterior", "debiased")


def _under_priors(posterior: Posterior, method: str, covariance: str | Cluster) -> Errors:
    if method not in ("posterior", "debiased"):
        raise ValueError(
            f'method="{method}" is for a fit that minimises its losses. With a prior '
            'use "posterior", or "debiased" to remove their shrinkage.'
        )
    if isinstance(covariance, Cluster):
        raise ValueError(
            "A fit with a prior takes no clusters. Its effects and its factor already allow for dependence within "
            'a row or a column, so for those use effects="both" and leave out covariance. For other groups, fit '
            "with a rank and no prior."
        )
    if method == "debiased":
        return FromInformation(posterior, method, covariance)
    if is_robust(covariance):
        raise ValueError(
            "Posterior intervals rest on the model that the priors were learned in. Pass "
            'method="debiased" with this covariance, or use prediction_interval(method="conformal").'
        )
    return FromDraws(posterior, method, covariance)


def errors_for(
    solution: Solution,
    metadata: Metadata,
    method: str = "auto",
    covariance: str | Cluster = "auto",
    *,
    refits: bool = False,
) -> Errors:
    """With "auto" resolved and any clusters lined up with the measurements, if both suit the fit."""
    one_of("method", method, (*METHODS, *["bootstrap", "profile"] * refits))
    if not isinstance(covariance, Cluster):
        one_of("covariance", covariance, ("auto", "model", "sandwich"))
    else:
        covariance = covariance._aligned(new_measurements.layout_for(solution, metadata, None))
    if method == "auto":
        method = "posterior" if metadata.penalised else "corrected"
    if isinstance(solution, Posterior):
        return _under_priors(solution, method, covariance)
    if method == "profile" and isinstance(solution.loss, Ordinal) and solution.loss.adaptive:
        raise ValueError("A profile would take the learned thresholds as known: use the default method.")
    if method == "profile" and is_robust(covariance):
        raise ValueError(
            "A profile rests on the likelihood, so it takes no other covariance: use the default method."
        )
    return FromInformation(solution, method, covariance)


def warn_of(doubts: Count, solution: Solution) -> None:
    if concrete(doubts, solution.estimate.status) and int(solution.estimate.status) == statuses.CONVERGED:
        announce(doubts)
