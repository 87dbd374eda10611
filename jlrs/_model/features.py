"""What is known of each row before its outcomes are seen: the user's features, and where it was measured."""

from typing import TypeAlias, cast

from jaxtyping import Array, Bool, Float

from jlrs._jax.host import Module, xp
from jlrs._jax.loops import fori_loop
from jlrs._linalg.arithmetic import eps, probe, ratio, root
from jlrs._linalg.lapack import eigh, inverse_cholesky
from jlrs._measurements import Entries
from jlrs._model.problem import Problem

Table: TypeAlias = Float[Array, "rows features"]

_MOST_PATTERNS, _ROWS_A_PATTERN = 16, 30
MOST_BUILT_IN = _MOST_PATTERNS + 2  # with the constant and the count
_POWER_STEPS = 6


def _pattern(counts: Float[Array, " rows"], sums: Table) -> Table:
    """From the rows' numbers of entries, and the sums of their partners' places. NaN for a row with none."""
    found = xp.column_stack([xp.log1p(counts), sums / xp.sqrt(counts + 1)[:, None]])
    return xp.where(counts[:, None] > 0, found, xp.nan)


def _partner_sums(problem: Problem, side: int, values: Array) -> Array:
    """For each of a side's rows, the sum of what its partners have."""
    X, used = cast(Entries, problem.X), problem.observations.used()
    found = X._sums(side, used, values)
    return found + X._sums(1, used, values) if problem.parameters.structure.symmetric else found


def _places(problem: Problem, count: int) -> list[Float[Array, "rows patterns"]]:
    """For each side, its rows' entries in the leading singular vectors of the mask, scaled by the degrees."""
    counts = [xp.asarray(problem.counts)[at, None] for at in problem.parameters.structure.sides]
    scales, last = [(own + xp.mean(own)) ** -0.5 for own in counts], len(counts) - 1

    def times(side: int, vectors: Array) -> Array:
        return scales[side] * _partner_sums(problem, side, scales[last - side] * vectors)

    def improve(_: Array, vectors: Array) -> Array:
        gram = (vectors := times(0, times(last, vectors))).T @ vectors
        return (
            vectors
            @ inverse_cholesky(
                gram + xp.diag(xp.full(count, eps(gram) ** 0.5 * xp.trace(gram), gram.dtype))
            ).T
        )

    vectors = fori_loop(_POWER_STEPS, improve, probe((len(counts[0]), count), problem.dtype))
    turn = eigh((images := times(last, vectors)).T @ images)[1]
    return [scale * each @ turn for scale, each in zip(scales, (vectors, images), strict=False)]


class Features(Module):
    """Those of one side of M. The first is 1. The rest are in standard units, and an unknown one is average."""

    given: Table | None  # by the user, with NaN for a gap
    values: Table
    unknown: Bool[Array, "rows features"]
    centre: Float[Array, " raw"]
    scale: Float[Array, " raw"]
    partners: Float[Array, "others patterns"] | None  # the other side's places, if the data are sparse

    @staticmethod
    def _standard(raw: Table, centre: Array, scale: Array) -> tuple[Table, Array]:
        found = xp.pad(ratio(raw - centre, scale), ((0, 0), (1, 0)), constant_values=1)
        return xp.nan_to_num(found), xp.isnan(found)

    @classmethod
    def of(cls, problem: Problem, given: tuple[Table | None, ...]) -> tuple["Features", ...]:
        structure, X, found = problem.parameters.structure, problem.X, []
        count = min(_MOST_PATTERNS, min(structure.shape) // _ROWS_A_PATTERN)
        places = (
            _places(problem, count) if count and isinstance(X, Entries) and not X._mostly_observed else None
        )
        for side, (own, at) in enumerate(zip(given, structure.sides, strict=False)):
            counts, partners = xp.asarray(problem.counts)[at], None if places is None else places[::-1][side]
            raw = xp.zeros((len(counts), 0), problem.dtype) if own is None else own
            if partners is not None:
                raw = xp.hstack([raw, _pattern(counts, _partner_sums(problem, side, partners))])
            known = (counts[:, None] > 0) & ~xp.isnan(raw)
            total = xp.sum(known, axis=0).astype(raw.dtype)
            centre = ratio(xp.where(known, raw, 0).sum(0), total)
            scale = root(ratio(xp.where(known, (raw - centre) ** 2, 0).sum(0), total))
            scale = xp.where(scale > 100 * eps(scale) * xp.abs(centre), scale, 0)
            found.append(cls(own, *cls._standard(raw, centre, scale), centre, scale, partners))
        return tuple(found)

    def of_a_new_row(self, given: Float[Array, " given"], cols: Array, used: Array) -> tuple[Array, Array]:
        """The values and `unknown`, if it is measured in these columns. A pattern stays in the fitted range."""
        raw = given[None]
        if self.partners is not None:
            raw = xp.hstack([raw, _pattern(xp.sum(used)[None], (used @ self.partners[cols])[None])])
        ((found,), (unknown,)), first = self._standard(raw, self.centre, self.scale), 1 + len(given)
        return found.at[first:].set(xp.clip(found, self.values.min(0), self.values.max(0))[first:]), unknown
