"""Fits and intervals for complex matrices."""

import complex_oracle as oracle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from complex_oracle import Reference, normal, several
from grids import extended
from scipy.optimize import minimize
from scipy.stats import chi2, f

import jlrs

close = np.testing.assert_allclose
COUNTS = jlrs.losses.Poisson(link="identity")
BELL = np.array([1, 0, 0, 1]) / 2**0.5


def fidelity(M):
    return (BELL @ M @ BELL).real


def tomography(weights=(0.7, 0.3), noise=0.02):
    rng, strings = np.random.default_rng(0), oracle.pauli_strings(2)[1:] * 4
    theta, A = oracle.state(rng, 4, weights), oracle.pauli_matrices(strings)
    return jlrs.Pauli(strings), A, oracle.measure(A, theta @ theta.conj().T) + noise * rng.normal(size=60)


@pytest.fixture(scope="module")
def state():
    X, A, y = tomography()
    return jlrs.fit(X, y, 2, structure="hermitian", trace=1.0), Reference(
        lambda M: oracle.measure(A, M), y, 4, 2, 1.0
    )


@pytest.mark.parametrize(
    ("kind", "trace"), [extended("dense", 2.5), extended("rank_one", None), ("entries", None)]
)
def test_estimates_and_errors_match_a_fit_over_real_and_imaginary_parts(kind, trace, rng):
    theta, n = oracle.state(rng, 4, [1.5, 1.0]), 60
    A, a, (rows, cols) = normal(rng, n, 4, 4), normal(rng, n, 4), rng.integers(0, 4, (2, n))
    X, z = {
        "dense": (jlrs.Dense(A), lambda M: oracle.measure(A, M)),
        "rank_one": (jlrs.RankOne(a), lambda M: np.einsum("ni,ij,nj->n", a.conj(), M, a).real),
        "entries": (jlrs.Entries(rows, cols, (4, 4)), lambda M: M[rows, cols]),
    }[kind]
    close(X.apply(theta, theta.conj()), z(theta @ theta.conj().T), atol=1e-12)
    real = oracle.parts if kind == "entries" else np.real
    y = z(theta @ theta.conj().T) + 0.05 * (normal(rng, n) if kind == "entries" else rng.normal(size=n))
    fit = jlrs.fit(X, y, 2, structure="hermitian", trace=trace, offset=0 * y if kind == "entries" else None)
    best, found = Reference(lambda M: real(z(M)), real(y), 4, 2, trace), fit.interval(several, method="wald")
    close(fit.matrix(), best.M, atol=1e-7)
    close(fit.predict(), z(best.M), atol=1e-6)
    close(fit.dispersion, best.deviance / best.df, 1e-7)
    close(found.estimate, several(best.M), atol=1e-7)
    close(found.stderr, best.stderr(several), 1e-6, 1e-9)
    close(found.upper - found.estimate, 1.959963985 * found.stderr, 1e-6)


def test_the_factor_is_canonical_and_the_trace_exact(state):
    fit, best = state
    theta, (L, R) = np.asarray(fit.factor), fit.factors
    close(theta.conj().T @ theta, np.diag(np.linalg.eigvalsh(best.M)[:1:-1]), atol=1e-7)
    close(theta[np.abs(theta).argmax(0), [0, 1]], np.abs(theta).max(0), atol=1e-12)
    close(L @ R.T, best.M, atol=1e-7)
    assert abs(np.trace(fit.matrix()) - 1) < 1e-14 and "trace 1" in fit.summary()
    close(fit.to_frame()[["factor 1", "factor 2"]], theta)


def test_what_the_structure_fixes_has_no_error_and_what_is_only_flat_has_no_interval(state):
    found = state[0].interval(lambda M: jnp.stack([jnp.trace(M), M[1, 1], jnp.maximum(M[0, 0].real, 2) + 0j]))
    assert found.lower[0] == found.upper[0] == 1 and not found.doubtful
    assert found.lower[1].imag == found.upper[1].imag == 0 < found.stderr[1].real < 0.02
    assert np.isinf(found.stderr[2].real)


