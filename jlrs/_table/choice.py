"""Which columns of a frame are modelled, and as what."""

import collections
import dataclasses
import re
from collections.abc import Collection, Hashable, Mapping
from typing import TypeAlias

import jax
import numpy as np

from jlrs._data.columns import Values
from jlrs._data.labels import warn_of_variants
from jlrs._table.columns import Column, Counts, Measure, Ordered, Outcomes, Unordered, outcomes_of
from jlrs.losses import Logistic, Loss, LossLike, Ordinal, _resolve

Losses: TypeAlias = Mapping[Hashable, LossLike | None]
_MOST_LEVELS = 30  # of text that counts as categories; each level is a column of the matrix
_FEWEST_SERIALS = 20  # evenly spaced values, which fewer rows could have by chance or by design
_DEFAULTS = {"numbers": "gaussian", "booleans": "logistic", "ordered": "ordinal", "text": "categorical"}


def _why_not(values: Values, counts: Mapping[Hashable, int]) -> str | None:
    """What keeps a column of two or more values out of the model, unless a loss is given for it."""
    seen = int(values.seen.sum())
    if values.kind == "text" and (len(counts) > _MOST_LEVELS or (len(counts) > 2 and 2 * len(counts) > seen)):
        return "identifiers or free text"
    if values.kind == "numbers" and len(counts) == seen:
        steps = np.diff(np.sort(values.values[values.seen]))
        serial = values.seen.all() and seen >= _FEWEST_SERIALS and np.allclose(steps, steps[0], 1e-6, 0)
        if serial or re.search(r"(^|[_ .])(id|ID|Id)$|[a-z](Id|ID)$", str(values.name)):
            return "identifiers"
    return None


def _in_order(values: Values, counts: Mapping[Hashable, int], most: int | None) -> Ordered:
    if values.kind == "text" and len(counts) > 2:
        raise ValueError(
            f"Column {values.name!r} has no order of its own: make it an ordered category, or number its levels."
        )
    if most is not None and len(counts) > most:
        raise ValueError(
            f"Column {values.name!r} has {len(counts)} different values, but its loss has {most} levels."
        )
    order = values.order if values.kind == "ordered" else ()
    levels = [level for level in order if level in counts] or sorted(counts)  # type: ignore[type-var]
    return Ordered(values.name, tuple(levels))


def _column(values: Values, counts: Mapping[Hashable, int], given: LossLike) -> Column:
    warn_of_variants(f"levels of {values.name!r}", counts if values.kind == "text" else ())
    if given == "categorical":
        return Unordered(values.name, tuple(sorted(counts, key=lambda level: (-counts[level], str(level)))))
    if given == "ordinal":
        return _in_order(values, counts, None)
    loss: Loss = _resolve(given)
    if any(map(np.ndim, jax.tree.leaves(loss))):
        raise ValueError(f"The loss of column {values.name!r} has a parameter for each row: give one number.")
    if isinstance(loss, Ordinal) and not loss.adaptive or (loss._has_noise and not loss.estimates_dispersion):
        raise ValueError(
            f"A table learns the thresholds or the noise of column {values.name!r}: leave them out."
        )
    if loss._needs_positive_z:
        raise ValueError(
            f"In a table z can be negative, which the {loss.name} loss of column {values.name!r} forbids."
        )
    if isinstance(loss, Ordinal | Logistic):
        return _in_order(values, counts, getattr(loss, "levels", 2))
    return Measure.of(values, loss) if loss.estimates_dispersion else Counts(values.name, loss)


def _distinct_first(column: Unordered, values: Values, others: Outcomes) -> Unordered:
    """With each level the furthest from those left. No line could cut off one that lay between others."""
    units = np.nan_to_num(
        (others - np.nanmean(others, 1, keepdims=True)) / np.nanstd(others, 1, keepdims=True)
    )
    members = column.codes(values) == np.arange(len(column.levels))[:, None]
    sums, counts, left, order = members @ units.T, members.sum(axis=1), list(range(len(members))), []
    while len(left) > 2:
        own, rest = counts[left, None], counts[left].sum() - counts[left, None]
        gaps = sums[left] / own - (sums[left].sum(axis=0) - sums[left]) / rest
        # Each squared gap counts without its noise.
        order.append(left.pop(np.argmax(np.sum(gaps**2 - 1 / own - 1 / rest, axis=1).round(9))))
    return dataclasses.replace(column, levels=tuple(column.levels[j] for j in order + left))


def choose(
    columns: Mapping[Hashable, Values], losses: Losses | None, index: Collection[Hashable]
) -> tuple[list[Column], dict[Hashable, str]]:
    """The columns to model, and why each of the others is only carried along."""
    if not isinstance(losses := {} if losses is None else losses, Mapping):
        raise ValueError(f"losses must map columns to losses, as {{'age': 'poisson'}} does, not {losses!r}.")
    if unknown := [name for name in losses if name not in columns]:
        raise ValueError(f"losses names {unknown[0]!r}, but the columns are {list(columns)}.")
    modelled, carried = [], {}
    for name, values in columns.items():
        counts = collections.Counter(values.values[values.seen].tolist() if values.kind in _DEFAULTS else ())
        given = losses.get(name, _DEFAULTS.get(values.kind))
        if values.kind not in _DEFAULTS and given is not None:
            raise ValueError(
                f"Column {name!r} holds {values.kind}, which no loss takes: convert it to numbers."
            )
        if name in index and name not in losses:
            carried[name] = "an index"
        elif not values.seen.any() or len(counts) == 1:
            carried[name] = "constant" if counts else "empty"
        elif given is None:
            carried[name] = "left out" if name in losses else values.kind
        elif name not in losses and (reason := _why_not(values, counts)):
            carried[name] = reason
        else:
            modelled.append(_column(values, counts, given))
    if not modelled:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(carried.items())[:8])
        raise ValueError(f"No column can be modelled ({reasons or 'there is none'}).")
    for j, column in enumerate(given_order := list(modelled)):
        if isinstance(column, Unordered) and len(column.levels) > 2 and len(modelled) > 1:
            others = outcomes_of(given_order[:j] + given_order[j + 1 :], columns)
            modelled[j] = _distinct_first(column, columns[column.name], others)
    return modelled, carried
