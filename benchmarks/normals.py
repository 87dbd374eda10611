"""What the fused generator in `jlrs._studies.normals` gains over `jax.random.normal`, on a whole study.

It is worth its upkeep only while it saves a fifth of the time.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from measure import median_time

import jlrs

jax.config.update("jax_enable_x64", True)


def study():
    truth = workloads.study_truth(np.float64)
    return jlrs.simulate(
        truth, "gaussian", n=2000, loss="logistic", replicates=1000, key=0, progress=False
    ).errors


def plain(key, shape, transposed=False):
    drawn = jax.random.normal(key, shape, jnp.float32)
    return drawn.T if transposed else drawn


fused = median_time(study, 5)
jax.clear_caches()
with mock.patch("jlrs._studies.designs.normals", plain):
    library = median_time(study, 5)
print(f"fused {fused:.2f} s, jax.random {library:.2f} s: {1 - fused / library:.0%} saved")
