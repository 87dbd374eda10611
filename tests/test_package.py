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
    {"_types", "_complex", "_frames", "_memory"},
    {"_tracing"},
    {"_derivatives", "_sharding", "_fusion"},
    {"_lapack", "_memo", "_padding", "_driver"},
    {"_checks", "_status", "_linalg"},
    {"_lines", "_spelling"},
    {"_blocks", "_reports", "_archive", "_progress", "_coding"},
    {"losses", "_measurements", "manifold"},
    {"_cell_index"},
    {"_model", "_readers", "_pairing", "_label_codec", "_batching"},
    {"solvers", "_inference"},
    {"_fitting"},
    {"_estimator"},
    {"_studies", "_table", "_panel", "theory"},
    {"datasets", "plots", "sklearn", "_loading"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]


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
                        assert used == home or level[used] < level[home], f"{path} imports {used}"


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
