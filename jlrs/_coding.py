"""Covariates as numbers: a slope for each number, date or duration, and a dummy for each level but the first."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from jaxtyping import Float

from jlrs._checks import require_memory
from jlrs._frames import Values, in_order

_KINDS = {
    "numbers": "numbers",
    "booleans": "numbers",
    "ordered": "levels",
    "text": "levels",
    "dates or times": "dates",
    "durations": "durations",
}


def _days(values: Values) -> Float[np.ndarray, " n"]:
    """Durations in days, and dates in days since 1970 began in Greenwich."""
    import pandas as pd

    given = pd.Series(values.values, dtype=object).where(values.seen, None)
    try:
        since = (
            pd.to_timedelta(given)
            if values.sort == "durations"
            else pd.to_datetime(given, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"The covariate {values.name!r} cannot be counted in days ({error}).") from None
    return np.asarray(since.dt.total_seconds() / 86400, float)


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
        found = set(values.values[values.seen])
        levels = tuple(level for level in values.order if level in found) or tuple(in_order(found))
        if len(levels) < 2:
            raise ValueError(f"The covariate {values.name!r} has fewer than two levels: leave it out.")
        if values.sort == "text" and not values.order and (number := _some_number(levels)):
            raise ValueError(
                f"The covariate {values.name!r} is text that is mostly numbers, such as {number!r}: convert it to "
                "numbers for a slope, or to a pandas category or a polars Enum for a coefficient for each level."
            )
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
        if _KINDS.get(values.sort) != self.kind and values.seen.any():
            raise ValueError(
                f"The covariate {self.name!r} holds {values.sort}, but in the fit it held {self.kind}."
            )
        slopes = np.where(values.seen, values.values, np.nan) if self.kind == "numbers" else _days(values)
        return slopes.astype(float)[:, None]


def _some_number(levels: Sequence[Hashable]) -> Hashable | None:
    """One of the levels that spell numbers, if most do."""

    def spells_one(level: Hashable) -> bool:
        try:
            return isinstance(level, str) and math.isfinite(float(level.replace(",", "")))
        except ValueError:
            return False

    spelled = list(filter(spells_one, levels))
    return spelled[0] if 2 * len(spelled) > len(levels) else None


def names_of(terms: Iterable[Term]) -> tuple[str, ...]:
    return tuple(name for term in terms for name in term.names)


def coded(terms: Sequence[Term], columns: Sequence[Values]) -> Float[np.ndarray, "n coefficients"]:
    """The matrix for one or more columns, each under its term."""
    count = len(names_of(terms))
    require_memory(
        f"A matrix of {count:,} covariates", 24 * count * len(columns[0].seen), "merge some levels"
    )
    return np.hstack([term.columns(values) for term, values in zip(terms, columns, strict=True)])
