"""Running replicates in chunks, over every device of every host."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jlrs._studies.experiment import Experiment
from jlrs._tracing import precise

Results = dict[str, np.ndarray]
_CPU_ROUNDS = 8
_SPLIT, _WHOLE = PartitionSpec("replicates"), PartitionSpec()


@precise
def _rounds(experiment: Experiment, numbers: jax.Array, last: jax.Array) -> Any:
    """One chunk after another, in one call: a CPU pays dearly to touch each call's fresh memory."""
    run = jax.jit(jax.vmap(Experiment.replicate, (None, 0)))
    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(run, experiment, numbers[0]))
    if len(numbers) == 1:
        return run(experiment, jnp.minimum(numbers[0], last - 1))

    def one(chunk: jax.Array) -> Any:
        return jax.lax.cond(
            chunk[0] < last, lambda: run(experiment, jnp.minimum(chunk, last - 1)), lambda: blank
        )

    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), jax.lax.map(one, numbers))


@functools.cache
def _program(mesh: Mesh) -> Callable[..., Any]:
    sharded = jax.shard_map(
        _rounds, mesh=mesh, in_specs=(_WHOLE, _SPLIT, _WHOLE), out_specs=_SPLIT, check_vma=False
    )
    return jax.jit(sharded, out_shardings=NamedSharding(mesh, _WHOLE))


def _place(array: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), lambda index: host[index])


def chunks(
    experiment: Experiment, first: int, last: int, chunk: int, devices: Sequence[Any]
) -> Iterator[Results]:
    """The results of replicates `first` to `last - 1`, in order, `chunk` for each device at a time."""
    mesh = Mesh(np.array(devices), ("replicates",), axis_types=(AxisType.Auto,))
    rounds = _CPU_ROUNDS if devices[0].platform == "cpu" else 1
    placed, end = jax.tree.map(lambda leaf: _place(leaf, mesh, _WHOLE), (experiment, np.uint32(last)))
    size = chunk * rounds * len(devices)
    x64 = bool(jax.config.read("jax_enable_x64"))

    def run(start: int) -> Results:
        numbers = np.arange(start, start + size, dtype=np.uint32).reshape(-1, chunk)
        with jax.enable_x64(x64):  # the caller's setting may be local to its thread
            results = _program(mesh)(placed, _place(numbers, mesh, _SPLIT), end)
        return {name: np.asarray(value)[: last - start] for name, value in results.items()}

    # One small chunk cannot keep a CPU's cores busy, so several run at once. Collectives must keep their order.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = 1 if len(devices) > 1 else cores if devices[0].platform == "cpu" else 2
    pending: collections.deque[Future[Results]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for start in range(first, last, size):
            pending.append(pool.submit(run, start))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
