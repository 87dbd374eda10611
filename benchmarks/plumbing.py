"""What the fused normal generator gains over JAX's own on a whole study, compilation included.

It is worth its upkeep only while JAX's would make the study a fifth slower.
"""

import time
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import workloads

import jlrs
from jlrs._studies import designs

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", jlrs.FitWarning)  # small logistic fits are often separated


def plain(key, shape, transposed=False):
    drawn = jax.random.normal(key, shape, jnp.float32)
    return drawn.T if transposed else drawn


def seconds(normals):
    jax.clear_caches()
    truth, start = workloads.study_truth(np.float64), time.perf_counter()
    with mock.patch.object(designs, "normals", normals):
        jlrs.simulate(truth, "gaussian", n=2000, loss="logistic", replicates=5000, key=0, progress=False)
    return time.perf_counter() - start


own, library = np.median([[seconds(designs.normals), seconds(plain)] for _ in range(3)], axis=0)
print(f"{own:.1f} s, and {library:.1f} s with JAX's own, which is {library / own - 1:.0%} slower")
