"""The `load` function."""

from jlrs._api.result import Fit
from jlrs._io import archive, fits, panels, tables
from jlrs._jax.types import Path
from jlrs._measurements import Measurements
from jlrs._panel.panel import Panel
from jlrs._table.table import Table
from jlrs.losses import LossLike


def load(path: Path, *, loss: LossLike | None = None, X: Measurements | None = None) -> Fit | Table | Panel:
    """Read a fit, a table or a panel that `save` wrote. Code is not stored: pass your own `loss` or `X` again."""
    header, arrays = archive.read(path, "fit", "table", "panel")
    if (kind := header["format"].removeprefix("jlrs ")) == "fit":
        return Fit(*fits.rebuilt(header, arrays, path, loss, X))
    if loss is not None or X is not None:
        raise ValueError(f"{path} holds a {kind}, which takes no loss or X.")
    if kind == "table":
        return Table(*tables.rebuilt(header, arrays))
    return Panel(*panels.rebuilt(header, arrays))
