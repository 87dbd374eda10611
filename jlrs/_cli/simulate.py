"""Run a replicate study on a random true factor and print its summary."""

import argparse

import numpy as np

import jlrs
from jlrs._studies.designs import NAMED


def add_truth(parser: argparse.ArgumentParser, n: int) -> None:
    """The flags that describe a simulated problem."""
    parser.add_argument("--d", type=int, default=5, help="the size of the matrix (5)")
    parser.add_argument("--rank", type=int, default=2, help="its rank (2)")
    parser.add_argument("--singular-values", type=float, nargs="+", help="of the factor (from 1.5 down to 1)")
    parser.add_argument("--n", type=int, default=n, help=f"the number of measurements ({n})")
    parser.add_argument("--noise", type=float, default=1.0, help="the Gaussian standard deviation (1)")
    parser.add_argument("--seed", type=int, default=0)


def true_factor(options: argparse.Namespace) -> np.ndarray:
    if not 1 <= options.rank <= options.d:
        raise ValueError(
            f"--rank is {options.rank}, but it must lie between 1 and --d, which is {options.d}."
        )
    values = options.singular_values or np.linspace(1.5, 1, options.rank)
    if len(values) != options.rank:
        raise ValueError(f"--singular-values has {len(values)} values, but --rank is {options.rank}.")
    return (
        np.linalg.qr(np.random.default_rng(options.seed).normal(size=(options.d, options.rank)))[0] * values
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add_truth(parser, 500)
    parser.add_argument("--design", choices=NAMED, default="gaussian")
    parser.add_argument("--loss", default="gaussian", help="gaussian, logistic, poisson or huber")
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--method", default="auto", help="the kind of interval")
    parser.add_argument("--level", type=float, default=0.95, help="the confidence level (0.95)")
    parser.add_argument("--out", help="a checkpoint file; the same command resumes from it")


def run(options: argparse.Namespace) -> int:
    given = {name: getattr(options, name) for name in ("n", "loss", "noise", "replicates", "method", "out")}
    print(
        jlrs.simulate(true_factor(options), options.design, key=options.seed, **given).summary(options.level)
    )
    return 0
