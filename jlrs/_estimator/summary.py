"""The summary of a fit."""

from typing import Any

import numpy as np

from jlrs import _tables
from jlrs._estimator.notes import warnings_for


def summarise(fit: Any, level: float) -> _tables.Report:
    """The facts of a `Fit`, then its tables, then its notes."""
    solution = fit._solution
    problem, layout = solution.problem, solution.problem.layout
    n, (rows, columns) = int(np.sum(problem.used())), layout.structure.shape
    facts = {
        "matrix": f"{rows} x {columns}, {layout.structure.name}, rank {layout.rank}",
        "loss": fit.loss.name,
        "measurements": f"{n:,}",
        "free parameters": f"{n - float(solution.estimate.freedom):,.0f}",
        "ridge": f"{float(fit.ridge):.4g}",
        "objective": f"{float(fit.objective):.6g}",
        "status": f"{fit.status.name} after {int(fit.steps)} steps",
    }
    if fit.loss.estimates_dispersion:
        facts["noise s.d."] = f"{float(fit.dispersion) ** 0.5:.4g}"
    if fit.effective_rank < layout.rank:
        facts["matrix"] += f" (effective rank {int(fit.effective_rank)})"
    facts["eigenvalues"] = ", ".join(f"{value:.4g}" for value in np.sum(np.asarray(fit.factor) ** 2, axis=0))
    parts = []
    if layout.size > layout.table_size:
        coefficients = fit.interval("coef", level=level)
        parts += [
            f"Coefficients, with {100 * level:g}% intervals ({coefficients.method})",
            coefficients.to_frame(),
        ]
    return _tables.Report.of("Low-rank fit", facts, *parts, *warnings_for(solution, fit._labels))
