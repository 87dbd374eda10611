"""Labels as JSON, for the headers of files."""

import datetime
import decimal
import uuid
import zoneinfo
from collections.abc import Hashable
from typing import Any

from jlrs._data.labels import plain
from jlrs._io.archive import Json
from jlrs._jax.imports import pd


def encoded(label: Any) -> Json:
    label = plain(label)
    if isinstance(label, tuple):
        return [encoded(part) for part in label]
    if label is None or isinstance(label, str | int | float):
        return label
    kind = type(label).__name__
    if kind in ("date", "time", "datetime", "Timestamp"):
        info = getattr(label, "tzinfo", None)
        zone = getattr(info, "key", getattr(info, "zone", None))  # zoneinfo's name, or pytz's
        return {"type": kind, "value": label.isoformat()} | ({"zone": zone} if zone else {})
    if kind in ("Decimal", "UUID"):
        return {"type": kind, "value": str(label)}
    if isinstance(label, datetime.timedelta):
        return {"type": "Timedelta", "value": str(pd.Timedelta(label))}
    if kind == "Interval":
        return {"type": kind, "value": encoded((label.left, label.right, label.closed))}
    if kind == "Period":
        return {"type": kind, "value": str(label), "frequency": label.freqstr}
    raise ValueError(
        f"The label {label!r} is a {kind}, which cannot be saved: use text, numbers, dates or tuples."
    )


def decoded(label: Any) -> Hashable:
    if isinstance(label, list):
        return tuple(map(decoded, label))
    if not isinstance(label, dict):
        return label
    if "zone" in label:
        moment: Any = decoded({name: label[name] for name in ("type", "value")})
        return moment.astimezone(zoneinfo.ZoneInfo(label["zone"]))
    if label["type"] in ("date", "time", "datetime"):
        return getattr(datetime, label["type"]).fromisoformat(label["value"])
    if label["type"] in ("Decimal", "UUID"):
        return (decimal.Decimal if label["type"] == "Decimal" else uuid.UUID)(label["value"])
    if label["type"] == "Interval":
        return pd.Interval(*map(decoded, label["value"]))
    if label["type"] == "Period":
        return pd.Period(label["value"], label["frequency"])
    return (pd.Timedelta if label["type"] == "Timedelta" else pd.Timestamp)(label["value"])
