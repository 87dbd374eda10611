"""Full-rank d x k matrices up to O(k), or up to U(k) if they are complex, with the Frobenius metric."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._jax.programs import compiled
from jlrs._jax.tracing import precise
from jlrs._jax.types import Factor, Numbers, Scalar
from jlrs._linalg.arithmetic import eps, norm, ratio
from jlrs._linalg.complex import stacked, unstacked
from jlrs._linalg.lapack import eigh, svd

Matrix: TypeAlias = Numbers  # of shape (d, k): a JAX or NumPy array, or nested lists
Tangent: TypeAlias = Float[Array, "height rank"]  # a direction in which a factor can move
_Small: TypeAlias = Float[Array, "rank rank"]


def floats(*arrays: Matrix) -> list[Factor]:
    """Matrices of one shape (d, k), with k <= d, in one dtype, which is complex if any is."""
    given = tuple(map(jnp.asarray, arrays))
    shapes = [a.shape for a in given]
    if len(set(shapes)) > 1 or len(shapes[0]) != 2 or shapes[0][1] > shapes[0][0]:
        raise ValueError(
            f"Expected matrices of one shape (d, k) with k <= d, not {', '.join(map(str, shapes))}."
        )
    return [jnp.asarray(a, jnp.result_type(*given, 1.0)) for a in given]


def adjoint(A: Array) -> Array:
    return A.conj().mT


def inner(A: Tangent, B: Tangent) -> Scalar:
    """The metric."""
    return jnp.sum((A.conj() * B).real)


def real_form(Z: Tangent) -> Tangent:
    """Z, with any imaginary part stacked below its real part."""
    return stacked(Z) if jnp.iscomplexobj(Z) else Z


def from_real_form(flat: Array, theta: Factor) -> Array:
    """Matrices like theta, from their flattened real forms."""
    Z = flat.reshape(*flat.shape[:-1], *real_form(theta).shape)
    return unstacked(Z) if jnp.iscomplexobj(theta) else Z


def sylvester(S: _Small, B: _Small) -> _Small:
    """The skew W with `S W + W S = B`, for S Hermitian and B skew.

    It is differentiated implicitly, so tied eigenvalues of S do no harm.
    """
    import chex  # slow to import

    chex.assert_equal_shape([S, B])
    values, E = eigh(lax.stop_gradient(S))
    sums = values[:, None] + values
    inverse = ratio(1.0, jnp.where(sums > eps(S) * values[-1], sums, 0))

    @precise
    def solve(_: object, rhs: _Small) -> _Small:
        return E @ (inverse * (adjoint(E) @ ((rhs - adjoint(rhs)) / 2) @ E)) @ adjoint(E)

    return lax.custom_linear_solve(
        lambda W: S @ W + W @ S, B, solve, lambda _, rhs: solve(_, rhs.conj()).conj()
    )


def two_sided_sylvester(S: _Small, T: _Small, B: _Small) -> _Small:
    """The W with `S W + W T = B`, for S and T symmetric and positive semidefinite."""
    (s, E), (t, F) = (eigh(lax.stop_gradient(each)) for each in (S, T))
    sums = s[:, None] + t
    inverse = ratio(1.0, jnp.where(sums > eps(S) * sums[-1, -1], sums, 0))
    solve = precise(lambda _, rhs: E @ (inverse * (E.T @ rhs @ F)) @ F.T)
    return lax.custom_linear_solve(lambda W: S @ W + W @ T, B, solve, symmetric=True)


def omega(theta: Factor, a: Tangent, b: Tangent) -> _Small:
    """The skew W with `G W + W G = a'b - b'a`, where G is the Gram matrix of theta."""
    return sylvester(adjoint(theta) @ theta, adjoint(a) @ b - adjoint(b) @ a)


@compiled()
def project_vertical(theta: Matrix, Z: Matrix) -> Tangent:
    """The part of Z that only rotates theta."""
    theta, Z = floats(theta, Z)
    return theta @ omega(theta, theta, Z)


@compiled()
def project_horizontal(theta: Matrix, Z: Matrix) -> Tangent:
    """The orthogonal projection of Z onto the horizontal space, where `theta.conj().T @ Z` is Hermitian."""
    return jnp.asarray(Z) - project_vertical(theta, Z)


@jax.custom_jvp
def _polar(A: _Small) -> _Small:
    U, _, Vt = svd(A)
    return U @ Vt


@_polar.defjvp
@precise
def _polar_jvp(primals: tuple[_Small], tangents: tuple[_Small]) -> tuple[_Small, _Small]:
    (A,), (dA,) = primals, tangents
    Q = _polar(A)
    return Q, Q @ sylvester(adjoint(Q) @ A, adjoint(Q) @ dA - adjoint(dA) @ Q)


@compiled()
def align(V: Matrix, theta: Matrix) -> Factor:
    """The `V @ Q` that is closest to theta, over orthogonal Q; or over unitary Q, if either is complex."""
    V, theta = floats(V, theta)
    return V @ _polar(adjoint(V) @ theta)


@compiled()
def log(theta: Matrix, V: Matrix) -> Tangent:
    """The horizontal vector at theta that points to V by the shortest path."""
    return align(V, theta) - jnp.asarray(theta)


@compiled()
def distance(a: Matrix, b: Matrix) -> Scalar:
    """The Frobenius distance between a and b after the best rotation."""
    return jnp.where(jnp.all(a == b), 0, norm(log(b, a)))


def skew_basis(k: int) -> Float[np.ndarray, "pairs k k"]:
    """The k(k-1)/2 matrices with 1 above the diagonal and -1 at its mirror image."""
    rows, columns = np.triu_indices(k, 1)
    upper = np.eye(k)[rows, :, None] * np.eye(k)[columns, None, :]
    return upper - upper.transpose(0, 2, 1)


def rotations_of(theta: Factor) -> Array:
    """A basis of the vertical space: theta times each of a basis of the skew matrices, real or complex."""
    k = theta.shape[1]
    skew: np.ndarray = skew_basis(k)
    if jnp.iscomplexobj(theta):
        skew = np.concatenate([skew, 1j * np.abs(skew), 1j * np.eye(k)[:, :, None] * np.eye(k)])
    return theta @ skew.astype(theta.dtype)


@compiled()
def exp(theta: Matrix, w: Matrix) -> Factor:
    """The end of the geodesic that leaves theta with velocity w, of which the horizontal part is used."""
    return jnp.asarray(theta) + project_horizontal(theta, w)


@compiled()
def injectivity_radius(theta: Matrix) -> Scalar:
    """The smallest singular value: `log` undoes `exp` for vectors shorter than this."""
    return jnp.linalg.svd(floats(theta)[0], compute_uv=False)[-1]


@compiled("steps")
def transport(theta: Matrix, w: Matrix, v: Matrix, steps: int = 256) -> Tangent:
    """The parallel transport of v along the geodesic from theta to `exp(theta, w)`.

    It integrates the transport equation by Runge-Kutta steps; close to the injectivity radius use more.
    """
    theta, w, v = floats(theta, w, v)
    w, h = project_horizontal(theta, w), 1 / steps
    weights, nodes = np.array([[1 / 6, 1 / 3, 1 / 3, 1 / 6], [0, 0.5, 0.5, 1]], theta.real.dtype)

    def advance(v: Tangent, t: Scalar) -> tuple[Tangent, None]:
        def stage(rate: Tangent, node: Scalar) -> tuple[Tangent, Tangent]:
            here = theta + (t + node * h) * w
            rate = -here @ omega(here, w, v + node * h * rate)
            return rate, rate

        return v + h * jnp.tensordot(weights, lax.scan(stage, jnp.zeros_like(v), nodes)[1], 1), None

    return lax.scan(advance, project_horizontal(theta, v), h * jnp.arange(steps, dtype=nodes.dtype))[0]
