"""Reading a long or a wide table from a CSV file, and writing one."""

import argparse
import contextlib
import csv
import os
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
HINT = "If a title or blank lines stand above the header, pass --skip-rows"


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--sep", type=lambda text: "\t" if text in (r"\t", "tab") else text, help="the separator (detected)"
    )
    group.add_argument(
        "--decimal", choices=(".", ","), default=".", metavar="MARK", help="the decimal mark (.)"
    )
    group.add_argument("--skip-rows", type=int, default=0, help="lines above the header (0)")
    group.add_argument("--encoding", default="utf-8-sig", help="(UTF-8)")


def check_paths(options: argparse.Namespace) -> None:
    options.data, options.out = (path and os.path.expanduser(path) for path in (options.data, options.out))
    if options.out and os.path.exists(options.out) and os.path.samefile(options.out, options.data):
        raise ValueError("--out would overwrite the input file.")
    if options.out and not Path(options.out).resolve().parent.is_dir():
        raise ValueError(f"Cannot write {options.out}: its folder does not exist.")


def as_numbers(column: "pd.Series", decimal: str, first_line: int) -> "pd.Series":
    import pandas as pd

    text = column.str.replace("\N{MINUS SIGN}", "-").str.lower().replace({"true": "1", "false": "0"})
    other = "," if decimal == "." else "."
    values = pd.to_numeric(text.str.replace(decimal, "."), errors="coerce").where(
        ~text.str.contains(other, regex=False)
    )
    if len(bad := column[~np.isfinite(values) & ~text.isin(MISSING)]):
        found = bad.iloc[0]
        mend = f'for a decimal "{other}" pass --decimal "{other}", and remove thousands separators'
        raise ValueError(
            f"Line {bad.index[0] + first_line} has {found!r} in column {column.name!r}, which is not a number: "
            f"{mend if other in found else 'write numbers without units, and leave a missing one empty'}."
        )
    return values


@contextlib.contextmanager
def decoding(options: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{options.data} is not {options.encoding} text: pass --encoding, such as cp1252 or utf-16."
        ) from None
    except LookupError:
        raise ValueError(
            f"No encoding is named {options.encoding!r}; Windows' ANSI is usually cp1252."
        ) from None


def _parsed(options: argparse.Namespace, sep: str, lines: int | None = None) -> "pd.DataFrame":
    import pandas as pd

    with decoding(options):
        return pd.read_csv(
            options.data,
            sep=sep,
            engine="python",
            encoding=options.encoding,
            skiprows=options.skip_rows,
            nrows=lines,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )


def separator(options: argparse.Namespace, candidates: str = ",;\t| :") -> str:
    """The one that was given, or else the one that gives the first lines the most columns."""
    import pandas as pd

    if options.data.lower().endswith((".xlsx", ".xls", ".ods")):
        raise ValueError(f"{options.data} is a workbook: save the sheet as CSV.")

    def columns(sep: str) -> float:
        try:
            count = _parsed(options, sep, 20).notna().sum(axis=1).max()
        except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error):
            count = 1.2  # if no other splits the lines, its error will say which line is at fault
        return min(count, 1.5) if sep in " :" else count  # those two also stand inside cells

    return options.sep or max(candidates, key=columns)


def text_of(options: argparse.Namespace) -> tuple[list[str], "pd.DataFrame"]:
    """The header, and the lines below it that are not empty, without outer spaces."""
    import pandas as pd

    path = options.data
    try:
        table = _parsed(options, separator(options))
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        raise ValueError(f"Cannot read {path} ({error}). {HINT}; or name the separator with --sep.") from None
    table = table.fillna("").apply(lambda column: column.str.strip().str.normalize("NFC"))
    table = table[(table != "").any(axis=1)]
    header = [re.sub(r"\s*[\r\n]\s*", " ", name) for name in table.iloc[0]] if len(table) else []
    return header, table.iloc[1:]


def read(options: argparse.Namespace, labels: list[str], numbers: list[str]) -> "pd.DataFrame":
    """The named columns: labels as text, exactly as written but for outer spaces, and numbers as floats."""
    if len(set(labels + numbers)) < len(labels + numbers):
        raise ValueError("--row, --col and --value must name three different columns.")
    path, (header, table) = options.data, text_of(options)
    asked = {name.casefold(): name for name in labels + numbers if name not in header}
    header = [asked.get(name.casefold(), name) for name in header]
    for name in labels + numbers:
        if header.count(name) != 1:
            raise ValueError(
                f"{path} must have one column {name!r}, but its header reads {header}. "
                f"{HINT}; name the columns with --row, --col and --value, or the separator with --sep."
            )
    table = table.set_axis(header, axis=1)[labels + numbers]
    first_line = options.skip_rows + 1
    for name in labels:
        if (table[name] == "").any():
            raise ValueError(
                f"Line {table.index[table[name] == ''][0] + first_line} has no label in column {name!r}."
            )
    table = table.assign(**{name: as_numbers(table[name], options.decimal, first_line) for name in numbers})
    refuse_a_total(table[labels], table[numbers[:1]], table.index + first_line)
    return table


def refuse_a_total(text: "pd.DataFrame", numbers: "pd.DataFrame", lines: "pd.Index") -> None:
    """A last line that says "total", and has the sum of some column, is no measurement."""
    if len(text) > 2 and text.iloc[-1].str.contains("total", case=False).any():
        sums = numbers.sum()
        if (np.isclose(2 * numbers.iloc[-1], sums) & (sums != 0)).any():
            raise ValueError(f"Line {lines[-1]} is the total of the others: remove it.")


def as_text(label: Hashable) -> Hashable:
    """A label that a spreadsheet would run as a formula, with an apostrophe before it."""
    return (
        f"'{label}" if isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@")) else label
    )


def write(frame: "pd.DataFrame", path: str, sep: str = ",") -> None:
    """Write a table with the byte-order mark that spreadsheets need to show accents."""
    frame.rename(columns=as_text).to_csv(path, sep=sep, index=False, encoding="utf-8-sig")
