"""What a JAX user would write without jlrs: autodiff through the plain objective, and a general optimiser."""

import functools

import jax
import jax.numpy as jnp
import optax


def optax_lbfgs(objective, start, finished, limit):
    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(objective)

    def step(carry):
        theta, state = carry
        value, grad = value_and_grad(theta, state=state)
        update, state = optimizer.update(grad, state, theta, value=value, grad=grad, value_fn=objective)
        return theta + update, state

    def unfinished(carry):
        count, value, grad = (optax.tree.get(carry[1], name) for name in ("count", "value", "grad"))
        return (count == 0) | ((count < limit) & ~finished(value, grad))

    return jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))[0]


def optimistix_lbfgs(objective, start, finished, limit):
    """It has its own stopping rule, on the changes in the parameters and the value."""
    import optimistix

    tol = 1e-9 if start.dtype == jnp.float64 else 1e-5
    solver = optimistix.LBFGS(rtol=tol, atol=tol * (100 if start.size < 100 else 1))
    return optimistix.minimise(
        lambda theta, _: objective(theta), solver, start, max_steps=limit, throw=False
    ).value


def _top(S, k):
    values, vectors = jnp.linalg.eigh(S)
    return vectors[:, -k:] * jnp.sqrt(jnp.abs(values[-k:]))


def _least_squares(minimise, measure, y, start, accuracy, limit):
    goal = (accuracy / 2) ** 2 * jnp.mean(y**2)
    return minimise(
        lambda theta: jnp.mean((measure(theta) - y) ** 2), start, lambda value, _: value < goal, limit
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def sensing(minimise, k, accuracy, limit, A, y):
    start = _top(jnp.tensordot(y, A, 1) / len(y), k)
    return _least_squares(
        minimise, lambda theta: jnp.tensordot(A, theta @ theta.T), y, start, accuracy, limit
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def completion(minimise, shape, accuracy, limit, rows, cols, y):
    def measure(theta):
        return jnp.sum(theta[rows] * theta[cols], axis=1)

    multiply = jax.grad(lambda V: y @ measure(V) * shape[0] ** 2 / (2 * len(y)))
    V = jax.random.normal(jax.random.key(0), shape, y.dtype)
    V = jax.lax.fori_loop(0, 8, lambda _, V: jnp.linalg.qr(multiply(V))[0], V)
    return _least_squares(minimise, measure, y, V @ _top(V.T @ multiply(V), shape[1]), accuracy, limit)


def logistic(minimise, k, A, y):
    """The factor, and the covariance from `jax.hessian`."""

    def objective(theta):
        z = jnp.tensordot(A, theta @ theta.T)
        return jnp.mean(jnp.logaddexp(0, z) - y * z)

    gtol, start = 1e-7 if y.dtype == jnp.float64 else 1e-4, _top(jnp.tensordot(4 * y - 2, A, 1) / len(y), k)
    theta = minimise(objective, start, lambda _, grad: jnp.max(jnp.abs(grad)) < gtol, 50)
    hessian = jax.hessian(objective)(theta).reshape(theta.size, -1)
    return theta, jnp.linalg.pinv(hessian, 1e-3, hermitian=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def study(minimise, n, truth, fixed, keys):
    def replicate(key):
        for_design, for_outcomes = jax.random.split(key)
        A = (
            jax.random.normal(for_design, (n, len(truth), len(truth)), truth.dtype)
            if fixed is None
            else fixed
        )
        y = jax.random.bernoulli(for_outcomes, jax.nn.sigmoid(jnp.tensordot(A, truth @ truth.T)))
        return logistic(minimise, truth.shape[1], A, y.astype(truth.dtype))

    return jax.vmap(replicate)(keys)
