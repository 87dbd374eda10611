"""Reading a long or a wide table from a CSV file, and writing one."""

import argparse
import csv
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_HINT = "If a title or blank lines stand above the header, pass --skip-rows"
_NUMBER = r"[-+\N{MINUS SIGN}]?[$€£]?\d*[.,]?\d[\d.,]*(e[-+]?\d+)?%?"  # in any local style


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--sep", help="the separator (detected)")
    group.add_argument(
        "--decimal", choices=(".", ","), default=".", metavar="MARK", help="the decimal mark (.)"
    )
    group.add_argument("--skip-rows", type=int, default=0, help="lines above the header (0)")
    group.add_argument("--encoding", default="utf-8-sig", help="(UTF-8)")


def check_paths(options: argparse.Namespace) -> None:
    if options.out and Path(options.out).resolve() == Path(options.data).resolve():
        raise ValueError("--out would overwrite the input file.")
    if options.out and not Path(options.out).resolve().parent.is_dir():
        raise ValueError(f"Cannot write {options.out}: its folder does not exist.")


def _numbers(column: "pd.Series", decimal: str, first_line: int) -> "pd.Series":
    import pandas as pd

    text = column.str.replace("\N{MINUS SIGN}", "-").str.lower().replace({"true": "1", "false": "0"})
    other = "," if decimal == "." else "."
    values = pd.to_numeric(text.str.replace(decimal, "."), errors="coerce").where(
        ~text.str.contains(other, regex=False)
    )
    if len(bad := column[~np.isfinite(values) & ~text.isin(_MISSING)]):
        found = bad.iloc[0]
        mend = f'for a decimal "{other}" pass --decimal "{other}", and remove thousands separators'
        raise ValueError(
            f"Line {bad.index[0] + first_line} has {found!r} in column {column.name!r}, which is not a number: "
            f"{mend if other in found else 'write numbers without units, and leave a missing one empty'}."
        )
    return values


def _text(options: argparse.Namespace) -> tuple[list[str], "pd.DataFrame"]:
    """The header, and the lines below it that are not empty, without outer spaces."""
    import pandas as pd

    path = options.data
    if path.lower().endswith((".xlsx", ".xls", ".ods")):
        raise ValueError(f"{path} is a workbook: save the sheet as CSV.")
    try:
        table = pd.read_csv(
            path,
            sep=options.sep,
            engine="python",
            encoding=options.encoding,
            skiprows=options.skip_rows,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except UnicodeError:
        raise ValueError(
            f"{path} is not {options.encoding} text: pass --encoding, such as cp1252 or utf-16."
        ) from None
    except LookupError:
        raise ValueError(
            f"No encoding is named {options.encoding!r}; Windows' ANSI is usually cp1252."
        ) from None
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        raise ValueError(
            f"Cannot read {path} ({error}). {_HINT}; or name the separator with --sep."
        ) from None
    table = table.fillna("").apply(lambda column: column.str.strip().str.normalize("NFC"))
    table = table[(table != "").any(axis=1)]
    return list(table.iloc[0]) if len(table) else [], table.iloc[1:]


def read(options: argparse.Namespace, labels: list[str], numbers: list[str]) -> "pd.DataFrame":
    """The named columns: labels as text, exactly as written but for outer spaces, and numbers as floats."""
    if len(set(labels + numbers)) < len(labels + numbers):
        raise ValueError("--row, --col and --value must name three different columns.")
    path, (header, table) = options.data, _text(options)
    asked = {name.casefold(): name for name in labels + numbers if name not in header}
    header = [asked.get(name.casefold(), name) for name in header]
    for name in labels + numbers:
        if header.count(name) != 1:
            raise ValueError(
                f"{path} must have one column {name!r}, but its header reads {header}. "
                f"{_HINT}; name the columns with --row, --col and --value, or the separator with --sep."
            )
    table = table.set_axis(header, axis=1)[labels + numbers]
    first_line = options.skip_rows + 1
    for name in labels:
        if (table[name] == "").any():
            raise ValueError(
                f"Line {table.index[table[name] == ''][0] + first_line} has no label in column {name!r}."
            )
    table = table.assign(**{name: _numbers(table[name], options.decimal, first_line) for name in numbers})
    values = table[numbers[0]]
    named_total = len(values) > 2 and any("total" in table[name].iloc[-1].lower() for name in labels)
    if named_total and np.isclose(2 * values.iloc[-1], values.sum()):
        raise ValueError(f"Line {table.index[-1] + first_line} is the total of the others: remove it.")
    return table


def _typed(text: "pd.Series", options: argparse.Namespace, as_words: bool) -> "pd.Series":
    """Booleans, numbers if most of its cells look like them, or else words."""
    words = text.astype(object).where(~text.str.lower().isin(_MISSING), None)
    known = text[words.notna()].str.lower()
    if len(known) and known.isin(["true", "false"]).all():
        return text.str.lower().map({"true": True, "false": False}).astype("boolean")
    numeric = not as_words and sum(re.fullmatch(_NUMBER, cell) is not None for cell in known) > len(known) / 2
    return _numbers(text, options.decimal, options.skip_rows + 1) if numeric else words


def read_wide(options: argparse.Namespace, words: Sequence[str]) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """Every column as it is written, and as values. Those named in `words` are not read as numbers."""
    import pandas as pd

    header, text = _text(options)
    used = [name != "" or (text[j] != "").any() for j, name in enumerate(header)]
    header, text = [name for name, kept in zip(header, used, strict=True) if kept], text.loc[:, used]
    if len(header) < 2 or len(set(header)) < len(header) or "" in header[1:] or text.empty:
        raise ValueError(
            f"{options.data} needs two or more columns with different names, and lines below them, but its header "
            f"reads {header}. {_HINT}; or name the separator with --sep."
        )
    text = text.set_axis(header, axis=1)
    frame = pd.DataFrame({name: _typed(column, options, name in words) for name, column in text.items()})
    numbers, last = frame.select_dtypes("number"), text.index[-1] + options.skip_rows + 1
    summed = np.isclose(2 * numbers.iloc[-1], numbers.sum()) & (numbers.sum() != 0)
    if len(text) > 2 and summed.any() and text.iloc[-1].str.lower().str.contains("total|sum").any():
        raise ValueError(f"Line {last} is the total of the others: remove it.")
    return text, frame


def _as_text(label: Hashable) -> Hashable:
    """A label that a spreadsheet would run as a formula, with an apostrophe before it."""
    return (
        f"'{label}" if isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@")) else label
    )


def write(
    frame: "pd.DataFrame", path: str, words: Sequence[Hashable] = ("row", "col"), sep: str = ","
) -> None:
    """Write a table with the byte-order mark that spreadsheets need to show accents."""
    frame = frame.apply(lambda column: column.map(_as_text) if column.name in words else column)
    frame.rename(columns=_as_text).to_csv(path, sep=sep, index=False, encoding="utf-8-sig")
