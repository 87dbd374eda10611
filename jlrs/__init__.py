"""Fit a low-rank matrix from noisy measurements, and say how sure the fit is."""

from jlrs import datasets, losses, manifold, plots, solvers, theory
from jlrs._checks import FitWarning
from jlrs._estimator.fitting import fit
from jlrs._estimator.minimize import minimize
from jlrs._estimator.objective import objective
from jlrs._estimator.result import Fit, load
from jlrs._estimator.selection import select_rank
from jlrs._inference.contrast import Contrast
from jlrs._inference.results import Interval
from jlrs._inference.robust import Cluster
from jlrs._measurements import Dense, Entries, Measurements, Pauli, RankOne, observed
from jlrs._readers import from_frame, from_networkx, from_sparse
from jlrs._status import Status
from jlrs._studies.plan import Plan, plan
from jlrs._studies.simulate import simulate
from jlrs._studies.study import Study
from jlrs._studies.sweep import Sweep, sweep

__version__ = "0.1.0"
__all__ = [
    "Cluster",
    "Contrast",
    "Dense",
    "Entries",
    "Fit",
    "FitWarning",
    "Interval",
    "Measurements",
    "Pauli",
    "Plan",
    "RankOne",
    "Status",
    "Study",
    "Sweep",
    "datasets",
    "fit",
    "from_frame",
    "from_networkx",
    "from_sparse",
    "load",
    "losses",
    "manifold",
    "minimize",
    "objective",
    "observed",
    "plan",
    "plots",
    "select_rank",
    "simulate",
    "solvers",
    "sweep",
    "theory",
]
