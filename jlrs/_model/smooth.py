"""Any smooth function of `M = theta @ theta.T` as an objective."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._jax.types import Flat, Operator, Square
from jlrs._linalg.arithmetic import eps, norm, ratio, root
from jlrs._model.objective import ROUNDINGS, Curvature, Metric, Norms, Point, QuotientObjective
from jlrs._model.parameters import Parameters


class Smooth(QuotientObjective):
    """Its points keep `(G + G.T, c)`: G is the gradient in M, and c the curvature along M itself."""

    function: Callable[[Array], Array]
    parameters: Parameters = eqx.field(static=True)

    def evaluate(self, x: Flat) -> Point:
        theta = self.parameters.theta(x)
        M = theta @ theta.T
        (value, G), (_, change) = jax.jvp(jax.value_and_grad(self.function), (M,), (M,))
        energy = jnp.abs(jnp.sum(M * change))
        rounding = ROUNDINGS * eps(x) * (jnp.abs(value) + jnp.sum(jnp.abs(G * M)) + energy)
        S, curvature = G + G.T, ratio(energy, jnp.sum(M * M))
        signal, residual = root(curvature) * norm(M), ratio(norm(S) / 2, root(curvature))
        norms = Norms(signal, residual, jnp.zeros_like(signal))
        return Point(x, value.astype(x.dtype), rounding.astype(x.dtype), (S, curvature), norms)

    def gradient(self, point: Point) -> Flat:
        return (point.z[0] @ self.parameters.theta(point.x)).ravel()

    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> Curvature:
        return _Curvature(self, point, caution)


class _Curvature(Curvature):
    def __init__(self, objective: Smooth, point: Point, caution: ArrayLike) -> None:
        self.theta, (self.S, self.level) = objective.parameters.theta(point.x), point.z
        self.hessian = jax.linearize(jax.grad(objective.function), self.theta @ self.theta.T)[1]
        # The function may be flat or concave in M, so caution adds curvature of the gradient's own size.
        self.shift = caution * ratio(norm(self.S @ self.theta), norm(self.theta))

    def gradient(self) -> Flat:
        return (self.S @ self.theta).ravel()

    def operator(self, share: ArrayLike) -> Operator:
        def multiply(v: Flat) -> Flat:
            V = v.reshape(self.theta.shape)
            H = self.hessian(V @ self.theta.T + self.theta @ V.T)
            return ((H + H.T) @ self.theta + share * self.S @ V).ravel() + self.shift * v

        return multiply

    def matrices(self) -> tuple[Square, Square]:
        identity = jnp.eye(self.theta.size, dtype=self.theta.dtype)
        return jax.vmap(self.operator(0.0))(identity), jnp.kron(
            self.S, jnp.eye(self.theta.shape[1], dtype=self.S.dtype)
        )

    def metric(self) -> Metric:
        d, k = self.theta.shape
        block = 2 * self.level * self.theta.T @ self.theta + self.shift * jnp.eye(k, dtype=self.S.dtype)
        return Metric(jnp.broadcast_to(block, (d, k, k)), jnp.zeros((0, 0), block.dtype))
