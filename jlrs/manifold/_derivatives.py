"""Riemannian derivatives of a rotation-invariant function f of the factor."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from jlrs._linalg import extreme_eigenvalues
from jlrs._tracing import as_pytree, compiled
from jlrs.manifold._coordinates import horizontal_frame
from jlrs.manifold._geometry import floats, omega, project_horizontal

Function = Callable[[Array], Array]


def _compiled_for_f(operation: Callable[..., Any]) -> Callable[..., Any]:
    jitted = compiled()(operation)
    return functools.wraps(operation)(lambda f, *args, **kwargs: jitted(as_pytree(f), *args, **kwargs))


def _product(f: Function, theta: Array, v: Array) -> Array:
    return jax.jvp(jax.grad(f), (theta,), (v,))[1]


@_compiled_for_f
def gradient(f: Function, theta: Array) -> Array:
    """The Riemannian gradient."""
    (theta,) = floats(theta)
    return project_horizontal(theta, jax.grad(f)(theta))


@_compiled_for_f
def hessian(f: Function, theta: Array, v: Array) -> Array:
    """The Riemannian Hessian applied to the horizontal part of v."""
    theta, v = floats(theta, v)
    return project_horizontal(theta, _product(f, theta, project_horizontal(theta, v)))


@_compiled_for_f
def hessian_extremes(f: Function, theta: Array) -> tuple[Array, Array]:
    """The least and the greatest eigenvalue of the Riemannian Hessian; matrix-free when dk is large."""
    (theta,) = floats(theta)
    frame, product = horizontal_frame(theta), jax.linearize(jax.grad(f), theta)[1]

    def operator(c: Array) -> Array:
        return frame.coordinates(product(frame.vector(c).reshape(theta.shape)))

    return extreme_eigenvalues(operator, frame.size, theta.dtype)


def unprojected_derivative(f: Function, theta: Array, w: Array, v: Array) -> Array:
    """`hessian_derivative` for horizontal w and v, before its last projection."""
    g, third = jax.grad(f)(theta), jax.jvp(lambda at: _product(f, at, v), (theta,), (w,))[1]
    return third - g @ omega(theta, w, v) - w @ omega(theta, g, v)


@_compiled_for_f
def hessian_derivative(f: Function, theta: Array, w: Array, v: Array) -> Array:
    """The covariant derivative of the Hessian along w, applied to v.

    It is the third derivative plus two curvature terms, which vanish only at a critical point or if k = 1.
    """
    theta, w, v = floats(theta, w, v)
    w, v = project_horizontal(theta, w), project_horizontal(theta, v)
    return project_horizontal(theta, unprojected_derivative(f, theta, w, v))
