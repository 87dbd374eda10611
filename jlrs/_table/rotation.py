"""Rotations of loadings."""

from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import Float

Loadings = Float[np.ndarray, "*batch variables rank"]
Turn = Float[np.ndarray, "*batch rank rank"]
_STEPS, _SETTLED = 500, 1e-8
_STARTS = 10  # varimax has local maxima


def _polar(A: Turn) -> Turn:
    U, _, Vt = np.linalg.svd(A)
    return U @ Vt


def _principal(loadings: Loadings, start: Turn) -> tuple[Turn, np.ndarray]:
    """The turn that makes the columns orthogonal."""
    return np.linalg.eigh(loadings.mT @ loadings)[1][..., ::-1], np.zeros(loadings.shape[:-2])


def _varimax(loadings: Loadings, start: Turn) -> tuple[Turn, np.ndarray]:
    """The turn nearest the start that most spreads the squared loadings, and that spread.

    As Kaiser did, it first gives every variable's loadings the same length.
    """
    lengths = np.linalg.norm(loadings, axis=-1, keepdims=True)
    units, turn = loadings / np.where(lengths > 0, lengths, 1), start
    for _ in range(_STEPS):
        turned = units @ turn
        # The added multiple of the turn keeps a step from overshooting, as it does on a simple structure.
        slope = units.mT @ (turned**3 - turned * np.mean(turned**2, axis=-2, keepdims=True))
        turn, last = (
            _polar(slope + np.sum(units**2, axis=(-2, -1), keepdims=True) / (2 * start.shape[-1]) * turn),
            turn,
        )
        if np.abs(turn - last).max() < _SETTLED:
            break
    return turn, np.var((units @ turn) ** 2, axis=-2).sum(axis=-1)


ROTATIONS: dict[str | None, Callable[[Loadings, Turn], tuple[Turn, np.ndarray]]] = {
    None: _principal,
    "varimax": _varimax,
}


def _turn_for(loadings: Loadings, rotation: str | None) -> Turn:
    """After it the columns come in order of falling size, each with its largest loading positive."""
    k = loadings.shape[1]
    starts = _polar(np.random.default_rng(0).normal(size=(_STARTS, k, k)))
    turns, scores = ROTATIONS[rotation](np.broadcast_to(loadings, (_STARTS, *loadings.shape)), starts)
    turn = turns[np.argmax(scores)]
    turn = turn[:, np.argsort(-np.sum((loadings @ turn) ** 2, axis=0), stable=True)]
    turned = loadings @ turn
    return turn * np.where(turned[np.abs(turned).argmax(axis=0), np.arange(k)] < 0, -1, 1)


def turns(loadings: Loadings, draws: Loadings, rotation: str | None) -> tuple[Turn, Turn]:
    """That of the loadings, and each draw's own, with its columns matched to theirs."""
    turn = _turn_for(loadings, rotation)
    starts = _polar(draws.mT @ loadings @ turn)
    found = ROTATIONS[rotation](draws, starts)[0].copy()
    for each, start in zip(found, starts, strict=True):  # a column is known only up to its place and its sign
        each[:] = each[:, scipy.optimize.linear_sum_assignment(np.abs(start.T @ each), maximize=True)[1]]
        each *= np.where(np.sum(start * each, axis=0) < 0, -1, 1)
    return turn, found
