"""Solvers. Each works with no tuning, under `jit` and `vmap`."""

from jlrs.solvers._loop import Solver
from jlrs.solvers._newton import Newton

__all__ = ["Newton", "Solver"]
