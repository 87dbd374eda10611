"""What a panel cannot estimate is left out, and named."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from jlrs._panel.design import Design, Mask, comparable
from jlrs._panel.kriging import Kriging, Stack, precision_of

_ABSORBED = 1e-9  # the share of a covariate's variance that is left to it, below which it is rounding error
_LISTED = 5


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)


def without_comparison(
    design: Design, units: Sequence[str], periods: Sequence[str]
) -> tuple[Mask, list[str]]:
    """The treated cells that have no counterfactual, and why, in terms of these names."""
    always = np.asarray(design.seen.any(axis=1) & ~design.untreated.any(axis=1))
    bare = design.seen[~always].any(axis=0) & ~design.untreated.any(axis=0)
    lost = design.treated & ~comparable(design.untreated)
    lost |= design.treated & (always[:, None] | ~design.untreated.any(axis=0))
    reasons = {
        "always treated": [units[i] for i in np.flatnonzero(always).tolist()],
        "no unit is untreated then": [periods[t] for t in np.flatnonzero(bare).tolist()],
        "the units that are untreated then share no untreated period with it": [
            f"{units[i]} at {periods[t]}" for i, t in np.argwhere(lost & ~always[:, None] & ~bare)
        ],
    }
    return lost, [f"{_listed(names)} ({reason})" for reason, names in reasons.items() if names]


def _absorbed(covariates: Stack, cells: Mask) -> Bool[np.ndarray, " count"]:
    """Which ones the unit and time effects and the earlier covariates can imitate in these cells."""
    centred = (covariates - covariates.mean(axis=1, where=cells[..., None], keepdims=True)) * cells[..., None]
    kriging, weights = Kriging(precision_of(np.eye(cells.shape[1])), cells), np.ones(len(cells))
    inner = kriging.inner(kriging.regress_on_time(centred, weights)[1], weights).sum(axis=0)
    bars = _ABSORBED * np.sum(centred**2, axis=(0, 1)) + np.sum((1e-13 * covariates[cells]) ** 2, axis=0)
    found = np.zeros(len(bars), bool)
    for j, bar in enumerate(bars):
        found[j] = inner[j, j] <= bar
        inner -= 0 if found[j] else np.outer(inner[j], inner[j] / inner[j, j])
    return found


def needed(
    covariates: Stack, design: Design, names: Sequence[str]
) -> tuple[Bool[np.ndarray, " count"], list[str]]:
    """The covariates that add to the effects. One that does so only in treated cells is refused."""
    if not names:
        return np.zeros(0, bool), []
    idle = _absorbed(covariates, design.seen)
    for j in np.flatnonzero(_absorbed(covariates, design.untreated) & ~idle)[:1]:
        raise ValueError(
            f"Only treated cells show what {names[j]!r} does, beyond the unit and time effects and any earlier "
            "covariates, so it cannot be told from the treatment: leave it out."
        )
    dropped = [repr(name) for name, out in zip(names, idle, strict=True) if out]
    return ~idle, [f"{_listed(dropped)} (the unit and time effects or earlier covariates absorb it)"] * bool(
        dropped
    )
