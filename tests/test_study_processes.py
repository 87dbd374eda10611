"""Studies across devices, hosts and crashes, in real processes."""

import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import pytest
import study_process
from grids import long
from study_process import SETTINGS, THETA

import jlrs
from jlrs._io import archive
from jlrs._io.checkpoints import Checkpoint, settings_of
from jlrs._jax.tracing import replace
from jlrs.solvers import Optax


def launch(*arguments, devices=1):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, study_process.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def simulate(replicates, **changes):
    return jlrs.simulate(
        changes.pop("theta", THETA),
        changes.pop("design", "gaussian"),
        **SETTINGS | changes,
        replicates=replicates,
        chunk=1,
        devices=jax.devices("cpu")[:1],  # as in the other processes: a GPU rounds its designs otherwise
    )


def finish(process):
    try:
        devices, total = process.communicate(timeout=240)[0].split()[-2:]
    finally:
        process.kill()
    return int(devices), float(total)


@pytest.mark.extended
def test_two_hosts_agree_with_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    first, second = map(finish, [launch(tmp_path / "study", 50, port, process) for process in (0, 1)])
    assert first == second and first[0] == 2
    np.testing.assert_allclose(simulate(50, out=tmp_path / "study").errors, simulate(50).errors, atol=1e-9)


@pytest.mark.long
def test_a_killed_study_resumes_to_the_same_result(tmp_path):
    out, process = tmp_path / "study", launch(tmp_path / "study", 1500)
    while not out.exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert 0 < len(archive.read(out, "study")[1]["status"]) < 1500
    np.testing.assert_allclose(simulate(1500, out=out).errors, simulate(1500).errors, atol=1e-9)


@pytest.mark.parametrize(
    "change",
    [
        {"noise": 0.31},
        {"key": 8},
        long({"n": 201}),
        {"design": "rademacher"},
        long({"loss": "poisson"}),
        {"theta": THETA + 1e-9},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_are_refused_by_name(change, tmp_path):
    simulate(25, out=tmp_path / "study")
    before = (tmp_path / "study").read_bytes()
    with pytest.raises(ValueError, match=rf"different .*\b{next(iter(change))}\b"):
        simulate(25, out=tmp_path / "study", **change)
    assert (tmp_path / "study").read_bytes() == before and len(list(tmp_path.iterdir())) == 1


def test_another_learning_rate_is_refused(tmp_path):
    experiment = simulate(25)._experiment
    first, second = (
        Checkpoint(
            tmp_path / "optax", settings_of(replace(experiment, solver=Optax(optax.sgd(rate))), 25, 0.0)
        )
        for rate in (1e-3, 2e-3)
    )
    first.write({"status": np.zeros(1)}, 1)
    assert len(first.read()["status"]) == 1
    with pytest.raises(ValueError, match="different optimizer"):
        second.read()


def test_a_checkpoint_in_the_home_folder_is_read_before_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    simulate(25, out="~/study")
    with pytest.raises(ValueError, match="different key"):
        simulate(25, out="~/study", key=8)
    assert (tmp_path / "study").exists()
