"""From a table's cells to its posterior."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from jlrs._engines.sampler.copula.chain import Chain
from jlrs._engines.sampler.copula.margins import Margin
from jlrs._engines.sampler.copula.model import Cells, Codes, Draw, Grid, PerVariable, shifts
from jlrs._engines.sampler.copula.posterior import Posterior
from jlrs._jax.host import in_numpy
from jlrs._jax.memory import require_memory
from jlrs._model import statuses
from jlrs._model.mixing import share_between_batches

_KEPT, _SLOWEST = 100, 0.25  # draws; the share of a variance that may lie between their batches
_SEARCH, _WARM_UP, _FIRST_THINNING, _LAST_THINNING = 30, 100, 2, 32
_WATCHED = 40  # variables
_MOST_BETWEEN = 32  # components of the effects that a draw's moments keep


class Moments(NamedTuple):
    """Of z over the rows: under one draw, or stacked. `root @ root.T` has the correlations off its diagonal."""

    centres: PerVariable
    deviations: PerVariable
    root: Float[np.ndarray, "*draws variables components"]
    levels: Float[np.ndarray, "*draws levels variables"]  # the correlations with each level's dummy


def leading_root(A: Float[np.ndarray, "variables columns"], most: int) -> Float[np.ndarray, "variables most"]:
    """Of `A @ A.T`, in its leading components."""
    if A.shape[1] <= A.shape[0]:
        return A @ np.linalg.eigh(A.T @ A)[1][:, ::-1][:, :most]
    values, vectors = np.linalg.eigh(A @ A.T)
    return (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1][:, :most]


def _moments(chain: Chain, named: int) -> Moments:
    """The rows have the weights of a Bayesian bootstrap, since their levels are a sample too."""
    draw, codes, (n, p) = chain.draw, chain.rows.codes, chain.cells.seen.shape
    weights, shift = chain.rng.dirichlet(np.ones(n)), np.broadcast_to(shifts(draw, codes), (n, p))
    shift, within = shift - (centres := weights @ shift), draw.shape / (draw.shape - 1)
    deviations = np.sqrt(within * (1 + np.sum(draw.loadings**2, axis=1)) + weights @ shift**2)
    between = leading_root(shift.T * weights**0.5, _MOST_BETWEEN) if chain.sizes else np.zeros((p, 0))
    levels = [np.zeros((0, p))]
    for own, size in zip(codes.T[:named], chain.sizes, strict=False):
        np.add.at(sums := np.zeros((size, p)), own, shift * weights[:, None])
        shares = np.bincount(own, weights, size)[:, None]
        levels.append(sums / np.sqrt(shares * (1 - shares)) / deviations)
    root = np.hstack([within**0.5 * draw.loadings, between]) / deviations[:, None]
    return Moments(centres, deviations, root, np.vstack(levels).astype(np.float32))


def _statistics(chain: Chain, margins: Sequence[Margin]) -> Float[np.ndarray, "watched watched+1"]:
    """The means and the mean products of the variables with most gaps, in normal scores, once those are drawn."""
    cells, draw, own, first = chain.cells, chain.draw, chain.rows, chain.layout.first
    z, watched = (
        own.scores @ draw.loadings.T + shifts(draw, own.codes),
        np.argsort(cells.seen.sum(0))[:_WATCHED],
    )
    starts = cells.starts[:, watched]
    for j, column in zip(watched, starts.T, strict=True):
        gaps, inner = cells.seen[:, j] == 0, draw.knots[j, 1 : len(margins[j].low)]
        column[gaps] += np.searchsorted(inner, chain.rng.normal(z[gaps, j], own.weights[gaps] ** -0.5))
    scores = (first.take(starts) + first.take(starts + 1)) / 2
    return scores.T @ np.pad(scores, ((0, 0), (0, 1)), constant_values=1) / len(z)


def _mixed(statistics: Float[np.ndarray, "draws watched watched+1"], rows: int) -> bool:
    """Whether little of each variable's error is slow to change. With no gaps its variance is 1 / rows."""
    variances = statistics.var(axis=0)
    slow = (
        np.reshape(
            share_between_batches(cast(Array, statistics.reshape(len(statistics), -1))), variances.shape
        )
        * variances
    )
    return bool(np.all(slow.sum(axis=1) <= _SLOWEST * np.sum(variances + 1 / rows, axis=1)))


@in_numpy
def sample(
    margins: Sequence[Margin],
    y: Grid,
    codes: Codes,
    sizes: Sequence[int],
    named: int,
    rank: int,
    rng: np.random.Generator,
    show: Callable[[str], None],
) -> tuple[Posterior, Moments]:
    """While the draws have not mixed, every other one is dropped, and the chain runs as long again.

    The groupings have these `sizes`, and the first `named` of them are variables of the table.
    """
    (n, p), gaps = y.shape, np.sum(codes < 0, axis=0) @ np.array(sizes, int)
    numbers = (
        n * (4 * rank**2 + 30 * p) + 5 * gaps + _KEPT * p * (3 * sum(sizes) + 2 * rank + 4 * _MOST_BETWEEN)
    )
    what = f"A table of {n:,} rows, {p:,} variables and {sum(sizes):,} levels"
    require_memory(
        what, 8 * numbers, "fit a sample of the rows, or leave out a variable of many levels", host=True
    )
    chain, thinning, sweeps = (
        Chain(margins, Cells.of(margins, y, codes), sizes, rank, rng),
        _FIRST_THINNING,
        0,
    )
    kept: list[tuple[Draw, Moments, np.ndarray]] = []
    while True:
        while len(kept) < _KEPT:
            for _ in range(thinning if sweeps else _WARM_UP):
                chain.sweep(searching=(sweeps := sweeps + 1) <= _SEARCH)
                show(f"sweep {sweeps}")
            kept.append((chain.draw, _moments(chain, named), _statistics(chain, margins)))
        draws, moments, statistics = jax.tree.map(lambda *each: np.array(each), *kept)
        if (mixed := _mixed(statistics, n)) or thinning == _LAST_THINNING:
            status = statuses.CONVERGED if mixed else statuses.MAX_STEPS
            return Posterior(
                margins, chain.parents, draws, moments.centres, moments.deviations, status, sweeps
            ), moments
        kept, thinning = kept[1::2], 2 * thinning
