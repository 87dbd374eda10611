"""The geometry of d x k factors up to rotation, for any function f with `f(theta @ Q) == f(theta)`.

A complex factor is taken up to a unitary Q, and a gradient is the direction of steepest ascent, the conjugate of
what `jax.grad` gives. Everything here works under `jit` and `vmap`.
"""

from jlrs.manifold._coordinates import coordinates, from_coordinates, horizontal_basis
from jlrs.manifold._derivatives import gradient, hessian, hessian_derivative, hessian_extremes
from jlrs.manifold._geometry import (
    align,
    distance,
    exp,
    injectivity_radius,
    log,
    project_horizontal,
    project_vertical,
    transport,
)
from jlrs.manifold._lipschitz import Lipschitz, hessian_lipschitz, projection_lipschitz

__all__ = [
    "Lipschitz",
    "align",
    "coordinates",
    "distance",
    "exp",
    "from_coordinates",
    "gradient",
    "hessian",
    "hessian_derivative",
    "hessian_extremes",
    "hessian_lipschitz",
    "horizontal_basis",
    "injectivity_radius",
    "log",
    "project_horizontal",
    "project_vertical",
    "projection_lipschitz",
    "transport",
]
