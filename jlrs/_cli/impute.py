"""Fill the gaps of a CSV table that has one column for each variable."""

import argparse
from pathlib import Path
from typing import cast

import jlrs
from jlrs._cli import files
from jlrs._data.checks import whole
from jlrs._data.csv_files import NUMBER, Wide, read_wide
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
        help="monotone, gaussian, logistic, ordinal or categorical; none leaves the column out",
    )
    parser.add_argument("--groups", metavar="COLUMN", help="the column that says which lines belong together")
    parser.add_argument(
        "--draws",
        type=int,
        help="write so many random imputations, one below the other, numbered in .imp and .id",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sampler (0)")
    files.add_arguments(table := parser.add_argument_group("CSV input"))
    table.add_argument("--missing", nargs="+", metavar="TEXT", help="what marks a gap, besides an empty cell")


def _as_written(fills: "pd.Series", text: "pd.Series", known: "pd.Series", decimal: str) -> "pd.Series":
    """A value that the column has is spelled as it is there."""
    spellings = dict(zip(known.dropna(), text[known.notna()], strict=True))
    return fills.astype(object).map(
        lambda value: spellings.get(value) or f"{value:.15g}".replace(".", decimal)
    )


def _completed(given: Wide, filled: "pd.DataFrame") -> "pd.DataFrame":
    text = given.text.copy()
    for name, column in given.values.items():
        if (gaps := column.isna() & filled[name].notna()).any():
            text.loc[gaps, name] = _as_written(
                filled.loc[gaps, name], given.text[name], column, given.options.point
            )
    return text.map(lambda cell: cell if NUMBER.fullmatch(cell) else files.as_text(cell))


def run(options: argparse.Namespace) -> int:
    """The status is 1 if the chain did not mix, or if a gap stays that the caller did not ask for."""
    losses = {name: None if loss == "none" else loss for name, loss in options.loss}
    words = [options.groups, *(name for name, loss in losses.items() if loss in (None, "categorical"))]
    given, draws = read_wide(*files.source(options), words, options.missing), options.draws
    if draws is not None and (whole("--draws", draws) and {".imp", ".id"} & {*given.text}):
        raise ValueError("--draws adds the columns .imp and .id, which the file already has: rename those.")
    table = jlrs.fit_table(
        given.values,
        options.rank,
        losses=dict.fromkeys(given.dates) | losses,
        groups=options.groups,
        key=options.seed,
        progress=True,
    )
    found = cast(
        "list[pd.DataFrame]",
        [table.impute()] if draws is None else table.impute(draws=draws, key=options.seed),
    )
    text = pd.concat([_completed(given, each) for each in found], ignore_index=True)
    if draws is not None:
        text.insert(0, ".imp", text.index // len(found[0]) + 1)
        text.insert(1, ".id", text.index % len(found[0]) + 1)
    files.write(text, options.out, given.options.sep or ",")
    left = found[0].isna().sum()
    stay = [name for name in left.index[left > 0] if name not in losses or losses[name]]
    count = given.values.isna().sum().sum() - left.sum()
    print(f"{table.summary()}\n\nFilled {count:,} gaps, and wrote {Path(options.out)}.")
    if stay:
        print(f"Gaps stay in {', '.join(map(repr, stay))}. To accept that, pass --loss COLUMN none.")
    return 0 if table.converged and not stay else 1
