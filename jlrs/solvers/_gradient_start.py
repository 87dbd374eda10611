"""The start of Bhojanapalli, Kyrillidis and Sanghavi, which Zhou, Cao and Gu print as Algorithm 3."""

import equinox as eqx

from jlrs._jax.types import Numbers, Scalar
from jlrs.solvers._tuning import positive


class GradientStart(eqx.Module):
    """An `init` for "psd": one projected gradient step from M = 0. `init="gradient"` is the default one.

    Eigenvalues that are not positive are raised to a thousandth of the largest, to keep the rank.

    Args:
        smoothness: L, for the summed loss as a function of M; the step is 1 / L. By default it is the
            loss's curvature along the step.
    """

    smoothness: Scalar | None

    def __init__(self, smoothness: Numbers | None = None) -> None:
        self.smoothness = positive("smoothness", smoothness)