@pytest.mark.extended
def test_a_clipped_target_is_not_taken_for_one_that_the_trace_fixes(state):
    (fit, best), top = state, np.linalg.eigh(state[1].M)[1][:, -1]
    overlap = lambda M: (top.conj() @ M @ top).real  # noqa: E731
    found = fit.interval(lambda M: jnp.maximum(overlap(M) - jnp.array([0.65, 0.9]), 0), method="wald")
    close([found.estimate[0], found.stderr[0]], [overlap(best.M) - 0.65, best.stderr(overlap).real], 1e-6)
    assert np.isinf(found.stderr[1])


@pytest.mark.extended
def test_dark_settings_do_not_throw_the_correction_and_bright_ones_are_not_too_few(rng):
    single = np.array([[2**0.5, 0], [0, 2**0.5], [1, 1], [1, -1], [1, 1j], [1, -1j]]) / 2**0.5
    X = jlrs.RankOne(np.kron(single, single))
    ys = rng.poisson(1000 * np.abs(np.asarray(X.a).conj() @ BELL) ** 2, (400, 36))

    def element(y):
        return jlrs.fit(X, y, 1, loss=COUNTS, structure="hermitian").interval(lambda M: M[1, 0].real)

    found = jax.vmap(element)(ys * 1.0)
    assert np.max(np.abs(found.estimate) / found.stderr) < 4 and not found.doubtful.any()
    assert np.mean((found.lower < 0) & (found.upper > 0)) > 0.95 - 0.033  # 3 standard errors
    with pytest.warns(jlrs.FitWarning, match="edge of its range"):
        jlrs.plan(30 * BELL[:, None] + 0j, X, loss=COUNTS).stderr(
            lambda M: fidelity(M) / jnp.trace(M).real, 360
        )


def test_measurements_contrasts_and_spectra_are_targets(state):
    fit, best = state
    cells, weights = fit.cells([0, 2], [1, 3]), np.array([[1.0, -1.0]])
    for target, function in [
        (cells, lambda M: M[[0, 2], [1, 3]]),
        (jlrs.Contrast(cells, weights), lambda M: weights @ M[[0, 2], [1, 3]]),
        (jlrs.Pauli(["XY", "II"]), lambda M: oracle.measure(oracle.pauli_matrices(["XY", "II"]), M)),
        ("eigenvalues", lambda M: np.linalg.eigvalsh(M)[:1:-1]),
    ]:
        found = fit.interval(target, method="wald")
        close(found.estimate, function(best.M), atol=1e-7)
        close(found.stderr, best.stderr(function), 1e-6, 1e-9)
        assert np.iscomplexobj(found.lower) == np.iscomplexobj(function(best.M))
    assert len(fit.interval(cells).to_frame()) == 2 and "j" in repr(fit.interval(cells))


@pytest.mark.extended
def test_the_correction_and_the_sandwich_match_their_formulas(state):
    (fit, best), A = state, tomography()[1]

    def bend(function):  # the mean of the second-order term
        gradient = lambda x: oracle.jacobian(lambda x: function(best.matrix(x)), x, 1e-3).ravel()  # noqa: E731
        return np.tensordot(oracle.jacobian(gradient, best.x, 1e-3).reshape(-1, 16, 16), best.covariance) / 2

    target = lambda M: oracle.parts(np.asarray([np.trace(M @ M), M[0, 1], M[2, 2]]))  # noqa: E731
    G = oracle.jacobian(lambda x: target(best.matrix(x)), best.x)
    bias = bend(target) - G @ best.inverse @ best.J.T @ bend(lambda M: oracle.measure(A, M))
    close(oracle.parts(fit.interval(several).estimate), target(best.M) - bias, atol=1e-7)

    scores = best.J.T * best.residuals / (1 - np.sum(best.J @ best.inverse * best.J, axis=1))  # HC3
    robust = best.stderr(several, best.inverse @ scores @ scores.T @ best.inverse)
    close(fit.interval(several, covariance="sandwich").stderr, robust, 1e-5, 1e-9)


