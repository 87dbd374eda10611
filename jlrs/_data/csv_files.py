"""A long or a wide table from a CSV file. What is ambiguous is refused, with the option that settles it."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jlrs._data.checks import warn
from jlrs._jax.imports import pd

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_HINT = "If a title stands above the header, pass --skip-rows; or name the separator with --sep"
_SIGN = r"[-+\N{MINUS SIGN}]?"
_CURRENCY = r"[$¢-¥\u20a0-\u20cf]"
# In any local style.
NUMBER = re.compile(
    rf"{_SIGN}({_CURRENCY}\s?)?{_SIGN}\d*[.,]?\d([\d.,]|[\s'’]\d{{3}})*([eE][-+]?\d+)?\s?(%|{_CURRENCY})?"
)
_WITH_UNITS = rf"(\(|(USD|EUR|GBP|CHF|JPY) ?)?({NUMBER.pattern})(\)|\s[^\W\d]{{1,3}}|[a-z]{{2,3}}|\s?°[CF]?)?"


class Options(NamedTuple):
    """How a file is written. By default the header shows the separator, and the decimal mark is a point."""

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"

    @property
    def point(self) -> str:
        """The decimal mark."""
        return self.decimal or ("," if self.thousands == "." else ".")


def _lines(path: Path, options: Options) -> list[str]:
    """The file is read once, so it may be a pipe."""
    from pandas.io.common import get_handle

    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook: save the sheet as CSV.")
    try:
        with get_handle(path, "r", encoding=options.encoding, compression="infer") as file:
            return io.StringIO(file.handle.read(), newline="").readlines()[options.skip_rows :]
    except UnicodeError:
        mend = "pass --encoding, such as cp1252 or utf-16"
        raise ValueError(f"{path} is not {options.encoding} text: {mend}.") from None
    except LookupError:
        mend = "Windows' ANSI is usually cp1252"
        raise ValueError(f"No encoding is named {options.encoding!r}; {mend}.") from None
    except Exception as error:  # each kind of compression has its own
        raise ValueError(f"Cannot read {path} ({error}).") from None


def _cells(lines: list[str], sep: str) -> list[list[str]]:
    """Between tabs a quote is part of its cell, unless the file quotes cells as CSV does."""
    try:
        rows = list(csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=True))
        if sep != "\t" or not any("\t" in cell and "\n" in cell for row in rows for cell in row):
            return rows
    except csv.Error:
        if sep != "\t":
            raise
    return list(csv.reader(lines, delimiter=sep, quoting=csv.QUOTE_NONE))


def _text(path: Path, options: Options, separators: str) -> tuple["pd.DataFrame", Options]:
    """The lines that are not empty, by their numbers and under the header; and the options with the separator."""
    if options.point == options.thousands:
        raise ValueError("--decimal and --thousands must be different marks.")
    lines = _lines(path, options)
    first, second, *_ = *filter(None, re.sub(r'"[^"]*"', "", "".join(lines[:20])).splitlines()), "", ""
    found = [sep for sep in separators if sep in first]
    sep = options.sep or min(found or ",", key=lambda sep: sep not in second)
    try:
        rows = _cells(lines, sep)
    except (csv.Error, TypeError) as error:
        raise ValueError(f"Cannot read {path} ({error}): is every quote closed? {_HINT}.") from None
    widths = pd.Series(list(map(len, rows)), np.arange(len(rows)) + options.skip_rows + 1)
    table = pd.DataFrame(
        dict(enumerate(itertools.zip_longest(*rows, fillvalue=""))), widths.index, dtype=object
    )
    table = table.apply(lambda column: column.str.strip().str.normalize("NFC"))
    if len(table := table[(table != "").any(axis=1)]) < 2:
        raise ValueError(f"{path} needs a header, and lines below it. {_HINT}.")
    width, below = widths[table.index[0]], table.iloc[1:]
    if (beyond := (below.iloc[:, width:] != "").any(axis=1)).any() or widths[below.index].max() < 2:
        line = beyond.idxmax()
        raise ValueError(
            f"Line {line} of {path} has {widths[line]} cells, and the header has {width}. {_HINT}."
        )
    header = [re.sub(r"\s*[\r\n]\s*", " ", name) for name in table.iloc[0, :width]]
    return below.iloc[:, :width].set_axis(header, axis=1), options._replace(sep=sep)


def _refuse_a_thousands_point(columns: Sequence["pd.Series"], options: Options) -> None:
    """1.200 may be twelve hundred, unless some other number of the file shows that its point is decimal."""
    if options.decimal or options.thousands:
        return
    grouped = [column.str.fullmatch(rf"{_SIGN}(0|[1-9]\d{{0,2}}(\.\d{{3}})*)") for column in columns]
    pointed = [column.str.contains(".", regex=False) for column in columns]
    if any((has & ~fits).any() for has, fits in zip(pointed, grouped, strict=True)):
        return
    for column, has, fits in zip(columns, pointed, grouped, strict=True):
        # Decimals that are written to three places have a point in every cell.
        if has.any() and fits.all() and (options.sep == ";" or not has.all()):
            raise ValueError(
                f"Line {has.idxmax()} has {column[has.idxmax()]!r} in column {column.name!r}, whose point may "
                'mark thousands or decimals: pass --thousands "." or --decimal ".".'
            )


def _mend(cell: str, options: Options) -> str:
    """For a cell that is not a number as the options have it."""
    marks = re.findall(r"\D", cell.lstrip("-+\N{MINUS SIGN}"))
    if not re.fullmatch(rf"{_SIGN}\d+([\s.,'’]\d+)+", cell):
        return "write numbers without units or currency signs, and leave a missing one empty"
    mends = [f'--decimal "{marks[0]}" if that is the decimal mark'] * (marks in (["."], [","]))
    mark = " " if marks[0].isspace() else marks[0].replace("’", "'")
    return "pass " + ", or ".join([*mends, f'--thousands "{mark}" if it marks thousands'])


def _numbers(column: "pd.Series", options: Options) -> "pd.Series":
    """From the cells that are not gaps."""
    text = column.str.replace("\N{MINUS SIGN}", "-").str.lower().replace({"true": "1", "false": "0"})
    if mark := options.thousands:
        mark = r"\s" if mark.isspace() else "['’]" if mark in "'’" else re.escape(mark)
        grouped = text.str.fullmatch(
            rf"[-+]?\d{{1,3}}({mark}\d\d\d?)*{mark}\d{{3}}({re.escape(options.point)}\d*)?"
        )
        text = text.mask(grouped, text.str.replace(mark, "", regex=True))
    stray = text.str.contains(".", regex=False) & (options.point != ".")
    values = pd.to_numeric(text.mask(stray).str.replace(options.point, "."), errors="coerce")
    if len(bad := column[~np.isfinite(values.astype(float))]):
        raise ValueError(
            f"Line {bad.index[0]} has {bad.iloc[0]!r} in column {column.name!r}, which is not a number: "
            f"{_mend(bad.iloc[0], options)}."
        )
    return values


def _refuse_a_total(text: "pd.DataFrame", numbers: "pd.DataFrame") -> None:
    """A last line that says "total", and has about the sum of some column, is no measurement."""
    if len(text) > 2 and text.iloc[-1].str.contains(r"(?i)\btotals?\b|^(?:all|sum)$").any():
        sums = numbers.sum()
        if (np.isclose(2 * numbers.iloc[-1], sums, 0.01) & (sums != 0)).any():
            raise ValueError(f"Line {text.index[-1]} is the total of the others: remove it.")


def read_long(path: Path, options: Options, row: str, col: str, value: str) -> "pd.DataFrame":
    """The three columns: labels as text, exactly as written but for outer spaces, and values as floats."""
    if len({row, col, value}) < 3:
        raise ValueError("--row, --col and --value must name three different columns.")
    table, options = _text(path, options, "\t;|, ")
    asked = {name.casefold(): name for name in (row, col, value) if name not in table}
    header = [asked.get(name.casefold(), name) for name in table]
    for name in (row, col, value):
        if header.count(name) != 1:
            raise ValueError(
                f"{path} must have one column {name!r}, but its header reads {header}: name the columns with "
                f"--row, --col and --value. {_HINT}."
            )
    table = table.set_axis(header, axis=1)[[row, col, value]]
    for name in (row, col):
        if (blank := table[name] == "").any():
            raise ValueError(f"Line {blank.idxmax()} has no label in column {name!r}.")
    known = table[value][~table[value].str.lower().isin(_MISSING)]
    _refuse_a_thousands_point([known], options)
    table[value] = _numbers(known, options)
    _refuse_a_total(table[[row, col]], table[[value]])
    return table


class Wide(NamedTuple):
    """A table with one column for each variable."""

    text: "pd.DataFrame"  # as it is written
    values: "pd.DataFrame"
    dates: list[str]
    options: Options


def _mostly(pattern: str | re.Pattern[str], cells: "pd.Series") -> bool:
    return 2 * sum(re.fullmatch(pattern, cell) is not None for cell in cells) > len(cells)


def _are_numbers(cells: "pd.Series") -> bool:
    """Codes with leading zeros are not. A few doses such as "10 mg" are levels, but many are quantities."""
    if cells.str.fullmatch(r"0\d+").any():
        return False
    return _mostly(_WITH_UNITS if 2 * cells.nunique() > len(cells) else NUMBER, cells)


def read_wide(path: Path, options: Options, words: Collection[str], missing: Sequence[str] | None) -> Wide:
    """The columns that are named in `words` are not read as numbers. `missing` lists what marks a gap."""
    text, options = _text(path, options, "\t;|,")
    text = text.loc[:, (text.columns != "") | (text != "").any().to_numpy()]
    header, lines = list(text), text.index
    measured = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in header)  # as in a file with no header
    if len(header) < 2 or len(set(header)) < len(header) or "" in header[1:] or measured:
        raise ValueError(
            f"{path} needs a header of two or more different names, but its first line reads {header}. {_HINT}."
        )
    if re.match(r"#|(source|notes?)\b", text.iloc[-1, 0], re.I) and (text.iloc[-1, 1:] == "").all():
        raise ValueError(f"Line {lines[-1]} is a note below the table: remove it.")
    known = {
        name: cells[~(cells.str.lower().isin(_MISSING) if missing is None else cells.isin(["", *missing]))]
        for name, cells in text.items()
    }
    dates = [
        name for name, cells in known.items() if _mostly(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T].*)?", cells)
    ]
    numeric = [name for name, cells in known.items() if name not in (*words, *dates) and _are_numbers(cells)]
    _refuse_a_thousands_point([known[name] for name in numeric], options)

    def typed(name: str, cells: "pd.Series") -> "pd.Series":
        if len(cells) and cells.str.lower().isin(["true", "false"]).all():
            return (cells.str.lower() == "true").astype("boolean")
        if name in numeric:
            try:
                return _numbers(cells, options)
            except ValueError as error:
                raise ValueError(
                    f"{error} If it holds codes, pass --loss {name!r} categorical, or none."
                ) from None
        if missing is None and (text[name] == "NA").any() and _mostly("[A-Z]{2}", cells):
            raise ValueError(
                f"In column {name!r}, NA may be a code or a gap: pass --missing NA, or --missing ''."
            )
        return cells.astype(object)

    values = pd.DataFrame({name: typed(name, cells) for name, cells in known.items()}, lines)
    _refuse_a_total(text, values.select_dtypes("number"))
    if len(empty := np.setdiff1d(np.arange(lines[0], lines[-1]), lines)):
        warn(f"Left out the empty lines, from line {empty[0]}. To have one filled, write NA in it.")
    return Wide(text, values, dates, options)
