"""The notebooks run, each in a kernel of its own."""

from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))


@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_to_its_end(path, tmp_path):
    nbclient, nbformat = (pytest.importorskip(name) for name in ("nbclient", "nbformat"))  # in the dev extra
    cells = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path)).cells
    counts = [cell.execution_count for cell in cells if cell.cell_type == "code"]
    assert counts and counts == list(range(1, len(counts) + 1))
