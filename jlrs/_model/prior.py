"""Normal priors on the factor and the effects."""

import equinox as eqx
from jaxtyping import Array, Float

from jlrs._jax.host import Module, xp
from jlrs._jax.programs import portable
from jlrs._jax.types import BySide, Embedding, Factor, Flat, PerComponent, Scalar
from jlrs._model.parameters import Parameters
from jlrs._model.penalty import Penalty


class Prior(Module):
    """The standard deviations that `fit(prior="auto")` learned, as posterior means.

    They are those of the rows about what their features predict.

    Attributes:
        factor: of the entries of each component, which so adds a term with a standard deviation of
            `factor**2` to M. It is 0 for a component that the data do not prove.
        row_effects, column_effects: of the effects; 0 if the model has none.
        noise: of an outcome of weight 1, where the loss estimates it; else 1. It is the root of `Fit.dispersion`.
    """

    factor: PerComponent
    row_effects: Scalar
    column_effects: Scalar
    noise: Scalar

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


def for_each_row(parameters: Parameters, values: Array) -> Array:
    """What is given for each side of M, repeated for that side's rows of the embedding."""
    counts = parameters.structure.shape[: len(values)]
    return xp.concatenate(
        [xp.broadcast_to(each, (count, *each.shape)) for each, count in zip(values, counts, strict=True)]
    )


def for_each_side(parameters: Parameters, values: Array) -> Array:
    """The sum over each side's rows of the embedding."""
    return xp.stack([values[side].sum(0) for side in parameters.structure.sides])


class NormalPenalty(Penalty):
    """Minus the log density of the priors, in the loss's units. A slot that is not in use has a variance of 0."""

    variances: BySide
    dispersion: Scalar
    parameters: Parameters = eqx.field(static=True)

    _portable = True

    def _precisions(self) -> Embedding:
        return for_each_row(
            self.parameters, self.dispersion / xp.where(self.variances > 0, self.variances, 1)
        )

    def __call__(self, factor: Factor, effects: Float[Array, "height kinds"]) -> Scalar:
        return xp.sum(self._precisions() * xp.hstack([factor, effects]) ** 2) / 2

    def curvature(self, parameters: Parameters, x: Flat) -> Flat:
        return parameters.join(self._precisions(), xp.zeros_like(parameters.split(x)[1]))

    def gradient(self, parameters: Parameters, x: Flat) -> Flat:
        return self.curvature(parameters, x) * x

    def as_ridge(self) -> Scalar:
        return xp.full_like(self.dispersion, xp.nan)

    @portable()
    def deviations(self) -> Prior:
        """As users see them, for one fit or a stack."""
        k, deviations = self.parameters.rank, xp.sqrt(self.variances)
        effects = deviations[..., k:].sum(-1)
        factor = xp.sqrt(deviations[..., 0, :k] * deviations[..., -1, :k])
        return Prior(factor, effects[..., 0], effects[..., -1], xp.sqrt(self.dispersion))
