"""Fit sharded data in a process of its own, and print how it differs from the whole: CASES [PORT PROCESS]."""

import contextlib
import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from study_process import join

import jlrs

N = 2404  # which no other axis is


def entries(place, rng, **model):
    A, B = rng.normal(size=(2, 120, 2))
    (rows, cols), c = rng.integers(0, 120, (2, N)), rng.normal(size=N)
    y = np.sum(A[rows] * B[cols], 1) + 0.5 * c + 0.3 * rng.normal(size=N)
    X = jlrs.Entries(place(rows), place(cols), (120, 120))
    fit = jlrs.fit(X, place(y), 2, structure="rectangular", covariates=c, **model)
    return fit, fit.interval(fit.cells([0, 1], [2, 3]), covariates=c[:2])


def dense(place, rng):
    theta, A = rng.normal(size=(5, 2)) / 2, rng.normal(size=(N, 5, 5))
    y = 1.0 * (rng.logistic(size=N) < np.tensordot(A, theta @ theta.T))
    fit = jlrs.fit(jlrs.Dense(place(A)), place(y), 2, loss="logistic")
    return fit, fit.interval(jnp.trace)


CASES = {
    "dense": dense,
    "ridge": lambda *arguments: entries(*arguments, ridge=0.5),
    "prior": lambda *arguments: entries(*arguments, prior="auto"),
}


@contextlib.contextmanager
def programs():
    """The text of every program that is compiled inside."""
    from jax._src import compiler

    texts, original = [], compiler.compile_or_get_cached

    def compile_and_keep(*arguments, **options):
        executable = original(*arguments, **options)
        texts.append(executable.hlo_modules()[0].to_string())
        return executable

    compiler.compile_or_get_cached = compile_and_keep
    yield texts
    compiler.compile_or_get_cached = original


def answers(fit, interval):
    return np.hstack([np.ravel(each) for each in (fit.factor, interval.lower, interval.upper)])


def compare(case, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("lines",), (axis_type,))

    def place(array):
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, PartitionSpec("lines")), array.__getitem__
        )

    with jax.set_mesh(mesh), programs() as texts:
        fit, found = case(place, np.random.default_rng(0))
        values = answers(fit, found)
        assert jnp.isfinite(jnp.sum(fit.predict() - place(np.ones(N))) + fit.objective) and repr(fit)
    long = [leaf for leaf in jax.tree.leaves(fit) if N in np.shape(leaf)]
    gathers = [line.strip()[:200] for text in texts for line in text.splitlines() if "all-gather(" in line]
    return {
        "answers": values.tolist(),
        "share": sum(leaf.addressable_shards[0].data.nbytes for leaf in long)
        / sum(leaf.nbytes for leaf in long),
        "gathers": [line for line in gathers if re.search(rf"\[[\d,]*\b{N}\b", line)],
        "programs": len(texts),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    names, *cluster = sys.argv[1:]
    if cluster:
        join(*cluster)
    axes = {"dense": AxisType.Auto, "ridge": AxisType.Explicit, "prior": AxisType.Explicit}
    print(json.dumps({name: compare(CASES[name], axes[name]) for name in names.split(",")}))
