"""How each kind of column is coded as outcomes, and how its values are read back from z."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jlrs._data.checks import warn
from jlrs._data.columns import Values
from jlrs.losses import Binomial, Logistic, Loss, Ordinal

Outcomes = Float[np.ndarray, "variables rows"]  # NaN in the gaps
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(31)
_LOGISTIC_VARIANCE = np.pi**2 / 3


def _mean_chance(z: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Of the logistic function of a normal z."""
    return (
        1 + np.tanh((z[..., None] + np.sqrt(variance)[..., None] * _NODES) / 2) @ _WEIGHTS / _WEIGHTS.sum()
    ) / 2


def _logit(chances: np.ndarray) -> np.ndarray:
    return np.log(chances / (1 - chances))


class Fitted(NamedTuple):
    """What a fit learned of a column's first variable."""

    loss: Loss
    variance: float  # of the noise


@dataclasses.dataclass(frozen=True)
class Column(abc.ABC):
    """A column of a frame, as one or more *variables*, each of which is a column of the low-rank matrix."""

    name: Hashable
    kind: ClassVar[str]
    hidden_variance: ClassVar[float | None] = (
        None  # of the noise on z that decides a level, where z is a logit
    )

    @property
    def variables(self) -> list[Hashable]:
        """Their names."""
        return [self.name]

    @abc.abstractmethod
    def encode(self, values: Values) -> Outcomes: ...

    @abc.abstractmethod
    def start(self, y: Float[np.ndarray, " seen"]) -> tuple[Loss, float]:
        """The loss of a variable with these outcomes, and a z that suits them all."""

    @abc.abstractmethod
    def best(self, z: Outcomes, variance: Outcomes, fitted: Fitted) -> np.ndarray:
        """The mean or the likeliest level, when z is normal."""

    @abc.abstractmethod
    def draw(self, z: Outcomes, fitted: Fitted, rng: np.random.Generator) -> np.ndarray: ...


def _numbers(values: Values) -> np.ndarray:
    if values.kind not in ("numbers", "booleans") and values.seen.any():
        raise ValueError(f"Column {values.name!r} holds {values.kind}, but its loss needs numbers.")
    y = np.where(values.seen, values.values, np.nan).astype(float)
    if np.isinf(y).any():
        raise ValueError(
            f"Column {values.name!r} is infinite at position {np.argmax(np.isinf(y))}: make that a gap."
        )
    return y


@dataclasses.dataclass(frozen=True)
class Measure(Column):
    """Numbers with noise, in standard units."""

    loss: Loss
    centre: float
    scale: (
        float  # negative if that makes the skewness positive, so that a change of sign changes nothing else
    )
    kind = "measure"

    @classmethod
    def of(cls, values: Values, loss: Loss) -> "Measure":
        y = _numbers(values)[values.seen]
        size = np.abs(y).max()
        centre, scale = size * np.mean(y / size), size * np.std(y / size)
        return cls(
            values.name, loss, centre, -scale if np.mean(((y - centre) / scale) ** 3) < -1e-9 else scale
        )

    def encode(self, values: Values) -> Outcomes:
        return (_numbers(values)[None] - self.centre) / self.scale

    def start(self, y: np.ndarray) -> tuple[Loss, float]:
        return self.loss, 0.0

    def best(self, z: Outcomes, variance: Outcomes, fitted: Fitted) -> np.ndarray:
        return self.centre + self.scale * z[0]

    def draw(self, z: Outcomes, fitted: Fitted, rng: np.random.Generator) -> np.ndarray:
        return self.centre + self.scale * rng.normal(z[0], fitted.variance**0.5)


