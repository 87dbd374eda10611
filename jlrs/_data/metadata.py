"""What a fit knows of its caller's data that no computation depends on."""

import dataclasses

from jlrs._data.alignment import Lines
from jlrs._data.covariates import Term, names_of
from jlrs._data.labels import Labels, Sides


@dataclasses.dataclass(frozen=True)
class Metadata:
    """It is kept out of the `Solution`, so that other labels compile nothing."""

    labels: Labels | None
    terms: tuple[Term, ...]  # the covariates
    penalised: bool  # whether the penalty is, or may be, more than zero
    infinite: tuple[str, ...] = ()  # the coefficients that separate some outcomes
    lines: Lines | None = None
    sides: Sides = Sides()
    features: tuple[tuple[Term, ...], ...] = ((), ())  # of the rows, and of the columns

    @property
    def names(self) -> tuple[str, ...]:
        """Of the covariates' coefficients."""
        return names_of(self.terms)
