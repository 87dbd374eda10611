"""Scoring ranks by held-out loss and by BIC."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import Float

from jlrs._engines.minimiser.cross_validation import Fold, failed, fit_folds, fold_masks
from jlrs._engines.minimiser.ridge import choose_ridge
from jlrs._jax.tracing import as_array, replace
from jlrs._linalg.arithmetic import eps
from jlrs._model import statuses
from jlrs._model.penalty import Ridge
from jlrs._model.problem import Problem
from jlrs.manifold._structures import Structure

# BIC's n log(RSS / n) has no lower bound as the parameters use up the measurements. So the divisor is kept
# within this multiple of a low quantile of the RSS's own distribution, which binds only near saturation.
_DIVISOR_MULTIPLE, _DIVISOR_QUANTILE = 4, 1e-3


class RankScore(NamedTuple):
    """How one rank did."""

    ridge: float
    parameters: float
    held_out: Float[np.ndarray, " used"]  # each measurement's loss in the fold that held it out
    rounding: float  # the mean loss that the fits' own tolerance leaves, which must not favour a higher rank
    bic: float
    status: int  # of the fit to all the data; or of a fold that failed, if most of them did


def _deviance(problem: Problem, fit: Fold, n: int, least_variance: float) -> float:
    """Twice the negative log-likelihood, up to a constant."""
    if not problem.likelihood.loss.estimates_dispersion:
        return 2 * float(np.sum(fit.losses, dtype=float) / problem.likelihood.loss._dispersion)
    if fit.df < 1:
        return np.inf
    divisor = min(n, _DIVISOR_MULTIPLE * scipy.special.chdtri(float(fit.df), 1 - _DIVISOR_QUANTILE))
    return n * np.log(max(float(fit.noise_variance) * n / divisor, least_variance, np.finfo(float).tiny) / 2)


def score_ranks(
    problem: Problem, structures: Sequence[Structure], folds: int, auto_ridge: bool
) -> list[RankScore]:
    """Each rank starts from the fits of the one before.

    All run in the shapes of the problem's own rank, with the other components held at zero, so one program serves.
    """
    parameters, signs = problem.parameters, problem.parameters.structure.signs
    # The last holds nothing out.
    masks = as_array(np.pad(fold_masks(problem, folds, folds), ((0, 1), (0, 0))), bool)
    xs, used = as_array(np.zeros((len(masks), parameters.size)), problem.dtype), np.asarray(masks).any(axis=0)
    n, scores = int(used.sum()), []
    for structure in structures:
        components = as_array(
            [signs[:j].count(sign) < structure.signs.count(sign) for j, sign in enumerate(signs)], bool
        )
        if auto_ridge:
            ridge, components, *_ = choose_ridge(problem, components)
            problem = replace(problem, penalty=Ridge(ridge))
        embeddings = np.array(parameters.split(xs)[0])
        embeddings[..., : parameters.rank] *= np.asarray(components)
        xs = as_array(
            np.hstack([embeddings.reshape(len(xs), parameters.embedding_size), parameters.split(xs)[1]]),
            xs.dtype,
        )
        fits = fit_folds(problem, masks, xs, components, search=True)
        whole = jax.tree.map(lambda leaf: leaf[-1], fits)
        # A fit that ran off is no start for the next.
        ran_off = np.isin(fits.status, [statuses.DIVERGED, statuses.NON_FINITE])
        xs = as_array(np.where(ran_off[:, None], xs, fits.x), xs.dtype)
        rounding = (eps(xs) * float(whole.norms.signal) ** 2 + (10 * float(whole.norms.rounding)) ** 2) / n
        failures = fits.status[:-1][failed(fits.status[:-1])]
        status = failures[0] if 2 * len(failures) > folds and not failed(whole.status) else whole.status
        # As `fit` has it at this ridge.
        if status == statuses.CONVERGED and structure.rank and not np.any(components):
            status = np.int32(statuses.COLLAPSED)
        free = n - float(whole.df)
        scores.append(
            RankScore(
                ridge=float(problem.penalty.as_ridge()),
                parameters=free,
                held_out=np.sum(np.where(masks, fits.losses, 0), axis=0, dtype=float)[used],
                rounding=rounding,
                bic=_deviance(problem, whole, n, rounding) + np.log(n) * free,
                status=int(status),
            )
        )
    return scores
