"""One table for the tests of input, so that their fits share programs."""

import numpy as np
import pandas as pd

import jlrs
from jlrs._api.inputs import read_problem

_RNG = np.random.default_rng(0)
SHAPE = (30, 12)
COVARIATE, WEIGHTS = _RNG.normal(size=SHAPE), _RNG.uniform(0.5, 2, SHAPE)
TABLE = (
    _RNG.normal(size=(30, 2)) @ _RNG.normal(size=(2, 12)) + _RNG.normal(size=(30, 1)) + _RNG.normal(size=12)
)
TABLE += 0.5 * COVARIATE + 0.3 * _RNG.normal(size=SHAPE)
ROWS, COLS = np.indices(SHAPE).reshape(2, -1)
LONG = pd.DataFrame(
    {"row": ROWS, "col": COLS, "value": TABLE.ravel(), "x": COVARIATE.ravel(), "w": WEIGHTS.ravel()}
)
LONG = LONG.assign(unit=_RNG.integers(0, 25, 360), kind=_RNG.choice(["north", "east", "west"], 360))
MODEL = {"structure": "rectangular", "effects": "both", "intercept": True}


def read(frame):
    return jlrs.from_frame(frame, absent="missing")


def table_fit(frame=LONG, covariates=None, rank=2, **options):
    return jlrs.fit(
        *read(frame), rank, covariates=frame["x"] if covariates is None else covariates, **MODEL | options
    )


def ends(interval):
    return np.array([interval.lower, interval.upper])


def problem(X, y, rank=0, **arguments):
    """What a fit would work on. Nothing is compiled."""
    return read_problem(X, y, rank, **{"structure": "rectangular"} | arguments)[0]


def covariates_of(X, y, covariates, **arguments):
    return np.asarray(problem(X, y, covariates=covariates, **arguments).predictor.covariates)
