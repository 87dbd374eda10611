"""Designs that leave a second matrix with the same fit, though no flat direction leads to it."""

import jax
import numpy as np
import pytest
from grids import long

import jlrs
from jlrs._studies.designs import SampledEntries
from jlrs.manifold._names import structure_named

SIZE = 9
GRID = np.indices((SIZE, SIZE)).reshape(2, -1)


def two_blocks(rng, shared, signs, size=SIZE, repeats=10, noise=0.05):
    """Every cell within the first five rows, and within the last rows that share some of those."""
    theta, (i, j) = rng.normal(size=(size, len(signs))), np.indices((size, size)).reshape(2, -1)
    last, M = size // 2, theta * signs @ theta.T
    seen = ((i <= last) & (j <= last)) | ((i > last - shared) & (j > last - shared))
    rows, cols = np.tile(i[seen], repeats), np.tile(j[seen], repeats)
    X = jlrs.Entries(rows, cols, M.shape)
    return X, M[rows, cols] + noise * rng.normal(size=len(rows)), M.ravel(), seen


def cells(fit, size=SIZE, **options):
    return fit.interval(jlrs.Entries(*np.indices((size, size)).reshape(2, -1), (size, size)), **options)


def check(interval, truth, determined):
    """Intervals are finite just where they should be, and those are near the truth."""
    np.testing.assert_array_equal(np.isfinite(interval.upper - interval.lower), determined)
    assert np.all((np.abs(interval.estimate - truth) < 5 * interval.stderr)[determined])


@pytest.mark.parametrize(
    "signs, options",
    [
        ([1, 1], {"rank": 2}),
        ([1, 1], {"rank": 2, "ridge": 0.001}),
        long([1, 1, 1], {"rank": 3}),
        long([1, -1], {"rank": (1, 1), "structure": "indefinite"}),
    ],
)
def test_blocks_that_share_a_row_too_few_have_no_interval_between_them(signs, options):
    for seed in range(3):
        X, y, truth, seen = two_blocks(np.random.default_rng(seed), len(signs) - 1, signs)
        check(cells(jlrs.fit(X, y, **options)), truth, seen)


def test_blocks_that_share_enough_rows_have_every_interval():
    for seed in range(3):
        X, y, truth, seen = two_blocks(np.random.default_rng(seed), 2, [1, 1])
        check(cells(jlrs.fit(X, y, 2)), truth, seen | True)


def test_every_question_knows_of_a_rival(rng):
    X, y, _, _ = two_blocks(rng, 1, [1, 1])
    fit = jlrs.fit(X, y, 2)
    across = fit.cells([0], [8])
    assert np.isinf(fit.interval(lambda M: M[0, 8]).stderr) and np.isinf(
        fit.interval("eigenvalues").stderr[0]
    )
    assert np.isfinite(fit.interval(lambda M: M.trace()).stderr)  # a reflection keeps the diagonal
    assert np.isinf(fit.prediction_interval(across).upper)
    spanning, within = (fit.new_row(cols, np.ones(4)).stderr for cols in ([0, 1, 7, 8], [0, 1, 2, 3]))
    assert np.isinf(spanning).all() and np.isfinite(within).all()
    with pytest.warns(jlrs.FitWarning, match="no p-value"):
        assert np.isnan(fit.wald_test(across).pvalue)


@pytest.mark.parametrize("kind", [jlrs.Dense, long(jlrs.RankOne)])
def test_measurements_that_never_join_two_groups_leave_the_sign_between_them(kind, rng):
    theta, first = rng.normal(size=SIZE), np.arange(SIZE) < 4
    a, b = rng.normal(size=(2, 300, SIZE)) * (first == (np.arange(300) % 2)[:, None])
    X = jlrs.Dense(a[:, :, None] * b[:, None]) if kind is jlrs.Dense else jlrs.RankOne(a, b)
    fit = jlrs.fit(X, (a @ theta) * (b @ theta) + rng.normal(size=300) / 20, 1)
    check(cells(fit), np.outer(theta, theta).ravel(), first[GRID[0]] == first[GRID[1]])


@pytest.mark.long
def test_real_measurements_of_a_complex_matrix_leave_its_conjugate(rng):
    state, a = rng.normal(size=(4, 2)) @ [1, 1j], rng.normal(size=(300, 4))
    fit = jlrs.fit(
        jlrs.RankOne(a, a), abs(a @ state) ** 2 + rng.normal(size=300) / 20, 1, structure="hermitian"
    )
    found = fit.interval(lambda M: jax.numpy.stack([M[0, 1].real, M[0, 1].imag]))
    entry = state[0] * state[1].conj()
    check(found, np.array([entry.real, entry.imag]), np.array([True, False]))


@pytest.mark.long
def test_a_rival_is_found_under_jit_and_in_float32(rng):
    X, y, truth, seen = two_blocks(rng, 1, [1, 1])
    check(cells(jlrs.fit(X, np.float32(y), 2)), truth, seen)
    check(jax.jit(lambda y: cells(jlrs.fit(X, y, 2)))(y), truth, seen)


@pytest.mark.long
def test_a_rival_is_found_in_a_large_fit(rng):
    theta, half = rng.normal(size=(801, 2)), rng.integers(0, 401, (2, 30_000))
    rows, cols = half + 400 * (np.arange(30_000) % 2)
    y = np.sum(theta[rows] * theta[cols], 1) + rng.normal(size=30_000) / 10
    fit = jlrs.fit(jlrs.Entries(rows, cols, (801, 801)), y, 2)
    found = fit.interval(fit.cells([0, 0, 799], [1, 800, 800]))
    check(found, np.sum(theta[[0, 0, 799]] * theta[[1, 800, 800]], 1), np.array([True, False, True]))


@pytest.mark.long
def test_a_rival_is_found_under_a_prior(rng):
    X, y, truth, seen = two_blocks(rng, 1, [1, 1])
    check(cells(jlrs.fit(X, y, 2, prior="auto", structure="psd")), truth, seen)
    theta, seen = rng.choice([-1.0, 1.0], 8), np.kron(np.eye(2), np.ones((4, 4))).ravel() > 0
    X, truth = jlrs.Entries(*np.indices((8, 8)).reshape(2, -1), (8, 8)), np.outer(theta, theta).ravel()
    unconnected = jlrs.fit(X, truth + rng.normal(size=64) / 20, 1, prior="auto", weights=seen)
    found = cells(unconnected, 8)
    assert np.all(((found.lower < truth) & (truth < found.upper))[~seen])


def test_a_study_looks_for_rivals_only_where_its_draws_may_leave_holes():
    structure, rates = structure_named("psd", (9, 9), 2), two_blocks(np.random.default_rng(0), 1, [1, 1])[3]
    assert SampledEntries(2000, structure).identifies and not SampledEntries(100, structure).identifies
    assert not SampledEntries(10**6, structure, rates.reshape(9, 9) / rates.sum()).identifies
