"""The outcomes and their weights, and every sum over measurements."""

import equinox as eqx
import numpy as np

from jlrs._jax.host import Module, xp
from jlrs._jax.padding import beside, capacity, pad
from jlrs._jax.tracing import replace
from jlrs._jax.types import Flag, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import ratio


class Observations(Module):
    """Outcomes with precision weights. Padding has a weight of zero, as has whatever else is left out."""

    y: PerMeasurement
    weights: PerMeasurement | None = None
    is_padded: bool = eqx.field(static=True, default=False)  # to its capacity
    # The fewest that are in use, where one program serves several numbers of measurements.
    least: int | None = eqx.field(static=True, default=None)
    # Further measurements, which sufficient statistics stand for.
    summarised: int = eqx.field(static=True, default=0)

    def __len__(self) -> int:
        return self.y.shape[-1]

    @property
    def nominal(self) -> int:
        """The number of measurements that a fit is planned for."""
        return capacity(self.least or len(self) + self.summarised)

    def weigh(self, values: PerMeasurement, finite: bool = False) -> PerMeasurement:
        """Times the weights. A weight of zero removes even an infinite value, unless they are known `finite`."""
        if self.weights is None:
            return values
        return self.weights * (
            values if finite else xp.where((self.weights > 0) | xp.isfinite(values), values, 0)
        )

    def precisions(self) -> PerMeasurement:
        """The weights, with ones where none were given."""
        return xp.ones_like(self.y) if self.weights is None else self.weights

    def used(self) -> PerMeasurement:
        """1 for each measurement with a positive weight, else 0."""
        return (self.precisions() > 0).astype(self.y.dtype)

    def size(self) -> Scalar:
        """How many measurements are used."""
        return self._listed() + self.summarised

    def _listed(self) -> Scalar:
        return xp.asarray(len(self), self.y.dtype) if self.weights is None else xp.sum(self.used())

    def mean(self, values: PerMeasurement | float) -> Scalar:
        """The plain mean over the measurements that are used."""
        return ratio(xp.sum(xp.where(self.used() > 0, values, 0)), self._listed())

    def reweighted(self, multipliers: PerMeasurement) -> "Observations":
        return replace(self, weights=self.weigh(multipliers.astype(self.y.dtype)))

    def valid(self) -> Flag:
        """The checks that raise on concrete input, for input that was traced."""
        good, weights = xp.all(xp.isfinite(self.y)), self.weights
        if weights is None:
            return good
        return good & xp.all(xp.isfinite(weights) & (weights >= 0)) & xp.any(weights > 0)

    def padded(self) -> "Observations":
        """Concrete observations at their capacity."""
        weights = np.zeros(capacity(len(self)), self.y.dtype)
        weights[: len(self)] = 1 if self.weights is None else self.weights
        return Observations(pad(self.y), beside(weights, self.y), is_padded=True)
