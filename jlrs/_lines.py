"""Which lines of a caller's frame some measurements came from, so that what is paired with them lines up.

It is kept beside an object and not in it. So it makes no two pytrees differ, and is gone after any transformation.
"""

import dataclasses
import weakref
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from jaxtyping import Int, UInt64

from jlrs._checks import warn

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Lines:
    """Of a frame of `total` lines, those that were `kept`, and a hash of each one's index label if it has any."""

    total: int
    kept: Int[np.ndarray, " n"] | None = None
    labels: UInt64[np.ndarray, " total"] | None = None
    numbered: bool = False  # whether the labels count from 0, which may only mean that they were reset

    @classmethod
    def of(cls, values: object) -> "Lines | None":
        """Those of a pandas object, or of one that remembers some."""
        if not hasattr(values, "iloc"):
            return _REMEMBERED.get(id(values))
        import pandas as pd

        index = cast("pd.Series", values).index
        try:
            labels = pd.util.hash_pandas_object(index, index=False).to_numpy()
        except (TypeError, ValueError):  # labels of mixed kinds
            return cls(len(index))
        return cls(
            len(index), None, labels, isinstance(index, pd.RangeIndex) and index.start == index.step - 1 == 0
        )

    def positions(self, name: str, length: int, own: "Lines | None", n: int) -> Int[np.ndarray, " n"] | None:
        """Which of an argument's lines belong to the n measurements, if it also has those that were left out."""
        whole = length == self.total != n
        if own is not None and own.labels is not None and self.labels is not None:
            mine = self.labels if whole or self.kept is None else self.labels[self.kept]
            if not np.array_equal(own.labels, mine):
                reordered = np.array_equal(np.sort(own.labels), np.sort(mine))
                others = length == n and not own.numbered and np.isin(own.labels, self.labels).all()
                shifted = length == n != len(mine) and np.array_equal(own.labels, self.labels)
                if reordered or others or shifted:
                    _object(name, reordered, sure=not own.numbered)
        return self.kept if whole and self.kept is not None and len(self.kept) == n else None


def _object(name: str, reordered: bool, sure: bool) -> None:
    what = "the same index in different orders" if reordered else "different lines of one frame"
    message = (
        f"{name} and the measurements have {what}, and lines are paired by position: line them up "
        "with .loc, or pass NumPy arrays if they do."
    )
    if sure:
        raise ValueError(message)
    warn(message)


_REMEMBERED: dict[int, Lines] = {}


def remembering(lines: Lines | None, thing: T) -> T:
    """The thing, for which `Lines.of` gives those lines for as long as it lives."""
    if lines is not None:
        _REMEMBERED[id(thing)] = lines
        weakref.finalize(thing, _REMEMBERED.pop, id(thing), None)
    return thing
