"""Solvers. Each works with no tuning, under `jit` and `vmap`."""

from jlrs._model.objective import Point
from jlrs.solvers._afgd import AFGD
from jlrs.solvers._agd import AGD
from jlrs.solvers._fgd import FGD
from jlrs.solvers._gradient_start import GradientStart
from jlrs.solvers._loop import Solver, Step, line_search
from jlrs.solvers._newton import Newton
from jlrs.solvers._objective import Objective
from jlrs.solvers._optax import Optax
from jlrs.solvers._projection import project_aligned

__all__ = [
    "AFGD",
    "AGD",
    "FGD",
    "GradientStart",
    "Newton",
    "Objective",
    "Optax",
    "Point",
    "Solver",
    "Step",
    "line_search",
    "project_aligned",
]
