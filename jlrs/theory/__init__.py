"""The two papers' constants and statements, measured on small problems with a known truth, in float64.

"Bastani" is Asymptotic Normality of Generalized Low-Rank Matrix Sensing via Riemannian Geometry.
"Zhou-Cao-Gu" is the appendix of their AISTATS 2020 paper on accelerated factored gradient descent.
"""

from jlrs.theory._constants import Bounds, Constants, constants, theorem7
from jlrs.theory._report import check

__all__ = ["Bounds", "Constants", "check", "constants", "theorem7"]
