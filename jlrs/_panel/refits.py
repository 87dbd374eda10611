"""How far the mean gaps may be off: from placebo assignments, or from resampling whole units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jlrs._panel.counterfactuals import Forecaster
from jlrs._panel.design import GROUPINGS, Design, Grid, Groups, Mask, PerCell, PerGroup, comparable
from jlrs._panel.model import Model, Sample

MANY = 10  # treated units, whose own spread then judges the error nearly as well as a known one would
SEVERAL = 4  # treated units, whose halves still have a spread
_POOLED = 3  # the fewest treated cells whose mean stands for the effect at an event time
Donors = Int[np.ndarray, " treated_units"]  # the unit that takes each one's place, or -1


class Errors(NamedTuple):
    """For each refit and group of cells, a draw of the error of its mean. It is NaN where the refit has none."""

    placebos: Float[np.ndarray, "refits groups"]
    resampled: Float[np.ndarray, "refits groups"] | None
    failed: Bool[np.ndarray, " refits"]


def resamples(design: Design) -> bool:
    """Whether there are many treated units, or several with too few controls to stand in for them."""
    treated = len(design.treated_units)
    return treated >= MANY or (treated >= SEVERAL and len(design.controls) < 2 * treated)


class Refits:
    """Of one model to parts of a panel. Random draws follow `ranks`, so that the units' labels change none."""

    def __init__(self, model: Model, whole: Sample, design: Design, ranks: Int[np.ndarray, " units"]) -> None:
        self.model, self.whole, self.design, self._ranks = model, whole, design, ranks

    def shuffled(self, units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The places of these units, in a random order."""
        return rng.permutation(np.argsort(self._ranks[units]))

    def fit(self, visible: Mask | None) -> Forecaster:
        """To these cells; with None it is the model as it is."""
        model = self.model
        if visible is not None:
            units = np.flatnonzero(visible.any(axis=1))
            model = model.refitted(self.whole._replace(visible=visible).of(units), units)
        return Forecaster(model, len(self.design.treated_units))

    def gaps(
        self, fit: Forecaster, visible: Mask, donors: Donors
    ) -> tuple[Grid, Float[np.ndarray, " treated_units"]]:
        """The errors of the donors, hidden as the treated units are, and their variances. NaN if unknown."""
        design, units = self.design, self.design.treated_units
        shown = design.seen[donors] & design.untreated[units] & (donors >= 0)[:, None]
        found, variances, able = np.full(shown.shape, np.nan), np.ones(len(units)), shown.any(axis=1)
        if able.any():
            own = Sample(*self.whole.of(donors[able])[:2], shown[able])
            found[able] = own.y - fit.predicted(own, design.spells[units[able]], design.seen[units[able]])
            variances[able] = fit.model.variances(own)
        known = design.seen[donors] & comparable(np.vstack([shown, visible]))[: len(units)]
        return np.where(known, found, np.nan), variances


class Placebos:
    """Controls that take over the treated units' periods of treatment, and their absences."""

    def __init__(self, refits: Refits, variances: Float[np.ndarray, " treated_units"]) -> None:
        self._refits, self._variances, design = refits, variances, refits.design
        self._shown, self._asked = (
            design.untreated[design.treated_units],
            design.treated[design.treated_units],
        )
        controls = design.seen[design.controls].T.astype(float)
        shares = (
            (self._asked @ controls) / self._asked.sum(axis=1, keepdims=True) * (self._shown @ controls > 0)
        )
        # A control must have half of the treated periods, or as many as most do.
        enough = [min(0.5, np.median(row[row > 0])) if row.any() else 1 for row in shares]
        self._suits = shares >= np.array(enough)[:, None]

    def assignments(self, count: int, rng: np.random.Generator) -> list[Donors]:
        """Each control in turn for one treated unit, and random ones for several."""
        controls = self._refits.design.controls
        if len(self._suits) == 1:
            controls = controls[self._suits[0]]
            return list(np.sort(controls[self._refits.shuffled(controls, rng)[:count]])[:, None])
        enough = len(controls) > len(self._suits)
        return [self.among(np.ones(len(controls), bool), rng) for _ in range(count * enough)]

    def among(self, free: Bool[np.ndarray, " controls"], rng: np.random.Generator) -> Donors:
        """No control serves twice while another could."""
        design = self._refits.design
        donors, priority = (
            np.full(len(self._suits), -1),
            np.argsort(self._refits.shuffled(design.controls, rng)),
        )
        for i in self._refits.shuffled(design.treated_units, rng):
            if (suits := self._suits[i] & free).any():
                best = np.argmax(np.where(suits, priority, -np.inf))
                donors[i], priority[best] = design.controls[best], priority[best] - len(free)
        return donors

    def visible(self, donors: Donors) -> Mask:
        """The controls alone, with the donors' cells hidden."""
        design, found = self._refits.design, donors >= 0
        visible = design.seen & ~design.treated.any(axis=1, keepdims=True)
        np.logical_and.at(visible, donors[found], self._shown[found])
        return visible

    def gaps(self, fit: Forecaster, visible: Mask, donors: Donors) -> PerCell:
        """The donors' errors in the treated cells, each on the scale of the unit that it stands for."""
        gaps, variances = self._refits.gaps(fit, visible, donors)
        return (gaps * np.sqrt(self._variances / variances)[:, None])[self._asked]


class Halves:
    """Half of the treated units and half of the controls, whose estimate varies as much as the whole panel's does.

    Drawing with replacement would repeat units, and the noise that copies share would pass for factors.
    """

    def __init__(self, refits: Refits, groups: Groups, gaps: PerCell) -> None:
        self._refits, self._groups, self._gaps = refits, groups, gaps
        # What the cells of one event time share is effect, and not error. Rare event times are pooled.
        events = np.unique(groups.members[GROUPINGS.index("event_time")], return_inverse=True)[1]
        pools = np.maximum(np.cumsum(np.bincount(events) >= _POOLED) - 1, 0)[events]
        sizes = np.bincount(pools)[pools]
        residuals = gaps - np.bincount(pools, gaps)[pools] / sizes
        lost = np.maximum(np.minimum(sizes, groups.effective_treated[groups.members]), 2)
        self._residuals = (residuals - groups.means(residuals)[groups.members]) * np.sqrt(lost / (lost - 1))

    def draw(self, rng: np.random.Generator) -> Bool[np.ndarray, " units"]:
        design = self._refits.design
        kept = np.zeros(len(design.seen), bool)
        for units in (design.treated_units, design.controls):
            kept[units[self._refits.shuffled(units, rng)[: (len(units) + rng.integers(2)) // 2]]] = True
        return kept

    def errors(self, fit: Forecaster, visible: Mask, kept: Bool[np.ndarray, " units"]) -> PerGroup:
        design = self._refits.design
        units = design.treated_units
        gaps = self._refits.gaps(fit, visible, np.where(kept[units], units, -1))[0][design.treated[units]]
        changes = np.where(kept[design.cells[0]], gaps - self._gaps + self._residuals, 0)
        return self._groups.sums(changes) / self._groups.sizes / kept[units].mean()


def errors_of(
    refits: Refits,
    fit: Forecaster,
    groups: Groups,
    count: int,
    rng: np.random.Generator,
    report: Callable[[int, int], None],
) -> tuple[PerCell, Errors]:
    """The fit's own gaps, and the errors of up to `count` refits. A half's other controls serve it as placebos."""
    design = refits.design
    found, variances = refits.gaps(fit, design.untreated, design.treated_units)
    gaps, placebos = found[design.treated[design.treated_units]], Placebos(refits, variances)
    halves = Halves(refits, groups, gaps) if resamples(design) else None
    assignments = [] if halves else placebos.assignments(count, rng)
    stand_ins, resampled = np.full((2, count if halves else len(assignments), groups.count), np.nan)
    for number in range(len(stand_ins)):
        report(number, len(stand_ins))
        if halves:
            visible = design.untreated & (kept := halves.draw(rng))[:, None]
            donors = placebos.among(~kept[design.controls], rng)
        else:
            visible = placebos.visible(donors := assignments[number])
        if visible.any():
            stand_ins[number] = groups.means(placebos.gaps(refit := refits.fit(visible), visible, donors))
            resampled[number] = halves.errors(refit, visible, kept) if halves else np.nan
    if (
        halves
        and fit.model is refits.model
        and fit.model.factors.size
        and len(design.controls) >= 2 * len(variances)
    ):
        # Halves understate the error of the factors a little. Where no control serves twice, placebos show that.
        # The check on held-out periods goes without, since it would lose power.
        least, own = (np.ma.masked_invalid(each**2).mean(axis=0) for each in (stand_ins, resampled))
        resampled *= np.maximum(np.ma.filled(least / own, 1), 1) ** 0.5
    return gaps, Errors(
        stand_ins, resampled if halves else None, np.isnan((resampled if halves else stand_ins)[:, 0])
    )
