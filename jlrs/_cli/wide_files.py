"""Reading a CSV file that has one column for each variable."""

import argparse
import itertools
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jlrs._checks import warn
from jlrs._cli.csv_files import HINT, MISSING, as_numbers, refuse_a_total, separator, text_of

if TYPE_CHECKING:
    import pandas as pd

NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[$€£]?\d*[.,]?\d[\d.,]*(e[-+]?\d+)?%?", re.I)  # in any local style
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T].*)?")
_CODE = re.compile(r"0\d+")


class Wide(NamedTuple):
    text: "pd.DataFrame"  # as it is written
    values: "pd.DataFrame"
    dates: list[str]
    sep: str


def _mostly(pattern: re.Pattern[str], cells: "pd.Series") -> bool:
    return 2 * sum(pattern.fullmatch(cell) is not None for cell in cells) > len(cells)


def _typed(text: "pd.Series", options: argparse.Namespace, as_words: bool) -> "pd.Series":
    """Booleans, numbers if most of its cells look like them, or else words."""
    gaps = text.str.lower().isin(MISSING) if options.missing is None else text.isin(["", *options.missing])
    known = text[~gaps]
    if len(known) and known.str.lower().isin(["true", "false"]).all():
        return text.str.lower().map({"true": True, "false": False}).astype("boolean")
    if not (as_words or _mostly(_DATE, known) or any(map(_CODE.fullmatch, known))) and _mostly(NUMBER, known):
        try:
            return as_numbers(text.mask(gaps, ""), options.decimal, options.skip_rows + 1)
        except ValueError as error:
            raise ValueError(
                f"{error} If it holds codes, pass --loss {text.name!r} categorical, or none."
            ) from None
    if options.missing is None and (text == "NA").any() and _mostly(re.compile("[A-Z]{2}"), known):
        raise ValueError(
            f"In column {text.name!r}, NA may be a code or a gap: pass --missing NA, or --missing ''."
        )
    return text.astype(object).mask(gaps, None)


def read(options: argparse.Namespace, words: Collection[str]) -> Wide:
    """The columns that are named in `words` are not read as numbers."""
    import pandas as pd

    options = argparse.Namespace(**vars(options) | {"sep": separator(options, ",;\t|")})
    header, text = text_of(options)
    used = [name != "" or (text[j] != "").any() for j, name in enumerate(header)]
    header, text = list(itertools.compress(header, used)), text.loc[:, used]
    measured = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in header)  # as in a file with no header
    if len(header) < 2 or len(set(header)) < len(header) or "" in header[1:] or text.empty or measured:
        raise ValueError(
            f"{options.data} needs a header of two or more different names, and lines below it, but its "
            f"first line reads {header}. {HINT}; or name the separator with --sep."
        )
    text, lines = text.set_axis(header, axis=1), text.index + options.skip_rows + 1
    if re.match(r"#|(source|notes?)\b", text.iloc[-1, 0], re.I) and (text.iloc[-1, 1:] == "").all():
        raise ValueError(f"Line {lines[-1]} is a note below the table: remove it.")
    values = pd.DataFrame({name: _typed(column, options, name in words) for name, column in text.items()})
    refuse_a_total(text, values.select_dtypes("number"), lines)
    if len(empty := np.setdiff1d(np.arange(lines[0], lines[-1]), lines)):
        warn(f"Left out the empty lines, from line {empty[0]}. To have one filled, write NA in it.")
    return Wide(
        text,
        values,
        [name for name in header if _mostly(_DATE, text[name][values[name].notna()])],
        options.sep,
    )