def test_profile_limits_are_where_the_constrained_deviance_has_risen(state):
    (fit, best), (_, A, y) = state, tomography()
    found = fit.interval(lambda M: M[0, 1], method="profile")
    for limit, part in [(found.lower, np.real), (found.upper, np.imag)]:
        held = {"type": "eq", "fun": lambda x, limit=limit, part=part: part(best.matrix(x)[0, 1] - limit)}
        deviance = lambda x: np.sum((oracle.measure(A, best.matrix(x)) - y) ** 2)  # noqa: E731
        rise = minimize(deviance, best.x, constraints=held, tol=1e-14).fun - best.deviance
        close(rise / (best.deviance / best.df), f.ppf(0.95, 1, best.df), 1e-4)


def test_tests_draws_and_predictions_take_complex_values(state):
    (fit, best), cells = state, jlrs.Entries([0, 1], [1, 1], (4, 4))
    found = fit.interval(cells, method="wald")
    test = fit.wald_test(cells, found.estimate + np.array([0.01j, 0]), method="wald")
    G = oracle.jacobian(lambda x: oracle.parts(best.matrix(x)[[0, 1], 1])[:3], best.x)
    expected = 1e-4 * np.linalg.inv(G @ best.covariance @ G.T)[2, 2]
    close([test.statistic, test.df, test.pvalue], [expected, 3, chi2.sf(expected, 3)], 1e-5)
    with pytest.raises(ValueError, match="no matrix of this structure"):
        fit.wald_test(cells, 0.2j)
    draws = np.asarray(fit.draw(cells, 4000, method="wald"))
    close(draws.real.std(0) + 1j * draws.imag.std(0), found.stderr, 0.045)  # 4 standard errors
    outcome = fit.prediction_interval(cells, method="wald", weights=[1, 4])
    close(outcome.stderr.imag**2, found.stderr.imag**2 + fit.dispersion / np.array([1, 4]))


@pytest.mark.extended
def test_limits_near_the_top_of_a_fidelity_cover_and_a_profile_stays_inside(rng):
    X, A, _ = tomography()
    covered = 0
    for angle in np.linspace(0.002, 0.06, 30):
        psi = np.cos(angle) * BELL + np.sin(angle) * np.array([0, 1j, 0, 0])
        y = oracle.measure(A, np.outer(psi, psi.conj())) + 0.03 * rng.normal(size=60)
        fit = jlrs.fit(X, y, 1, structure="hermitian", trace=1.0)
        found = fit.interval(fidelity)
        covered += found.lower <= np.cos(angle) ** 2 <= found.upper
        assert angle > 0.01 or fit.interval(fidelity, method="profile").upper <= 1 + 1e-12
    assert covered >= 25 and not found.doubtful


@pytest.mark.extended
def test_the_trace_can_ask_for_a_column_that_the_data_alone_do_not():
    X, A, y = tomography([0.6], noise=0.0)
    fit = jlrs.fit(X, y, 4, structure="hermitian", trace=1.0)
    close(np.linalg.eigvalsh(fit.matrix()), [0.1, 0.1, 0.1, 0.7], atol=1e-7)


@pytest.mark.extended
def test_the_iterative_solves_agree_with_the_direct_ones(state):
    fit, (X, _, y) = state[0], tomography()
    start = np.asarray(fit.factor) * 3j + 0.2
    other = jlrs.fit(
        X,
        y,
        2,
        structure="hermitian",
        trace=1.0,
        solver=jlrs.solvers.Newton(False),
        init=start,
        history=jnp.linalg.norm,
    )
    close(other.factor, fit.factor, atol=1e-8)
    close(other.history.metric, 1)


