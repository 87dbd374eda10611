"""Small real data sets. `CREDITS.md`, beside this file, gives their sources and terms."""

import dataclasses
import json
from collections.abc import Hashable, Iterator
from importlib import resources
from typing import Any, Literal, TypedDict

import numpy as np
from jaxtyping import Float

from jlrs._measurements import Entries

__all__ = ["Dataset", "fertility", "karate", "lesmis"]


class ModelOptions(TypedDict, total=False):
    """Keyword arguments of `jlrs.fit` that describe a model."""

    structure: str
    loss: str
    intercept: bool
    effects: str | None
    ridge: float | Literal["auto"]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled measurements and outcomes. It unpacks as `X, y`.

    Attributes:
        defaults: keyword arguments that suit `jlrs.fit` on these data.
        groups: a known group for each row, where the source has one.
        credit: whom to cite.
    """

    X: Entries
    y: Float[np.ndarray, " n"]
    defaults: ModelOptions
    credit: str
    groups: tuple[str, ...] | None = None

    @property
    def names(self) -> tuple[Hashable, ...]:
        """The row labels."""
        return self.X.labels.rows if self.X.labels else ()

    def __iter__(self) -> Iterator[Any]:  # with a union, neither X nor y could be passed on to `fit`
        return iter((self.X, self.y))


def _read(name: str) -> dict[str, list[Any]]:
    return json.loads((resources.files(__package__) / f"{name}.json").read_text(encoding="utf-8"))


def _network(name: str, counts: bool, credit: str) -> Dataset:
    data = _read(name)
    size, edges = len(data["names"]), np.array(data["edges"])
    Y = np.zeros((size, size))
    Y[edges[:, 0], edges[:, 1]] = edges[:, 2] if counts else 1
    rows, cols = np.triu_indices(size, 1)
    defaults: ModelOptions = {"loss": "poisson" if counts else "logistic", "intercept": True, "ridge": "auto"}
    X = Entries(rows, cols, (size, size), (data["names"], data["names"]))
    return Dataset(X, Y[rows, cols], defaults, credit, tuple(data.get("groups", ())) or None)


def karate(counts: bool = False) -> Dataset:
    """Zachary's karate club: whether each pair of 34 members met outside it, or in how many settings."""
    return _network("karate", counts, "W. W. Zachary (1977), by way of NetworkX")


def lesmis(counts: bool = False) -> Dataset:
    """Whether each pair of 77 characters of Les Miserables appears together, or how often."""
    return _network("lesmis", counts, "D. E. Knuth, The Stanford GraphBase (1993), by way of NetworkX")


def fertility() -> Dataset:
    """Births per woman, by country and year from 1960 to 2011, with the table's real gaps."""
    data = _read("fertility")
    Y = np.array(data["values"], float)
    rows, cols = np.nonzero(~np.isnan(Y))
    X = Entries(rows, cols, Y.shape, (data["countries"], data["years"]))
    defaults: ModelOptions = {
        "structure": "rectangular",
        "intercept": True,
        "effects": "both",
        "ridge": "auto",
    }
    return Dataset(
        X, Y[rows, cols], defaults, "The World Bank, World Development Indicators, by way of statsmodels"
    )
