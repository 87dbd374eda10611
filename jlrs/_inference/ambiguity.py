"""What entries leave open without leaving a flat direction, which the information cannot show."""

from jaxtyping import Array, Int

from jlrs._inference.targets import Target
from jlrs._jax.arrays import lowered_at
from jlrs._jax.derivatives import constant
from jlrs._jax.host import xp
from jlrs._jax.loops import when, while_loop
from jlrs._jax.programs import portable
from jlrs._jax.types import MeasurementMask, PerMeasurement
from jlrs._linalg.arithmetic import eps, probe
from jlrs._linalg.blocks import from_triangles, outer_triangles, sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.solution import Solution


@portable()
def components(solution: Solution) -> Int[Array, " height"] | None:
    """For entries, the number of the connected part that each row of the embedding is in, counted from 0."""
    problem, structure = solution.problem, solution.problem.parameters.structure
    if not isinstance(X := problem.X, Entries):
        return None
    rows, nodes = X.rows, xp.arange(structure.height, dtype=xp.int32)
    cols = xp.where(problem.observations.used() > 0, X.cols + (structure.height - structure.shape[1]), rows)

    def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Hook each root on a lower one, then shorten the paths."""
        roots, _ = state
        a, b = roots[rows], roots[cols]
        hooked = lowered_at(roots, xp.maximum(a, b), xp.minimum(a, b))
        flat = while_loop(lambda r: xp.any(r[r] != r), lambda r: r[r], hooked)
        return flat, xp.any(flat != roots)

    roots = while_loop(lambda state: state[1], merge, (nodes, xp.array(True)))[0]
    return xp.where(
        solution.problem.measured, xp.cumsum((roots == nodes) & solution.problem.measured)[roots] - 1, 0
    ).astype(xp.int32)


def sign_free(solution: Solution, parts: Array, target: Target) -> Array:
    """Which values of a target change when one connected part's factor changes sign, as the data allow."""
    parameters, (x, target) = solution.problem.parameters, constant((solution.estimate.x, target))
    value, theta = target(x).ravel(), parameters.theta(x)

    def flip(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Any two parts differ in some bit of their numbers."""
        bit, changed = state
        other = target(
            parameters.with_theta(x, xp.where((parts >> bit & 1)[:, None] == 1, -theta, theta))
        ).ravel()
        return bit + 1, changed | (xp.abs(other - value) > eps(x) ** 0.5 * xp.abs(value))

    start = (xp.int32(0), xp.zeros(value.shape, bool))
    return while_loop(lambda state: xp.max(parts) >> state[0] > 0, flip, start)[1]


def without_mirror_ambiguity(solution: Solution, w: PerMeasurement) -> PerMeasurement:
    """The weights, less the diagonal entries that pin a row only up to a reflection."""
    problem, parameters = solution.problem, solution.problem.parameters
    structure = parameters.structure
    if not (
        isinstance(X := problem.X, Entries)
        and structure.symmetric
        and 1 < parameters.width < structure.height
    ):
        return w

    def unpinned(_: MeasurementMask) -> MeasurementMask:
        # Repeats and mirror images add nothing, so a row's partners are counted by the rank of generic vectors.
        squares = outer_triangles(probe((structure.height, parameters.width), w.dtype))
        sums = structure.join(*X.adjoint(problem.observations.used() * (X.rows != X.cols))(squares, squares))
        blocks = from_triangles(sums)
        partners = xp.round(xp.sum(blocks * sweep_inverse(blocks), axis=(1, 2)))
        needed = solution.estimate.effective_rank + parameters.effects
        return (X.rows == X.cols) & (partners[X.rows] < needed) & (needed > 1)

    return xp.where(when(xp.any(X.rows == X.cols), unpinned, xp.zeros(w.shape, bool)), 0, w)
