"""Where in a caller's frame or matrix some values came from, so that what is paired with them lines up.

It is kept beside an object and not in it. So it makes no two pytrees differ, and is gone after any transformation.
"""

import dataclasses
import functools
import itertools
import weakref
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from jaxtyping import Int, UInt64

from jlrs._checks import warn
from jlrs._frames import Axes, axes, is_numbered

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
_REMEMBERED: dict[int, tuple[object, ...]] = {}


def remembering(thing: T, *notes: "Axes | Lines | None") -> T:
    """The thing, for which `axes_of` and `Lines.of` give those notes for as long as it lives."""
    if any(notes):
        _REMEMBERED[id(thing)] = notes
        weakref.finalize(thing, _REMEMBERED.pop, id(thing), None)
    return thing


def _recalled(kind: type[T], thing: object) -> T | None:
    return next((cast(T, note) for note in _REMEMBERED.get(id(thing), ()) if isinstance(note, kind)), None)


def axes_of(values: object) -> Axes:
    """Those of a container, or of the one that an object was made from."""
    return values if isinstance(values, Axes) else _recalled(Axes, values) or axes(values)


@dataclasses.dataclass(frozen=True, eq=False)
class Lines:
    """Of a frame of `total` lines, those that were `kept`, and a hash of each one's index label if it has any."""

    total: int
    kept: Int[np.ndarray, " n"] | None = None
    labels: UInt64[np.ndarray, " total"] | None = None
    numbered: bool = False  # whether the labels count from 0, which may only mean that they were reset
    integers: bool = False  # whether they could be a longer frame's line numbers

    @classmethod
    def of(cls, values: object) -> "Lines | None":
        """Those of a container with an index, or of an object that remembers some."""
        if (index := axes_of(values).index) is None:
            return _recalled(cls, values)
        import pandas as pd

        try:
            labels = pd.util.hash_pandas_object(index, index=False).to_numpy()
        except (TypeError, ValueError):  # labels of mixed kinds
            return cls(len(index))
        return cls(len(index), None, labels, is_numbered(index), index.dtype.kind in "iu")

    def vouch_for(self, own: "Lines | None") -> bool:
        """Whether an argument has this index, with or without the lines that were left out."""
        if own is None or own.labels is None or self.labels is None:
            return False
        whole = self.kept is None or own.total == self.total
        return np.array_equal(own.labels, self.labels if whole else self.labels[self.kept])

    def positions(self, name: str, length: int, own: "Lines | None", n: int) -> Int[np.ndarray, " n"] | None:
        """Which of an argument's lines belong to the n measurements, if it also has those that were left out."""
        whole = length == self.total != n
        if own is not None:
            self._compare(name, own, whole, length == n)
        return self.kept if whole and self.kept is not None and len(self.kept) == n else None

    def _compare(self, name: str, own: "Lines", whole: bool, one_each: bool) -> None:
        """Refuse an index that shows other lines than these, or warn if it may only have been reset or lagged."""
        if own.labels is None or self.labels is None:
            return
        mine = self.labels if whole or self.kept is None else self.labels[self.kept]
        if np.array_equal(own.labels, mine):
            return
        object_to, alike = (
            functools.partial(out_of_line, name, "the measurements"),
            len(own.labels) == len(mine),
        )
        if np.array_equal(np.sort(own.labels), np.sort(mine)):
            object_to("the same index in different orders", not own.numbered)
        elif one_each and not alike and np.array_equal(own.labels, self.labels):
            object_to("different lines of one frame", not own.numbered)
        elif own.numbered or (_repeats(own.labels) and not _repeats(self.labels)):
            return  # it was reset, or is of something other than lines
        elif one_each and np.isin(own.labels, self.labels).all():
            object_to("different lines of one frame", True)
        elif alike and (own.integers or not self.numbered):
            # Two filters of one frame agree on some lines, and a lag on none.
            object_to("different lines", not self.numbered and bool(np.any(own.labels == mine)))


def _repeats(labels: UInt64[np.ndarray, " total"]) -> bool:
    return bool(np.any(np.diff(np.sort(labels)) == 0))


def out_of_line(first: str, second: str, what: str, sure: bool = True) -> None:
    """Refuse two things whose labels say that their lines do not correspond, or warn if that may be chance."""
    message = (
        f"{first} and {second} have {what}, and lines are paired by position: line them up "
        "with .loc, or pass NumPy arrays if they do."
    )
    if sure:
        raise ValueError(message)
    warn(message)


def reordered(a: "pd.Index", b: "pd.Index") -> bool:
    if a.nlevels > 1 and len(set(a.names)) == a.nlevels and set(a.names) == set(b.names):
        b = cast("pd.MultiIndex", b).reorder_levels(a.names)
    if len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    return bool(a.isin(b).all() and b.isin(a).all())


def same_order(**arguments: object) -> None:
    """Refuse containers that list the same lines in different orders, since they are paired by position."""
    indexes = {
        name: index for name, value in arguments.items() if (index := axes_of(value).index) is not None
    }
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if reordered(a, b):
            out_of_line(first, second, "the same index in different orders")
