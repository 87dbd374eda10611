"""The `jlrs` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

from jlrs._cli import check, fit, impute, simulate

_COMMANDS = {"fit": fit, "impute": impute, "simulate": simulate, "check": check}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. The exit status is 0 on success, 1 if a fit failed and 2 on bad input."""
    parser = argparse.ArgumentParser(prog="jlrs", description="Low-rank fits with confidence intervals.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)

    # A label that the terminal cannot show must not stop the work.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    jax.config.update("jax_enable_x64", True)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jlrs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"jlrs: {message}", file=sys.stderr)
        try:
            return _COMMANDS[options.command].run(options)
        except BrokenPipeError:  # the reader, such as head, has seen enough
            return 0
        except (ValueError, OSError) as error:
            print(f"jlrs: {error}", file=sys.stderr)
            return 2
