"""What the two hand-written kernels gain over JAX's own, each on a whole study.

One is worth its upkeep only while JAX's would make the study a fifth slower.
"""

import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from measure import median_time

import jlrs

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", jlrs.FitWarning)  # small logistic fits are often separated


def normals(key, shape, transposed=False):
    drawn = jax.random.normal(key, shape, jnp.float32)
    return drawn.T if transposed else drawn


def compare(name, library, theta, design, n):
    def study():
        return jlrs.simulate(
            theta, design, n=n, loss="logistic", replicates=600, key=0, progress=False
        ).errors

    jax.clear_caches()
    own = median_time(study, 5)
    jax.clear_caches()
    with mock.patch(name, library):
        plain = median_time(study, 5)
    print(f"{name}: {own:.2f} s, and {plain:.2f} s with JAX's own, which is {plain / own - 1:.0%} slower")


truth = workloads.study_truth(np.float64)
compare("jlrs.losses._links._log1p", jnp.log1p, 2 * truth, "entries", 450)
compare("jlrs._studies.designs.normals", normals, truth, "gaussian", 2000)
