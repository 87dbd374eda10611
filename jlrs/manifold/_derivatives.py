"""Riemannian derivatives of a rotation-invariant function f of the factor."""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

import jax
from jaxtyping import Array

from jlrs._linalg import extreme_eigenvalues
from jlrs._tracing import as_pytree, compiled
from jlrs._types import Factor, Scalar
from jlrs.manifold._coordinates import horizontal_frame
from jlrs.manifold._geometry import Matrix, Tangent, floats, omega, project_horizontal

Function: TypeAlias = Callable[[Factor], Scalar]
_Operation = TypeVar("_Operation", bound=Callable[..., Array | tuple[Array, Array]])


def _compiled_for_f(operation: _Operation) -> _Operation:
    jitted = compiled()(operation)
    wrapped = functools.wraps(operation)(lambda f, *args, **kwargs: jitted(as_pytree(f), *args, **kwargs))
    return cast(_Operation, wrapped)


def _product(f: Function, theta: Factor, v: Tangent) -> Tangent:
    return jax.jvp(jax.grad(f), (theta,), (v,))[1]


@_compiled_for_f
def gradient(f: Function, theta: Matrix) -> Tangent:
    """The Riemannian gradient."""
    (theta,) = floats(theta)
    return project_horizontal(theta, jax.grad(f)(theta))


@_compiled_for_f
def hessian(f: Function, theta: Matrix, v: Matrix) -> Tangent:
    """The Riemannian Hessian applied to the horizontal part of v."""
    theta, v = floats(theta, v)
    return project_horizontal(theta, _product(f, theta, project_horizontal(theta, v)))


@_compiled_for_f
def hessian_extremes(f: Function, theta: Matrix) -> tuple[Scalar, Scalar]:
    """The least and the greatest eigenvalue of the Riemannian Hessian; matrix-free when dk is large."""
    (theta,) = floats(theta)
    frame, product = horizontal_frame(theta), jax.linearize(jax.grad(f), theta)[1]

    def operator(c: Array) -> Array:
        return frame.coordinates(product(frame.vector(c).reshape(theta.shape)))

    return extreme_eigenvalues(operator, frame.size, theta.dtype)


def unprojected_derivative(f: Function, theta: Factor, w: Tangent, v: Tangent) -> Tangent:
    """`hessian_derivative` for horizontal w and v, before its last projection."""
    g, third = jax.grad(f)(theta), jax.jvp(lambda at: _product(f, at, v), (theta,), (w,))[1]
    return third - g @ omega(theta, w, v) - w @ omega(theta, g, v)


@_compiled_for_f
def hessian_derivative(f: Function, theta: Matrix, w: Matrix, v: Matrix) -> Tangent:
    """The covariant derivative of the Hessian along w, applied to v.

    It is the third derivative plus two curvature terms, which vanish only at a critical point or if k = 1.
    """
    theta, w, v = floats(theta, w, v)
    w, v = project_horizontal(theta, w), project_horizontal(theta, v)
    return project_horizontal(theta, unprojected_derivative(f, theta, w, v))
