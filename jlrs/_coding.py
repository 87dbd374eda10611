"""Covariates as numbers: a slope for each number, date or duration, and a dummy for each level but the first."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from jaxtyping import Float

from jlrs._checks import warn
from jlrs._frames import Values, as_floats, in_order
from jlrs._memory import require_memory
from jlrs._spelling import warn_of_variants

_KINDS = {
    "numbers": "numbers",
    "booleans": "numbers",
    "ordered": "levels",
    "text": "levels",
    "dates or times": "dates",
    "durations": "durations",
}
_MOST_CODES = 30  # different whole numbers, written as text, that stand for levels


@dataclasses.dataclass(frozen=True)
class Term:
    """One covariate as the caller has it. `kind` is "numbers", "dates", "durations" or "levels"."""

    name: str
    kind: str = "numbers"
    levels: tuple[Hashable, ...] = ()

    @classmethod
    def of(cls, values: Values) -> "Term":
        if values.sort not in _KINDS:
            raise ValueError(
                f"The covariate {values.name!r} holds {values.sort}: give real numbers, categories, text or dates."
            )
        if (kind := _KINDS[values.sort]) != "levels":
            return cls(str(values.name), kind)
        found = dict.fromkeys(values.values[values.seen])
        levels = tuple(level for level in values.order if level in found) or tuple(in_order(found))
        if not values.order and (
            spelled := [number for number in map(_spelled, levels) if number is not None]
        ):
            if len(spelled) == len(levels) and not all(number.is_integer() for number in spelled):
                return cls(str(values.name))
            if len(spelled) == len(levels) > _MOST_CODES:
                warn(
                    f"The covariate {values.name!r} is text, read as numbers: for codes, make it a category."
                )
                return cls(str(values.name))
            if len(levels) > len(spelled) > len(levels) / 2 and len(levels) > 3:
                odd = next(level for level in levels if _spelled(level) is None)
                raise ValueError(
                    f"The covariate {values.name!r} is mostly numbers, but has {odd!r}: convert it to "
                    "numbers for a slope, or make it a category."
                )
        if len(levels) < 2:
            raise ValueError(f"The covariate {values.name!r} has fewer than two levels: leave it out.")
        warn_of_variants(f"levels of {values.name!r}", levels)
        if 2 * len(levels) > len(values.seen) + 2:
            raise ValueError(
                f"The covariate {values.name!r} has {len(levels):,} levels on {len(values.seen):,} lines, as "
                "identifiers do: leave it out."
            )
        return cls(str(values.name), kind, levels)

    @property
    def names(self) -> list[str]:
        """Of its coefficients."""
        return [f"{self.name}[{level}]" for level in self.levels[1:]] or [self.name]

    def columns(self, values: Values) -> Float[np.ndarray, "n coefficients"]:
        """NaN where the value is missing."""
        if self.levels:
            places = {level: place for place, level in enumerate(self.levels)}
            codes = np.full(len(values.seen), -1)
            codes[values.seen] = [places.get(level, -1) for level in values.values[values.seen]]
            if len(unseen := values.values[values.seen & (codes < 0)]):
                raise ValueError(
                    f"The covariate {self.name!r} has the level {unseen[:1].tolist()[0]!r}, which the fit has not "
                    f"seen; its levels are {', '.join(map(repr, self.levels[:20]))}."
                )
            return np.where(values.seen[:, None], codes[:, None] == np.arange(1, len(places)), np.nan)
        if _KINDS.get(values.sort) in (self.kind, "levels" if self.kind == "numbers" else self.kind):
            with contextlib.suppress(TypeError, ValueError):
                return as_floats(values)[:, None]
        raise ValueError(
            f"The covariate {self.name!r} holds {values.sort}, which cannot be read as {self.kind}."
        )


def _spelled(level: Hashable) -> float | None:
    """The number that some text is."""
    try:
        return (
            float(level)
            if isinstance(level, str) and "_" not in level and math.isfinite(float(level))
            else None
        )
    except ValueError:
        return None


def names_of(terms: Iterable[Term]) -> tuple[str, ...]:
    return tuple(name for term in terms for name in term.names)


def coded(terms: Sequence[Term], columns: Sequence[Values]) -> Float[np.ndarray, "n coefficients"]:
    """The matrix for one or more columns, each under its term."""
    count = len(names_of(terms))
    require_memory(
        f"A matrix of {count:,} covariates", 24 * count * len(columns[0].seen), "merge some levels"
    )
    return np.hstack([term.columns(values) for term, values in zip(terms, columns, strict=True)])
