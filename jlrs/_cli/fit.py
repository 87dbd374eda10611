"""Fit a bundled data set and print the summary and the strongest pairs."""

import argparse

import numpy as np

import jlrs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", choices=("karate", "lesmis"))
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--level", type=float, default=0.95, help="the confidence level (0.95)")
    parser.add_argument("--top", type=int, default=10, help="how many pairs to print (10)")


def run(options: argparse.Namespace) -> int:
    data = getattr(jlrs.datasets, options.data)()
    fit = jlrs.fit(data.X, data.y, options.rank, **data.defaults)
    print(fit.summary(options.level))
    top = np.argsort(-np.asarray(fit.predict()))[: options.top]
    interval = fit.interval(
        jlrs.Entries(data.X.rows[top], data.X.cols[top], data.X.shape), level=options.level
    )
    print(f"\nStrongest pairs, on the scale of z\n{interval}")
    return 0 if fit.converged else 1
