"""Fit a bundled data set or a long CSV table, and print the summary and the strongest pairs."""

import argparse
from pathlib import Path
from typing import cast

import numpy as np

import jlrs
from jlrs._cli import files
from jlrs._data.csv_files import read_long
from jlrs._jax.memory import require_memory
from jlrs.datasets import ModelOptions
from jlrs.losses._arguments import _NAMED
from jlrs.manifold._names import STRUCTURES

_BUNDLED = ("karate", "lesmis", "fertility")


def _ridge(text: str) -> float | str:
    return text if text == "auto" else float(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        help=f"{', '.join(_BUNDLED)}, or a CSV file with one line for each measurement; - for standard input",
    )
    model = parser.add_argument_group("model", "A bundled data set has its own defaults.")
    model.add_argument(
        "--rank",
        type=int,
        nargs="+",
        help="one number, or two for indefinite; without it the priors and the rank are learned",
    )
    model.add_argument(
        "--structure",
        choices=[name for name, kind in STRUCTURES.items() if kind.parts == 1],
        help="(rectangular)",
    )
    model.add_argument("--loss", choices=_NAMED, help="(gaussian)")
    model.add_argument("--intercept", action=argparse.BooleanOptionalAction, help="(yes)")
    model.add_argument(
        "--effects",
        choices=("rows", "columns", "both", "none"),
        help="(both if the priors are learned, else none)",
    )
    model.add_argument("--ridge", type=_ridge, help="a number or auto; it needs --rank (auto)")
    table = parser.add_argument_group("CSV input")
    table.add_argument(
        "--absent", choices=("zero", "missing"), help="what a pair with no line means; required"
    )
    for name, meaning in (("row", "row labels"), ("col", "column labels"), ("value", "outcomes")):
        table.add_argument(f"--{name}", default=name, help=f"the column of {meaning} ({name})")
    files.add_arguments(table)
    output = parser.add_argument_group("output")
    output.add_argument("--level", type=float, default=0.95, help="the confidence level (0.95)")
    output.add_argument("--top", type=int, default=10, help="how many pairs to print (10)")
    output.add_argument("--out", help="write intervals to this CSV file")
    output.add_argument("--cells", choices=("all", "observed"), default="all", help="which to write (all)")


def _load(options: argparse.Namespace) -> tuple[jlrs.Entries, np.ndarray, ModelOptions]:
    flags = {name: getattr(options, name) for name in ("structure", "loss", "intercept", "effects", "ridge")}
    flags = {name: None if value == "none" else value for name, value in flags.items() if value is not None}
    given = cast(ModelOptions, flags)  # the parser has checked each value
    if options.data in _BUNDLED:
        data = getattr(jlrs.datasets, options.data)()
        return data.X, data.y, data.defaults | given
    if options.data != "-" and not Path(options.data).expanduser().exists():
        raise ValueError(f"{options.data} is neither a file nor one of {', '.join(_BUNDLED)}.")
    if options.absent is None:
        raise ValueError("Say what a pair with no line means: --absent zero or --absent missing.")
    model: ModelOptions = {"structure": "rectangular", "intercept": True, "ridge": "auto", **given}
    table = read_long(*files.source(options), options.row, options.col, options.value)
    symmetric = STRUCTURES[model["structure"]].symmetric
    X, y = jlrs.from_frame(
        table, options.row, options.col, options.value, absent=options.absent, symmetric=symmetric
    )
    return X, y, model


def _fit(X: jlrs.Entries, y: np.ndarray, model: ModelOptions, options: argparse.Namespace) -> jlrs.Fit:
    if options.rank is not None:
        return jlrs.fit(X, y, options.rank[0] if len(options.rank) == 1 else tuple(options.rank), **model)
    learned: ModelOptions = {
        **model,
        "ridge": 0.0,
        "effects": model.get("effects") if options.effects else "both",
    }
    return jlrs.fit(X, y, prior="auto", **learned)


def _cells(X: jlrs.Entries, symmetric: bool) -> jlrs.Entries:
    require_memory("Writing every cell", 400 * X.shape[0] * X.shape[1], "pass --cells observed", host=True)
    cells = np.ones(X.shape, bool)
    rows, cols = np.nonzero(np.triu(cells) if symmetric else cells)
    return jlrs.Entries(rows, cols, X.shape)


def run(options: argparse.Namespace) -> int:
    if options.rank is None and options.ridge is not None:
        raise ValueError("--ridge needs --rank. Leave out both to learn the priors and the rank.")
    X, y, model = _load(options)
    if options.out and options.cells == "all":
        written = _cells(X, STRUCTURES[model.get("structure", "psd")].symmetric)
    else:
        written = X
    fit = _fit(X, y, model, options)
    if options.out:  # first, since a reader such as head may stop the printing
        table = fit.interval(written, level=options.level).to_frame()
        table[["row", "col"]] = table[["row", "col"]].map(files.as_text)
        files.write(table, options.out)
    print(fit.summary(options.level))
    if options.top > 0:
        top = np.argsort(-np.asarray(fit.predict()), stable=True)[: options.top]
        interval = fit.interval(jlrs.Entries(X.rows[top], X.cols[top], X.shape), level=options.level)
        print(f"\nStrongest pairs, on the scale of z\n{interval}")
    return 0 if fit.converged else 1
