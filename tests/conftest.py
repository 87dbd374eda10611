import contextlib
import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

# The suite's time goes into compiling small programs, so compile them without optimisation.
if os.environ.get("JLRS_TEST_OPTIMISED") is None:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    flags = " --xla_disable_hlo_passes=while-loop-invariant-code-motion,simplify-while-loops"
    flags += " --xla_cpu_parallel_codegen_split_count=1"  # the other core has a worker of its own
    flags += " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
    os.environ["XLA_FLAGS"] = (os.environ.get("XLA_FLAGS", "") + flags).strip()
# Idle threads spin, and take the other worker's core.
for threads in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(threads, "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_caches = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _caches.name  # where the command line keeps compiled programs
# Files and processes share what they compile, within one run. Workers inherit the folder.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _caches.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)
# Without workers, pytest's warning filters have imported JAX before the variables above were set.
jax.config.update("jax_disable_most_optimizations", "JAX_DISABLE_MOST_OPTIMIZATIONS" in os.environ)
jax.config.update("jax_traceback_in_locations_limit", 0)  # source locations only slow the compiler
gc.set_threshold(100_000)  # tracing makes many short-lived objects
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


# Tracing and compiling take most of the time, and a worker does each once. So the files that fit one kind of model
# go to one worker.
OF_ENTRIES = """alignment awkward_input cli contrasts covariates csv errors features ordinal panels plots
prior_questions priors rank_zero reading search silent_faults tables""".split()  # noqa: SIM905


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(str(item.path.stem.removeprefix("test_") in OF_ENTRIES)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """Compiled code is mapped into memory piece by piece, and Linux allows a process 65,530 mappings."""
    yield
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture
def optimised():
    """For tests whose simulations take longer than their compilation. Later ones reuse what they compile."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """A context manager that collects one item for each compilation inside it."""

    @contextlib.contextmanager
    def counting():
        seen = []

        def listener(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details)

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)

    return counting
