"""The geometry of factors up to rotation."""

from jlrs.manifold._geometry import (
    align,
    distance,
    horizontal_basis,
    log,
    project_horizontal,
    project_vertical,
)

__all__ = ["align", "distance", "horizontal_basis", "log", "project_horizontal", "project_vertical"]
