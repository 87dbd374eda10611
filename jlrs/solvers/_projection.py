"""Projection onto the factors that are aligned with a given one."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jlrs._jax.programs import compiled
from jlrs._linalg.arithmetic import eps, ratio
from jlrs._linalg.lapack import eigh, svd
from jlrs.manifold._geometry import Matrix, floats

_MOST_STEPS = 1_000_000


@compiled()
def project_aligned(
    V: Matrix, U0: Matrix, *, tol: ArrayLike | None = None, steps: ArrayLike | None = None
) -> Array:
    """The closest point to V in Omega(U0), the set of U with `U0.T @ U` symmetric and positive semidefinite.

    Where the semidefinite constraint is slack the answer has a closed form. Where it binds, accelerated
    projected gradient steps (ACCPROJ) on a k x k matrix find it.

    Args:
        tol: the error allowed, relative to the norm of V; 100 rounding units by default.
        steps: run exactly this many steps from zero and never use the closed form, as Zhou, Cao and Gu do.
            A small number leaves an error that stalls AFGD.
    """
    V, U0 = floats(V, U0)
    A, D, Bt = svd(U0)
    D = jnp.maximum(D, eps(D) * D[0])[:, None]
    Q, kappa = A.T @ V @ Bt.T, D[0, 0] / D[-1, 0]
    step, momentum = D[-1, 0] ** 2, (kappa - 1) / (kappa + 1)

    def advance(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        last, ahead = state
        values, E = eigh(ahead - step * (ahead / D - Q) / D)  # of the symmetric part
        new = (E * jnp.maximum(values, 0)) @ E.T
        return new, new + momentum * (new - last)

    start = jnp.zeros_like(Q)
    if steps is None:
        symmetric = ratio(D * D.T * (Q * D.T + Q.T * D), D**2 + D.T**2)
        slack = eigh(symmetric)[0][0] >= 0
        needed = jnp.ceil(2 * kappa * jnp.log(2**0.5 / (100 * eps(V) if tol is None else tol)))
        steps = jnp.where(slack | jnp.isnan(needed), 0, jnp.minimum(needed, _MOST_STEPS)).astype(jnp.int32)
        start = jnp.where(slack, symmetric, start)
    return V + A @ (lax.fori_loop(0, steps, advance, (start, start))[0] / D - Q) @ Bt
