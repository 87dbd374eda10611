"""How a fit ended, as an array that survives `jit` and `vmap`."""

from typing import ClassVar, cast

import numpy as np
from jax.typing import DTypeLike

from jlrs._jax.host import Module
from jlrs._jax.tracing import concrete
from jlrs._jax.types import AnyArray, Flag

_MESSAGES = {
    "converged": "the fit converged",
    "max_steps": 'the step limit was reached; raise max_steps, or use ridge="auto" if the data are thin',
    "stalled": "no step lowers the objective; loosen tol, use float64, check that the loss is smooth, "
    "or give an init where its slope is not zero",
    "diverged": "no finite estimate exists: the fit runs off to infinity because some outcomes are perfectly "
    'separated. Use ridge="auto"; if a ridge is already set, an intercept or a covariate separates them',
    "collapsed": "the rank collapsed: the data support fewer components than were asked for. Lower the rank, "
    'or the ridge if you set one. A real symmetric matrix with negative eigenvalues needs structure="indefinite"',
    "non_finite": "the objective or its gradient is not finite; check the loss, the start and any step size",
    "bad_input": "the input has a non-finite value, an index out of range or an outcome outside the loss's "
    "range; run this problem outside jit and vmap to see where",
    "rank_limit": "strong components fill the limit of the rank, which cannot rise under jit or vmap: "
    "give a higher rank",
}
NAMES = tuple(_MESSAGES)
CONVERGED, MAX_STEPS, STALLED, DIVERGED, COLLAPSED, NON_FINITE, BAD_INPUT, RANK_LIMIT = range(len(NAMES))
RUNNING = -1


class Status(Module):
    """Why a solver stopped. Compare it with a constant or a name: `fit.status == "converged"`.

    The constants are `CONVERGED`, `MAX_STEPS`, `STALLED`, `DIVERGED`, `COLLAPSED`, `NON_FINITE`,
    `BAD_INPUT` and `RANK_LIMIT`. After `vmap`, `code` has one integer for each member, and comparisons
    are elementwise.
    """

    code: AnyArray | int

    CONVERGED: ClassVar["Status"]
    MAX_STEPS: ClassVar["Status"]
    STALLED: ClassVar["Status"]
    DIVERGED: ClassVar["Status"]
    COLLAPSED: ClassVar["Status"]
    NON_FINITE: ClassVar["Status"]
    BAD_INPUT: ClassVar["Status"]
    RANK_LIMIT: ClassVar["Status"]

    @property
    def name(self) -> str | np.ndarray:
        """The lower-case name; an array of names for a batch."""
        return np.array(NAMES, object)[np.asarray(self.code)]

    @property
    def message(self) -> str | np.ndarray:
        """What happened and what to try next; an array of messages for a batch."""
        return np.array(list(_MESSAGES.values()), object)[np.asarray(self.code)]

    def counts(self) -> dict[str, int]:
        """How many members of a batch ended in each way."""
        codes, counts = np.unique(np.asarray(self.code), return_counts=True)
        return {NAMES[code]: int(count) for code, count in zip(codes, counts, strict=True)}

    def __eq__(self, other: object) -> Flag | bool:  # type: ignore[override]
        if isinstance(other, str):
            if other not in NAMES:
                raise ValueError(f"{other!r} is no status; the names are {', '.join(NAMES)}.")
            other = NAMES.index(other)
        return self.code == (other.code if isinstance(other, Status) else other)

    def __ne__(self, other: object) -> Flag | bool:  # type: ignore[override]
        return (self == other) ^ True

    def __hash__(self) -> int:
        return hash(self.name)  # so that a set or a dictionary of names finds it

    def __int__(self) -> int:
        return int(self.code)

    def __getitem__(self, index: int | slice | AnyArray) -> "Status":
        return Status(cast(AnyArray, self.code)[index])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.code, dtype)

    def __repr__(self) -> str:
        if not concrete(self.code):
            return "Status(traced)"
        return f"Status({self.counts()})" if np.ndim(self.code) else f"{self.name}: {self.message}"


for _code, _name in enumerate(NAMES):
    setattr(Status, _name.upper(), Status(_code))
