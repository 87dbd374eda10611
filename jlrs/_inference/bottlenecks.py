"""Groups of rows and columns that share too few entries with the rest for one chain to turn them against it."""

from typing import cast

from jaxtyping import Array

from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.memo import memoised
from jlrs._jax.programs import portable
from jlrs._jax.types import Flag
from jlrs._linalg.arithmetic import probe
from jlrs._linalg.lapack import eigh, qr
from jlrs._measurements import Entries
from jlrs._model.posterior import Posterior

_NARROW = 0.8  # the mask's second singular value over its first; a group with no link to the rest has 1
_EASING = 3  # entries added to each degree, since a chain soon turns a few thin rows
_STEPS, _VECTORS = 8, 4


@memoised(most=8)
@portable()
def has_bottleneck(posterior: Posterior) -> Flag:
    """For a rectangular matrix, by the singular values of its mask, scaled by the degrees."""
    problem, structure = posterior.problem, posterior.parameters.structure
    if posterior.parameters.rank == 0 or min(structure.shape) < _VECTORS:
        return xp.array(False)
    X, used = cast(Entries, problem.X), problem.observations.used()
    down, across = structure.split(1 / (xp.asarray(problem.counts) + _EASING)[:, None])

    def times(vectors: Array) -> Array:
        return down**0.5 * X._sums(0, used, across * X._sums(1, used, down**0.5 * vectors))

    basis = fori_loop(_STEPS, lambda _, V: qr(times(V))[0], probe((len(down), _VECTORS), used.dtype))
    squares = eigh(basis.T @ times(basis))[0]
    return (squares[-2] > _NARROW**2 * squares[-1]) & (posterior.estimate.effective_rank > 0)
