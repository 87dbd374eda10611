"""What studies share: one program among a sweep's n, and a fixed design's sufficient statistics."""

import inspect

import jax
import numpy as np
import oracle
import pytest
from grids import extended, long

import jlrs
from jlrs._api.inputs import read_problem
from jlrs._model.assembly import for_structure
from jlrs._studies import designs, hermitian_designs, job
from jlrs._studies.sufficient import Rotation
from jlrs.manifold._names import structure_named

close = np.testing.assert_allclose
THETA = oracle.factor(np.random.default_rng(1), 3, [1.0, 0.8])


@pytest.mark.parametrize(
    ("structure", "name"),
    [
        ("rectangular", "entries"),
        ("rectangular", "rank_one"),
        ("psd", "gaussian"),
        *(extended("rectangular", name) for name in ("gaussian", "rademacher", "uneven_entries")),
        *(extended("hermitian", name) for name in hermitian_designs.NAMED),
    ],
)
def test_a_longer_draw_begins_with_a_shorter_one(structure, name, rng):
    kind = structure_named(structure, (3, 7) if structure == "rectangular" else (4, 4), 1)
    named, pair = (
        (designs if kind.parts == 1 else hermitian_designs).NAMED,
        kind.split(rng.normal(size=(kind.height, 1))),
    )

    def measured(X):
        return for_structure(kind, X).apply(*pair)

    short = jax.jit(lambda key: measured(named[name](13, kind).draw(key)))(jax.random.key(3))
    whole = jax.jit(lambda key, n: measured(named[name](40, kind).draw(key, n)))(jax.random.key(3), 13)
    close(whole[: len(short)], short, 1e-6, 1e-6)
    assert np.isfinite(whole).all()


@pytest.mark.parametrize(
    ("design", "loss"), [long("gaussian", jlrs.losses.Binomial(50)), extended("entries", "gaussian")]
)
def test_a_sweep_over_n_is_its_studies_in_one_program(design, loss, compilations):
    """So many trials are drawn by rejection."""
    options = {"loss": loss, "replicates": 8, "key": 1, "chunk": 1}
    alone = jlrs.simulate(THETA, design, n=300, **options)
    with compilations() as seen:
        grid = jlrs.sweep(THETA, design, n=[1000, 150, 300], **options)
    cell = grid.studies[300,]
    assert len(seen) == 1 and cell.n == 300 and cell.counts == alone.counts
    for name in ("estimates", "stderrs", "errors", "doubtful"):
        close(getattr(cell, name), getattr(alone, name), 0, 1e-4)


def test_a_long_study_is_not_padded_far():
    def planned(n, replicates, **options):
        bound = inspect.signature(jlrs.simulate).bind(
            THETA, "gaussian", n=n, replicates=replicates, key=0, **options
        )
        bound.apply_defaults()
        return job.job_for(**job.of_the_job(bound.arguments))

    for replicates, options, lengths in (
        (10, {}, [10**5] * 3),
        (10**4, {}, [200, None, 200]),
        (10, {"method": "bootstrap"}, [None] * 3),
        (10, {"ridge": "auto"}, [None] * 3),
    ):
        jobs = job.sharing_programs([planned(n, replicates, **options) for n in (100, 10**5, 200)])
        assert [each.shared and each.shared.population.n for each in jobs] == lengths


@pytest.mark.parametrize("rectangular", [long(False), extended(True)])
def test_sufficient_statistics_give_the_fits_to_the_whole_data(rectangular, rng):
    (X, _), theta = oracle.design("dense", rng, 60, (3, 3)), (THETA, THETA[::-1]) if rectangular else THETA
    study = jlrs.simulate(theta, X, noise=0.05, replicates=3, key=2, chunk=1, targets=X[:4])
    population = study._experiment.population
    assert len(study._experiment.rotation.X) == (10 if rectangular else 7)
    for i in range(3):
        y = population.draw(jax.random.fold_in(jax.random.key(2), i))[1]
        whole = jlrs.fit(X, y, 2, structure="rectangular" if rectangular else "psd").interval(X[:4])
        close(study.estimates[i], whole.estimate, 0, 1e-6)
        close(study.stderrs[i], whole.stderr, 1e-5)
        assert study.doubtful[i] == whole.doubtful


def test_a_rotation_keeps_every_sum_of_squares_and_what_is_not_measured(rng):
    A = rng.normal(size=(40, 3, 3))
    A[:, 2], A[:, :, 2] = 0, 0
    y, M = rng.normal(size=40), THETA @ THETA.T
    population = jlrs.plan(THETA, jlrs.Dense(A))._population
    problem = Rotation.of(population)(read_problem(jlrs.Dense(A), y, 2)[0])
    close(2 * problem.evaluate(THETA.ravel()).value, np.sum((y - oracle.measure(A, M)) ** 2))
    assert problem.observations.size() == 40 and list(problem.count_rows() > 0) == [True, True, False]
