"""An approximate inverse of the information, for conjugate gradients."""

import equinox as eqx
from jaxtyping import Array

from jlrs._jax.host import Module, xp
from jlrs._jax.types import Factor, Flat
from jlrs._linalg.blocks import sweep_inverse
from jlrs._model.objective import Metric
from jlrs._model.parameters import Parameters

HIGHEST_RANK = 10  # above it, a system of rank^2 unknowns costs more than the iteration that it saves


class Preconditioner(Module):
    """The inverse of the information's diagonal blocks, halved along the span of the factor's own columns.

    A change `theta @ C` moves M through both of its factors at once, so its curvature is twice what the
    blocks say. Left alone, that costs one iteration of the four or so that a solve takes.
    """

    blocks: Metric  # inverted
    theta: Factor  # its orbit
    spans: tuple[Array, ...]  # for each side of M, the inverse of the blocks' Gram matrix over C
    parameters: Parameters = eqx.field(static=True)

    def __init__(self, parameters: Parameters, x: Flat, metric: Metric) -> None:
        self.parameters, self.blocks = parameters, metric.inverse()
        self.theta = parameters.structure.orbit(parameters.theta(x))
        k = parameters.rank

        def span(rows: slice) -> Array:
            theta = self.theta[rows]
            gram = xp.tensordot(theta[:, :, None] * theta[:, None, :], metric.rows[rows, :k, :k], (0, 0))
            return sweep_inverse(gram.transpose(0, 2, 1, 3).reshape(theta.shape[1] * k, -1))

        self.spans = tuple(map(span, self._sides()))

    def _sides(self) -> list[slice]:
        return self.parameters.structure.sides if 0 < self.theta.shape[1] <= HIGHEST_RANK else []

    def __call__(self, r: Flat) -> Flat:
        parameters, z, halves = self.parameters, self.blocks(r), []
        for rows, inverse in zip(self._sides(), self.spans, strict=True):
            theta = self.theta[rows]
            C = inverse @ (theta.T @ parameters.theta(r)[rows]).ravel()
            halves.append(theta @ C.reshape(-1, parameters.rank) / 2)
        return parameters.with_theta(z, parameters.theta(z) - xp.vstack(halves)) if halves else z
