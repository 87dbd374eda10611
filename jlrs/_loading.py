"""The `load` function."""

from jlrs import _archive
from jlrs._estimator import storage
from jlrs._estimator.result import Fit
from jlrs._measurements import Measurements
from jlrs._table import table
from jlrs._types import Path
from jlrs.losses import LossLike


def load(path: Path, *, loss: LossLike | None = None, X: Measurements | None = None) -> Fit | table.Table:
    """Read a fit or a table that `save` wrote. Code is never stored: pass your own `loss` or kind of `X` again."""
    header, arrays = _archive.read(path, "fit", "table")
    if header["format"] == "jlrs fit":
        return Fit(*storage.rebuilt(header, arrays, path, loss, X))
    if loss is not None or X is not None:
        raise ValueError(f"{path} holds a table, which takes no loss or X.")
    return table.rebuilt(header, arrays, path)