@dataclasses.dataclass(frozen=True)
class Counts(Column):
    """Numbers as they are, under a loss with a mean and a sampler of its own."""

    loss: Loss
    kind = "count"

    def encode(self, values: Values) -> Outcomes:
        y = _numbers(values)
        if not np.all(good := ~values.seen | np.asarray(self.loss.accepts(y))):
            row = np.argmin(good)
            raise ValueError(
                f"Column {self.name!r} is {y[row]:g} at position {row}: "
                f"the {self.loss.name} loss takes {self.loss.outcomes}."
            )
        return y[None]

    def _trials(self) -> float:
        # Its mean is that of one trial.
        return float(self.loss.trials) if isinstance(self.loss, Binomial) else 1.0

    def start(self, y: np.ndarray) -> tuple[Loss, float]:
        grid = np.linspace(-30, 30, 601)
        return self.loss, float(np.interp(y.mean(), self._trials() * np.asarray(self.loss.mean(grid)), grid))  # type: ignore[arg-type]

    def best(self, z: Outcomes, variance: Outcomes, fitted: Fitted) -> np.ndarray:
        return self._trials() * np.asarray(fitted.loss._expected_mean(*jax.device_put((z[0], variance[0]))))

    def draw(self, z: Outcomes, fitted: Fitted, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(fitted.loss.sample(jax.random.key(rng.integers(2**31)), jax.device_put(z[0]), 1.0))


@dataclasses.dataclass(frozen=True)
class _Levels(Column):
    levels: tuple[Hashable, ...]
    hidden_variance = _LOGISTIC_VARIANCE

    def codes(self, values: Values) -> np.ndarray:
        """NaN for a gap, and for a level that the fit never saw."""
        codes, y = {level: code for code, level in enumerate(self.levels)}, np.full(len(values.seen), np.nan)
        if len(values.values) == 0 and values.seen.any():
            raise ValueError(f"Column {self.name!r} holds {values.kind}, but it was fitted as levels.")
        y[values.seen] = [codes.get(each, np.nan) for each in values.values[np.flatnonzero(values.seen)]]
        if (new := values.seen & np.isnan(y)).any():
            warn(
                f"Column {self.name!r} has the level {values.values[new][0]!r}, "
                "which the fit never saw: it is kept, and ignored."
            )
        return y

    def _named(self, codes: np.ndarray) -> np.ndarray:
        return np.fromiter(self.levels, object, len(self.levels))[codes]


class Ordered(_Levels):
    """Levels in order. With two, the loss is the logistic one."""

    kind = "ordered"

    def encode(self, values: Values) -> Outcomes:
        return self.codes(values)[None]

    def start(self, y: np.ndarray) -> tuple[Loss, float]:
        cuts = _logit(np.cumsum(np.bincount(y.astype(int)))[:-1] / len(y))
        loss = Ordinal(len(self.levels))._starting_at(cuts - cuts.mean())._beside_an_intercept()
        return loss if len(cuts) > 1 else Logistic(), -cuts.mean()

    def _cuts(self, fitted: Fitted) -> np.ndarray:
        return np.asarray(fitted.loss.thresholds) if isinstance(fitted.loss, Ordinal) else np.zeros(1)

    def best(self, z: Outcomes, variance: Outcomes, fitted: Fitted) -> np.ndarray:
        below = _mean_chance(self._cuts(fitted)[:, None] - z, variance)
        return self._named(np.diff(below, axis=0, prepend=0, append=1).argmax(axis=0))

    def draw(self, z: Outcomes, fitted: Fitted, rng: np.random.Generator) -> np.ndarray:
        return self._named(np.searchsorted(self._cuts(fitted), rng.logistic(z[0])))


class Unordered(_Levels):
    """Each level but the last has a variable: whether it is that level, or a later one.

    That is an exact likelihood. One indicator for each level would spend the factor on their excluding each other.
    """

    kind = "unordered"

    @property
    def variables(self) -> list[Hashable]:
        def rest(j: int) -> str:
            later = self.levels[j + 1 :]
            others = " or ".join(map(str, later)) if len(later) < 3 else f"{len(later)} others"
            return f" vs {others}" if j else ""

        return [f"{self.name}={level}{rest(j)}" for j, level in enumerate(self.levels[:-1])]

    def encode(self, values: Values) -> Outcomes:
        beyond = self.codes(values) - np.arange(len(self.levels) - 1)[:, None]
        return np.where(beyond >= 0, beyond == 0, np.nan)

    def start(self, y: np.ndarray) -> tuple[Loss, float]:
        return Logistic(), float(_logit(y.mean()))

    def best(self, z: Outcomes, variance: Outcomes, fitted: Fitted) -> np.ndarray:
        left = np.cumprod(1 - _mean_chance(z, variance), axis=0)
        return self._named(np.diff(left, axis=0, prepend=1, append=0).argmin(axis=0))

    def draw(self, z: Outcomes, fitted: Fitted, rng: np.random.Generator) -> np.ndarray:
        return self._named(np.vstack([rng.logistic(z) > 0, np.ones(z.shape[1], bool)]).argmax(axis=0))


def outcomes_of(columns: Sequence[Column], values: Mapping[Hashable, Values]) -> Outcomes:
    if lacking := [column.name for column in columns if column.name not in values]:
        raise ValueError(
            f"frame has no column {lacking[0]!r}: for one that is unknown, pass a column of gaps."
        )
    return np.vstack([column.encode(values[column.name]) for column in columns])
