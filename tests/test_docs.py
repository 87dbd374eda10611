"""The code in the README and the docs runs, and the reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jlrs._cli import main

ROOT = Path(__file__).parent.parent
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in path.read_text("utf-8")
]


@pytest.mark.long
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


@pytest.mark.long
def test_commands_run(tmp_path, monkeypatch, rng):
    """The README's own commands install jlrs, so they are left to the scripts in .ci."""
    monkeypatch.chdir(tmp_path)
    (member, bill), taste = np.indices((20, 12)).reshape(2, -1), rng.normal(size=60)
    yes = (member % 2 == bill % 2) ^ (rng.random(240) < 0.1)
    pd.DataFrame({"member": member, "bill": bill, "yes": 1 * yes}).to_csv("votes.csv", index=False)
    survey = pd.DataFrame({"zip": rng.choice([10, 20, 30], 60), "visits": rng.poisson(np.exp(taste))})
    survey = survey.assign(age=40 + taste).mask(np.eye(60, 3, dtype=bool))
    survey.to_csv("survey.csv", index=False)
    survey.assign(person=np.arange(60) // 3).to_csv("visits.csv", index=False)
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    commands = [
        shlex.split(line)
        for block in re.findall(r"```sh\n(.*?)```", pages, re.S)
        for line in block.splitlines()
    ]
    assert commands and all(name == "jlrs" and main(arguments) == 0 for name, *arguments in commands)
    assert len(pd.read_csv("cells.csv")) == 240 and pd.read_csv("filled.csv").notna().all().all()


def test_the_reference_matches_the_docstrings():
    assert runpy.run_path(str(ROOT / "docs/reference.py"))["page"]() == (
        ROOT / "docs/reference.md"
    ).read_text("utf-8")


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
