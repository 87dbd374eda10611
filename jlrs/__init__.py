"""Fit a low-rank matrix from noisy measurements, and say how sure the fit is."""

import importlib
from types import ModuleType

from jlrs import datasets, losses, manifold, plots, solvers, theory
from jlrs._api.comparison import compare
from jlrs._api.fitting import fit
from jlrs._api.minimize import minimize
from jlrs._api.objective import objective
from jlrs._api.readers import from_frame, from_networkx, from_sparse, observed
from jlrs._api.result import Fit
from jlrs._api.selection import select_rank
from jlrs._data.checks import FitWarning
from jlrs._inference.contrast import Contrast
from jlrs._inference.results import Interval
from jlrs._inference.robust import Cluster
from jlrs._io.loading import load
from jlrs._measurements import Dense, Entries, Measurements, Pauli, RankOne
from jlrs._model.statuses import Status
from jlrs._panel.panel import Panel, fit_panel
from jlrs._studies.plan import Plan, plan
from jlrs._studies.simulate import simulate
from jlrs._studies.study import Study
from jlrs._studies.sweep import Sweep, sweep
from jlrs._table.pooling import pool
from jlrs._table.table import Table, fit_table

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
    "Panel",
    "Pauli",
    "Plan",
    "RankOne",
    "Status",
    "Study",
    "Sweep",
    "Table",
    "compare",
    "datasets",
    "fit",
    "fit_panel",
    "fit_table",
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
    "pool",
    "select_rank",
    "simulate",
    "solvers",
    "sweep",
    "theory",
]


def __getattr__(name: str) -> ModuleType:
    if name == "sklearn":  # an extra, and slow to import
        return importlib.import_module("jlrs.sklearn")
    raise AttributeError(f"module 'jlrs' has no attribute {name!r}")
