"""Measure both papers' statements on a simulated problem and on their counterexamples."""

import argparse

import jax
import numpy as np

import jlrs
from jlrs._cli.simulate import add_truth, true_factor


def configure(parser: argparse.ArgumentParser) -> None:
    add_truth(parser, 2000)
    parser.add_argument("--loss", default="gaussian", choices=("gaussian", "logistic", "poisson"))
    parser.add_argument("--delta", type=float, default=0.05, help="the failure probability (0.05)")


def run(options: argparse.Namespace) -> int:
    theta, loss = true_factor(options), jlrs.losses._resolve(options.loss)
    X = jlrs.Dense(
        np.random.default_rng([options.seed, 1]).choice([-1.0, 1.0], (options.n, options.d, options.d))
    )
    y = loss.sample(jax.random.key(options.seed), X.apply(theta, theta), options.noise)  # type: ignore[arg-type]
    table = jlrs.theory.check(theta, X, y, loss=loss, delta=options.delta)
    for paper, rows in table.groupby("paper"):
        text = rows.drop(columns="paper").to_string(index=False, na_rep="", float_format="{:.3g}".format)
        print(f"{paper}\n{text}\n")
    return 0
