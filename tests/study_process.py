"""Run a small study in a process of its own: OUT REPLICATES [PORT PROCESS]."""

import sys

import jax
import numpy as np

import jlrs

THETA = np.array([[1.0, 0.2], [0.3, -0.9], [-0.5, 0.4]])
SETTINGS = {"n": 200, "noise": 0.3, "key": 7, "progress": False}


def join(port, process):
    """Become one of two hosts on this machine."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    out, replicates, *cluster = sys.argv[1:]
    if cluster:
        join(*cluster)
    study = jlrs.simulate(THETA, "gaussian", replicates=int(replicates), out=out, chunk=1, **SETTINGS)
    print(jax.device_count(), study.errors.sum())
