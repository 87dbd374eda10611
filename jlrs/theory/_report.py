"""One table of both papers' statements."""

import jax

from jlrs._jax.imports import pd
from jlrs._jax.types import Numbers
from jlrs._measurements import Measurements
from jlrs.losses import LossLike
from jlrs.theory import _bastani, _zhou_cao_gu
from jlrs.theory._instance import Instance


def check(
    theta: Numbers, X: Measurements, y: Numbers, *, loss: LossLike = "gaussian", delta: float = 0.05
) -> "pd.DataFrame":
    """Measure each checkable statement on data with true factor theta, and on its counterexample if any.

    Each row sets the measured value against the printed bound and the repaired one. `slack` is how far
    inside the printed bound it lies, `verdict` judges the printed statement and `repair` the repaired one.
    "holds" speaks for that case only. delta is the failure probability of the probabilistic statements.
    """
    with jax.enable_x64(True):
        problem = Instance(theta, X, y, loss)
        papers = {
            "Bastani": [*_bastani.on_problem(problem, delta), *_bastani.counterexamples()],
            "Zhou-Cao-Gu": [*_zhou_cao_gu.on_problem(problem), *_zhou_cao_gu.counterexamples()],
        }
        return pd.DataFrame(
            [{"paper": paper} | claim.row() for paper, claims in papers.items() for claim in claims]
        )
