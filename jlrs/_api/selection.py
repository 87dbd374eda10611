"""Choosing the rank."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jlrs._api import inputs
from jlrs._data.checks import one_of, warn, whole
from jlrs._display import reports
from jlrs._engines.minimiser.cross_validation import failed
from jlrs._engines.minimiser.ranks import score_ranks
from jlrs._jax.imports import pd
from jlrs._jax.memory import require_memory
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.types import AnyArray, Numbers, Rank
from jlrs._linalg.arithmetic import eps
from jlrs._measurements import Measurements
from jlrs._model import statuses
from jlrs.manifold._names import structure_named
from jlrs.manifold._structures import Structure

_MODEL = ("loss", "structure", "trace", "intercept", "effects", "covariates", "offset", "weights", "ridge")
_TIE = 0.1  # of BICs. A fit whose last components vanish must not beat the lower rank's by rounding


@dataclasses.dataclass(frozen=True, repr=False)
class RankSelection(reports.Shown):
    """The chosen `rank`, the `ridge` that goes with it, and a `table` of the ranks tried and how each ended."""

    rank: Rank
    ridge: float
    table: "pd.DataFrame"

    def _report(self) -> reports.Report:
        table = self.table.assign(bic=self.table.bic.map("{:.1f}".format))  # only its differences matter
        return reports.Report.of("Rank selection", {"rank": self.rank, "ridge": f"{self.ridge:.4g}"}, table)


def _candidates(
    name: str, shape: tuple[int, int], ranks: Iterable[Rank] | None, least: int
) -> list[Structure]:
    """The structures to try, in order of rank."""
    if ranks is not None and not isinstance(ranks, Iterable):
        raise ValueError(f"ranks must list the ranks to try, as range(4) does, not {ranks!r}.")
    if ranks is None:
        totals = range(least, min(*shape, 6) + 1)
        ranks = [(p, k - p) for k in totals[:5] for p in range(k, -1, -1)] if name == "indefinite" else totals
    tried = sorted({structure_named(name, shape, rank): None for rank in ranks}, key=lambda s: s.rank)
    if not tried:
        raise ValueError("ranks is empty.")
    return tried


@outside_any_mesh
def select_rank(
    X: Measurements,
    y: Numbers,
    ranks: Iterable[Rank] | None = None,
    *,
    criterion: str = "cv",
    folds: int = 5,
    **model: Any,
) -> RankSelection:
    """Compare ranks by cross-validation and by BIC. Each rank starts from the fits of the one before.

    Args:
        ranks: those to try, or pairs for "indefinite"; by default the ranks from 0 to 6, or from 1 with a trace.
        criterion: "cv" picks the smallest rank whose held-out loss is within one standard error of the
            best; "bic" picks the smallest whose BIC is within 0.1 of the lowest, plus its rounding error. A rank
            whose fits failed is never picked while another's did not.
        folds: the number of folds.
        model: the arguments of `fit` that define the model: loss, structure, trace, intercept, effects,
            covariates, offset, weights and ridge. `ridge="auto"` is chosen anew for each rank.
    """
    one_of("criterion", criterion, ("cv", "bic"))
    name, shape = model.get("structure", "psd"), inputs.measurements(X).shape
    for argument in model:
        one_of("An argument of the model", argument, _MODEL)
    tried = _candidates(name, shape, ranks, int(model.get("trace") is not None))
    folds = whole("folds", folds, 2)
    if (trace := model.get("trace")) is not None:
        tried = [structure.with_trace(trace) for structure in tried]
    widest = np.max([structure.rank_argument for structure in tried], axis=0).tolist()
    problem = inputs.read_problem(X, y, widest, **model)[0].padded()
    inputs.require_room(problem)
    numbers = (folds + 1) * (3 * len(X) + 2 * problem.parameters.size)
    require_memory(
        f"Cross-validation with {folds:,} folds", numbers * problem.dtype.itemsize, "use fewer folds"
    )
    scores = score_ranks(problem, tried, folds, isinstance(model.get("ridge"), str))

    held_out = np.array([score.held_out for score in scores])
    means, usable = held_out.mean(axis=1), ~failed(np.array([score.status for score in scores]))
    bics = np.array([score.bic for score in scores])
    tie = _TIE + 10 * held_out.shape[1] * eps(problem.observations.y)

    def choose(among: AnyArray) -> tuple[int, np.ndarray]:
        with np.errstate(invalid="ignore"):
            excess = held_out - held_out[np.argmin(np.where(among & ~np.isnan(means), means, np.inf))]
            stderr = excess.std(axis=1) / held_out.shape[1] ** 0.5
        near_best = excess.mean(axis=1) <= stderr + max(
            score.rounding for score, ok in zip(scores, among, strict=True) if ok
        )
        lowest = bics <= np.nanmin(bics, where=among, initial=np.inf) + tie
        return int(np.argmax((near_best if criterion == "cv" else lowest) & among)), stderr

    everything = np.ones_like(usable)
    chosen, stderr = choose(usable if usable.any() else everything)
    table = pd.DataFrame(
        {
            "rank": [structure.rank_argument for structure in tried],
            "ridge": [score.ridge for score in scores],
            "parameters": [score.parameters for score in scores],
            "held_out_loss": means,
            "stderr": stderr,
            "bic": bics,
            "status": [statuses.NAMES[score.status] for score in scores],
        }
    )
    # Fits often fail at ranks that are plainly too high. That deserves a warning only if it swayed the choice.
    following = [
        i
        for i, s in enumerate(tried)
        if s.rank == tried[chosen].rank + 1 and scores[i].status == statuses.DIVERGED
    ]
    if not usable[choose(everything)[0]] or following:
        failures = table[~usable]
        listed = ", ".join(
            f"{rank} ({status})" for rank, status in zip(failures["rank"], failures.status, strict=True)
        )
        warn(f'The fits failed at rank {listed}, so the choice may be wrong: try ridge="auto".')
    return RankSelection(tried[chosen].rank_argument, scores[chosen].ridge, table)
