"""Plots of fitted tables."""

from typing import cast

import numpy as np

from jlrs._table.table import Table
from jlrs.plots._axes import GREY, Axes, Figure, axes
from jlrs.plots._points import GroupsLike, by_label, draw_points, name_points, outermost


def loadings(
    table: Table, rotation: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """A table's loadings as coloured cells, each with its value if its interval excludes zero."""
    found = table.loadings(rotation, level=level)
    if (k := table.effective_rank) == 0:
        raise ValueError("The table has no factor, and so no loadings to draw.")
    values, names, own = np.asarray(found.estimate), found.to_frame()["column"][::k], ax is None
    ax = axes(ax, xlabel="factor", title=f"Loadings, with values where\n{100 * level:g}% intervals exclude 0")
    if own:
        cast("Figure", ax.figure).set_size_inches(max(5, 2 + 0.5 * k), max(3, 1 + 0.22 * len(values)))
    limit = max(np.abs(values).max(), 1)
    ax.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.set_xticks(range(k), map(str, range(1, k + 1)))
    ax.set_yticks(range(len(values)), map(str, names), parse_math=False)
    for row, col in np.argwhere(np.asarray(found.lower) * np.asarray(found.upper) > 0):
        colour = "white" if abs(values[row, col]) > 0.6 * limit else "black"
        ax.text(col, row, f"{values[row, col]:.2f}", ha="center", va="center", fontsize=8, color=colour)
    return ax


def scores(
    table: Table,
    rotation: str | None = None,
    *,
    coordinates: tuple[int, int] = (0, 1),
    level: float = 0.95,
    groups: GroupsLike | None = None,
    names: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """A table's rows on two factors. `groups` colours them; the `names` outermost get labels and intervals."""
    if table.effective_rank <= max(coordinates):
        raise ValueError(
            f"coordinates={coordinates} count from 0, and the table's rank is {table.effective_rank}."
        )
    found = table.scores(rotation=rotation, level=level)
    centres, reach = (
        np.asarray(each)[:, coordinates] for each in (found.estimate, found.upper - found.estimate)
    )
    ax = axes(
        ax,
        xlabel=f"factor {coordinates[0] + 1}",
        ylabel=f"factor {coordinates[1] + 1}",
        title=f"Scores, with {100 * level:g}% intervals",
    )
    named, labels = outermost(centres, names), found.to_frame()["row"].to_numpy()[:: table.effective_rank]
    draw_points(ax, centres, by_label(groups, labels), min(5, 100 / len(centres) ** 0.5))
    (x, y), (across, up) = centres[named].T, reach[named].T
    ax.errorbar(x, y, up, across, fmt="none", color=GREY, linewidth=0.7)
    name_points(ax, centres, {row: labels[row] for row in named})
    return ax
