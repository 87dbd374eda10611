"""Products in float32, for the start and the inner iterations of a float64 solve."""

from jax.typing import DTypeLike

from jlrs._jax.arrays import rough_sums
from jlrs._jax.host import Module, xp
from jlrs._jax.types import Left, Pair, PerMeasurement, Products, Right, Scalar
from jlrs._measurements.base import Measurements, to_single, unit_of


def _bound(w: PerMeasurement) -> Scalar:
    """The sum of the absolute values, which takes one pass; or 1."""
    return unit_of(rough_sums(xp.abs(w))[0])


class SinglePrecision(Module):
    """Measurements in float32, divided by `unit`. Their products read half the bytes.

    Every operand is scaled into float32's range, the factors column by column, so units do not matter.
    """

    X: Measurements
    unit: Scalar

    @classmethod
    def of(cls, X: Measurements, dtype: DTypeLike) -> "SinglePrecision | None":
        """None unless the problem is in float64 and X gains from such a version."""
        found = X.single() if dtype == xp.float64 else None
        return found and cls(*found)

    def adjoint(self, w: PerMeasurement) -> Products:
        """`Measurements.adjoint`, to float32's precision."""
        largest = _bound(w)
        multiply = self.X.adjoint(to_single(w, largest))

        def product(L: Left, R: Right) -> Pair:
            left, right = unit_of(L, 0), unit_of(R, 0)
            GR, GL = multiply(to_single(L, left), to_single(R, right))
            return GR * (largest * self.unit * right), GL * (largest * self.unit * left)

        return product

    def curvature(self, w: PerMeasurement, L: Left, R: Right) -> Products:
        """`Measurements.curvature`, to float32's precision."""
        heaviest, left, right = _bound(w), xp.max(xp.abs(L), 0), xp.max(xp.abs(R), 0)
        multiply = self.X.curvature(
            to_single(w, heaviest), to_single(L, unit_of(L, 0)), to_single(R, unit_of(R, 0))
        )

        def product(dL: Left, dR: Right) -> Pair:
            dL, dR = dL * right, dR * left
            largest = unit_of(xp.vstack([dL, dR]))
            GR, GL = multiply(to_single(dL, largest), to_single(dR, largest))
            scale = heaviest * self.unit * largest * self.unit
            return GR * (scale * right), GL * (scale * left)

        return product
