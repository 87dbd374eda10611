"""Plots. Each function draws on the given matplotlib axes, or on new ones, and returns them."""

from jlrs.plots._checks import outcomes, residuals
from jlrs.plots._fits import convergence, embedding, rank_selection
from jlrs.plots._panels import counterfactual, event_study, placebos
from jlrs.plots._studies import coverage, error_against_n, error_ellipses, qq, sweep
from jlrs.plots._tables import imputations, loadings, scores

__all__ = [
    "convergence",
    "counterfactual",
    "coverage",
    "embedding",
    "error_against_n",
    "error_ellipses",
    "event_study",
    "imputations",
    "loadings",
    "outcomes",
    "placebos",
    "qq",
    "rank_selection",
    "residuals",
    "scores",
    "sweep",
]
