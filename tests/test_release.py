"""What the first release gave, and what it stored, still holds. Never rewrite `stored/release-1`."""

import shutil

import numpy as np
import pytest
import release_cases as cases

import jlrs
from jlrs._io import archive


def same(found, expected, tolerance):
    assert found.keys() == {name for name in expected if not name.startswith("status")}
    for name, values in found.items():
        scale = np.max(np.abs(expected[name]), initial=0, where=np.isfinite(expected[name]))
        np.testing.assert_allclose(values, expected[name], 0, tolerance * scale + 1e-12, err_msg=name)


@pytest.mark.parametrize("name", cases.FITS)
def test_a_fit_gives_what_it_gave_and_its_file_opens_whole(name):
    (fit, again, ask), expected = cases.run(name), cases.expected(name)
    # Fits agree to their tolerance, which is coarser in float32 and where a loss refits itself.
    coarse = fit.factor.dtype == np.float32 or name in ("huber", "negative_binomial", "own_loss_that_refits")
    tolerance = 1e-3 if coarse else 1e-5
    assert f"status {fit.status.name}" in expected
    if fit.status != "diverged":  # where there is no minimiser, there is no value to keep
        same(cases.answers(fit, ask), expected, tolerance)
    if again is not None:
        loaded = jlrs.load(cases.STORED / f"{name}.jlrs", **again)
        assert loaded.status.name == fit.status.name
        same(cases.answers(loaded, ask), expected, tolerance)


def test_ranks_compare_as_they_did():
    same(cases.selection(), cases.expected("selection"), 1e-3)


@pytest.mark.parametrize("name", cases.STUDIES)
def test_a_seeded_study_draws_the_same_data_and_its_checkpoint_resumes(name, tmp_path):
    # Designs are drawn in float32, which machines round differently.
    expected = cases.expected(f"study-{name}")
    same(cases.study_answers(cases.study(name)), expected, 1e-4)
    if name in cases.CHECKPOINTS:
        out = shutil.copy(cases.STORED / f"study-{name}.jlrs", tmp_path)
        stored = archive.read(out, "study")[1]["errors"]
        resumed = cases.study(name, out=out)
        assert len(stored) == 4 and np.array_equal(resumed.errors[:4], stored)
        same(cases.study_answers(resumed), expected, 1e-4)
