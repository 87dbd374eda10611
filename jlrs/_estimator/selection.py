"""Choosing the rank."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlrs import _tables
from jlrs._checks import one_of, whole
from jlrs._estimator import inputs
from jlrs._linalg import eps
from jlrs._measurements import Measurements
from jlrs._model.problem import Problem
from jlrs._tracing import compiled, replace
from jlrs.manifold._structures import structure_named
from jlrs.solvers._ridge import Fold, choose_ridge, fit_fold, fold_masks

if TYPE_CHECKING:
    import pandas as pd

_MODEL = ("loss", "structure", "intercept", "effects", "covariates", "offset", "weights", "ridge")


@dataclasses.dataclass(frozen=True, repr=False)
class RankSelection:
    """The chosen `rank`, the `ridge` that goes with it, and a `table` of every rank tried."""

    rank: Any
    ridge: float
    table: "pd.DataFrame"

    def _report(self) -> _tables.Report:
        return _tables.Report.of(
            "Rank selection", {"rank": self.rank, "ridge": f"{self.ridge:.4g}"}, self.table
        )

    def __repr__(self) -> str:
        return self._report()

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


@compiled()
def _fit_folds(problem: Problem, masks: np.ndarray, xs: Array, columns: np.ndarray) -> Fold:
    """Every rank runs in the largest rank's shapes, with the other columns held at zero, so it compiles once."""

    def one(pair: tuple[Array, Array]) -> Fold:
        held, x = pair
        return fit_fold(
            problem, held, problem.layout.with_theta(x, problem.layout.theta(x) * columns), columns
        )

    return lax.map(one, (masks, xs))


def select_rank(
    X: Measurements,
    y: Any,
    ranks: Iterable[Any] | None = None,
    *,
    criterion: str = "cv",
    folds: int = 5,
    **model: Any,
) -> RankSelection:
    """Compare ranks by cross-validation and by BIC. Each rank starts from the fits of the one before.

    Args:
        ranks: those to try, or pairs for "indefinite"; by default the ranks up to 6.
        criterion: "cv" picks the smallest rank whose held-out loss is within one standard error of the
            best; "bic" picks the lowest BIC.
        folds: the number of folds.
        model: the arguments of `fit` that define the model: loss, structure, intercept, effects,
            covariates, offset, weights and ridge. `ridge="auto"` is chosen anew for each rank.
    """
    import pandas as pd

    one_of("criterion", criterion, ("cv", "bic"))
    name, shape = model.get("structure", "psd"), inputs.measurements(X).shape
    for argument in model:
        one_of("An argument of the model", argument, _MODEL)
    if ranks is not None and not isinstance(ranks, Iterable):
        raise ValueError(f"ranks must list the ranks to try, as range(1, 4) does, not {ranks!r}.")
    if ranks is None:
        ranks = range(1, min(*shape, 6) + 1)
        if name == "indefinite":
            ranks = [(p, total - p) for total in ranks[:4] for p in range(total, -1, -1)]
    tried = sorted({structure_named(name, shape, rank): None for rank in ranks}, key=lambda s: s.rank)
    if not tried:
        raise ValueError("ranks is empty.")
    widest = np.max([structure.rank_argument for structure in tried], axis=0).tolist()
    problem, folds = inputs.build_problem(X, y, widest, **model), whole("folds", folds, 2)
    masks = np.asarray(fold_masks(problem, folds, folds + 1))  # the last holds nothing out
    xs, used = jnp.zeros((len(masks), problem.layout.size), problem.y.dtype), np.asarray(problem.used()) > 0
    signs, n, rows, losses = problem.layout.structure.signs, used.sum(), [], []
    for structure in tried:
        columns = np.array(
            [signs[:j].count(sign) < structure.signs.count(sign) for j, sign in enumerate(signs)]
        )
        if isinstance(model.get("ridge"), str):
            problem = replace(problem, ridge=choose_ridge(problem, columns))
        fits = _fit_folds(problem, masks, xs, columns)
        xs, each, free = fits.x, np.asarray(fits.losses, float), n - float(fits.freedom[-1])
        losses.append(np.where(masks, each, 0).sum(axis=0)[used])
        total = (
            max(each[-1].sum(), np.finfo(float).tiny) if problem.loss.estimates_dispersion else each[-1].sum()
        )
        deviance = n * np.log(total / n) if problem.loss.estimates_dispersion else 2 * total
        rows.append((structure.rank_argument, float(problem.ridge), free, deviance + np.log(n) * free))

    table = pd.DataFrame(rows, columns=["rank", "ridge", "parameters", "bic"])
    table.insert(3, "held_out_loss", np.mean(losses, axis=1))
    with np.errstate(invalid="ignore"):
        excess = np.array(losses) - losses[table.held_out_loss.idxmin()]
        table.insert(4, "stderr", excess.std(axis=1) / n**0.5)
    near_best = excess.mean(axis=1) <= table.stderr + _rounding(problem)
    chosen = int(np.argmax(near_best) if criterion == "cv" else table.bic.idxmin())
    return RankSelection(tried[chosen].rank_argument, float(table.ridge[chosen]), table)


def _rounding(problem: Problem) -> float:
    """The loss that the fits' own tolerance leaves, which must not count in favour of a higher rank."""
    return float(
        eps(problem.y) * jnp.mean(jnp.abs(problem.weigh(problem.loss(jnp.zeros_like(problem.y), problem.y))))
    )
