"""Theorem 6 by simulation, and the study's own bookkeeping."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from study_process import SETTINGS

import jlrs
from jlrs._cli import main
from jlrs._studies import information

THETA = oracle.factor(np.random.default_rng(1), 3, [1.0, 0.8])
ALPHA = 1e-3  # the level of each test below


@pytest.mark.extended
@pytest.mark.parametrize("loss", oracle.LOSSES)
@pytest.mark.parametrize("design", ["gaussian", "uneven_entries"])
def test_errors_are_normal_with_the_inverse_information_and_fall_as_root_n(loss, design, optimised):
    small, large = (
        jlrs.simulate(THETA, design, n=n, loss=loss, noise=0.5, replicates=400, key=n, method="wald", chunk=1)
        for n in (3000, 12_000)
    )
    assert large.converged.all()
    assert large.covariance_test().pvalue > ALPHA and large.normality_test().pvalue > ALPHA
    assert abs(large.ellipsoid_coverage() - 0.95) < oracle.band(0.95, 400)
    assert np.all(np.abs(large.coverage() - 0.95) < oracle.band(0.95, 400))
    # The log of a root mean square has a variance of tr(V^2) / (2 R tr(V)^2).
    V = np.linalg.inv(large.information)
    error = np.sqrt(np.trace(V @ V) / 400) / np.trace(V)
    assert abs(np.log(small.distance / large.distance) - np.log(2)) < 4 * error


@pytest.mark.extended
def test_the_unnormalised_squared_loss_has_twice_the_inverse_hessians_covariance():
    study = jlrs.simulate(
        THETA,
        "gaussian",
        n=1000,
        loss=lambda z, y: (z - y) ** 2,
        sampler=lambda key, z: z + jax.random.normal(key, z.shape),
        replicates=400,
        key=0,
    )
    assert study.covariance_test().pvalue > 0.001
    assert abs(np.var(study.errors @ np.linalg.cholesky(study.information)) - 2) < 4 * 2 * np.sqrt(
        2 / study.errors.size
    )
    assert 0 < study.information_error.max() < 0.01 * study.information.max()


@pytest.mark.parametrize(
    ("design", "loss"),
    [
        ("gaussian", "logistic"),
        ("symmetric_gaussian", "gaussian"),
        ("rademacher", "gaussian"),
        ("rank_one", "gaussian"),
        ("entries", "poisson"),
    ],
)
def test_exact_information_agrees_with_the_average_over_draws(design, loss, monkeypatch):
    monkeypatch.setattr("jlrs._studies.job.Job._collect", lambda *_: dict.fromkeys(FIELDS, np.zeros(1, int)))
    exact, averaged = (jlrs.simulate(THETA, design, n=2000, loss=loss, replicates=1, key=0) for _ in "ab")
    assert not exact.information_error.any()
    monkeypatch.setattr(information, "_exact", lambda _: None)
    assert np.all(np.abs(exact.information - averaged.information) <= 5 * averaged.information_error + 1e-12)


FIELDS = ("errors", "estimates", "stderrs", "status", "steps", "freedom", "doubtful")


@pytest.mark.extended
def test_fixed_design_has_numpy_information_and_chunks_do_not_matter(rng):
    X, A = oracle.design("dense", rng, 200, (3, 3))
    studies = [
        jlrs.simulate(THETA, X, noise=0.5, replicates=r, key=3, chunk=c) for r, c in ((23, 5), (30, 1))
    ]
    np.testing.assert_allclose(studies[0].errors, studies[1].errors[:23], atol=1e-9)
    J = oracle.jacobian(A, THETA) @ np.reshape(jlrs.manifold.horizontal_basis(THETA), (5, 6)).T
    np.testing.assert_allclose(studies[0].information, J.T @ J / 200 / 0.25, atol=1e-12)


def test_a_study_agrees_with_the_theorem_and_its_own_figures():
    study = jlrs.simulate(THETA, "gaussian", replicates=400, chunk=1, **SETTINGS | {"noise": 0.01})
    assert study.converged.all() and study.covariance_test().pvalue > ALPHA < study.normality_test().pvalue
    assert np.all(
        np.abs(np.append(study.coverage(), study.ellipsoid_coverage()) - 0.95) < oracle.band(0.95, 400)
    )
    frame = study.to_frame()
    np.testing.assert_allclose(frame.truth, (THETA @ THETA.T)[frame.row, frame.col])
    np.testing.assert_allclose(frame.rmse**2, frame.bias**2 + study.estimates.var(0))
    for plot in (jlrs.plots.qq, jlrs.plots.coverage, jlrs.plots.error_ellipses):
        assert plot(study).get_title() == "400 replicates, 0 failed"
    assert jlrs.plots.error_against_n([study] * 2).lines[1].get_ydata()[0] == study.distance
    assert "400 converged" in repr(study)


@pytest.mark.extended
def test_failures_are_counted_and_shown():
    def design(key):
        return jlrs.Dense(jax.random.normal(key, (14, 3, 3)))

    with pytest.warns(jlrs.FitWarning, match="of 40 replicates failed"):
        study = jlrs.simulate(THETA, design, loss="logistic", replicates=40, key=0, targets=jnp.trace)
    assert sum(study.counts.values()) == 40 and study.counts["diverged"] > 0
    assert f"{study.counts['diverged']} diverged" in repr(study)


def test_command_line(capsys):
    assert main(["simulate", "--d", "3", "--n", "200", "--replicates", "1"]) == 0
    assert "1 converged" in capsys.readouterr().out
