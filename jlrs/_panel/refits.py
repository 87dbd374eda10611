"""How far the mean gaps may be off: from placebo assignments, or from resampling whole units."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jlrs._panel.design import GROUPINGS, Design, Groups, Mask, PerCell, PerGroup, comparable
from jlrs._panel.least_squares import Prediction
from jlrs._panel.model import Model, Sample

MANY = 10  # treated units, whose own spread then judges the error nearly as well as a known one would
_SEVERAL = 4  # treated units, whose halves still have a spread
_POOLED = 3  # the fewest treated cells whose mean stands for the effect at an event time


class Errors(NamedTuple):
    """For each refit and group of cells, a draw of the error of its mean. It is NaN where the refit has none."""

    placebos: Float[np.ndarray, "refits groups"]
    resampled: Float[np.ndarray, "refits groups"] | None
    failed: Bool[np.ndarray, " refits"]


def resamples(design: Design) -> bool:
    """Whether there are many treated units, or several with too few controls to stand in for them."""
    treated = len(design.treated_units)
    return treated >= MANY or (treated >= _SEVERAL and len(design.controls) < 2 * treated)


class Placebos:
    """Controls that take over the treated units' periods of treatment, and their absences."""

    def __init__(self, design: Design, sample: Sample, fitted: Prediction) -> None:
        self._design, self._sample, units = design, sample, design.treated_units
        self._variances = fitted.variances[units]
        self._shown = design.untreated[units]
        self._asked = design.treated[units]
        controls = design.seen[design.controls].T.astype(float)
        shares = (
            (self._asked @ controls) / self._asked.sum(axis=1, keepdims=True) * (self._shown @ controls > 0)
        )
        # A control must have half of the treated periods, or as many as most do.
        enough = [min(0.5, np.median(row[row > 0])) if row.any() else 1 for row in shares]
        self._suits = shares >= np.array(enough)[:, None]

    def assignments(self, count: int, rng: np.random.Generator) -> list[Int[np.ndarray, " treated_units"]]:
        """Each control in turn for one treated unit, and random ones for several."""
        controls = self._design.controls
        if len(self._suits) == 1:
            return list(np.sort(rng.permutation(controls[self._suits[0]])[:count])[:, None])
        enough = len(controls) > len(self._suits)
        return [self.among(np.ones(len(controls), bool), rng) for _ in range(count * enough)]

    def among(
        self, free: Bool[np.ndarray, " controls"], rng: np.random.Generator
    ) -> Int[np.ndarray, " treated_units"]:
        """A control for each treated unit, or -1. None serves twice while another could."""
        donors, priority = np.full(len(self._suits), -1), rng.random(len(free))
        for i in rng.permutation(len(donors)):
            if (suits := self._suits[i] & free).any():
                best = np.argmax(np.where(suits, priority, -np.inf))
                donors[i], priority[best] = self._design.controls[best], priority[best] - 1
        return donors

    def _visible(self, donors: np.ndarray) -> Mask:
        return self._design.seen[donors] & self._shown & (donors >= 0)[:, None]

    def sample(self, donors: np.ndarray) -> Sample:
        """The controls alone, with the donors' cells hidden."""
        design, found = self._design, donors >= 0
        visible = design.seen & ~design.treated.any(axis=1, keepdims=True)
        treated = np.zeros_like(design.seen)
        np.logical_and.at(visible, donors[found], self._visible(donors)[found])
        treated[donors[found]] = self._asked[found]
        return Sample.of(self._sample.y, self._sample.covariates, visible, treated)

    def gaps(self, model: Model, fitted: Sample, donors: np.ndarray) -> PerCell:
        """The donors' errors in the treated cells, each on the scale of the unit that it stands for."""
        own = Sample(
            fitted.y[donors], fitted.covariates[donors], self._visible(donors), fitted.exposure[donors]
        )
        expected, _, variances = model.predict(own)
        known = (
            self._design.seen[donors] & comparable(np.vstack([own.visible, fitted.visible]))[: len(donors)]
        )
        return np.where(known, (own.y - expected) * np.sqrt(self._variances / variances)[:, None], np.nan)[
            self._asked
        ]


class Halves:
    """Half of the treated units and half of the controls, whose estimate varies as much as the whole panel's does.

    Drawing with replacement would repeat units, and the noise that copies share would pass for factors.
    """

    def __init__(self, design: Design, groups: Groups, gaps: PerCell) -> None:
        self._design, self._groups, self._gaps = design, groups, gaps
        # What the cells of one event time share is effect, and not error. Rare event times are pooled.
        events = groups.members[GROUPINGS.index("event_time")] - groups.slices["event_time"].start
        counts = np.bincount(events)
        pools = np.maximum(np.cumsum(counts >= _POOLED) - 1, 0)[events]
        sizes = np.bincount(pools)[pools]
        residuals = gaps - np.bincount(pools, gaps)[pools] / sizes
        lost = np.maximum(np.minimum(sizes, groups.sizes[groups.members]), 2)
        self._residuals = (residuals - groups.means(residuals)[groups.members]) * np.sqrt(lost / (lost - 1))

    def draw(self, rng: np.random.Generator) -> Bool[np.ndarray, " units"]:
        kept = np.zeros(len(self._design.seen), bool)
        for units in (self._design.treated_units, self._design.controls):
            kept[rng.permutation(units)[: (len(units) + rng.integers(2)) // 2]] = True
        return kept

    def errors(self, sample: Sample, refit: Prediction) -> PerGroup:
        kept = np.asarray(sample.visible.any(axis=1))
        design, inside = self._design, kept[self._design.cells[0]]
        gaps = np.where(comparable(sample.visible), sample.y - refit.values, np.nan)[design.treated]
        changes = np.where(inside, gaps - self._gaps + self._residuals, 0)
        return self._groups.sums(changes) / self._groups.sizes / kept[design.treated_units].mean()


def errors_of(
    model: Model,
    design: Design,
    groups: Groups,
    sample: Sample,
    fitted: Prediction,
    count: int,
    batch: int,
    rng: np.random.Generator,
    report: Callable[[int, int], None],
) -> Errors:
    """From up to `count` refits. The controls that a half leaves out serve it as placebos."""
    placebos = Placebos(design, sample, fitted)
    halves = Halves(design, groups, (sample.y - fitted.values)[design.treated]) if resamples(design) else None
    assignments = [] if halves else placebos.assignments(count, rng)

    def plans() -> Iterator[tuple[Sample, np.ndarray]]:
        yield from ((placebos.sample(donors), donors) for donors in assignments)
        for kept in (halves.draw(rng) for _ in range(count)) if halves else ():
            rest = sample._replace(visible=sample.visible & kept[:, None], share=0.5)
            yield rest, placebos.among(~kept[design.controls], rng)

    total, pending, done = count if halves else len(assignments), plans(), 0
    stand_ins, resampled = np.full((2, total, groups.count), np.nan)
    while part := list(itertools.islice(pending, batch)):
        report(done, total)
        for (own, donors), (refit, prediction) in zip(
            part, model.refitted([each for each, _ in part], batch), strict=True
        ):
            if refit.converged:
                stand_ins[done] = groups.means(placebos.gaps(refit, own, donors))
                if halves:
                    resampled[done] = halves.errors(own, prediction)
            done += 1
    return Errors(
        stand_ins, resampled if halves else None, np.isnan((resampled if halves else stand_ins)[:, 0])
    )
