"""Conditional means and generalised least squares, for units whose outcomes share one covariance over time.

Each unit has a free level, so the precision is that of its contrasts. The work grows with the hidden cells alone.
"""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from jlrs._panel.design import Grid, Mask

Covariance: TypeAlias = Float[np.ndarray, "periods periods"]
PerUnit: TypeAlias = Float[np.ndarray, " units"]
Stack: TypeAlias = Float[np.ndarray, "units periods columns"]
_JITTER = 1e-12  # on the normal equations' diagonal, since time effects are free up to a constant


def precision_of(covariance: Covariance) -> Covariance:
    """The inverse, with the level projected out."""
    inverse = np.linalg.inv(covariance + np.trace(covariance) / len(covariance) ** 2)
    inverse, level = (inverse + inverse.T) / 2, inverse.sum(axis=0)
    return inverse - np.outer(level, level / level.sum())


class Kriging:
    """For one precision and one set of visible cells. Every unit must have one."""

    def __init__(self, precision: Covariance, visible: Mask) -> None:
        self.precision, self.visible, self._blocks = precision, visible, []
        hidden = np.sum(~visible, axis=1)
        for count in np.unique(hidden[hidden > 0]):
            units = np.flatnonzero(hidden == count)
            periods = np.nonzero(~visible[units])[1].reshape(len(units), count)
            distinct = periods[:1] if np.all(periods == periods[0]) else periods
            inverses = np.linalg.inv(precision[distinct[:, :, None], distinct[:, None]])
            self._blocks.append((units, periods, inverses))

    def completed(self, values: Grid) -> Grid:
        """With each hidden cell at its conditional mean."""
        values = np.where(self.visible, values, 0)
        for units, periods, covariances in self._blocks:
            pulls = np.take_along_axis(values[units] @ self.precision, periods, 1)
            values[units[:, None], periods] = -(covariances @ pulls[..., None])[..., 0]
        return values

    def uncertainty(self, weights: PerUnit) -> Covariance:
        """The weighted sum of the hidden cells' conditional covariances."""
        found = np.zeros_like(self.precision)
        for units, periods, covariances in self._blocks:
            if len(covariances) == 1:
                found[periods[0, :, None], periods[0]] += weights[units].sum() * covariances[0]
            else:
                np.add.at(
                    found, (periods[:, :, None], periods[:, None]), weights[units, None, None] * covariances
                )
        return found

    def information(self, weights: PerUnit) -> Covariance:
        """The weighted sum of the precisions of what each unit shows."""
        return weights.sum() * self.precision - self.precision @ self.uncertainty(weights) @ self.precision

    def regress_on_time(
        self, columns: Stack, weights: PerUnit
    ) -> tuple[Float[np.ndarray, "periods columns"], Stack]:
        """The time effects of each column, and what they leave of it, completed."""
        columns, information = np.moveaxis(columns, 2, 0), self.information(weights)
        sums = self.precision @ np.transpose([weights @ self.completed(each) for each in columns])
        jitter = _JITTER * (information.diagonal().max() or 1) * np.eye(len(information))
        effects = np.linalg.solve(
            information + information.diagonal().mean() / len(information) + jitter, sums
        )
        return effects, np.dstack(
            [self.completed(each - own) for each, own in zip(columns, effects.T, strict=True)]
        )

    def inner(self, completed: Stack, weights: PerUnit) -> Float[np.ndarray, "units columns columns"]:
        """Each unit's part of the normal equations."""
        pulled = np.tensordot(completed, self.precision, (1, 0))
        return weights[:, None, None] * (pulled @ completed)

    def left_out(self, completed: Grid) -> Grid:
        """The error of each visible cell, if its unit's other ones predict it; 0 if there is no other."""
        own = np.tile(self.precision.diagonal(), (len(completed), 1))
        for units, periods, covariances in self._blocks:
            rows = self.precision[periods[: len(covariances)]]
            own[units] -= np.sum(rows * (covariances @ rows), axis=1)
        others = self.visible & (self.visible.sum(axis=1, keepdims=True) > 1)
        return np.divide(completed @ self.precision, own, np.zeros_like(own), where=others)
