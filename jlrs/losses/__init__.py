"""Losses: elementwise functions of the linear predictor `z` and the outcome `y`.

Each is a negative log-likelihood up to terms free of `z`, unless it says otherwise. Derivatives come from
autodiff. Any pure function `(z, y)` also serves as a loss; subclass `Loss` to add a mean, a range check or
a sampler.
"""

from jlrs.losses._arguments import LossLike as LossLike
from jlrs.losses._arguments import _resolve as _resolve
from jlrs.losses._base import Loss
from jlrs.losses._binomial import Binomial, Logistic
from jlrs.losses._counts import NegativeBinomial, Poisson
from jlrs.losses._gaussian import Gaussian, Huber
from jlrs.losses._ordinal import Ordinal

__all__ = ["Binomial", "Gaussian", "Huber", "Logistic", "Loss", "NegativeBinomial", "Ordinal", "Poisson"]
