"""Gamma factors of mean 1 on the rows' precisions, with a shape that is learned."""

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float

from jlrs._engines.sampler.model import Gammas
from jlrs._engines.sampler.variates import Variates
from jlrs._jax.host import on_host, xp
from jlrs._jax.types import PerRow

SHAPES = 2.0 ** np.arange(1, 11)  # equally likely: from rows that differ severalfold to rows that are alike


def evidence(counts: PerRow) -> Float[Array, " shapes"]:
    """The part of each shape's log likelihood that depends only on how many normal numbers each row has."""
    shapes, half = SHAPES.astype(counts.dtype), counts[:, None] / 2
    lgamma = (scipy if on_host() else jax.scipy).special.gammaln
    return (lgamma(shapes + half) - lgamma(shapes) - half * np.log(shapes)).sum(0)


def draw(counts: PerRow, squares: PerRow, constant: Array, variates: Variates) -> Gammas:
    """The shape with the factors integrated out, and then the factors. `constant` is the counts' `evidence`."""
    shapes = xp.asarray(SHAPES, squares.dtype)
    logarithms = xp.log1p((squares / 2).astype(np.float32) / SHAPES.astype(np.float32)[:, None])
    shape = shapes[variates.choice(constant - shapes * logarithms.sum(1) - logarithms @ (counts / 2))]
    return Gammas(variates.gamma(shape + counts / 2) / (shape + squares / 2), shape)