@pytest.mark.extended
def test_noiseless_phase_retrieval_recovers_the_signal(optimised):
    recovered = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        signal, a = normal(rng, 100, 1), normal(rng, 800, 100)
        fit = jlrs.fit(jlrs.RankOne(a), np.abs(a.conj() @ signal)[:, 0] ** 2, 1, structure="hermitian")
        recovered += jlrs.manifold.distance(fit.factor, signal) < 1e-8
    assert recovered >= 19


@pytest.mark.extended
def test_counts_match_maximum_likelihood_and_overdispersion_is_reported(rng):
    theta, a = 30 * oracle.state(rng, 4, [0.8, 0.2]), normal(rng, 48, 4) / 8**0.5
    a[:4] = np.linalg.svd(theta)[0][:, 2:].T[[0, 1, 0, 1]] + 0.01 * a[:4]  # nearly dark
    z = lambda M: np.einsum("ni,ij,nj->n", a.conj(), M, a).real  # noqa: E731
    y = rng.poisson(z(theta @ theta.conj().T))
    fit = jlrs.fit(jlrs.RankOne(a), y, 2, loss=COUNTS, structure="hermitian")
    best, share = Reference(z, y, 4, 2, counts=True, scale=8), lambda M: fidelity(M) / jnp.trace(M).real
    assert (y == 0).any()
    close(fit.matrix(), best.M, atol=1e-4)
    close(fit.interval(share, method="wald").stderr, best.stderr(share), 1e-5)

    y = rng.poisson(z(theta @ theta.conj().T) * rng.gamma(10, 1 / 10, 48))
    fit = jlrs.fit(jlrs.RankOne(a), y, 2, loss=COUNTS, structure="hermitian")
    mean = np.asarray(fit.predict())
    assert f" {np.sum((y - mean) ** 2 / mean) / 36:.3g}\n" in str(fit.summary())
    assert fit.interval(share).stderr > 1.5 * fit.interval(share, covariance="model").stderr


def test_the_identity_link_matches_statsmodels(rng):
    import statsmodels.api as sm

    covariates = rng.uniform(size=(200, 2))
    y, X = rng.poisson(3 + covariates @ [5, -2]), jlrs.Entries(np.zeros(200), np.zeros(200), (1, 1))
    fit = jlrs.fit(X, y, 0, loss=COUNTS, intercept=True, covariates=covariates)
    with pytest.warns(Warning, match="domain"):
        glm = sm.GLM(y, sm.add_constant(covariates), sm.families.Poisson(sm.families.links.Identity())).fit(
            tol=1e-13
        )
    found = fit.interval("coef", method="wald")
    close([found.estimate, found.stderr], [glm.params[1:], glm.bse[1:]], 1e-6)


def test_entries_keep_their_weights_offsets_and_groups_and_a_known_zero_is_no_measurement(rng):
    theta, (rows, cols) = oracle.state(rng, 4, [1.5, 1.0]), rng.integers(0, 4, (2, 60))
    weights, offset = rng.uniform(0.5, 2, 60), normal(rng, 60) * (rows != cols)
    y = (theta @ theta.conj().T)[rows, cols] + 0.05 * normal(rng, 60)
    y = np.where(rows == cols, y.real, y)
    fit = jlrs.fit(
        jlrs.Entries(rows, cols, (4, 4)), y + offset, 2, structure="hermitian", weights=weights, offset=offset
    )
    kept = np.append(rows == rows, rows != cols)
    best = Reference(
        lambda M: oracle.parts(weights**0.5 * M[rows, cols])[kept], oracle.parts(weights**0.5 * y)[kept], 4, 2
    )
    close(fit.predict(), best.M[rows, cols] + offset, atol=1e-7)
    close(fit.interval(several, method="wald").stderr, best.stderr(several), 1e-6, 1e-9)

    groups = np.arange(60) % 20
    scores = (best.J.T * best.residuals) @ (np.tile(groups, 2)[kept, None] == np.arange(20))
    covariance = best.inverse @ scores @ scores.T @ best.inverse * 20 / 19 * (kept.sum() - 1) / best.df
    found = fit.interval(several, method="wald", covariance=jlrs.Cluster(groups))
    close(found.stderr, best.stderr(several, covariance), 1e-6, 1e-9)


