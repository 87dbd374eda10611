"""A status line for a long fit."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from jlrs._jax.imports import tqdm
from jlrs._jax.types import Count, Scalar

_SECONDS_BEFORE = 10
_shown: list["tqdm.tqdm"] = []


def note_step(step: Count, value: Scalar) -> None:
    """Called from the solver's loop, when the user has asked for that."""
    for line in _shown:
        line.set_postfix_str(f"step {int(step)}, objective {float(value):.8g}")


@contextlib.contextmanager
def status_line(progress: bool | None) -> Iterator[Callable[[str], None]]:
    """Show the time and the phase, which the function yielded sets. By default only where someone watches."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        yield lambda phase: None
        return

    done, delay = threading.Event(), 0 if progress else _SECONDS_BEFORE
    with tqdm.tqdm(bar_format="{desc} [{elapsed}{postfix}]", delay=delay, leave=False, miniters=0) as line:

        def tick() -> None:
            while not done.wait(1):
                line.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        _shown.append(line)
        try:
            yield lambda phase: line.set_description_str(phase, refresh=bool(progress))
        finally:
            done.set()
            clock.join()
            _shown.pop()
