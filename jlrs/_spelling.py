"""Labels that are kept apart, though they are probably one thing written in two ways."""

import unicodedata
from collections.abc import Hashable, Iterable

from jlrs._checks import warn


def spelling(label: Hashable) -> str:
    """The label as text, without its case, extra spaces, closing punctuation or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).rstrip(" .,;:")


def warn_of_variants(what: str, labels: Iterable[Hashable]) -> None:
    """Of those that have the same `spelling`."""
    labels, first, pairs = list(labels), dict[str, Hashable](), []
    for label in labels if any(isinstance(label, str) for label in labels) else ():
        key = spelling(label)
        if first.setdefault(key, label) != label:
            pairs.append(f"{first[key]!r} and {label!r}")
    if pairs:
        more = f"; and {len(pairs) - 5} more" * (len(pairs) > 5)
        warn(f"Some {what} are nearly alike, and are kept apart: {'; '.join(pairs[:5])}{more}.")
