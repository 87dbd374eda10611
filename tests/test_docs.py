"""The code in the README and the docs runs, and the reference is current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    """A text block right after a Python block is its output. docs/architecture.md extends jlrs from outside."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code, output in re.findall(
        r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text("utf-8"), re.S
    ):
        exec(code, names)
        printed = capsys.readouterr().out
        assert not output or printed.split() == output.split()


def test_the_reference_matches_the_docstrings():
    assert runpy.run_path(str(ROOT / "docs/reference.py"))["page"]() == (
        ROOT / "docs/reference.md"
    ).read_text("utf-8")


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w./-]+)\)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
