"""From a panel's data to its counterfactuals, their errors and the check on held-out periods."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Float

from jlrs._jax.memory import require_memory
from jlrs._panel.design import Design, Grid, Groups
from jlrs._panel.effects import Effects
from jlrs._panel.model import Model, Sample
from jlrs._panel.noise import Noise
from jlrs._panel.reading import Data
from jlrs._panel.refits import Errors, Refits, errors_of, resamples

_CHECK_PLACEBOS, _CHECK_HALVES = 100, 50  # refits, for a tail and for a variance
_EXACT = 1e-7  # of the outcome's standard deviation; if two-way effects leave less, it is rounding error


@dataclasses.dataclass(frozen=True)
class Analysis:
    """In the outcome's own units."""

    counterfactual: Grid
    effects: Effects
    held_out: Effects | None
    coefficients: Float[np.ndarray, " count"]
    coefficient_errors: Float[np.ndarray, "2 count"]  # and their degrees of freedom
    noise: Mapping[str, float]  # by the words for each figure
    rank: int
    converged: bool = True  # a stored one may not have


def _standard(values: np.ndarray, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Less each unit's untreated mean, so that a large level costs no digits, and over their spread; and that."""
    mask = design.untreated[..., None]
    centred = (values - values.mean(axis=1, where=mask, keepdims=True)) * design.seen[..., None]
    scales = np.sqrt(np.mean(centred**2, axis=(0, 1), where=mask))
    return centred / (scales := np.where(scales > 0, scales, 1)), scales


def _mostly_ties(data: Data) -> bool:
    """Whether most untreated outcomes equal the one before, so that each rare change would pass for a factor."""
    pairs = data.design.untreated[:, 1:] & data.design.untreated[:, :-1]
    return 2 * np.sum(np.diff(data.outcomes)[pairs] == 0) > pairs.sum()


def analyse(
    data: Data, rank: int | None, count: int, rng: np.random.Generator, show: Callable[[str], None]
) -> Analysis:
    design, (units, periods) = data.design, data.outcomes.shape
    groups = Groups(design, data.event_times[design.treated], data.weights[design.treated], data.traits)
    what, hidden = (
        f"A panel of {periods:,} periods, with {count:,} refits,",
        np.sum(~design.untreated, axis=1),
    )
    size = 3 * periods * hidden.sum() + 40 * periods**2 + 6 * count * groups.count
    require_memory(what, 8 * size, "use fewer or coarser periods, or fewer refits", host=True)

    show("fitting")
    (covariates, scales), (y, (scale,)) = (
        _standard(data.covariates, design),
        _standard(data.outcomes[..., None], design),
    )
    model = Model.two_way(sample := Sample(y[..., 0], covariates, design.untreated))
    rest = model.residuals - model.residuals.mean(axis=1, keepdims=True)
    sizes = np.mean(rest**2, axis=1, where=design.untreated)
    if noisy := (spread := sizes.mean() ** 0.5) > _EXACT:
        model, scale, sizes = (
            Model.two_way(sample := sample._replace(y=sample.y / spread)),
            scale * spread,
            sizes / spread**2,
        )
    if noisy and rank != 0 and min(units, periods) > 2:
        model = model.learned(
            Noise.at(data.steps), 0 if _mostly_ties(data) else periods if rank is None else rank
        )
    ranks = np.argsort(np.lexsort((sizes.round(7), design.treated.sum(axis=1))))

    def effects(groups: Groups, count: int, phase: str) -> Effects:
        refits = Refits(model, sample, groups.design, ranks)
        fit = refits.fit(None if groups.design is design else groups.design.untreated)
        gaps, (placebos, resampled, failed) = errors_of(
            refits, fit, groups, count, rng, lambda done, total: show(f"{phase}: refit {done + 1} of {total}")
        )
        return Effects(
            groups,
            scale * gaps,
            Errors(scale * placebos, None if resampled is None else scale * resampled, failed),
        )

    main, held_out, earlier = effects(groups, count, "errors"), None, design.held_out()
    if noisy and earlier.treated.any():
        first, weights = np.zeros((2, units))
        first[design.treated_units] = (data.steps - data.event_times)[design.treated_units, design.onsets]
        weights[design.treated_units] = data.weights[design.treated_units].mean(
            1, where=design.treated[design.treated_units]
        )
        rows, cols = earlier.cells
        if weights[rows].any():
            groups = Groups(earlier, data.steps[cols] - first[rows], weights[rows], data.traits)
            held_out = effects(
                groups, min(count, _CHECK_HALVES if resamples(earlier) else _CHECK_PLACEBOS), "held-out check"
            )
    gaps = scale * model.kriging.left_out(model.residuals)
    gaps[design.treated] = main.gaps
    return Analysis(
        np.where(design.seen, data.outcomes - gaps, np.nan),
        main,
        held_out,
        scale * model.coefficients / scales,
        model.coefficient_errors() * np.stack([scale / scales, np.ones_like(scales)]),
        {} if model.noise is None else model.noise.deviations(float(scale)),
        model.factors.shape[1],
    )
