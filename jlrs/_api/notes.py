"""What a user should be told about a finished fit, in words."""

import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jlrs._api.misfit import asymmetric, unequal_scales
from jlrs._data.metadata import Metadata
from jlrs._engines.minimiser.ridge import RidgeChoice
from jlrs._inference.intervals import absorbed, collinear
from jlrs._jax.programs import portable
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import concrete
from jlrs._linalg.arithmetic import eps
from jlrs._model import statuses
from jlrs._model.solution import Solution
from jlrs._model.statuses import Status
from jlrs.losses import Logistic

_SHOWN = 8
_FEWEST_UNITS = 10_000  # rounding units across the outcomes' range: four digits for the fit to work with
_WITH_A_PRIOR = {
    "max_steps": "the draws had not mixed at the limit of the sweeps; raise max_steps, or use a loss that suits "
    "the outcomes' spread",
    "non_finite": "a draw was not finite; check the loss, or set jax_enable_x64",
    "diverged": "no finite estimate exists, because the intercept or a covariate separates the outcomes, and "
    "those have no prior",
}


def _listed(solution: Solution, metadata: Metadata, rows: np.ndarray, detail: Callable[[int], str]) -> str:
    """Rows of the embedding as "row 3" or "column 'Chad'", each with a detail."""
    height, items = solution.parameters.structure.shape[0], []
    for row in map(int, rows[:_SHOWN]):
        axis, i = (0, row) if row < height else (1, row - height)
        label = metadata.labels[axis][i] if metadata.labels else i
        items.append(f"{('row', 'column')[axis]} {label!r} {detail(row)}")
    return "; ".join(items) + (f"; and {len(rows) - _SHOWN} more" if len(rows) > _SHOWN else "")


def _converged(solution: Solution) -> bool:
    return int(solution.estimate.status) == statuses.CONVERGED  # on the host, so that nothing is compiled


def _range(solution: Solution) -> tuple[float, float, int]:
    """The least and greatest outcomes and their number: of those with a positive weight, unless there are none."""
    observations = solution.problem.observations
    y, weights = host_if_whole(observations.y), observations.weights
    used = y == y if weights is None or not (weights := host_if_whole(weights)).any() else weights > 0
    return (
        float(y.min(where=used, initial=np.inf)),
        float(y.max(where=used, initial=-np.inf)),
        int(used.sum()),
    )


def advice(solution: Solution) -> str:
    """The status in words, with what to try next."""
    status = Status(solution.estimate.status)
    return str(({} if solution.is_minimiser else _WITH_A_PRIOR).get(str(status.name), status.message))


def failure(solution: Solution, metadata: Metadata) -> Iterator[str]:
    notes = []
    if not _converged(solution):
        status = Status(solution.estimate.status)
        notes.append(f"Not converged ({status.name}): {advice(solution)}.")
    least, greatest, count = _range(solution)
    if (notes or isinstance(solution.loss, Logistic)) and count > 1 and least == greatest:
        mend = ': if unlisted pairs are zeros, pass absent="zero"' * solution.parameters.cellwise
        notes.append(f"The outcomes are all alike ({least:g}){mend}.")
    if notes:
        yield " ".join(notes)


_norms = portable()(Solution.norms)


def _rank_lost_in_rounding(solution: Solution) -> bool:
    if int(solution.estimate.effective_rank) == solution.parameters.rank or not _converged(solution):
        return False
    norms = _norms(solution.padded())
    return 0 < float(norms.signal) + float(norms.residual) < _FEWEST_UNITS / 100 * float(norms.rounding)


def _rounded(solution: Solution, metadata: Metadata) -> Iterator[str]:
    y, (least, greatest, _) = solution.problem.observations.y, _range(solution)
    if solution.loss._has_noise and 0 < greatest - least < _FEWEST_UNITS * eps(y) * abs(least):
        yield (
            f"The outcomes vary too little beside their level of {least:.3g} for {y.dtype} to resolve the fit: "
            f"subtract a constant{', or set jax_enable_x64' * (y.dtype == np.float32)}."
        )
    elif y.dtype == np.float32 and solution.loss._has_noise and _rank_lost_in_rounding(solution):
        yield (
            "The offset, covariates and effects leave too little of the outcomes for float32 to resolve the "
            "factor: subtract what is known of them, or set jax_enable_x64."
        )


def _rows(solution: Solution, metadata: Metadata) -> Iterator[str]:
    if not solution.is_minimiser:  # a prior determines every row
        return
    counts = np.asarray(solution.problem.counts).astype(int)
    separated = np.asarray(solution.estimate.separated)
    if separated.any():
        rows = _listed(
            solution,
            metadata,
            np.flatnonzero(separated),
            lambda row: "(high)" if separated[row] > 0 else "(low)",
        )
        yield f"These have only the lowest or only the highest outcome, so their effect is infinite: {rows}."
    penalty, parameters = jax.device_get(solution.problem.penalty), solution.parameters
    unpenalised = bool(penalty.invariances(parameters, solution.problem.dtype).factor)
    needed = np.maximum((int(solution.estimate.effective_rank) + parameters.has_effect) * unpenalised, 1)
    lacking = (counts < needed) & parameters.has_parameters & (separated == 0)
    if len(thin := np.flatnonzero(lacking[: parameters.structure.natural_height])):
        rows = _listed(
            solution,
            metadata,
            thin,
            lambda i: f"has {counts[i]} observation{'s' * int(counts[i] != 1)} and needs {needed[i]}",
        )
        yield f"Undetermined, so without finite intervals: {rows}."


def _absorbed(solution: Solution, metadata: Metadata) -> Iterator[str]:
    if not (solution.parameters.covariates and _converged(solution)):
        return
    first, learned = int(solution.parameters.intercept), not solution.is_minimiser
    # Under priors, only other coefficients can leave one free.
    found = np.asarray(collinear(solution.padded()) if learned else absorbed(solution))[first:]
    if names := ", ".join(
        repr(name) for name in itertools.compress(metadata.names, found) if name not in metadata.infinite
    ):
        yield (
            f"The other covariates or the intercept can absorb {names}, which has no interval: drop a covariate."
            if learned
            else f"The low-rank term or the other terms can absorb {names}, wholly or nearly: the data say little "
            "about such a coefficient. Drop the covariate, or lower the rank."
        )


def _infinite(solution: Solution, metadata: Metadata) -> Iterator[str]:
    if metadata.infinite:
        yield (
            f"The coefficient of {', '.join(map(repr, metadata.infinite))} is infinite, with no finite interval: "
            "where it acts, every outcome is the lowest or the highest. The rest is fitted without those."
        )


def warnings_for(solution: Solution, metadata: Metadata) -> list[str]:
    """The notes on a fit that deserve a warning."""
    checks = (
        failure,
        _rounded,
        _rows,
        _infinite,
        _absorbed,
        asymmetric,
        unequal_scales,
    )
    return [note for check in checks for note in check(solution, metadata)]


def about_folds(choice: RidgeChoice) -> list[str]:
    """A note if the ridge was chosen among fits that failed."""
    if not concrete(choice) or not (failures := int(choice.failures)):
        return []
    return [
        f'At the ridge that ridge="auto" chose, the fits to {failures} of {choice.folds} folds did not converge, '
        "so the choice may be poor: lower the rank, or give a ridge."
    ]