@pytest.mark.extended
def test_mirrored_entries_count_once_and_thin_rows_are_named(rng):
    theta, noise = oracle.state(rng, 7, [1.5, 1.0]), 0.02 * normal(rng, 7, 7)
    Y = theta @ theta.conj().T + noise + noise.conj().T
    (X, y), seen = jlrs.observed(Y), np.triu(np.ones((7, 7)))
    both = jlrs.fit(X, y, 2, weights=np.ones(49), structure="hermitian")
    default, twice = (
        both.interval(both.cells([1], [2]), covariance=each).stderr.real for each in ("auto", "model")
    )
    # Of 91 numbers 49 are distinct, and 24 go to the parameters.
    close(default / twice, (2 * (91 - 24) / (2 * (49 - 24))) ** 0.5, 0.1)
    seen[1:, 6] = 0
    with pytest.warns(jlrs.FitWarning, match="row 6 has 1 observation and needs 2.$"):
        fit = jlrs.fit(X, y, 2, weights=seen, structure="hermitian")
    assert np.isinf(fit.interval(fit.cells([1, 1], [2, 6])).stderr.real).tolist() == [False, True]


@pytest.mark.parametrize(("qubits", "n"), [(1, 4), (3, 1), (3, 30), (6, 10), (6, 40)])
def test_pauli_kernels_match_kronecker_products(qubits, n, rng):
    strings = ["".join(each) for each in rng.choice([*"IXYZ"], (n, qubits))]
    X, A, theta = jlrs.Pauli(strings), oracle.pauli_matrices(strings), normal(rng, 2**qubits, 2)
    close(
        jax.jit(jlrs.Pauli.apply)(X, theta, theta.conj()),
        oracle.measure(A, theta @ theta.conj().T),
        atol=1e-10,
    )
    w, (L, R) = rng.normal(size=n), rng.normal(size=(2, 2**qubits, 2))
    G = np.tensordot(w, A.real + A.imag, 1)
    close(jax.jit(lambda w: X.adjoint(w)(L, R))(w), [G @ R, G.T @ L], atol=1e-10)


class Spectrogram(jlrs.Measurements):
    """A user's own: the intensities of masked Fourier transforms."""

    masks: jax.Array
    shape: tuple[int, int] = eqx.field(static=True)

    def __len__(self):
        return self.masks.size

    def apply(self, L, R):
        left, right = (jnp.fft.fft(self.masks[:, :, None] * side, axis=1) for side in (L, R.conj()))
        return jnp.sum(left * right.conj(), axis=2).real.ravel()


def test_a_users_own_measurements_are_handed_complex_factors(rng):
    signal, masks = normal(rng, 8, 1), normal(rng, 8, 8)
    y = np.abs(np.fft.fft(masks * signal[:, 0])).ravel() ** 2
    fit = jlrs.fit(Spectrogram(jnp.asarray(masks), (8, 8)), y, 1, structure="hermitian")
    assert jlrs.manifold.distance(fit.factor, signal) < 1e-8


@pytest.mark.extended
def test_complex64_agrees(state):
    _, A, y = tomography()
    with jax.enable_x64(False):
        fit = jlrs.fit(jlrs.Dense(A), y, 2, structure="hermitian", trace=1.0)
        found = fit.interval(several, method="wald")
        assert fit.factor.dtype == found.lower.dtype == np.complex64
    close(np.asarray(found.estimate), several(state[1].M), atol=1e-5)
    close(np.asarray(found.stderr), state[1].stderr(several), 1e-3, 1e-9)


