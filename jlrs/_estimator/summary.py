"""The summary of a fit."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jlrs import _tables
from jlrs._estimator.notes import warnings_for
from jlrs.losses import NegativeBinomial

if TYPE_CHECKING:
    import pandas as pd


def _facts(fit: Any) -> dict[str, str]:
    solution = fit._solution
    problem, layout = solution.problem, solution.problem.layout
    n = int(np.sum(problem.used()))
    facts = {
        "matrix": str(layout.structure),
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
    if isinstance(fit.loss, NegativeBinomial):
        facts["dispersion"] = f"{float(fit.loss.dispersion):.4g}"
    if layout.effects:
        facts["effects"] = " and ".join(["rows"] * layout.row_effects + ["columns"] * layout.column_effects)
    values = np.sum(np.asarray(fit.factors[0]) ** 2, axis=0) * layout.structure.signs
    facts["eigenvalues" if layout.structure.symmetric else "singular values"] = ", ".join(
        f"{v:.4g}" for v in values
    )
    return facts


def overview(fit: Any) -> _tables.Report:
    """The facts of a `Fit` that cost nothing to show."""
    if fit.steps.ndim:
        return _tables.Report.of(
            "Low-rank fits", {"matrix": fit._layout.structure, "status": fit.status.counts()}
        )
    return _tables.Report.of("Low-rank fit", _facts(fit), *[f"{fit.status.message}."] * (not fit.converged))


def summarise(fit: Any, level: float) -> _tables.Report:
    """The facts of a `Fit`, then its coefficients, then its notes."""
    if fit.steps.ndim:
        return overview(fit)
    layout, parts = fit._layout, []
    if kinds := ["intercept"] * layout.intercept + ["coef"] * bool(layout.covariates):
        import pandas as pd

        covariance = "model" if fit.loss.likelihood else "sandwich"
        found = [fit.interval(kind, level=level, covariance=covariance) for kind in kinds]
        parts.append(
            f"Coefficients, with {100 * level:g}% intervals ({found[0].method}, {covariance} errors)"
        )
        parts.append(pd.concat([interval.to_frame() for interval in found]))
    return _tables.Report.of("Low-rank fit", _facts(fit), *parts, *warnings_for(fit))


def factor_table(fit: Any) -> "pd.DataFrame":
    """`Fit.to_frame`."""
    if fit.steps.ndim:
        raise ValueError("A table shows one fit: take fit i with jax.tree.map(lambda a: a[i], fits).")
    layout = fit._layout
    sides = list(fit._labels or map(range, layout.structure.shape))[: 2 - layout.structure.symmetric]
    table = np.asarray(layout.split(fit._solution.estimate.x)[0])
    names = [f"factor {j + 1}" for j in range(layout.rank)] + ["effect"] * layout.effects
    frame = _tables.frame(
        dict(zip(names, table.T, strict=True)), _tables.Names((*sides[0], *sum(map(tuple, sides[1:]), ())))
    )
    frame.insert(0, "axis", np.repeat(["row", "column"][: len(sides)], list(map(len, sides))))
    return frame
