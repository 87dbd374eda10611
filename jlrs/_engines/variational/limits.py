"""The upper limit of the rank where the user gave none: a modest one, doubled while the fit fills it."""

import numpy as np

from jlrs._engines.variational.free_energy import Iterate
from jlrs._engines.variational.schedule import Learned, learn
from jlrs._engines.variational.solution import Variational
from jlrs._jax.memory import has_memory
from jlrs._jax.tracing import on_device
from jlrs._jax.types import Count, Scalar
from jlrs._linalg.blocks import from_triangles, triangles
from jlrs._model import statuses
from jlrs._model.parameters import Parameters
from jlrs._model.problem import Problem

FIRST_LIMIT = 10
_LAST_LIMIT = 40  # a sweep then costs some 30 times as much as at the first


def numbers_held_with_priors(height: int, width: int, n: int) -> int:
    """About how many numbers a fit holds: several copies of the rows' blocks, and a few for each entry."""
    return (12 * height + n // 8) * width**2 + 30 * n


def working_memory(problem: Problem) -> int:
    height, width = problem.parameters.structure.height, problem.parameters.width
    return numbers_held_with_priors(height, width, len(problem.X)) * problem.dtype.itemsize


def fills_its_limit(posterior: Variational) -> bool:
    """Whether a concrete fit kept every component of some sign, and the matrix has room for more."""
    structure, k = posterior.parameters.structure, posterior.parameters.rank
    signs, live = np.array(structure.signs), np.asarray(posterior.prior.variances)[0, :k] > 0
    return k < min(structure.shape) and any(live[signs == sign].all() for sign in set(signs))


def _widened(iterate: Iterate, narrow: Parameters, wide: Parameters) -> Iterate:
    """The same iterate, with empty components after those of each sign."""
    old, new = np.array(narrow.structure.signs), np.array(wide.structure.signs)
    places = [np.flatnonzero(new == sign)[: np.sum(old == sign)] for sign in (1, -1)]
    spread = np.eye(wide.width, dtype=iterate.x.dtype)[
        np.concatenate([*places, np.arange(wide.rank, wide.width)])
    ]
    x, precisions, assumed, live = map(np.asarray, iterate)
    embedding, coefficients = narrow.split(x)  # type: ignore[arg-type]
    x = np.append(embedding @ spread, coefficients)
    precisions = triangles(spread.T @ from_triangles(precisions) @ spread)
    return Iterate(*map(on_device, (x, precisions, assumed @ spread, live @ spread > 0)))


def learn_without_limit(problem: Problem, tol: Scalar, limit: Count) -> Learned:
    """`learn`, on concrete arrays, from the problem's rank upwards."""
    learned = learn(problem, tol, limit)
    while fills_its_limit(found := learned.posterior) and int(found.estimate.status) == statuses.CONVERGED:
        narrow = problem.parameters
        structure = narrow.structure.with_rank(min(2 * narrow.rank, *narrow.structure.shape))
        problem = problem.with_loss(found.loss).with_structure(structure)
        wide = problem.parameters
        if wide.rank > _LAST_LIMIT or not has_memory(working_memory(problem)):
            break
        learned = learn(problem, tol, limit, _widened(learned.iterate, narrow, wide))
    return learned
