"""Lipschitz constants, which are norms of trilinear forms."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlrs._data.checks import finite, require
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import as_pytree, concrete
from jlrs._jax.types import Count, Factor, Flag, Key, Numbers, Scalar
from jlrs._linalg.arithmetic import eps, norm, probe, ratio, root
from jlrs._linalg.lapack import eigh, svd
from jlrs.manifold._coordinates import horizontal_basis
from jlrs.manifold._derivatives import Function, slope, unprojected_derivative
from jlrs.manifold._geometry import (
    Matrix,
    Tangent,
    adjoint,
    floats,
    from_real_form,
    injectivity_radius,
    inner,
    project_horizontal,
    real_form,
)

_TENSOR_SIZE = 100  # the largest dk at which the upper bound forms the tensor
_PROBES = 512

_Triple: TypeAlias = Float[Array, "3 height rank"]  # the arguments of a trilinear form
_Starts: TypeAlias = Float[Array, "starts 3 height rank"]
_Climb: TypeAlias = tuple[_Triple, Float[Array, "4"], Count]  # the vectors, the latest values and the step
_Place: TypeAlias = tuple[Tangent, _Triple]  # a shift from theta, and the vectors there
_Visit: TypeAlias = tuple[Scalar, Tangent, _Triple]  # the same, after the form's value


class Lipschitz(eqx.Module):
    """Bounds on K, the largest norm of `hessian_derivative(f, point, w, v)` over unit w and v.

    Attributes:
        lower: a value that is attained, at `point`, `w` and `v`, and so always a proved lower bound.
        upper: an upper bound.
        upper_is: "proved" (the norm of an unfolding of the tensor); "probable" (for dk above 100: a
            randomised bound that fails with probability under 2e-7); or "searched" (over a radius: the
            largest such bound at the points visited, which is no proof for the points between them).
    """

    lower: Scalar
    upper: Scalar
    point: Factor
    w: Tangent
    v: Tangent
    upper_is: str = eqx.field(static=True)


def _unit(Z: Tangent) -> Tangent:
    return Z * ratio(1.0, norm(Z))


def _generic(theta: Factor, *batch: int) -> Array:
    real = real_form(theta)
    return from_real_form(probe((*batch, real.size), real.dtype), theta)


def _maximise(form: Callable[[_Triple], Scalar], starts: _Starts) -> tuple[Scalar, _Triple]:
    """The best value of a trilinear form of three stacked unit matrices, by turns from each start."""

    def turn(state: _Climb) -> _Climb:
        vectors, values, step = state
        uphill = slope(form)(vectors)[step % 3]
        return vectors.at[step % 3].set(_unit(uphill)), jnp.append(values[1:], norm(uphill)), step + 1

    def rising(state: _Climb) -> Flag:
        _, values, step = state
        return (step < 4) | ((step < 1500) & (values[-1] > values[0] * (1 + eps(values) ** 0.6)))

    def climb(start: _Triple) -> tuple[Scalar, _Triple]:
        vectors, values, _ = lax.while_loop(
            rising, turn, (start, jnp.zeros(4, start.real.dtype), jnp.int32(0))
        )
        return values[-1], vectors

    values, vectors = lax.map(climb, starts)
    return jnp.max(values), vectors[jnp.argmax(values)]


def _starts(theta: Factor) -> _Starts:
    """Generic starts, and ones inside and outside theta's column space, where maxima tend to lie.

    In high dimensions a generic start is almost wholly outside, and misses the maxima inside.
    """
    U, _, Vt = svd(theta)
    generic = _generic(theta, 3, 16 if real_form(theta).size <= _TENSOR_SIZE else 3, 3)
    inside = U @ (adjoint(U) @ generic)
    outside = generic[2].at[:, :2].add(-inside[2, :, :2])
    pairs = jnp.stack([jnp.outer(U[:, j], Vt[j]) for j in (0, -1)])[:, None].repeat(3, axis=1)
    return jnp.concatenate([generic[0], inside[1], outside, pairs])


def _form(f: Function, theta: Factor, vectors: _Triple) -> Scalar:
    w, v, u = jax.vmap(project_horizontal, (None, 0))(theta, vectors)
    return inner(u, unprojected_derivative(f, theta, w, v))


def _upper(f: Function, theta: Factor) -> Scalar:
    derivative = functools.partial(unprojected_derivative, f, theta)
    if real_form(theta).size <= _TENSOR_SIZE:
        E = horizontal_basis(theta)
        T = lax.map(
            lambda w: jnp.tensordot(jax.vmap(derivative, (None, 0))(w, E), E.conj(), ((1, 2), (1, 2))).real, E
        )
        unfoldings = jnp.stack([T, T.swapaxes(0, 1)]).reshape(2, len(E), -1)
        return root(jnp.min(jax.vmap(eigh)(unfoldings @ unfoldings.mT)[0][:, -1]))

    # For normal w and v the squared norm is at least K^2 a^2 b^2, with a and b independent standard normals.
    # The mean of 512 such products is under 1/4 with probability at most exp(-512 (3/4)^2 / 18).
    def square(key: Key) -> Scalar:
        real = real_form(theta)
        pair = from_real_form(jax.random.normal(key, (2, real.size), real.dtype), theta)
        return norm(project_horizontal(theta, derivative(*(project_horizontal(theta, Z) for Z in pair)))) ** 2

    return 2 * root(jnp.mean(lax.map(square, jax.random.split(jax.random.key(0), _PROBES))))


@compiled()
def _at_point(f: Function, theta: Factor, hint: _Triple) -> tuple[Scalar, Scalar, _Triple]:
    lower, vectors = _maximise(functools.partial(_form, f, theta), _starts(theta).at[0].set(hint))
    return lower, _upper(f, theta) * (1 + 100 * eps(theta)), vectors


@compiled()
def _search_ball(f: Function, theta: Factor, radius: Scalar, vectors: _Triple) -> tuple[Factor, _Triple]:
    """A point of the ball, and vectors there, at which the form is large."""

    def form(place: _Place) -> Scalar:
        return _form(f, theta + place[0], place[1])

    def climb(shift: Tangent) -> _Visit:
        def turn(state: _Place, step: Count) -> tuple[_Place, _Visit]:
            shift, vectors = state
            slopes = slope(form)(state)
            best = vectors.at[step % 3].set(_unit(slopes[1][step % 3]))
            uphill = jnp.sign(inner(slopes[1][0], vectors[0])) * _unit(project_horizontal(theta, slopes[0]))
            moved = shift + radius * uphill / (1 + step.astype(radius.dtype) / 10)
            value = jnp.where(step < 3, 0, jnp.nan_to_num(norm(slopes[1][step % 3])))
            return (moved * jnp.minimum(1, ratio(radius, norm(moved))), best), (value, shift, best)

        values, shifts, found = lax.scan(turn, (shift, vectors), jnp.arange(120))[1]
        return jnp.max(values), shifts[jnp.argmax(values)], found[jnp.argmax(values)]

    # The curvature terms grow toward lower rank, and the third derivative usually grows outward.
    U, _, Vt = svd(theta)
    ways = jnp.stack([-jnp.outer(U[:, -1], Vt[-1]), -U[:, -2:] @ Vt[-2:], jnp.outer(U[:, 0], Vt[0])])
    ways = jnp.concatenate([ways, _generic(theta, 5)])
    values, shifts, found = lax.map(lambda way: climb(radius * _unit(project_horizontal(theta, way))), ways)
    return theta + shifts[jnp.argmax(values)], found[jnp.argmax(values)]


def hessian_lipschitz(f: Function, theta: Matrix, radius: Numbers = 0.0) -> Lipschitz:
    """Bounds on the Lipschitz constant of the Riemannian Hessian of f, at theta or within a radius of it.

    f is a rotation-invariant function of the factor. The lower bound uses third-derivative products only,
    never the tensor. A ball that reaches a matrix of lower rank has an infinite upper bound.
    """
    f, (theta,) = as_pytree(f), floats(finite("theta", theta, real=False))
    radius = finite("radius", radius, theta.real.dtype)
    require("radius", radius, radius >= 0, "it cannot be negative")
    point, kind = theta, "proved" if real_form(theta).size <= _TENSOR_SIZE else "probable"
    lower, upper, vectors = _at_point(f, theta, _starts(theta)[0])
    if not (concrete(radius) and radius == 0):
        other, hint = _search_ball(f, theta, radius, vectors)
        there, bound, found = _at_point(f, other, hint)
        point, vectors = jnp.where(there > lower, other, theta), jnp.where(there > lower, found, vectors)
        lower, upper, kind = jnp.fmax(lower, there), jnp.maximum(upper, bound), "searched"
    upper = jnp.where(radius < injectivity_radius(theta), upper, jnp.inf)
    return Lipschitz(lower, upper, point, vectors[0], vectors[1], kind)


@compiled()
def projection_lipschitz(theta: Matrix) -> Scalar:
    """The largest rate at which `project_horizontal(theta, Z)` changes with theta, found by search."""
    (theta,) = floats(theta)

    def form(vectors: _Triple) -> Scalar:
        W, Z, U = vectors
        return inner(U, jax.jvp(lambda at: project_horizontal(at, Z), (theta,), (W,))[1])

    return _maximise(form, _starts(theta))[0]