@pytest.mark.extended
def test_the_rank_is_selected_under_a_trace():
    X, _, y = tomography()
    assert jlrs.select_rank(X, y, structure="hermitian", trace=1.0, criterion="bic").rank == 2


@pytest.mark.long
def test_bic_never_prefers_a_rank_that_collapsed_to_a_pure_state():
    states = np.array([[1, 0], [0, 1], [1, 1], [1, -1], [1, 1j], [1, -1j]]) / np.sqrt([[1], [1], *[[2]] * 4])
    a = np.array([np.kron(first, second) for first in states for second in states], np.complex64)
    model = {"structure": "hermitian", "loss": jlrs.losses.Poisson(link="identity"), "criterion": "bic"}
    for seed in range(6):
        counts = np.random.default_rng(seed).poisson(500 * abs(a[:, 1] - a[:, 2]) ** 2).astype(np.float32)
        choice = jlrs.select_rank(jlrs.RankOne(a), counts, [1, 2, 3], **model)
        assert choice.rank == 1 and "collapsed" in set(choice.table.status)


A, Y, CELLS = np.ones((3, 2, 2)), np.ones(3), jlrs.Entries([0, 0, 1], [0, 1, 1], (2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jlrs.Pauli("XZ"), "must list"),
        (lambda: jlrs.Pauli(["XZ", "xz"]), r"strings\[1\] is 'xz'"),
        (lambda: jlrs.Pauli(["XZ", "X"]), r"strings\[1\] has 1 letters"),
        (lambda: jlrs.losses.Poisson(link="sqrt"), "link must be one of"),
        (lambda: jlrs.fit(jlrs.Pauli(["X", "Y", "Z"]), Y, 1), 'use structure="hermitian"'),
        (lambda: jlrs.fit(jlrs.RankOne(1j * A[:, 0]), Y, 1), 'use structure="hermitian"'),
        (lambda: jlrs.fit(CELLS, 1j * Y, 1), 'use structure="hermitian"'),
        (lambda: jlrs.fit(jlrs.Dense(A), Y, 1, trace=1), "trace is for"),
        (lambda: jlrs.fit(jlrs.Dense(A), 1j * Y, 1, structure="hermitian"), "y is complex, and must be real"),
        (lambda: jlrs.fit(jlrs.Dense(A), Y, 1, structure="hermitian", trace=0), "must be positive"),
        (lambda: jlrs.fit(jlrs.Dense(A), Y, 0, structure="hermitian", trace=1), "rank 0 cannot"),
        (lambda: jlrs.fit(jlrs.Dense(A), Y, 1, structure="hermitian", trace=1, ridge=1), "leave out ridge"),
        (lambda: jlrs.fit(CELLS, Y, 1, structure="hermitian", effects="both"), "Effects are real"),
        (lambda: jlrs.fit(CELLS, Y, 1, structure="hermitian", intercept=True), "can have none"),
        (lambda: jlrs.fit(CELLS, Y, 1, structure="hermitian", loss="poisson"), "are complex"),
        (lambda: jlrs.fit(CELLS, Y[:2], 1, structure="hermitian"), "there are 3 measurements"),
        (lambda: jlrs.fit(CELLS, Y, structure="hermitian", prior="auto"), "is not for"),
        (lambda: jlrs.fit(CELLS, Y, loss=COUNTS, prior="auto"), "can be negative"),
        (lambda: jlrs.plan(1j * np.ones((2, 1)), "pauli", trace=1), "scale theta"),
        (lambda: jlrs.plan(1j * np.ones((2, 1)), "gaussian", loss=COUNTS), "keeps z positive"),
        (lambda: jlrs.plan(1j * np.ones((3, 1)), "pauli"), "qubits"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
