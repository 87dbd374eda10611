"""The first fit of a 100 x 50 table, with intervals for its gaps, beside later ones with a few more gaps."""

import jax
import numpy as np
from measure import timed

import jlrs

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
full = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 50)) + 0.3 * rng.normal(size=(100, 50))


def complete(gaps):
    Y = full.copy()
    Y.flat[rng.permutation(Y.size)[:gaps]] = np.nan
    fit = jlrs.fit(*jlrs.observed(Y), 2, structure="rectangular")
    return fit.interval(jlrs.Entries(*np.nonzero(np.isnan(Y)), Y.shape)).lower


first, *later = (timed(lambda gaps=gaps: complete(gaps))[0] for gaps in range(1500, 1561, 10))
print(f"first {first:.2f} s, then a median of {np.median(later):.3f} s: {np.median(later) / first:.1%}")
