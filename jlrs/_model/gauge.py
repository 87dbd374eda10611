"""Projection off the gauge directions, without forming them."""

import dataclasses

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.host import Module, xp
from jlrs._jax.types import Flat
from jlrs._linalg.blocks import sweep_inverse
from jlrs._model.objective import Metric
from jlrs._model.parameters import Invariances, Parameters


class HorizontalProjection(Module):
    """Removes a vector's part along the gauge, in the metric of the information's blocks.

    On each side of M, a gauge direction moves every row by the same affine map of that row of the orbit. So the
    directions are held as those small maps, and a projection costs no more than one product with the blocks.
    """

    metric: Metric
    rows: Float[Array, "height columns"]  # the factor's orbit, and a column of ones
    maps: Float[Array, "directions sides columns width"]
    coefficients: Float[Array, "directions coefficients"]
    inverse_gram: Float[Array, "directions directions"]
    parameters: Parameters = eqx.field(static=True)

    def __init__(self, parameters: Parameters, free: Invariances, x: Flat, metric: Metric) -> None:
        k, sides = parameters.rank, parameters.structure.sides
        self.parameters = parameters
        self.metric = metric
        columns = parameters.structure.orbit(parameters.theta(x))
        self.rows = xp.hstack([columns, xp.ones((len(columns), 1), x.dtype)])
        # The maps can be read off the gauge of a small factor whose rows are the unit vectors and zero.
        small = dataclasses.replace(
            parameters, structure=dataclasses.replace(parameters.structure, shape=(k + 1, k + 1))
        )
        units = np.tile(np.eye(small.structure.height // len(sides), k, dtype=x.dtype), (len(sides), 1))
        at = small.with_theta(xp.zeros(small.size, x.dtype), xp.asarray(units))
        images, self.coefficients = small.split(small.gauge(at, free))
        images = images.reshape(len(images), len(sides), parameters.structure.parts, k + 1, parameters.width)
        linear = (images[:, :, :, :k] - images[:, :, :, k:]).reshape(
            len(images), len(sides), len(self.rows.T) - 1, parameters.width
        )
        self.maps = xp.concatenate([linear, images[:, :, 0, k:]], axis=2)

        gram = self.coefficients @ metric.coef @ self.coefficients.T
        for side, maps in zip(sides, self.maps.swapaxes(0, 1), strict=True):
            rows = self.rows[side]
            moments = xp.tensordot(rows[:, :, None] * rows[:, None, :], metric.rows[side], (0, 0))
            gram = gram + xp.tensordot(xp.tensordot(maps, moments, ((1, 2), (0, 2))), maps, ((1, 2), (1, 2)))
        self.inverse_gram = sweep_inverse(gram)

    def __call__(self, v: Flat) -> Flat:
        if len(self.maps) == 0:
            return v
        sides = self.parameters.structure.sides
        embedding, coefficients = self.parameters.split(self.metric(v))
        moments = xp.stack([self.rows[side].T @ embedding[side] for side in sides])
        amounts = self.inverse_gram @ (xp.tensordot(self.maps, moments, 3) + self.coefficients @ coefficients)
        maps = xp.tensordot(amounts, self.maps, 1)
        motion = xp.vstack([self.rows[side] @ each for side, each in zip(sides, maps, strict=True)])
        return v - self.parameters.join(motion, amounts @ self.coefficients)
