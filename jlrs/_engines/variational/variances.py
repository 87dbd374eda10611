"""The priors' variances: those that suit the rows best, and a quicker way to the effects'."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlrs._engines.variational.mean_field import MeanField
from jlrs._jax.types import BySide, Embedding, Scalar
from jlrs._linalg.arithmetic import ratio, root
from jlrs._linalg.blocks import diagonals, multiplier
from jlrs._model.prior import for_each_row, for_each_side
from jlrs._model.problem import Problem

# The most that one term may vary on a logit or a log link. Outcomes that it separates ask for ever more.
_WIDEST = 10.0
_VANISHED = 1e-4  # the share of an effect that the data reveal, below which its variance may as well be zero


def side_sizes(problem: Problem) -> Float[Array, "sides 1"]:
    """How many rows on each side have data. The rest take no part in a fit."""
    return for_each_side(problem.parameters, problem.measured.astype(problem.dtype))[:, None]


def bounded(problem: Problem, moments: BySide) -> BySide:
    """The variances that suit these second moments best: the moments themselves, unless a term is too wide."""
    if not (concordance := problem.likelihood.loss.concordance):
        return moments
    k, sizes, most = problem.parameters.rank, side_sizes(problem), (_WIDEST / concordance) ** 2
    # A component's term has the product of its two sides' variances. This is that constraint's multiplier.
    excess = jnp.maximum(moments[0, :k] * moments[-1, :k] / most - 1, 0)
    a, b = (1 / sizes[0], 1 / sizes[-1])
    multiplier = 2 * excess / (a + b + jnp.sqrt((a + b) ** 2 + 4 * a * b * excess))
    return jnp.hstack([moments[:, :k] / (1 + multiplier / sizes), jnp.minimum(moments[:, k:], most)])


class Scoring(NamedTuple):
    """A step of Fisher scoring on the effects' variances. EM's own is slow where the data reveal little."""

    variances: BySide
    distance: Scalar  # from their best values: relative to themselves, and less where that hardly matters


def score_effects(
    problem: Problem, q: MeanField, variances: BySide, assumed: BySide, pull: Embedding, step: Scalar
) -> Scoring:
    """From EM's `variances`, for rows that were fitted under the `assumed` precisions.

    `pull` is the expected loss's gradient. The score is taken at the means that it would lead to.
    """
    parameters = problem.parameters
    sizes = side_sizes(problem)
    precisions = for_each_row(problem.parameters, assumed)
    is_effect = (jnp.arange(parameters.width) >= parameters.rank) & (variances > 0)
    means = q.means - multiplier(q.triangles)(pull + precisions * q.means)
    revealed = (1 - diagonals(q.triangles) * precisions) * problem.measured[:, None]
    score, information = (
        for_each_side(parameters, each) for each in (precisions * means**2 - revealed, revealed**2)
    )
    change = is_effect * jnp.maximum(ratio(score, information), -1)  # relative; a variance cannot pass zero
    # A variance that has reached its bound or vanished goes no further that way.
    free = (bounded(problem, 1.01 * variances) > variances) & (
        (change > 0) | (information > _VANISHED**2 * sizes)
    )
    beyond = jnp.clip(change - is_effect * score / sizes, -1, 1)
    # A change counts by the share that the data reveal, and by a tenth of its size in standard errors.
    weight = jnp.minimum(2 * root(information / sizes) + root(information / 2) / 10, 1)
    distance = jnp.abs(change) * weight * free
    return Scoring(bounded(problem, variances * jnp.exp(step * beyond * free)), jnp.max(distance, initial=0))
