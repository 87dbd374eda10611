"""The package as a whole: its layers, its import and its data."""

import ast
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import jlrs

LAYERS = [
    {"_jax"},
    {"_linalg", "_display", "_data"},
    {"losses", "_measurements", "manifold"},
    {"_model"},
    {"solvers"},
    {"_engines"},
    {"_inference"},
    {"_api"},
    {"_studies", "_table", "_panel", "theory"},
    {"_io", "datasets", "plots", "sklearn"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]
SAVING = ("_api/result.py", "_table/table.py", "_panel/panel.py", "_studies/job.py")  # these call `_io`


def test_imports_point_down():
    root = Path(jlrs.__file__).parent
    level = {name: height for height, names in enumerate(LAYERS) for name in names}
    for path in root.rglob("*.py"):
        home = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = [*getattr(node, "module", "").split("."), *alias.name.split("."), ""]
                    parts = parts[1:] if parts[0] == "" else parts
                    if parts[0] == "jlrs":
                        used = parts[1] if parts[1] in level else "__init__"
                        saves = used == "_io" and path.relative_to(root).as_posix() in SAVING
                        assert used == home or saves or level[used] < level[home], f"{path} imports {used}"


def test_no_helper_lies_loose():
    assert {path.stem for path in Path(jlrs.__file__).parent.glob("*.py")} == {
        "__init__",
        "__main__",
        "sklearn",
    }


def test_import_leaves_jax_settings_and_heavy_packages_alone():
    script = "import sys, jax, jlrs; print(jax.config.jax_enable_x64, {'pandas', 'optax'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False set()"


@pytest.mark.parametrize(
    ("name", "graph"), [("karate", nx.karate_club_graph), ("lesmis", nx.les_miserables_graph)]
)
def test_networks_equal_their_source(name, graph):
    X, y = getattr(jlrs.datasets, name)(counts=True)
    assert len(y) == X.shape[0] * (X.shape[0] - 1) // 2
    np.testing.assert_array_equal(y, nx.to_numpy_array(graph())[X.rows, X.cols])
