"""What inference returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike

from jlrs import _reports
from jlrs._inference.doubts import reasons
from jlrs._tracing import concrete, on_device
from jlrs._types import AnyArray, Count, Scalar

if TYPE_CHECKING:
    import pandas as pd


class Interval(eqx.Module):
    """Intervals, each array in the shape of the target.

    Where the data do not determine a value, or the fit did not converge, `stderr` is infinite and the
    interval is unbounded.

    Attributes:
        estimate, stderr, lower, upper, level: the intervals. A corrected estimate has its bias removed.
        df: the degrees of freedom of the quantile; infinite for a normal one.
        method, covariance: those that were used.
        approximate: whether a large problem's randomised or local approximation was used.
    """

    estimate: Array
    stderr: Array
    lower: Array
    upper: Array
    level: Array
    df: Array
    _doubts: Array
    _index: _reports.Index
    method: str = eqx.field(static=True)
    covariance: str = eqx.field(static=True)
    approximate: bool = eqx.field(static=True)

    @classmethod
    def _of(
        cls,
        values: Sequence[AnyArray],
        level: ArrayLike,
        index: _reports.Index,
        method: str,
        *,
        df: ArrayLike = np.inf,
        doubts: ArrayLike = 0,
        covariance: str = "model",
        approximate: bool = False,
    ) -> "Interval":
        """From the estimate, its standard error and the two ends. NumPy arrays stay what they are."""
        convert = np.asarray if isinstance(values[0], np.ndarray) else on_device
        dtype = values[0].dtype
        estimate, stderr, lower, upper, level, df, doubts = cast(
            tuple[Array, ...], (*values, convert(level, dtype), convert(df, dtype), convert(doubts, np.int32))
        )
        return cls(estimate, stderr, lower, upper, level, df, doubts, index, method, covariance, approximate)

    @property
    def doubtful(self) -> Array:
        """Whether the diagnostic distrusts these intervals. On concrete arrays it also warns."""
        return self._doubts != 0

    @property
    def doubts(self) -> list[str]:
        """The diagnostic's reasons."""
        return reasons(self._doubts)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each value, with its labels or positions."""
        columns = {name: getattr(self, name) for name in ("estimate", "stderr", "lower", "upper")}
        return _reports.frame(columns, self._index)

    def _report(self) -> _reports.Report:
        kind = ", ".join(
            [
                self.method,
                *[self.covariance] * (self.covariance != "model"),
                *["approximate"] * self.approximate,
            ]
        )
        title = f"{100 * float(np.max(self.level)):g}% intervals ({kind})"
        return _reports.Report.of(
            title, {}, self.to_frame(), *(f"In doubt: {reason}." for reason in self.doubts)
        )

    def __repr__(self) -> str:
        return self._report() if concrete(self) else "Interval(traced)"

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


class TestResult(NamedTuple):
    """A statistic on the chi-squared scale, its degrees of freedom and its p-value."""

    statistic: Scalar | float
    df: Count | float
    pvalue: Scalar | float


class Ellipses(NamedTuple):
    """For each row, the region `(u - centre) @ inv(covariance) @ (u - centre) <= radius**2`.

    With a prior it lies in the columns that were kept, so take `pinv`; stacked fits then have a radius each.
    """

    centres: Array
    covariances: Array
    radius: float | list[float]
