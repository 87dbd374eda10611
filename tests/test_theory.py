"""The papers' false statements fail on their counterexamples, and their repairs pass."""

import contextlib
import io

import numpy as np
import oracle
import pytest

import jlrs
from jlrs._cli import main


@pytest.fixture(scope="module")
def report():
    """The table and the printed text of one `jlrs check`."""
    tables, check = [], jlrs.theory.check
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(jlrs.theory, "check", lambda *a, **k: tables.append(check(*a, **k)) or tables[0])
        assert main(["check"]) == 0
    return tables[0].set_index(["statement", "case"]).sort_index(), out.getvalue()


FALSE = [
    ("Assumption 3.2", "symmetric X, skew M"),
    ("Assumption 4", "(z - y)^2, unit noise"),
    *((f"Lemma {name}", "all-ones X, d = 12") for name in (11, 12, 13, "13, proof")),
    ("Lemma 8, isometric", "V = -U"),
    ("Lemma A.2.4", "E(1 - 1e-6)"),
    ("Lemma 14", "d = 1, rare X = 1"),
    ("Lemma 15, proof", "this problem"),
    ("Lemma 20", "theta = 1e-6 I"),
    ("Lemma 26, extended", "off a critical point"),
    ("Lemma 29", "theta = 1e-6 I"),
    *((f"Lemma {name}", "E(0.999)") for name in ("A.1", "B.2", "B.5", "C.3", "D.1")),
    ("Lemma B.2", "E(0.9)"),
    ("Lemma B.5", "E(0.9)"),
    ("Lemma A.3", "diag(1, -1)"),
    ("Theorem 4.2", "E(1 - 1e-6)"),
    ("Theorem 4.6, (A.6), (A.7)", "diag(2, 1), T = 10"),
    ("Slope ratio", "kappa = 5"),
]


def test_exactly_the_known_errata_are_false_and_no_repair_is(report):
    table, text = report
    assert set(table.index[table.verdict == "false"]) == set(FALSE)
    assert {table.loc[[key]].repair.item() for key in FALSE if key[0] not in ("Lemma C.3", "Lemma D.1")} == {
        "holds"
    }
    assert "false" not in set(table.repair) and text.count(" false") == len(FALSE)


@pytest.mark.parametrize(
    ("key", "measured", "printed"),
    [
        (("Lemma 20", "theta = 1e-6 I"), 2 * 2**0.5 / 1e-6, 2.5e5),
        (("Lemma 14", "d = 1, rare X = 1"), 7e-4, 2.5e-4),
        (("Lemma B.5", "E(0.9)"), 0.1, 0.4),
        (
            ("Lemma A.2.4", "E(1 - 1e-6)"),
            2 * 2e-6 / (2e-6 + 1 / 84000),
            1,
        ),  # 2 h / (h + gamma), at curvature h
        (("Lemma 8, isometric", "V = -U"), -2, 0),
        (("Theorem 4.6, (A.6), (A.7)", "diag(2, 1), T = 10"), 0.0117, 0.0087),
    ],
)
def test_figures_of_the_counterexamples(report, key, measured, printed):
    np.testing.assert_allclose(report[0].loc[[key], ["measured", "printed"]], [[measured, printed]], 0.05)


def test_theorem_7_on_unit_constants():
    bounds = jlrs.theory.theorem7(jlrs.theory.Constants(5, 2, 1, 1.0, 1.5))
    np.testing.assert_allclose(bounds, [5.2e7, 6.9e-9, 412], 0.01)


@pytest.mark.extended
def test_constants_and_the_repaired_theorem(rng):
    theta, A = np.array([[1.0], [0.5]]), rng.choice([-1.0, 1.0], (50_000, 2, 2))
    y = oracle.outcomes("gaussian", rng, oracle.measure(A, theta @ theta.T), noise=0.02)
    c = jlrs.theory.constants(theta, jlrs.Dense(A), y)
    measured = [c.x_max, c.mu_0, c.lambda_0, c.sigma_noise / 0.02, *np.divide(c.information_ratio, 0.02**2)]
    np.testing.assert_allclose(measured, 1, 0.06)
    bounds = jlrs.theory.theorem7(c, repaired=True)
    distance = jlrs.manifold.distance(jlrs.fit(jlrs.Dense(A), y, 1).factor, theta)
    assert bounds.sample_size < c.n and distance < min(bounds.radius, bounds.error)
