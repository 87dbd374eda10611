"""The `jlrs` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import jax

from jlrs._cli import check, fit, simulate

_COMMANDS = {"fit": fit, "simulate": simulate, "check": check}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. The exit status is 0 on success, 1 if a fit failed and 2 on bad input."""
    parser = argparse.ArgumentParser(prog="jlrs", description="Low-rank fits with confidence intervals.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)

    jax.config.update("jax_enable_x64", True)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"jlrs: {message}", file=sys.stderr)
        try:
            return _COMMANDS[options.command].run(options)
        except (ValueError, OSError) as error:
            print(f"jlrs: {error}", file=sys.stderr)
            return 2
