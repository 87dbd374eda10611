"""What a user should be told about a finished fit, in words."""

import numpy as np

from jlrs import _status
from jlrs._measurements import Labels
from jlrs._model.solution import Solution


def _named(solution: Solution, labels: Labels | None, rows: np.ndarray) -> list[str]:
    """Rows of the table as "row 3" or "column 'Chad'"."""
    height = solution.problem.layout.structure.shape[0]
    places = [(0, row) if row < height else (1, row - height) for row in map(int, rows)]
    return [f"{('row', 'column')[axis]} {tuple(labels)[axis][i] if labels else i!r}" for axis, i in places]


def _listed(items: list[str], total: int) -> str:
    return "; ".join(items) + (f"; and {total - len(items)} more" if total > len(items) else "")


def _undetermined(solution: Solution, labels: Labels | None) -> list[str]:
    problem, counts = solution.problem, np.asarray(solution.estimate.counts).astype(int)
    needed = int(solution.estimate.effective_rank) + problem.layout.has_effect
    thin = np.flatnonzero(counts < np.maximum(needed * (float(problem.ridge) == 0), 1))
    if len(thin) == 0:
        return []
    items = [
        f"{name} has {counts[row]} observation{'s' * (counts[row] != 1)} and needs {max(needed[row], 1)}"
        for name, row in zip(_named(solution, labels, thin[:8]), thin, strict=False)
    ]
    return [f"Undetermined, so without finite intervals: {_listed(items, len(thin))}."]


def warnings_for(solution: Solution, labels: Labels | None) -> list[str]:
    """The notes that deserve a warning."""
    status, notes = _status.Status(solution.estimate.status), []
    if status != "converged":
        notes.append(f"Not converged ({status.name}): {status.message}.")
        y = np.asarray(solution.problem.y)
        if len(y) > 1 and np.all(y == y[0]):
            notes[0] += (
                f" The outcomes are all alike ({y[0]:g}): if unlisted pairs are zeros, "
                'include them, as absent="zero" does.'
            )
    return notes + _undetermined(solution, labels)
