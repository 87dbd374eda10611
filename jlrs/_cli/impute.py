"""Fill the gaps of a CSV table that has one column for each variable."""

import argparse
from pathlib import Path
from typing import cast

import jlrs
from jlrs._cli import files
from jlrs._data.csv_files import NUMBER, read_wide
from jlrs._jax.imports import pd


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", help="a CSV file with a header, or - for standard input; a gap is empty, NA, N/A, NaN or null"
    )
    parser.add_argument("--out", required=True, help="the CSV file to write")
    parser.add_argument("--rank", type=int, help="the most factors to keep (learned)")
    parser.add_argument(
        "--loss",
        nargs=2,
        action="append",
        default=[],
        metavar=("COLUMN", "LOSS"),
        help="gaussian, huber, logistic, ordinal, categorical, poisson or negative_binomial; none leaves it out",
    )
    files.add_arguments(table := parser.add_argument_group("CSV input"))
    table.add_argument("--missing", nargs="+", metavar="TEXT", help="what marks a gap, besides an empty cell")


def _as_written(fills: "pd.Series", text: "pd.Series", known: "pd.Series", decimal: str) -> "pd.Series":
    """A value that the column has is spelled as it is there."""
    spellings = dict(zip(known.dropna(), text[known.notna()], strict=True))
    return fills.astype(object).map(
        lambda value: spellings.get(value) or f"{value:.15g}".replace(".", decimal)
    )


def run(options: argparse.Namespace) -> int:
    losses = {name: None if loss == "none" else loss for name, loss in options.loss}
    words = [name for name, loss in losses.items() if loss in (None, "categorical")]
    text, frame, dates, written = read_wide(*files.source(options), words, options.missing)
    table = jlrs.fit_table(frame, options.rank, losses=dict.fromkeys(dates) | losses, progress=True)
    filled = cast("pd.DataFrame", table.impute())
    for name, column in frame.items():
        if (gaps := column.isna() & filled[name].notna()).any():
            text.loc[gaps, name] = _as_written(filled.loc[gaps, name], text[name], column, written.point)
    files.write(
        text.map(lambda cell: cell if NUMBER.fullmatch(cell) else files.as_text(cell)),
        options.out,
        written.sep or ",",
    )
    count = frame.isna().sum().sum() - filled.isna().sum().sum()
    print(f"{table.summary()}\n\nFilled {count:,} gaps, and wrote {Path(options.out)}.")
    return 0 if table.converged else 1
