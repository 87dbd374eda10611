"""What a user should be told about a finished fit, in words."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jlrs import _status
from jlrs.losses import Binomial, Logistic, Poisson

_SHOWN = 8


def _listed(fit: Any, rows: np.ndarray, detail: Callable[[int], str]) -> str:
    """Rows of the table as "row 3" or "column 'Chad'", each with a detail."""
    height, items = fit._layout.structure.shape[0], []
    for row in map(int, rows[:_SHOWN]):
        axis, i = (0, row) if row < height else (1, row - height)
        label = tuple(fit._labels)[axis][i] if fit._labels else i
        items.append(f"{('row', 'column')[axis]} {label!r} {detail(row)}")
    return "; ".join(items) + (f"; and {len(rows) - _SHOWN} more" if len(rows) > _SHOWN else "")


def _converged(fit: Any) -> bool:
    return int(fit.status) == _status.CONVERGED  # on the host, so that nothing is compiled


def _failure(fit: Any) -> Iterator[str]:
    y, notes = np.asarray(fit._solution.problem.y), []
    if not _converged(fit):
        notes.append(f"Not converged ({fit.status.name}): {fit.status.message}.")
    if (notes or isinstance(fit.loss, Logistic)) and len(y) > 1 and not np.ptp(y):
        notes.append(
            f'The outcomes are all alike ({y[0]:g}): if unlisted pairs are zeros, pass absent="zero".'
        )
    if notes:
        yield " ".join(notes)


def _rounded(fit: Any) -> Iterator[str]:
    y = np.asarray(fit._solution.problem.y)
    if fit.loss.estimates_dispersion and 0 < np.ptp(y) < 10_000 * np.finfo(y.dtype).eps * abs(y[0]):
        yield (
            f"The outcomes vary too little beside their level of {y[0]:.3g} for {y.dtype} to resolve the fit: "
            f"subtract a constant{', or set jax_enable_x64' * (y.dtype == np.float32)}."
        )


def _rows(fit: Any) -> Iterator[str]:
    counts, separated = (
        np.asarray(fit._solution.problem.counts).astype(int),
        np.asarray(fit._solution.estimate.separated),
    )
    if separated.any():
        rows = _listed(
            fit, np.flatnonzero(separated), lambda row: "(high)" if separated[row] > 0 else "(low)"
        )
        yield f"The effect is infinite, and has no finite interval, where the outcomes are all at one end: {rows}."
    needed = np.maximum((int(fit.effective_rank) + fit._layout.has_effect) * (float(fit.ridge) == 0), 1)
    if len(thin := np.flatnonzero((counts < needed) & (separated == 0))):
        rows = _listed(
            fit,
            thin,
            lambda i: f"has {counts[i]} observation{'s' * int(counts[i] != 1)} and needs {needed[i]}",
        )
        yield f"Undetermined, so without finite intervals: {rows}."


def _overdispersion(fit: Any) -> Iterator[str]:
    ratio, freedom = float(fit._solution.estimate.score_ratio), float(fit._solution.estimate.freedom)
    counts = isinstance(fit.loss, Poisson) or (isinstance(fit.loss, Binomial) and np.max(fit.loss.trials) > 1)
    if counts and _converged(fit) and freedom > 0 and ratio > max(1.5, 1 + 6 * (2 / freedom) ** 0.5):
        mend = 'loss="negative_binomial" or ' * isinstance(fit.loss, Poisson)
        yield (
            f"The outcomes are overdispersed: their variance is {ratio:.3g} times the {fit.loss.name} model's, so "
            f'its intervals are too narrow. Use {mend}covariance="sandwich".'
        )


def _mirrored(fit: Any) -> Iterator[str]:
    problem = fit._solution.problem
    if not (problem.layout.structure.symmetric and problem.X.cellwise):
        return
    rows, cols = np.asarray(problem.X.rows), np.asarray(problem.X.cols)
    if np.count_nonzero(rows < cols) != np.count_nonzero(rows > cols) or not _converged(fit):
        return
    y = np.asarray(problem.weigh(problem.y), float)
    terms = np.sin(np.minimum(rows, cols) + 2**0.5 * np.maximum(rows, cols)) * y * np.sign(rows - cols)
    exact = np.allclose(np.asarray(problem.weigh(fit.predict())), y, 0, 1e-4 * np.abs(y).max())
    if not exact and abs(terms.sum()) < 1e-12 * np.abs(terms).sum():
        yield (
            "Every entry comes with a mirror image of the same value. Copies count as independent measurements, "
            "which makes intervals too narrow: keep one triangle."
        )


def _absorbed(fit: Any) -> Iterator[str]:
    if fit._layout.covariates and _converged(fit) and (absorbed := np.asarray(fit.absorbed)).any():
        names = ", ".join(map(repr, np.array(fit._names[fit._layout.intercept :], object)[absorbed]))
        yield (
            f"The low-rank term or the other terms can absorb {names}, wholly or nearly: the data say little "
            "about such a coefficient. Drop the covariate, or lower the rank."
        )


def warnings_for(fit: Any) -> list[str]:
    """The notes on a `Fit` that deserve a warning."""
    checks = (_failure, _rounded, _rows, _overdispersion, _mirrored, _absorbed)
    return [note for check in checks for note in check(fit)]
