"""The structure of a complex semidefinite matrix, held as a real factor of twice the height."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jlrs._data.checks import finite, require
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Count, Factor, Numbers, PerComponent
from jlrs._linalg.arithmetic import norm, ratio
from jlrs._linalg.complex import stacked, times_i, unstacked
from jlrs._linalg.lapack import eigh
from jlrs.manifold._geometry import align, omega, rotations_of
from jlrs.manifold._structures import Structure, leading_entries


def _on_the_circle(values: Array) -> Array:
    """Of modulus 1, and 1 for a zero."""
    return jnp.where(values == 0, 1, values) / jnp.abs(jnp.where(values == 0, 1, values))


class Hermitian(Structure):
    """`M = theta @ theta.conj().T`, with gauge group U(k). A `trace` is held by scaling theta."""

    name = "hermitian"
    parts = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trace is not None and self.rank == 0:
            raise ValueError(f"A matrix of rank 0 cannot have a trace of {self.trace:g}: raise the rank.")

    def __str__(self) -> str:
        return super().__str__() + ("" if self.trace is None else f", trace {self.trace:g}")

    def with_trace(self, trace: Numbers) -> Structure:
        if not concrete(trace) or (value := finite("trace", trace, float)).ndim:
            raise ValueError(
                "trace must be one number, and cannot be traced: hold it at 1, and scale X instead."
            )
        require("trace", value, value > 0, "it must be positive")
        return dataclasses.replace(self, trace=float(value))

    @property
    def orthogonal(self) -> bool:  # type: ignore[override]
        return self.trace is None

    def natural(self, theta: Factor) -> Array:
        return unstacked(theta)

    def stacked(self, factor: Array) -> Factor:
        return stacked(factor)

    def orbit(self, theta: Factor) -> Factor:
        return jnp.hstack([theta, times_i(theta)])

    def constrain(self, theta: Factor) -> Factor:
        return theta if self.trace is None else theta * ratio(self.trace**0.5, norm(theta))

    def relaxed(self) -> Structure:
        return self if self.trace is None else dataclasses.replace(self, trace=None)

    def gauge_size(self, rank: Count | int) -> Count | int:
        return rank * rank + self.constrained

    def gauge(
        self, theta: Factor
    ) -> tuple[Float[Array, "directions height rank"], Bool[np.ndarray, " directions"]]:
        rotations = stacked(rotations_of(unstacked(theta)))
        motions = jnp.concatenate([rotations, theta[None]]) if self.constrained else rotations
        return motions, np.arange(len(motions)) < len(rotations)

    def vertical(self, theta: Factor, anchored: Factor, V: Factor) -> Factor:
        motion = stacked(unstacked(theta) @ omega(*map(unstacked, (anchored, anchored, V))))
        return motion + self.constrained * theta * ratio(jnp.sum(anchored * V), jnp.sum(anchored**2))

    def align(self, V: Factor, theta: Factor) -> Factor:
        return stacked(align(unstacked(V), unstacked(theta))) if self.rank else V

    def canonical(self, theta: Factor) -> tuple[Factor, PerComponent]:
        factor = unstacked(theta)
        turn = eigh(factor.conj().T @ factor)[1][:, ::-1]
        # A canonical factor stays as it is.
        theta = stacked(factor @ (turn / _on_the_circle(jnp.diagonal(turn))))
        return theta, jnp.sum(theta**2, axis=0)

    def oriented(self, theta: Factor) -> Factor:
        factor = unstacked(theta)
        return stacked(factor / _on_the_circle(leading_entries(factor)))
