"""What the first release gave, and what it stored, still holds. Never rewrite `stored/release-1`."""

import shutil

import numpy as np
import pytest
import release_cases as cases

import jlrs
from jlrs._io import archive


def same(found, expected, tolerance):
    for name, values in found.items():
        scale = np.max(np.abs(expected[name]), initial=0, where=np.isfinite(expected[name]))
        np.testing.assert_allclose(values, expected[name], 0, tolerance * scale + 1e-12, err_msg=name)


def check(name, fit, ask):
    expected = cases.expected(name)
    # Fits agree to their tolerance, which is coarser in float32 and where a loss refits itself.
    coarse = fit.objective.dtype == np.float32 or name in (
        "huber",
        "negative_binomial",
        "own_loss_that_refits",
    )
    assert f"status {fit.status.name}" in expected
    found, expected = cases.answers(fit, ask), dict(expected)
    for key in found if name == "dense_psd" else ():
        if key.split()[0] in ("corrected", "simultaneous", "sandwich", "cluster") and key.endswith(
            ("lower", "upper")
        ):
            # The first target is a diagonal entry near zero, whose limits lean away from that edge.
            assert 0 < found[key][0] - expected[key][0] < found[key.split()[0] + " stderr"][0]
            found[key], expected[key] = found[key][1:], expected[key][1:]
    for name in {"eigenvalues", "singular values"} & {key.rsplit(" ", 1)[0] for key in found}:
        # These have gained the variance of their second-order term, and their limits with it.
        centre, gain = found[f"{name} estimate"], found[f"{name} stderr"] / expected[f"{name} stderr"]
        assert np.all((gain > 1 - 1e-5) & (gain < 1.01))
        found[f"{name} stderr"] = found[f"{name} stderr"] / gain
        for end in (f"{name} lower", f"{name} upper"):
            found[end] = centre + (found[end] - centre) / gain
    if "new row stderr" in found:  # its outcomes are far from any row of the fit, which its errors now show
        assert np.all(found.pop("new row stderr") > expected["new row stderr"])
        del found["new row lower"], found["new row upper"]
    same(found, expected, 1e-3 if coarse else 1e-5)


STORED_FITS = [name for name in cases.FITS if (cases.STORED / f"{name}.jlrs").exists()]


@pytest.mark.parametrize("name", STORED_FITS)
def test_a_stored_fit_opens_with_its_estimates(name):
    check(name, jlrs.load(cases.STORED / f"{name}.jlrs", **cases.case(name)[1]), lambda _: {})


@pytest.mark.long
@pytest.mark.parametrize("name", STORED_FITS)
def test_a_stored_fit_gives_the_answers_that_it_gave(name):
    _, again, ask = cases.case(name)
    check(name, jlrs.load(cases.STORED / f"{name}.jlrs", **again), ask)


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_stored_checkpoint_is_accepted_whatever_its_loss_now_draws(name, tmp_path, monkeypatch):
    out = shutil.copy(cases.STORED / f"study-{name}.jlrs", tmp_path)
    monkeypatch.setattr("jlrs._studies.job.chunks", lambda *_: ())
    monkeypatch.setattr("jlrs.losses._counts.poisson", lambda key, means: means.round())
    np.testing.assert_allclose(
        cases.study(name, out=out).estimates[:4].ravel(),
        cases.expected(f"study-{name}")["estimates"].reshape(6, -1)[:4].ravel(),
        1e-6,
    )
    with pytest.raises(ValueError, match="different key"):
        cases.study(name, out=out, key=9)
    with pytest.raises(ValueError, match="different sampler"):
        cases.study(name, out=out, sampler=lambda key, z: 1.0 * (z > 0))


@pytest.mark.long
def test_a_stored_checkpoint_resumes(tmp_path):
    out = shutil.copy(cases.STORED / "study-uneven_poisson.jlrs", tmp_path)
    stored, resumed = archive.read(out, "study")[1]["errors"], cases.study("uneven_poisson", out=out)
    assert len(stored) == 4 and np.array_equal(resumed.errors[:4], stored) and resumed.converged.all()
    assert np.all(np.abs(resumed.estimates - resumed.truth) < 4 * resumed.stderrs)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::jlrs.FitWarning")
@pytest.mark.parametrize("name", [name for name in cases.FITS if name != "separated"])
def test_a_program_of_the_first_release_gives_what_it_gave(name):
    call, _, ask = cases.case(name)
    check(name, call(), ask)


@pytest.mark.extended
def test_ranks_compare_as_they_did():
    same(cases.selection(), cases.expected("selection"), 1e-3)
