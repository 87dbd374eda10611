"""One fit over several devices and hosts, in real processes."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded_process
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import jlrs


def launch(*arguments, devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, sharded_process.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def check(processes, share):
    try:
        reports = [json.loads(process.communicate(timeout=400)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for name, report in reports[0].items():
        fit, found = sharded_process.CASES[name](jnp.asarray, np.random.default_rng(0))
        np.testing.assert_allclose(report["answers"], sharded_process.answers(fit, found), 0, 1e-8)
        assert report["share"] == pytest.approx(share, abs=0.02)
        assert report["programs"] > 0 and report["gathers"] == []
    assert all(report == reports[0] for report in reports)


@pytest.mark.long
def test_four_devices_agree_with_one():
    check([launch("dense,prior", devices=4)], 0.25)


@pytest.mark.extended
def test_two_hosts_agree_with_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    check([launch("ridge", port, process, devices=1) for process in (0, 1)], 0.5)


def test_explicit_axes_under_jit_are_refused_by_name():
    lines = NamedSharding(AbstractMesh((2,), ("lines",), (AxisType.Explicit,)), PartitionSpec("lines"))
    A, y = (jax.ShapeDtypeStruct(shape, float, sharding=lines) for shape in ((40, 3, 3), (40,)))
    with pytest.raises(ValueError, match="Explicit axes: call this outside jit"):
        jax.jit(lambda A, y: jlrs.fit(jlrs.Dense(A), y, 1)).trace(A, y)
