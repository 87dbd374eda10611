"""Which columns of a frame are modelled, and as what."""

import collections
import re
from collections.abc import Collection, Hashable, Mapping
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Int

from jlrs._data.columns import Values, read
from jlrs._data.frames import Frame
from jlrs._data.labels import warn_of_variants
from jlrs._engines.sampler.copula.margins import Margin
from jlrs._jax.imports import pd
from jlrs._table.columns import Column, Levels, Numbers, fences_of, numbers_of
from jlrs.losses import Binomial, Logistic, Loss, LossLike, Ordinal, _resolve

Losses: TypeAlias = Mapping[Hashable, LossLike | None]
GROUPS, LEFT_OUT = "groups", "left out"  # reasons to carry a column
_FEWEST_SERIALS = 20  # evenly spaced values, which fewer rows could have by chance or by design
_DEFAULTS = {"numbers": "monotone", "booleans": "logistic", "ordered": "ordinal", "text": "categorical"}


def _why_not(values: Values, counts: Mapping[Hashable, int]) -> str | None:
    """What keeps a column of two or more values out of the model, unless a loss is given for it."""
    seen = int(values.seen.sum())
    if values.kind == "text" and len(counts) > 2 and 2 * len(counts) > seen:
        return "identifiers or free text"
    if values.kind == "numbers" and len(counts) == seen:
        steps = np.diff(np.sort(values.values[values.seen]))
        serial = values.seen.all() and seen >= _FEWEST_SERIALS and np.allclose(steps, steps[0], 1e-6, 0)
        if serial or re.search(r"(^|[_ .])(id|ID|Id)$|[a-z](Id|ID)$", str(values.name)):
            return "identifiers"
    return None


def _in_order(values: Values, counts: Mapping[Hashable, int], most: int | None) -> Levels:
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
    return Levels(values.name, tuple(levels), True)


def numbers(values: Values, loss: Loss | None) -> Numbers:
    """Any loss but the Gaussian only says which values are possible."""
    y = numbers_of(values)
    if loss is not None and not np.all(good := ~values.seen | np.asarray(loss.accepts(y))):
        row = np.argmin(good)
        raise ValueError(
            f"Column {values.name!r} is {y[row]:g} at position {row}: the {loss.name} loss takes {loss.outcomes}."
        )
    if loss is not None and loss.name == "gaussian":
        return Numbers(values.name, Margin.linear(y[values.seen]))
    low, high = fences_of(y[values.seen])
    most = float(loss.trials) if isinstance(loss, Binomial) else np.inf
    return Numbers(values.name, Margin.of(y[(low <= y) & (y <= high)], most), (low, high))


def _column(values: Values, counts: Mapping[Hashable, int], given: LossLike) -> Column:
    warn_of_variants(f"levels of {values.name!r}", counts if values.kind == "text" else ())
    if given == "categorical":
        return Levels(
            values.name, tuple(sorted(counts, key=lambda level: (-counts[level], str(level)))), False
        )
    if given == "ordinal":
        return _in_order(values, counts, None)
    loss = None if given == "monotone" else _resolve(given)
    if any(map(np.ndim, jax.tree.leaves(loss))):
        raise ValueError(f"The loss of column {values.name!r} has a parameter for each row: give one number.")
    if (
        isinstance(loss, Ordinal)
        and not loss.adaptive
        or (loss and loss._has_noise and not loss.estimates_dispersion)
    ):
        raise ValueError(
            f"A table learns the thresholds or the noise of column {values.name!r}: leave them out."
        )
    if isinstance(loss, Ordinal | Logistic):
        return _in_order(values, counts, getattr(loss, "levels", 2))
    return numbers(values, loss)


def group_codes(carried: Mapping[Hashable, str], *frames: Frame) -> Int[np.ndarray, " rows"] | None:
    """For the frames' rows in turn, numbered as they come. A row with no label is a group by itself."""
    if not (names := [name for name, reason in carried.items() if reason == GROUPS]):
        return None
    if any(names[0] not in frame.wrapped().columns for frame in frames):
        raise ValueError(
            f"frame has no column {names[0]!r}, which has the groups: if they are unknown, pass gaps."
        )
    found = [read(frame[names[0]], exact=True) for frame in frames]
    labels = [
        label if seen and label == label else object()
        for each in found
        for label, seen in zip(each.values, each.seen, strict=True)
    ]
    return pd.factorize(np.fromiter(labels, object, len(labels)))[0]


def choose(
    columns: Mapping[Hashable, Values],
    losses: Losses | None,
    index: Collection[Hashable],
    groups: Hashable | None,
) -> tuple[list[Column], dict[Hashable, str]]:
    """The columns to model, and why each of the others is only carried along."""
    if not isinstance(losses := {} if losses is None else losses, Mapping):
        raise ValueError(f"losses must map columns to losses, as {{'age': 'poisson'}} does, not {losses!r}.")
    if unknown := [name for name in losses if name not in columns]:
        raise ValueError(f"losses names {unknown[0]!r}, but the columns are {list(columns)}.")
    if groups is not None and not (isinstance(groups, Hashable) and groups in columns):
        raise ValueError(f"groups must be the name of one column, and the columns are {list(columns)}.")
    modelled, carried = [], {}
    for name, values in columns.items():
        counts = collections.Counter(values.values[values.seen].tolist() if values.kind in _DEFAULTS else ())
        given = losses.get(name, _DEFAULTS.get(values.kind))
        if values.kind not in _DEFAULTS and given is not None:
            raise ValueError(
                f"Column {name!r} holds {values.kind}, which no loss takes: convert it to numbers."
            )
        if name == groups:
            carried[name] = GROUPS
        elif name in index and name not in losses:
            carried[name] = "an index"
        elif name in losses and given is None:
            carried[name] = LEFT_OUT
        elif not values.seen.any() or len(counts) == 1:
            carried[name] = "constant" if counts else "empty"
        elif given is None:
            carried[name] = values.kind
        elif name not in losses and (reason := _why_not(values, counts)):
            carried[name] = reason
        else:
            modelled.append(_column(values, counts, given))
    if not modelled:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(carried.items())[:8])
        raise ValueError(f"No column can be modelled ({reasons or 'there is none'}).")
    return modelled, carried
