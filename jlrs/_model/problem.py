"""The penalised sum of losses over measurements."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._linalg import Operator, eps, from_triangles, outer_triangles, probe, ratio, root, sweep_inverse
from jlrs._measurements import Measurements
from jlrs._measurements.base import products
from jlrs._measurements.rough import Rough
from jlrs._model.layout import Layout
from jlrs._model.objective import Curvature, Metric, Objective, Point
from jlrs._tracing import when
from jlrs.losses import Loss


class Predictor(eqx.Module):
    """The linear predictor z of some measurements, as a function of the flat parameters."""

    X: Measurements
    layout: Layout = eqx.field(static=True)
    covariates: Array | None = None
    offset: Array | None = None

    def columns(self, dtype: jnp.dtype) -> Array:
        """What multiplies each coefficient, one a row."""
        ones = jnp.ones((int(self.layout.intercept), len(self.X)), dtype)
        return ones if self.covariates is None else jnp.vstack([ones, self.covariates.T])

    def __call__(self, x: Array) -> Array:
        z = self.X.apply(*self.layout.factors(x))
        if self.layout.size > self.layout.table_size:
            z += self.layout.split(x)[1] @ self.columns(x.dtype)
        return z if self.offset is None else z + self.offset

    def change(self, x: Array, v: Array) -> Array:
        """`J @ v`, for the Jacobian J at x."""
        dz = self.X.tangent(*self.layout.factors(x), *self.layout.lift(v))
        return dz + self.layout.split(v)[1] @ self.columns(x.dtype) if len(v) > self.layout.table_size else dz

    def jacobian(self, x: Array) -> Array:
        """`J.T` in full."""
        layout = self.layout
        table = self.X.jacobian(*layout.factors(x), layout.lift, layout.table_size)
        return jnp.vstack([table, self.columns(x.dtype)])

    def transpose(self, x: Array, w: Array) -> Array:
        """`J.T @ w`, for the Jacobian J at x."""
        table = self.layout.pull(*self.X.adjoint(w)(*self.layout.factors(x)))
        return jnp.concatenate([table, self.columns(x.dtype) @ w])


class Problem(Objective):
    """`sum(weights * loss(z, y)) + ridge / 2 * |theta|^2`."""

    predictor: Predictor
    y: Array
    loss: Loss
    weights: Array | None
    ridge: Array
    rough: Rough | None = None  # a cheaper X for Newton's inner iterations, from `prepare`
    counts: Array | None = None  # measurements in each row of the table, once `prepare` has counted them

    @property
    def layout(self) -> Layout:
        return self.predictor.layout

    @property
    def X(self) -> Measurements:
        return self.predictor.X

    @property
    def well_sampled(self) -> bool:
        return not self.X.cellwise and len(self.X) >= 20 * self.layout.size

    @property
    def fits_in_full(self) -> bool:
        return self.X.cellwise or len(self.X) * self.layout.size <= 2**26

    def weigh(self, values: Array) -> Array:
        """Times the weights. A weight of zero removes even an infinite value."""
        return values if self.weights is None else jnp.where(self.weights > 0, self.weights * values, 0)

    def used(self) -> Array:
        """1 for each measurement with a positive weight, else 0."""
        return (self.weigh(jnp.ones_like(self.y)) > 0).astype(self.y.dtype)

    def slope(self, z: Array, order: int = 1) -> Array:
        """The weighted derivatives of the loss; of order 0, its values."""
        return self.weigh(self.loss.derivative(z, self.y, order))

    def safe_curvature(self, z: Array) -> Array:
        return self.weigh(self.loss.safe_curvature(z, self.y))

    def evaluate(self, x: Array) -> Point:
        return self.point(x, self.predictor(x))

    def point(self, x: Array, z: Array) -> Point:
        """`evaluate`, where z is known."""
        losses = self.slope(z, 0)
        penalty = self.ridge / 2 * jnp.sum(self.layout.theta(x) ** 2)
        magnitude = jnp.sum(jnp.abs(losses) + jnp.abs(self.slope(z) * z)) + penalty
        return Point(x, jnp.sum(losses) + penalty, 8 * eps(x) * magnitude, z)

    def gradient(self, point: Point) -> Array:
        return self.predictor.transpose(point.x, self.slope(point.z)) + self.ridge * self.layout.penalised(
            point.x
        )

    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> "Information":
        exact = self.slope(point.z, 2)
        w = exact + caution * (self.safe_curvature(point.z) - exact)
        return Information(self.predictor, point.x, w, self.ridge, self.slope(point.z), self.rough)

    def sizes(self, point: Point) -> tuple[Array, Array]:
        layout, z, w, offset = self.layout, point.z, self.safe_curvature(point.z), self.predictor.offset
        signal = z**2
        if offset is not None or layout.size > layout.structure.height * layout.rank:
            # A large level or trend must not hide M. It counts only as far as its rounding error does.
            coef, columns = layout.split(point.x)[1], self.predictor.columns(z.dtype)
            known = jnp.zeros_like(z) if offset is None else offset
            rest, whole = (
                z - known - coef @ columns,
                jnp.abs(z) + jnp.abs(known) + jnp.abs(coef) @ jnp.abs(columns),
            )
            rest -= ratio(w @ rest, jnp.sum(w)) if layout.effects else 0
            signal = rest**2 + (4 * eps(z) ** (1 / 3) * whole) ** 2
        return root(jnp.sum(w * signal)), self._residual(z)

    def _residual(self, z: Array) -> Array:
        return root(ratio(jnp.sum(self.slope(z) ** 2), jnp.mean(self.safe_curvature(z))))

    def gauge(self, x: Array) -> Array:
        return self.layout.gauge(x, self.ridge)

    def retract(self, x: Array) -> Array:
        return x if self.layout.structure.orthogonal and not self.layout.effects else self.canonical(x)[0]

    def canonical(self, x: Array) -> tuple[Array, Array]:
        """The centred, balanced parameters with the same z, and the absolute singular values of M."""
        layout, x = self.layout, self.layout.centred(x, self.anchors)
        if self.counts is not None:
            table, coef = layout.split(x)
            x = layout.join(table * (self.counts > 0)[:, None], coef)
        theta, strengths = layout.structure.canonical(layout.theta(x))
        return layout.with_theta(x, theta), strengths

    @property
    def anchors(self) -> Array | None:
        """The rows that have enough measurements to take part in fixing the gauge."""
        needed = jnp.where(self.ridge > 0, 1, self.layout.rank + self.layout.has_effect)
        return None if self.counts is None else self.counts >= needed

    def saturated(self, z: Array) -> Array:
        """Which measurements sit where the loss has flattened out, as it does at a separated outcome."""
        slope, curvature = (jnp.abs(self.loss.derivative(z, self.y, order)) for order in (1, 2))
        return slope + curvature < eps(z) ** (2 / 3) * self.loss.derivative(jnp.zeros_like(z), self.y, 2)

    def motion(self, before: Point, after: Point) -> Array:
        """How far each z that is in use moved."""
        return jnp.abs(after.z - before.z) * self.used()

    def settled(self, before: Point, after: Point, tol: Array) -> Array:
        # The information metric hardly sees a small count beside a huge one, so look at each z too.
        moved = jnp.where(self.saturated(after.z), 0, self.motion(before, after))
        unit = ratio(self._residual(after.z), root(jnp.sum(self.safe_curvature(after.z))))
        return jnp.max(moved) <= jnp.sqrt(tol) * (jnp.max(jnp.abs(after.z) * self.used()) + unit)

    def moved_far(self, before: Point, after: Point) -> Array:
        old, new = self.safe_curvature(before.z), self.safe_curvature(after.z)
        return super().moved_far(before, after) | jnp.any(jnp.abs(new - old) > 0.5 * old)

    def escaped(self, point: Point, overdue: Array) -> Array:
        saturated = jnp.sum(self.saturated(point.z) * self.used())
        return (saturated == jnp.sum(self.used())) | (overdue & (saturated > 0) & (self.ridge == 0))

    def row_totals(self, w: Array) -> Array:
        """The sum of w over the measurements that touch each row of the table; exact for entries."""
        structure = self.layout.structure
        ones = (jnp.ones((size, 1), w.dtype) for size in structure.shape)
        return structure.join(*self.X.squared(w)(*ones))[:, 0]

    def count_rows(self) -> Array:
        """How many measurements each row of the table has."""
        used = self.used()
        if self.X.cellwise:
            return self.row_totals(used)
        structure = self.layout.structure
        vectors = structure.split(probe((structure.height, 1), used.dtype))
        touched = (
            structure.join(*self.X.adjoint(used * probe(used.shape, used.dtype, 1))(*vectors))[:, 0] != 0
        )
        return touched * jnp.sum(used)

    def freedom(self, x: Array, z: Array, rank: Array) -> Array:
        """Residual degrees of freedom: measurements less free parameters.

        Where a ridge lets the parameters outnumber the measurements, their effective number is used.
        """
        layout, n = self.layout, jnp.sum(self.used())
        free = jnp.sum(
            jnp.minimum(self.count_rows() if self.counts is None else self.counts, rank + layout.has_effect)
        )
        free += layout.size - layout.table_size - layout.gauge_size(rank)

        def effective(_: Array) -> Array:
            blocks = Information(self.predictor, x, self.safe_curvature(z), self.ridge).metric().rows
            inverse = jnp.diagonal(sweep_inverse(blocks), axis1=1, axis2=2)[:, : layout.rank]
            return layout.size - layout.gauge_size(rank) - self.ridge * jnp.sum(inverse)

        return n - when((free >= n) & (self.ridge > 0), effective, free.astype(x.dtype))


class Information(Curvature):
    """`J.T @ diag(w) @ J` plus the ridge; with the loss's slopes, also the rest of the Hessian.

    `ridge` is a number, or a column with one for each row of the table.
    """

    def __init__(
        self,
        predictor: Predictor,
        x: Array,
        w: Array,
        ridge: Array,
        slopes: Array | None = None,
        rough: Rough | None = None,
    ) -> None:
        self.X, self.layout, self.x, self.w = predictor.X, predictor.layout, x, w
        self.L, self.R = self.layout.factors(x)
        self.penalty = self.layout.with_theta(jnp.zeros_like(x), ridge * jnp.ones_like(self.layout.theta(x)))
        self.residual = None if slopes is None else self.X.adjoint(slopes)
        columns, self.rough = predictor.columns(x.dtype), rough
        self.coef_gradient = None if slopes is None else columns @ slopes
        # The coefficients' rows of the matrix, formed once so that products need no pass for them.
        self.border = (
            jax.lax.map(lambda column: predictor.transpose(x, w * column), columns)
            if len(columns)
            else jnp.zeros((0, len(x)), x.dtype)
        )

    def gradient(self) -> Array:
        assert self.residual is not None and self.coef_gradient is not None
        table = self.layout.pull(*self.residual(self.L, self.R))
        return jnp.concatenate([table, self.coef_gradient]) + self.penalty * self.x

    def operator(self, share: ArrayLike = 0.0) -> Operator:
        layout, gauss_newton = (
            self.layout,
            (self.X if self.rough is None else self.rough).curvature(self.w, self.L, self.R),
        )

        def multiply(v: Array) -> Array:
            change = layout.lift(v)
            table = layout.pull(*gauss_newton(*change))
            if (residual := self.residual) is not None:
                table = when(
                    jnp.asarray(share) > 0, lambda t: t + share * layout.pull(*residual(*change)), table
                )
            table += v[layout.table_size :] @ self.border[:, : layout.table_size]
            return jnp.concatenate([table, self.border @ v]) + self.penalty * v

        return multiply

    def matrices(self) -> tuple[Array, Array]:
        layout, size = self.layout, self.layout.table_size
        gram = self.X.gram(self.w, self.L, self.R, layout.lift, size)
        first = jnp.vstack([jnp.hstack([gram, self.border[:, :size].T]), self.border]) + jnp.diag(
            self.penalty
        )
        if self.residual is None:
            return first, jnp.zeros_like(first)
        rows, columns = self.X.shape
        G = self.residual(jnp.zeros((rows, columns), gram.dtype), jnp.eye(columns, dtype=gram.dtype))[0]
        second = jax.vmap(lambda v: layout.pull(*products(G)(*layout.lift(v))))(jnp.eye(size, dtype=G.dtype))
        return first, jnp.pad(second, (0, layout.size - size))

    def metric(self) -> Metric:
        layout, width = self.layout, self.layout.width
        squares = map(outer_triangles, layout.jacobian_rows(self.x))
        blocks = from_triangles(layout.structure.join(*self.X.squared(jnp.abs(self.w))(*squares)), width)
        ridge = layout.split(self.penalty)[0][:, :, None] * jnp.eye(width, dtype=blocks.dtype)
        return Metric(blocks + ridge, self.border[:, layout.table_size :])
