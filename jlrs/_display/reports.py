"""Tables and text for people."""

import html
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import equinox as eqx
import numpy as np

from jlrs._jax.imports import pd
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Numbers, Positions

Column: TypeAlias = np.ndarray | list[Hashable]


class Cells(eqx.Module):
    """The positions of some entries, with the matrix's labels if it has any."""

    rows: Positions
    cols: Positions
    labels: Iterable[Sequence[Hashable]] | None = eqx.field(static=True)

    def columns(self) -> dict[str, Column]:
        positions = [np.asarray(self.rows), np.asarray(self.cols)]
        if self.labels is None:
            return {"row": positions[0], "col": positions[1]}
        named = [[side[i] for i in at.ravel()] for side, at in zip(self.labels, positions, strict=True)]
        return {"row": named[0], "col": named[1]}


class Names(eqx.Module):
    """A name for each value."""

    names: tuple[Hashable, ...] = eqx.field(static=True)
    title: str = eqx.field(static=True, default="name")

    def columns(self) -> dict[str, Column]:
        return {self.title: list(self.names)}


class Grid(eqx.Module):
    """A title and labels for each of two axes."""

    titles: tuple[str, str] = eqx.field(static=True)
    labels: tuple[tuple[Hashable, ...], tuple[Hashable, ...]] = eqx.field(static=True)

    def columns(self) -> dict[str, Column]:
        first, second = self.labels
        return {
            self.titles[0]: [label for label in first for _ in second],
            self.titles[1]: list(second) * len(first),
        }


Index: TypeAlias = Cells | Names | Grid | None


def frame(values: Mapping[str, Numbers], index: Index = None) -> "pd.DataFrame":
    """Arrays of one shape as columns, after columns that say which value each row holds."""
    shape = np.asarray(next(iter(values.values()))).shape
    size, front = int(np.prod(shape)), dict[str, Column]()
    axes = len(shape) - 1 if index is not None or len(shape) == 1 else len(shape)
    for axis in range(axes - isinstance(index, Grid)):
        front[f"axis{axis}"] = np.indices(shape)[axis].ravel()
    for name, column in (index.columns() if index is not None else {}).items():
        column = column if isinstance(column, list) else list(np.ravel(column))
        front[name] = column * (size // max(len(column), 1))
    return pd.DataFrame(front | {name: np.ravel(np.asarray(column)) for name, column in values.items()})


class Report(str):
    """Text that also displays as tables in a notebook. It is built from headings, facts and DataFrames."""

    _html: str

    @classmethod
    def of(cls, title: str, facts: Mapping[str, object], *parts: "str | pd.DataFrame") -> "Report":
        """Each part is a paragraph or a DataFrame."""
        width = max(map(len, facts), default=0)
        text = ["\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in facts.items())])]
        rows = "".join(
            f'<tr><th style="text-align:left">{html.escape(name)}</th>'
            f'<td style="text-align:left">{html.escape(str(value))}</td></tr>'
            for name, value in facts.items()
        )
        markup = [f"<p><b>{html.escape(title)}</b></p><table>{rows}</table>"]
        for part in parts:
            if isinstance(part, str):
                text.append(part)
                markup.append(f"<p>{html.escape(part)}</p>")
            else:
                options = {"index": False, "float_format": "{:.4g}".format, "max_rows": 60}
                text.append(part.to_string(**options))
                markup.append(part.to_html(escape=True, **options))
        report = cls("\n\n".join(text))
        report._html = "".join(markup)
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


class Shown:
    """A result that prints, and displays in a notebook, as a report: by default its summary."""

    def _report(self) -> Report:
        return self.summary()  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return self._report() if concrete(self) else f"{type(self).__name__}(traced)"

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()
