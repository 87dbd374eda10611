"""Long work can be stopped, and work that is too large is refused."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jlrs
from jlrs._engines.minimiser import running

THETA = np.array([[1.0], [-0.5], [0.3]])


@pytest.mark.parametrize("task", ["fit", "minimize"])
def test_ctrl_c_stops_the_steps_and_leaves_none_running(task, rng):
    """A step size of 1e-12 would use all the million steps. Ctrl-C comes once a hundred have run."""
    steps, pressed, (X, A) = [], threading.Event(), oracle.design("dense", rng, 30, (3, 3))

    def count():
        steps.append(1)
        if len(steps) == 100:
            pressed.set()

    class Counted(jlrs.solvers.FGD):
        def step(self, *arguments):
            jax.debug.callback(count)
            return super().step(*arguments)

    def press():
        if pressed.wait(300):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    options = {"solver": Counted(1e-12), "max_steps": 10**6}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(
            (KeyboardInterrupt, jax.errors.JaxRuntimeError)
        ):  # the latter, if it lands in `count`
            if task == "fit":
                jlrs.fit(X, oracle.measure(A, THETA @ THETA.T), 1, init=2 * THETA, **options)
            else:
                jlrs.minimize(lambda M: jnp.sum((M - 1) ** 2), THETA, **options)
    finally:
        signal.signal(signal.SIGINT, before)
    assert 100 <= len(steps) < 10**5


def test_an_eager_fit_comes_back_to_python_between_slices_and_is_none_the_worse(rng, monkeypatch):
    (_, X, _, y), calls, original = oracle.example(rng), [], running._steps
    whole = jlrs.fit(X, y, 2, solver=jlrs.solvers.AGD())

    def one_step(*arguments):
        calls.append(1)
        return original(*arguments[:-1], np.int32(1))

    monkeypatch.setattr(running, "_steps", one_step)
    sliced = jlrs.fit(X, y, 2, solver=jlrs.solvers.AGD())
    assert len(calls) >= sliced.steps == whole.steps > 1 and np.array_equal(sliced.factor, whole.factor)


def test_work_beyond_any_memory_is_refused_with_its_size(rng):
    _, X, _, y = oracle.example(rng)
    wide = jlrs.Entries([0], [0], (10**5, 10**5))
    for call in (
        lambda: jlrs.simulate(rng.normal(size=(60, 2)), "gaussian", n=10**9, replicates=2, key=0),
        lambda: jlrs.simulate(THETA, "gaussian", n=10**6, replicates=10**6, chunk=10**6, key=0),
        lambda: jlrs.fit(X, y, 2).interval(jnp.trace, method="bootstrap", replicates=10**11),
        lambda: jlrs.fit(wide, [1.0], 10**4),
        lambda: jlrs.fit(wide, [1.0], 5, solver=jlrs.solvers.Newton(direct=True)),
        lambda: jlrs.Entries([0], [0], (10**12, 10**12)),
        lambda: jlrs.select_rank(X, y, folds=10**11),
    ):
        with pytest.raises(ValueError, match=r"needs about [\d,]+ GB"):
            call()
