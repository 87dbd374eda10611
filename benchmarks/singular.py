"""The problem that jlrs solves: a generic maximum-likelihood tool, given theta, inverts a singular Hessian."""

import warnings

import jax
import numpy as np
from statsmodels.base.model import GenericLikelihoodModel

import jlrs

jax.config.update("jax_enable_x64", True)
d, k, n, noise = 20, 2, 1000, 1.0
generic, horizontal, warned = [], [], 0
for seed in range(10):
    rng = np.random.default_rng(seed)
    theta, A = rng.normal(size=(d, k)), rng.normal(size=(n, d, d))
    y = np.tensordot(A, theta @ theta.T) + noise * rng.normal(size=n)

    def loglike(x, A=A, y=y):
        return -np.sum((np.tensordot(A, x.reshape(d, k) @ x.reshape(d, k).T) - y) ** 2) / (2 * noise**2)

    model = GenericLikelihoodModel(
        y, np.ones((n, 1)), loglike=loglike, extra_params_names=["x"] * (d * k - 1)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        errors = model.fit(rng.normal(size=d * k), method="bfgs", maxiter=2000, disp=0).bse
    warned += any("essian" in str(warning.message) for warning in caught)
    generic.append(np.median(errors))
    horizontal.append(
        np.median(np.sqrt(np.einsum("iaa->ia", jlrs.fit(jlrs.Dense(A), y, k).row_covariance())))
    )
print("median standard error of theta's entries, in 10 data sets")
print("statsmodels:", np.round(generic, 4), f"({warned} warned of the Hessian)")
print("jlrs:       ", np.round(horizontal, 4))
