"""From a panel's data to its counterfactuals, their errors and the check on held-out periods."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jlrs._data.checks import warn
from jlrs._jax.memory import require_memory
from jlrs._panel.design import Design, Grid, Groups
from jlrs._panel.effects import Effects
from jlrs._panel.factors import batch_for
from jlrs._panel.least_squares import LeastSquares, Prediction, patterns
from jlrs._panel.model import Model, Sample
from jlrs._panel.noise import Noise
from jlrs._panel.reading import Data
from jlrs._panel.refits import errors_of

LIMITS = (5, 10, 20)  # of the rank, tried while the fit fills them; a refit's time grows with their square
_CLEARLY_WORSE = 1.1  # in mean squared error; a needless full model costs a few percent
_CHECK_REFITS = 50  # enough for a standard error within a tenth
_ABSORBED = 1e-9  # the share of a covariate's variance that is left to it, below which it is rounding error
_EXACT = 1e-7  # the same for the outcome's standard deviation, given the jitter in the normal equations


@dataclasses.dataclass(frozen=True)
class Analysis:
    """In the outcome's own units."""

    counterfactual: Grid
    effects: Effects
    held_out: Effects | None
    coefficients: Float[np.ndarray, " count"]
    noise: Noise
    rank: int
    converged: bool


def _centred(values: np.ndarray, design: Design) -> np.ndarray:
    """Less each unit's untreated mean, so that a large level costs no digits."""
    mask = design.untreated[..., None]
    return (values - values.mean(axis=1, where=mask, keepdims=True)) * design.seen[..., None]


def _standard_covariates(data: Data) -> tuple[np.ndarray, Float[np.ndarray, " count"]]:
    """And their scales. One that the effects and the earlier ones can imitate is refused."""
    design, covariates = data.design, _centred(data.covariates, data.design)
    solver, weights = LeastSquares(np.eye(len(data.times)), design.untreated), np.ones(len(data.units))
    inner = solver.normal_equations(covariates, weights)[1]
    totals = np.sum(covariates[design.untreated] ** 2, axis=0)
    rounding = np.sum((1e-13 * data.covariates[design.untreated]) ** 2, axis=0)
    for j, name in enumerate(data.names):
        if inner[j, j] <= _ABSORBED * totals[j] + rounding[j]:
            raise ValueError(
                f"In the untreated cells the unit and time effects{' and earlier covariates' * (j > 0)} absorb "
                f"{name!r}: leave out a covariate that is constant within each unit or each period."
            )
        inner -= np.outer(inner[j], inner[j] / inner[j, j])
    scales = np.sqrt(totals / design.untreated.sum())
    return covariates / scales, scales


def _by_content(design: Design, residuals: Grid) -> Int[np.ndarray, " units"]:
    """An order of the units that their labels have no part in, so that no random draw depends on those."""
    sizes = np.mean(residuals**2, axis=1, where=design.untreated).round(7)
    return np.lexsort((sizes, design.treated.sum(axis=1)))


def _in_given_order(effects: Effects, order: np.ndarray, scale: float) -> Effects:
    back, design = np.argsort(order), effects.design
    cells = np.argsort(order[design.cells[0]], kind="stable")
    groups = np.arange(effects.groups.count)
    groups[effects.groups.slices["unit"]] = groups[effects.groups.slices["unit"]][
        np.argsort(order[design.treated_units])
    ]
    placebos, resampled, _ = effects.errors
    errors = effects.errors._replace(
        placebos=scale * placebos[:, groups],
        resampled=None if resampled is None else scale * resampled[:, groups],
    )
    return Effects(
        Design(design.seen[back], design.treated[back]),
        effects.event_times[cells],
        scale * effects.gaps[cells],
        errors,
    )


def _mostly_ties(data: Data) -> bool:
    """Whether most untreated outcomes equal the one before, so that a unit's scale cannot be learned."""
    pairs = data.design.untreated[:, 1:] & data.design.untreated[:, :-1]
    return 2 * np.sum(np.diff(data.outcomes)[pairs] == 0) > pairs.sum()


