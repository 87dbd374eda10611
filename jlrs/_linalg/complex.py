"""Complex arrays as real ones. Solvers and inference see only the real forms."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Complex, Float


def stacked(factor: Complex[Array, "*batch d k"]) -> Float[Array, "*batch 2*d k"]:
    """The real part above the imaginary part."""
    return jnp.concatenate([jnp.real(factor), jnp.imag(factor)], axis=-2)


def unstacked(factor: Float[Array, "*batch height k"]) -> Complex[Array, "*batch height//2 k"]:
    return lax.complex(*jnp.split(factor, 2, axis=-2))


def times_i(factor: Float[Array, "*batch height k"]) -> Float[Array, "*batch height k"]:
    """For a stacked factor."""
    real, imaginary = jnp.split(factor, 2, axis=-2)
    return jnp.concatenate([-imaginary, real], axis=-2)


def in_parts(values: Complex[Array, "*shape"]) -> Float[Array, " parts"]:
    """Flat, with each value's real part followed by its imaginary part."""
    return jnp.stack([jnp.real(values), jnp.imag(values)], axis=-1).ravel()


def from_parts(parts: Float[Array, "*batch parts"]) -> Complex[Array, "*batch parts//2"]:
    return lax.complex(parts[..., ::2], parts[..., 1::2])
