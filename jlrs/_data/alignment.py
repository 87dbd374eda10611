"""The one rule for pairing: what carries labels is aligned by them or refused, and the rest goes by position."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from jlrs._data.checks import numbers
from jlrs._data.frames import axes, is_frame, line_labels, shape_of
from jlrs._data.labels import Labels, spelling
from jlrs._jax.imports import pd
from jlrs._jax.types import AnyArray, Numbers

Places: TypeAlias = Int[np.ndarray, " n"]


def as_index(labels: Iterable[Hashable]) -> "pd.Index":
    return labels if isinstance(labels, pd.Index) else pd.Index(list(labels), tupleize_cols=False)


def is_numbered(index: "pd.Index") -> bool:
    """Whether it only counts from 0, as an index does that was never set."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _places(given: "pd.Index", wanted: "pd.Index") -> Places:
    single = np.flatnonzero(~given.duplicated(keep=False))
    return np.append(single, -1)[given[single].get_indexer(wanted)]


def find(given: "pd.Index", wanted: "pd.Index") -> Places:
    """Where each wanted label stands among those given. It is -1 for one that is absent, or is there twice.

    If none is there as it stands, "2007" finds 2007, since a file's header and polars' names are always text.
    """
    if given.equals(wanted):
        return np.arange(len(given))
    if given.nlevels != wanted.nlevels:
        given, wanted = given.to_flat_index(), wanted.to_flat_index()
    found = _places(given, wanted)
    if (found >= 0).any() or (given.inferred_type == "string") == (wanted.inferred_type == "string"):
        return found
    codes, distinct = wanted.factorize(use_na_sentinel=False)
    return _places(*(as_index(map(spelling, each)) for each in (given, distinct)))[codes]


def refusal(name: str, cause: str) -> ValueError:
    return ValueError(
        f"{name} is paired by its labels, but {cause}. Give it the data's labels, or pass it as a NumPy array "
        "to pair it by position."
    )


def lacking(name: str, what: str, given: "pd.Index", wanted: "pd.Index", found: Places) -> ValueError:
    """The refusal for the first label that `find` did not find."""
    label = wanted[found < 0][:1]
    twice = (find(given.unique(), label) >= 0).all()
    return refusal(name, f"it has {'more than one' if twice else 'no'} {what} {label.tolist()[0]!r}")


def on_axis(
    name: str, what: str, given: "pd.Index | None", wanted: Sequence[Hashable] | None
) -> Places | None:
    """Where the data's rows, columns or names stand along one axis of an argument; None to go by position.

    A default index whose numbers are not the data's labels is no label at all.
    """
    if given is None:
        return None
    labels = as_index(range(len(given)) if wanted is None else wanted)
    found = find(given, labels)
    if wanted is None:
        if (found >= 0).all() and (np.diff(found) < 0).any():
            raise refusal(name, f"its {what}s are numbered out of order, and the data have no labels")
        return None
    if (found >= 0).all() and (labels.is_unique or given.equals(labels)):
        return found
    if is_numbered(given) and len(given) == len(labels):
        return None
    if not labels.is_unique:
        raise refusal(name, f"the labels of the {what}s that it is for repeat")
    raise lacking(name, what, given, labels, found)


def by_label(name: str, values: Any, wanted: Sequence[Hashable] | None, what: str = "label") -> Any:
    """A series, or the rows of a frame, in the order of some labels."""
    found = on_axis(name, what, axes(values).index, wanted)
    return values if found is None else numbers(name, values, real=False)[found]


def factor_sides(
    name: str, given: Numbers | tuple[Numbers, Numbers], labels: Labels | None, symmetric: bool, real: bool
) -> list[AnyArray]:
    """A factor, or a pair (A, B), with its rows in the data's order."""
    pair = isinstance(given, tuple | list) and len(given) == 2 and len(shape_of(given[0])) == 2
    sides: Sequence[Numbers] = given if pair else [given]  # type: ignore[assignment,list-item]
    stacked = None if labels is None else labels.rows + labels.columns * (not symmetric)
    wanted = (labels or (None, None)) if pair else [stacked]
    return [
        numbers(name, by_label(name, side, rows, "row"), real=real)
        for side, rows in zip(sides, wanted, strict=True)
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Lines:
    """A frame's `total` lines, with its index if it has one, of which those `kept` became measurements.

    The index is `hidden` if the caller does not see it as one: after `X[indices]`, or in a polars or Arrow table.
    """

    total: int
    index: "pd.Index | None" = None
    kept: Places | None = None
    hidden: bool = False

    @classmethod
    def of(cls, values: object) -> "Lines | None":
        """Those of a container with an index."""
        index = line_labels(values)
        hidden = is_frame(values) and not hasattr(values, "iloc")
        return None if index is None else cls(len(index), index, None, hidden)

    def __len__(self) -> int:
        return self.total if self.kept is None else len(self.kept)

    def labels(self) -> "pd.Index":
        """Of the lines that were kept."""
        assert self.index is not None
        return self.index if self.kept is None else self.index[self.kept]

    @property
    def are_names(self) -> bool:
        """Whether a default index that lacks some of the labels was not meant as labels at all."""
        return self.hidden or self.labels().dtype.kind not in "iu"

    def may_count(self, index: "pd.Index") -> bool:
        """Whether a default index that has all of the labels may only be counting the measurements."""
        shuffled = len(index) == self.total and not self.hidden and self.labels().is_unique
        return is_numbered(index) and not shuffled

    def lacking(self, name: str, given: "pd.Index", found: Places) -> ValueError:
        return lacking(name, "line", given, self.labels(), found)

    def comparable(self, index: "pd.Index") -> "pd.Index":
        """An argument's index, with its levels in the order of these labels' if they have the same names."""
        names = self.labels().names
        alike = 1 < index.nlevels == len(names) == len(set(index.names) & set(names))
        return index.reorder_levels(names) if alike else index

    def at(self, positions: Places) -> "Lines | None":
        """Those of some of the measurements."""
        known = self.index is not None and positions.max() < len(self)
        return Lines(len(positions), self.labels()[positions], hidden=True) if known else None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Lines)
            and self.total == other.total
            and np.array_equal(self.kept, other.kept)  # type: ignore[arg-type]
            and (other.index is None if self.index is None else self.index.equals(other.index))
        )

    def __hash__(self) -> int:
        return self.total


class Source(NamedTuple):
    """What the containers that some measurements were made from said of them."""

    lines: Lines | None = None
    rows: "pd.Index | None" = None  # of M, for measurements that weigh its rows and columns
    columns: "pd.Index | None" = None

    def places(self, labels: Labels) -> tuple[Places, Places] | None:
        """Where a labelled matrix's rows and columns stand among these; None to go by position."""
        found = [on_axis("X", *side) for side in zip(("row", "column"), self[1:], labels, strict=True)]
        rows, columns = (
            np.arange(len(side)) if at is None else at for at, side in zip(found, labels, strict=True)
        )
        return None if all(at is None for at in found) else (rows, columns)
