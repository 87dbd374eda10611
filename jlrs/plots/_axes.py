"""What all plots share: their axes, colours and legends."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
    from matplotlib.figure import Figure as Figure
else:  # matplotlib is an extra
    Axes = Figure = Any

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. Their yellow is too pale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "0.5"


def panels(count: int, size: tuple[float, float] = (2.8, 2.2)) -> Figure:
    """A new figure with so many axes, each of this size."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from None
    across = min(count, 4)
    down = -(-count // across)
    figure = pyplot.figure(figsize=(size[0] * across, size[1] * down), layout="constrained")
    for place in range(count):
        figure.add_subplot(down, across, place + 1).spines[["top", "right"]].set_visible(False)
    return figure


def axes(ax: Axes | None, **labels: str) -> Axes:
    """The caller's axes, or new ones. Labels may hold the caller's names, so they are never read as formulas."""
    ax = panels(1, (5.5, 4)).axes[0] if ax is None else ax
    if not ax.has_data():
        ax.set_prop_cycle(color=COLOURS)
    for name, text in labels.items():
        getattr(ax, f"set_{name}")(text, parse_math=False)
    return ax


def legend(ax: Axes, place: Literal["best", "upper left"] = "best") -> None:
    for text in ax.legend(loc=place, fontsize="small", framealpha=0.9, edgecolor="0.85").get_texts():
        text.set_parse_math(False)


def ellipse(
    centre: Float[np.ndarray, "2"], covariance: Float[np.ndarray, "2 2"], level: float
) -> Float[np.ndarray, "2 points"]:
    """The x and y coordinates of the outline that holds `level` of a normal distribution."""
    values, vectors = np.linalg.eigh(covariance)
    angle = np.linspace(0, 2 * np.pi, 100)
    radii = np.sqrt(np.maximum(values, 0) * -2 * np.log1p(-level))
    return centre[:, None] + vectors * radii @ np.array([np.cos(angle), np.sin(angle)])
