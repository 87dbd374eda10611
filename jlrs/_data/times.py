"""A panel's times in order, and how far apart they are, however they are written."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int

from jlrs._data.columns import Categories
from jlrs._jax.imports import pd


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


def _counted(times: Sequence[Hashable]) -> np.ndarray | None:
    """As numbers, if they show how far apart they are. Dates count in months or in working days, if that suits."""
    if all(isinstance(time, str) for time in times):
        texts = [str(time).strip() for time in times]
        for pattern, within in ((r"\W?q([1-4])", 4), (r"[-/m](0?[1-9]|1[0-2])", 12)):
            if all(found := [re.fullmatch(rf"([12]\d\d\d){pattern}", text, re.I) for text in texts]):
                return np.array([int(each[1]) * within + int(each[2]) for each in found if each])
        if all(re.fullmatch(r"[12]\d{3}-\d\d-\d\d", text) for text in texts):
            times = list(pd.to_datetime(texts, errors="coerce"))
        else:
            keys = np.array(_as_numbers(texts) or [])
            return keys.ravel() if keys.size == len(times) else None
    index = pd.Index(times, tupleize_cols=False)
    if index.dtype.kind in "iu" and index.min() >= 18000101:  # such as 20201001
        dates = pd.to_datetime(index.astype(str), format="%Y%m%d", errors="coerce")
        index = index if dates.hasnans else dates
    if index.inferred_type in ("date", "datetime", "datetime64"):
        instants = (
            pd.DatetimeIndex(index)
            if index.inferred_type == "datetime64"
            else pd.to_datetime(index, utc=True)
        )
        months, days = (
            12 * instants.year + instants.month,
            instants.tz_localize(None).to_numpy("datetime64[D]"),
        )
        if instants.hasnans:
            return None
        if months.is_unique and (np.ptp(instants.day) < 7 or np.any(np.diff(days).astype(int) % 7)):
            return months.to_numpy()
        if len(set(days)) == len(days):
            return np.busday_count(days[0], days) if np.is_busday(days).all() else days.astype(np.int64)
        return instants.astype("int64").to_numpy()
    if isinstance(index, pd.PeriodIndex | pd.TimedeltaIndex):
        return index.astype("int64").to_numpy()
    return index.to_numpy() if index.dtype.kind in "iuf" else None


def steps_of(times: Sequence[Hashable]) -> Int[np.ndarray, " times"]:
    """How many steps each lies after the first. Times that show no distance are a step apart."""
    if (counted := _counted(times)) is None or len(times) < 2 or not np.all((gaps := np.diff(counted)) > 0):
        return np.arange(len(times))
    for base, within in ((100, 12), (10, 4)):  # numbers such as 202001 for a month, or 20201 for a quarter
        year, part = np.divmod(counted, base)
        if np.all((year >= 1800) & (year < 2200) & np.isin(part, np.arange(1, within + 1))):
            gaps = np.diff(year * within + part)
    step = np.gcd.reduce(gaps.astype(np.int64)) if np.all(gaps == np.round(gaps)) else gaps.min()
    return np.append(0, np.cumsum(np.round(gaps / step))).astype(int)