def _full_model(
    plain: Model, sample: Sample, rank: int | None, refits: int
) -> tuple[Model, Prediction] | None:
    """None if it is clearly worse than the two-way one for units that it has not seen."""
    units, periods = sample.y.shape
    for limit in LIMITS if rank is None else (rank,):
        batch = batch_for(refits, sample.y.shape, reachable := min(limit, units - 1, periods - 2))
        model, fitted = plain.learned(sample, reachable, batch)
        if model.factors.shape[1] < limit:
            break
    worse = model.error_on_new_units(sample, batch) > _CLEARLY_WORSE * plain.error_on_new_units(sample, batch)
    return None if worse else (model, fitted)


def analyse(
    data: Data, rank: int | None, refits: int, rng: np.random.Generator, show: Callable[[str], None]
) -> Analysis:
    given, shape = data.design, data.outcomes.shape
    blocks = sum(len(pattern.periods) ** 2 for pattern in patterns(given.untreated))
    what = f"A panel of {shape[1]:,} periods, with {refits:,} refits,"
    size = 2 * blocks + 12 * shape[1] ** 2 + 6 * refits * (len(given.treated_units) + 2 * shape[1])
    require_memory(what, 8 * size, "use fewer or coarser periods, or fewer refits", host=True)

    show("fitting")
    (covariates, scales), y = _standard_covariates(data), _centred(data.outcomes[..., None], given)[..., 0]
    sample = Sample.of(y, covariates, given.untreated, given.treated)
    residuals = y - Model.two_way(sample).predict(sample).values
    spread, total = (np.sqrt(np.mean(each[given.untreated] ** 2)) for each in (residuals, y))
    exact = spread <= _EXACT * total
    scale = float((total or 1) if exact else spread)
    order = _by_content(given, residuals / scale)
    design = Design(given.seen[order], given.treated[order])
    y = y[order] / scale
    covariates = covariates[order]

    sample = Sample.of(y, covariates, design.untreated, design.treated)
    plain, wanted = Model.two_way(sample), rank != 0 and not exact
    full = _full_model(plain, sample, rank, refits) if wanted and not _mostly_ties(data) else None
    if wanted and full is None:
        warn(
            "Factors and persistent noise do not suit these outcomes, as when most are zero and each spike would "
            "pass for a factor. So the model is two-way fixed effects, as at rank=0."
        )
    model, fitted = full or (plain, plain.predict(sample))
    batch = batch_for(refits, shape, model.limit or 0)

    def effects(
        design: Design,
        events: np.ndarray,
        sample: Sample,
        fit: tuple[Model, Prediction],
        count: int,
        phase: str,
    ) -> Effects:
        def report(done: int, total: int) -> None:
            show(f"{phase}: refit {done + 1} of {total}")

        errors = errors_of(fit[0], design, Groups(design, events), sample, fit[1], count, batch, rng, report)
        gaps = (y - fit[1].values)[design.treated]
        return _in_given_order(Effects(design, events, gaps, errors), order, scale)

    main = effects(design, data.event_times[order][design.treated], sample, (model, fitted), refits, "errors")
    held_out = None
    earlier, events = design.held_out()
    if len(events) and not exact:
        rest = Sample.of(y, covariates, earlier.untreated, earlier.treated)
        if (fit := model.refitted([rest], batch)[0])[0].converged:
            held_out = effects(earlier, events, rest, fit, min(refits, _CHECK_REFITS), "held-out check")
    gaps = scale * (y - fitted.values)[np.argsort(order)]
    return Analysis(
        np.where(given.seen, data.outcomes - gaps, np.nan),
        main,
        held_out,
        scale * model.coefficients[: len(scales)] / scales,
        Noise(model.noise.persistence, *(scale**2 * variance for variance in model.noise[1:])),
        model.factors.shape[1],
        model.converged,
    )
