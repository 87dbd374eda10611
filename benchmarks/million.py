"""A million float32 replicates with a fresh design, beside a plain vmap of optax's L-BFGS. Writes million.json.

Each contender gets as many replicates as fit in its time, and is timed after it has compiled.
"""

import json
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax_peers
import numpy as np
import workloads
from measure import timed

import jlrs

MILLION, SECONDS, N = 10**6, 15, 2000
TRUTH, BATCH = workloads.study_truth(np.float32), 32 if jax.default_backend() == "cpu" else 4096


def own(count):
    study = jlrs.simulate(TRUTH, "gaussian", n=N, loss="logistic", replicates=count, key=0, progress=False)
    return int(study.converged.sum())


def peer(count):
    keys, finite = jax.random.split(jax.random.key(0), count), 0
    for start in range(0, count, BATCH):
        some = keys[np.arange(start, start + BATCH) % count]
        factors = jax.device_get(jax_peers.study(jax_peers.optax_lbfgs, N, TRUTH, None, some))[0]
        finite += int(np.isfinite(factors[: count - start]).all((1, 2)).sum())
    return finite


def measured(run):
    trial = 8 * BATCH
    first, pace = timed(lambda: run(trial))[0], timed(lambda: run(trial))[0] / trial
    count = min(MILLION, BATCH * max(int(SECONDS / pace) // BATCH, 1))
    run(count)  # another number of replicates may have another chunk, and so another program
    seconds, finished = timed(lambda: run(count))
    found = {"replicates": count, "finished": finished, "seconds": seconds, "first call": first}
    return found | {"seconds a million": seconds * MILLION / count}


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")  # for the peer, as jlrs asks for it
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    for name, run in (("jlrs", own), ("optax", peer)):
        report[name] = measured(run)
        print(name, report[name], flush=True)
        Path("million.json").write_text(json.dumps(report, indent=1) + "\n")
    print(
        f"jlrs is {report['optax']['seconds a million'] / report['jlrs']['seconds a million']:.1f} times as fast"
    )
