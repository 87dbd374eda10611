"""A panel's times in order, however they are written."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from jlrs._data.columns import Categories


def _are_decimals(texts: list[str]) -> bool:
    """Whether they are plain numbers, and no dates such as 012000, 01.02, 3.2000 or 2000.10."""
    if not all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts):
        return False
    if any(re.match(r"0\d{4}|0\d+\.", text) for text in texts):
        return False
    fractions = [text.partition(".")[2] for text in texts]
    months_first = all(re.fullmatch(r"(19|20)\d\d", fraction) for fraction in fractions)
    # Decimals of uneven length, such as quarters, would have one that no month or week is numbered.
    counts = all(re.fullmatch(r"[1-9]|[1-4]\d|5[0-3]", fraction) for fraction in fractions)
    return not (months_first or (counts and len(set(map(len, fractions))) > 1))


def _as_numbers(texts: list[str]) -> Sequence[object] | None:
    """What puts times that are text in order, if they show it: "10" follows "9", but "Feb" could be anything."""
    if _are_decimals(texts):
        return list(map(float, texts))
    if len({re.sub(r"\d+", "0", text) for text in texts}) > 1:
        return None
    parts = [tuple(map(int, re.findall(r"\d+", text))) for text in texts]
    if all(re.fullmatch(r"\D*[12]\d{3}(\D.*)?", text) for text in texts):  # the year comes first
        return parts
    # A count of waves has no sign, and no leap such as that from 03 to 96.
    counted = all(re.fullmatch(r"(\D*[^\d-])?\d+\D*", text) for text in texts)
    return parts if counted and np.ptp(parts) < 2 * len(parts) else None


def in_time_order(name: Hashable, times: Categories) -> Categories:
    levels = times.levels
    keys: Sequence[object] | None = levels
    if times.ordered:
        return times
    if all(isinstance(level, str) for level in levels):
        keys = _as_numbers([str(level).strip() for level in levels])
    if keys is None:
        raise ValueError(
            f"The times in column {name!r} are text whose order is unclear, such as {levels[-1]!r}: convert them "
            "to numbers, dates or an ordered category."
        )
    if len(set(keys)) < len(keys):
        twins = [level for level, key in zip(levels, keys, strict=True) if keys.count(key) > 1]
        raise ValueError(f"Column {name!r} spells one time in different ways: {twins[:4]}.")
    try:
        order = sorted(range(len(levels)), key=keys.__getitem__)  # type: ignore[arg-type]
    except TypeError as error:
        raise ValueError(f"The times in column {name!r} cannot be put in order ({error}).") from None
    return Categories([levels[j] for j in order], np.argsort(order)[times.codes], True)
