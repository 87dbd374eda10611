"""Rubin's rules."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from jlrs._data.checks import confidence_level
from jlrs._display import reports
from jlrs._inference.results import Interval, extended, interval_of
from jlrs._jax.imports import pd


class Pooled(Interval):
    """The `Interval` that `pool` gives. Its `df` has a value for each estimate.

    Attributes:
        missing_information: the fraction of the information on each estimate that the gaps took away.
        pvalue: of the two-sided test that it is zero.
    """

    missing_information: Float[np.ndarray, "*shape"]
    pvalue: Float[np.ndarray, "*shape"]

    def to_frame(self) -> "pd.DataFrame":
        """One row for each value, with its labels or positions."""
        return (
            super()
            .to_frame()
            .assign(
                **{name: np.ravel(getattr(self, name)) for name in ("pvalue", "df", "missing_information")}
            )
        )


def _read(number: int, result: Any, names: "pd.Index | None") -> tuple[np.ndarray, np.ndarray]:
    """Estimates and standard errors, in the order of the names if they carry labels."""
    found = []
    for values in result:
        if names is not None and isinstance(values, pd.Series) and not values.index.equals(names):
            if len(odd := values.index.symmetric_difference(names, sort=False)):
                raise ValueError(f"results[0] and results[{number}] differ: only one of them has {odd[0]!r}.")
            values = values.reindex(names)
        found.append(np.asarray(values, float))
    if np.any(found[1] < 0):
        raise ValueError(f"results[{number}] has a negative standard error: give (estimates, stderrs).")
    return found[0], found[1]


def _pair(number: int, result: Any) -> tuple[Any, Any]:
    if hasattr(result, "params") and hasattr(result, "bse"):
        return result.params, result.bse
    if isinstance(result, Interval):
        return result.estimate, result.stderr
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    raise ValueError(
        f"results[{number}] is a {type(result).__name__}, but it must be a fitted statsmodels model, an Interval "
        "or a pair (estimates, stderrs): analyse each imputed frame first."
    )


def pool(results: Iterable[object], *, df: float | None = None, level: float = 0.95) -> Pooled:
    """Combine the analyses of several imputed frames by Rubin's rules.

    The variance is the mean of the analyses' own, plus that between their estimates. The degrees of freedom are
    Barnard and Rubin's, as in R's mice.

    Args:
        results: one for each frame: a fitted statsmodels model, an `Interval`, or a pair (estimates, stderrs).
            Estimates that are pandas series are matched by their labels.
        df: the degrees of freedom that one analysis would have with no gaps. By default it is a statsmodels
            result's `df_resid`, and otherwise infinite.
        level: of the intervals.
    """
    given, level = list(results), float(confidence_level(level, float))
    pairs = [
        [each.T.stack() if isinstance(each, pd.DataFrame) else each for each in _pair(number, result)]
        for number, result in enumerate(given)
    ]
    if (m := len(pairs)) < 2:
        raise ValueError(f"results has {m} analyses, and pooling needs at least 2: use impute(draws=20).")
    names = pairs[0][0].index if isinstance(pairs[0][0], pd.Series) else None
    read = [_read(number, pair, names) for number, pair in enumerate(pairs)]
    if len(shapes := {values.shape for pair in read for values in pair}) > 1:
        raise ValueError(f"The estimates and standard errors must all have one shape, not {sorted(shapes)}.")
    if not (df := float(min(getattr(each, "df_resid", np.inf) for each in given) if df is None else df)) > 0:
        raise ValueError(f"df must be positive, not {df}.")
    estimates, stderrs = np.swapaxes(read, 0, 1)
    between = (1 + 1 / m) * estimates.var(0, ddof=1)
    total = np.mean(stderrs**2, 0) + between
    share = between / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = np.inf if np.isinf(df) else (df + 1) / (df + 3) * df * (1 - share)
        freedom = 1 / (share**2 / (m - 1) + 1 / observed)
        estimate, stderr = np.asarray(estimates.mean(0)), np.asarray(total**0.5)
        pvalue = 2 * scipy.special.stdtr(freedom, -np.abs(estimate / stderr))
    half = np.where(freedom > 0, scipy.special.stdtrit(freedom, (1 + level) / 2) * stderr, np.inf)
    labels: tuple[Hashable, ...] = () if names is None else tuple(names)
    index = reports.Names(labels) if labels else getattr(given[0], "_index", None)
    found = interval_of(
        estimate, stderr, level, index, "pooled", limits=(estimate - half, estimate + half), df=freedom
    )
    return extended(found, Pooled, missing_information=share + (1 - share) * 2 / (freedom + 3), pvalue=pvalue)
