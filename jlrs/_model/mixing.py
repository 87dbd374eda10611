"""How much a chain's draws say, by the means of a few long batches."""

from jaxtyping import Array, Float

from jlrs._jax.host import xp
from jlrs._linalg.arithmetic import ratio

BATCHES = 10
DRIFTING = 0.9  # of a value's variance between the batches; a value that only drifts has 1.1


def share_between_batches(values: Float[Array, "draws m"]) -> Float[Array, " m"]:
    """The variance of the batches' means over that of the draws: a batch's effective size is its inverse."""
    size = len(values) // BATCHES
    if size == 0:
        return xp.ones(values.shape[1], values.dtype)
    values = values[-size * BATCHES :] - values[-1]
    between = xp.var(values.reshape(BATCHES, size, -1).mean(axis=1), axis=0, ddof=1)
    return ratio(between, xp.var(values, axis=0, ddof=1))


def effective_size(share: Array) -> Array:
    """The number of independent draws that they are worth. Slow draws make their own batches alike."""
    return ratio(BATCHES * xp.maximum(1 + 1 / (BATCHES - 1) - share, 0.2), share, xp.inf)
