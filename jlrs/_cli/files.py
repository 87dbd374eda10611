"""The flags that describe a CSV file, and writing one."""

import argparse
from collections.abc import Hashable
from pathlib import Path

from jlrs._data.csv_files import Options
from jlrs._jax.imports import pd


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--sep",
        type=lambda text: {r"\t": "\t", "tab": "\t", r"\s+": " "}.get(text, text),
        help="the separator (the header's)",
    )
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark (.)")
    group.add_argument(
        "--thousands", choices=(",", ".", " ", "'"), metavar="MARK", help="the thousands mark (none)"
    )
    group.add_argument("--skip-rows", type=int, default=0, help="lines above the header (0)")
    group.add_argument("--encoding", default="utf-8-sig", help="(UTF-8)")


def source(arguments: argparse.Namespace) -> tuple[Path, Options]:
    """The input and how it is written, once it is clear that the output can be written and spares it."""
    path = Path("/dev/stdin" if arguments.data == "-" else arguments.data).expanduser()
    if arguments.out and (out := Path(arguments.out).expanduser()).is_file() and out.samefile(path):
        raise ValueError("--out would overwrite the input file.")
    if arguments.out and not out.resolve().parent.is_dir():
        raise ValueError(f"Cannot write {out}: its folder does not exist.")
    return path, Options(*(getattr(arguments, name) for name in Options._fields))


def as_text(label: Hashable) -> Hashable:
    """A label that a spreadsheet would run as a formula, with an apostrophe before it."""
    return (
        f"'{label}" if isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@")) else label
    )


def write(frame: "pd.DataFrame", path: str, sep: str = ",") -> None:
    """Write a table with the byte-order mark that spreadsheets need to show accents."""
    frame.rename(columns=as_text).to_csv(path, sep=sep, index=False, encoding="utf-8-sig")
