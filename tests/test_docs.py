"""The code in the README and the docs runs, and the reference is current."""

import ast
import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jlrs
from jlrs._cli import main

ROOT = Path(__file__).parent.parent
EXAMPLES = runpy.run_path(str(ROOT / "docs/examples.py"))
PAGES = EXAMPLES["PAGES"]

# What each page's text says of its results, as an expression in the names that its examples leave.
CLAIMS = {
    "README.md": "np.subtract(*fit.interval(pairs, scale='response').estimate) > 0.7",
    "data.md": "abs(fit.coef[0] - 1) < 0.35",  # 3 standard errors
    "fitting.md": "jlrs.compare(fits).index[0] == 'negative_binomial'",
    "first-steps.md": "fit.converged and np.divide(*fit.interval(cells).stderr) > 5",
    "recommending.md": "fit.converged and rmse < 0.85 and abs(covered - 0.95) < 0.015",
    "ordination.md": "log_ratio.lower > 2 and ranking.gap['none'] > 2 * ranking.stderr['none'] "
    "and (adjusted.interval('coef').upper < 0).all()",
    "networks.md": "log_loss(chance) < log_loss(y[~hidden].mean())",
    "imputation.md": "table.converged and filled.notna().all().all() and max(pooled.missing_information) < 0.6",
    "treatment-effects.md": "panel.effect().lower < 0 < panel.effect().upper and not panel.effect().doubtful",
    "tomography.md": "abs(fit.residuals()).max() < 2 < abs(pure.residuals()).max() and state.converged",
    "simulation-studies.md": "abs(study.coverage() - 0.95).max() < 0.028",  # 4 standard errors
    "papers.md": "fits['Newton'].steps < fits['AFGD'].steps < fits['FGD'].steps "
    "and abs(study.ellipsoid_coverage() - 0.95) < 0.028",
    "coming-from.md": "abs(fit.prior.noise - 0.55) < 0.03",  # the residual of a two-way analysis of variance
}


def words(text):
    """Without the numbers, which a sampler varies between machines."""
    return re.sub(r"[-+]?\d[\d.,]*(e[-+]\d+)?", " ", text).split()


@pytest.mark.long
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python\n" in page.read_text("utf-8")], ids=lambda path: path.name
)
def test_examples_run_and_show_what_the_page_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example, printed in EXAMPLES["run"](page.read_text("utf-8"), names):
        if (shown := example["output"]) is not None:
            lines = 1 if ".top(" in example["code"] else None  # films that all but tie change places
            assert list(map(words, printed.splitlines()[:lines])) == list(
                map(words, shown.splitlines()[:lines])
            )
    assert eval(CLAIMS.get(page.name, "True"), names | {"np": np})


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


# What the manual's text and tables mean by each name.
NAMES = {
    name: getattr(jlrs, name) for name in ("losses", "plots", "solvers", "theory", "Fit", "Panel", "Table")
}
NAMES |= {
    name.lower(): getattr(jlrs, name) for name in ("Fit", "Interval", "Panel", "Plan", "Study", "Table")
}
NAMES |= {"jlrs": jlrs, "fit_panel": jlrs.fit_panel, "fit_table": jlrs.fit_table}


def meaning(node):
    """The part of jlrs that an expression names, if any."""
    if isinstance(node, ast.Name):
        return NAMES.get(node.id)
    if not isinstance(node, ast.Attribute) or node.attr == "py":
        return None
    owner = meaning(node.value)
    if not (inspect.ismodule(owner) or inspect.isclass(owner)):
        return None
    fields = [
        *getattr(owner, "__dataclass_fields__", ()),
        *(owner.__init__.__code__.co_names if owner is jlrs.Study else ()),
    ]
    return None if node.attr in fields else getattr(owner, node.attr)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "reference"], ids=lambda path: path.name
)
def test_calls_in_the_text_have_real_names_and_arguments(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for code in re.findall(r"`([^`\n]+)`", text):
        try:
            nodes = ast.walk(ast.parse(code))
        except SyntaxError:
            continue
        for node in nodes:
            meaning(node)
            if isinstance(node, ast.Call) and inspect.isfunction(function := meaning(node.func)):
                inspect.signature(function).bind_partial(
                    **{each.arg: 0 for each in node.keywords if each.arg}
                )


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / link if link else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                f"{page.name}: {link}#{anchor}"
            )
