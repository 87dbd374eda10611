"""One statement beside one measurement, and the verdict that follows."""

import math
from typing import NamedTuple, SupportsFloat

_ROUNDING = 1e-8


class Claim(NamedTuple):
    """`measured relation printed`, where the relation is "<=", ">=", "==" or "~" (within 20%).

    `remeasured` is the measurement under the repair, where that changes the method and not only the bound.
    """

    statement: str
    quantity: str
    measured: SupportsFloat
    relation: str
    printed: SupportsFloat
    repaired: SupportsFloat | None = None
    case: str = "this problem"
    remeasured: SupportsFloat | None = None
    applies: bool = True
    repair_applies: bool = True

    def _verdict(self, value: float, bound: float, applies: bool) -> str:
        if not applies:
            return "hypothesis not met"
        margin = _ROUNDING * (abs(bound) if bound else 1)
        holds = {
            "<=": value <= bound + margin,
            ">=": value >= bound - margin,
            "==": abs(value - bound) <= 100 * margin,
            "~": abs(value - bound) <= 0.2 * abs(bound),
        }
        return "holds" if holds[self.relation] else "false"

    def row(self) -> dict[str, str | float]:
        value, printed = float(self.measured), float(self.printed)
        again = value if self.remeasured is None else float(self.remeasured)
        repaired = math.nan if self.repaired is None else float(self.repaired)
        slack = {"<=": printed - value, ">=": value - printed}.get(self.relation, -abs(printed - value))
        return {
            "statement": self.statement,
            "case": self.case,
            "quantity": self.quantity,
            "measured": value,
            "relation": self.relation,
            "printed": printed,
            "repaired": repaired,
            "slack": slack,
            "verdict": self._verdict(value, printed, self.applies),
            "repair": "" if self.repaired is None else self._verdict(again, repaired, self.repair_applies),
        }
