"""Groups of rows and columns that share too few entries with the rest for one chain to turn them against it."""

from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Array, Bool

from jlrs._jax.host import xp
from jlrs._jax.loops import each, fori_loop
from jlrs._jax.memo import memoised
from jlrs._jax.programs import portable
from jlrs._jax.types import Directions, Flat
from jlrs._linalg.arithmetic import probe, ratio
from jlrs._linalg.lapack import eigh, qr
from jlrs._measurements import Entries
from jlrs._model.posterior import Posterior

_NARROW = 0.8  # the mask's second singular value over its first; a group with no link to the rest has 1
_EASING = 3  # entries added to each degree, since a chain soon turns a few thin rows
_STEPS, _VECTORS = 8, 4
_PROBES, _APART = 2048, 0.7  # cells, and the root mean square gap between chains there, in standard errors
_STRETCH = 2.0**10


class Cuts(NamedTuple):
    """Some ways to cut the rows and the columns in two, and whether each is narrow."""

    sides: Bool[Array, "cuts height"]
    narrow: Bool[Array, " cuts"]


@memoised(most=8)
@portable()
def cuts_of(posterior: Posterior) -> Cuts:
    """For a rectangular matrix, by the singular vectors of its mask, scaled by the degrees."""
    problem, structure = posterior.problem, posterior.parameters.structure
    if posterior.parameters.rank == 0 or min(structure.shape) < _VECTORS:
        return Cuts(xp.zeros((0, structure.height), bool), xp.zeros(0, bool))
    X, used = cast(Entries, problem.X), problem.observations.used()
    down, across = structure.split(1 / (xp.asarray(problem.counts) + _EASING)[:, None])

    def in_columns(vectors: Array) -> Array:
        return across * X._sums(1, used, down**0.5 * vectors)

    def times(vectors: Array) -> Array:
        return down**0.5 * X._sums(0, used, in_columns(vectors))

    basis = fori_loop(_STEPS, lambda _, V: qr(times(V))[0], probe((len(down), _VECTORS), used.dtype))
    squares, axes = eigh(basis.T @ times(basis))
    # Within a group these are nearly constant.
    places = xp.vstack([down**0.5 * (vectors := basis @ axes), in_columns(vectors)])
    counts, proven = xp.asarray(problem.counts), posterior.estimate.effective_rank > 0
    narrow = (squares > _NARROW**2 * squares[-1]) & proven
    return Cuts((places > counts @ places / xp.sum(counts)).T[:-1], narrow[:-1])


@portable()
def with_turned_groups(posterior: Posterior, cuts: Cuts, estimates: Directions) -> Directions:
    """The chains' estimates, and for each cut two that move every entry across it, if the chains disagree there.

    A few chains miss most modes, so an entry on which they happen to agree is no better known than the rest.
    """
    parameters, x = posterior.parameters, posterior.estimate.x
    height, width = parameters.structure.shape
    rows, cols = np.random.default_rng(0).integers([[height], [width]], size=(2, _PROBES), dtype=np.int32)

    def entries(other: Flat) -> Array:
        left, right = parameters.factors(other)
        return xp.sum(left[rows] * right[cols], axis=1)

    own, cost = entries(x), _PROBES * (parameters.width + 1)
    variances = posterior.mean_of(lambda drawn: (entries(drawn) - own) ** 2, cost)
    between = cuts.sides[:, rows] != cuts.sides[:, height + cols]
    gaps = ratio((each(entries, estimates) - own) ** 2, variances) - _APART**2
    loose = cuts.narrow & xp.any(gaps @ between.T.astype(x.dtype) > 0, axis=0)
    stretch = np.repeat(np.array([_STRETCH, 1 / _STRETCH], x.dtype), (height, width))
    factors = xp.where(cuts.sides & loose[:, None], stretch, 1)
    factors = xp.vstack([factors, 1 / factors])
    return xp.vstack(
        [estimates, each(lambda by: parameters.with_theta(x, parameters.theta(x) * by[:, None]), factors)]
    )
