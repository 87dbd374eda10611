"""The moves of a table's chain, beside closed forms and quadrature."""

import hypothesis
import jax
import numpy as np
import pytest
import scipy
from hypothesis import strategies

import jlrs
from jlrs._engines.sampler.copula import knots, rows
from jlrs._engines.sampler.copula.loadings import Components, Horseshoe
from jlrs._engines.sampler.copula.margins import Margin
from jlrs._engines.sampler.copula.model import Cells, Draw, Grouping, Rows
from jlrs._engines.sampler.copula.posterior import Posterior
from jlrs._jax.host import in_numpy

close = np.testing.assert_allclose


@hypothesis.given(
    strategies.integers(0, 10**6), strategies.integers(3, 300), strategies.sampled_from([0, 1, 5])
)
def test_a_margin_is_monotone_stays_within_its_limits_and_gives_back_the_data(seed, count, digits):
    rng = np.random.default_rng(seed)
    y = np.append(np.maximum(rng.lognormal(size=count) - rng.normal(), 0).round(digits), [1, 2])
    ends = np.cumsum(rng.uniform(0.1, 1, len((margin := Margin.of(y)).low) + 1))
    segments, positions = margin.place(y)
    inside = ends[segments] + np.diff(ends)[segments] * np.clip(positions, 1e-9, 1 - 1e-9)
    close(margin.values(inside, ends), y, atol=1e-6)
    values = margin.values(np.linspace(-30, 50, 2000), ends)
    assert np.all(np.diff(values) >= -1e-12) and values[0] >= 0


def test_the_knots_of_an_ordinal_variable_have_their_posterior(rng):
    """Three levels with z standard normal, and a flat prior on a threshold and on the logarithm of the gap."""
    counts, margins = np.array([6, 3, 9]), [Margin.of_levels(3)]
    cells = Cells.of(margins, np.repeat([0.0, 1, 2], counts)[:, None], np.zeros((18, 0), int))
    layout, own = (
        knots.Layout.of(margins, cells),
        Rows(cells.positions.copy(), cells.codes, np.zeros((18, 0)), np.ones(18)),
    )
    draw, found, means = Draw(layout.first, np.zeros((1, 0)), np.inf, ()), [], np.zeros((18, 1))
    for _ in range(3000):
        rows.update_ties(cells, draw, own, means, rows.RowNumbers(rng))
        moved = knots.update(
            layout, cells, draw.knots, np.ones(1), (own.positions, means, cells.seen), False, rng
        )[0]
        found.append((draw := draw._replace(knots=moved)).knots[0, 1:3])
    low, gap = np.meshgrid(np.linspace(-3, 2, 200), np.geomspace(1e-3, 4, 200))
    below, above = scipy.special.ndtr([low, low + gap])
    density = below**6 * (above - below) ** 3 * (1 - above) ** 9
    close(np.mean(found, 0), [np.average(each, weights=density) for each in (low, low + gap)], atol=0.04)
    close(np.std(np.diff(found)), np.cov(gap.ravel(), aweights=density.ravel(), ddof=0) ** 0.5, 0.12)


def test_a_tie_far_in_a_tail_is_drawn_at_its_edge(rng):
    cells = Cells.of([Margin.of_levels(3)], np.array([[0.0], [1], [2], [1]]), np.zeros((4, 0), int))
    own, ends = Rows(cells.positions.copy(), cells.codes, np.zeros((4, 0)), np.ones(4)), np.arange(4.0)[None]
    means = np.array([[1e3], [-20], [-1e3], [20]])
    rows.update_ties(cells, Draw(ends, np.zeros((1, 0)), np.inf, ()), own, means, rows.RowNumbers(rng))
    close(cells.z(ends, own.positions)[:, 0], [1, 1, 2, 2], atol=0.4)


@in_numpy
def test_a_tie_that_the_scores_nearly_determine_is_drawn_afresh_in_one_sweep(rng):
    """It is above 0 and the other variable's z is 3, so it is a truncated normal wherever it was before."""
    n, loadings = 4000, np.array([[30.0, 0], [2, 2]])
    margins, y = [Margin.of_levels(2), Margin.linear(np.array([0.0, 1]))], np.tile([1.0, 3], (n, 1))
    cells = Cells.of(margins, y, np.zeros((n, 0), int))
    draw = Draw(np.array([[-1.0, 0, 1], [0, 1, 2]]), loadings, np.inf, ())
    own = Rows(np.tile([200.0, 3], (n, 1)), cells.codes, np.zeros((n, 2)), np.full(n, 4.0))
    residuals, precision = cells.z(draw.knots, own.positions), rows.of_rows(cells, draw)
    given = residuals, rows.explain(residuals, draw, precision)[0], precision
    whitened = rows.update_ties_in_turn(cells, draw, own, given, rows.RowNumbers(rng))
    z, covariance = cells.z(draw.knots, own.positions), loadings @ loadings.T + np.eye(2)
    mean, deviation = 3 * covariance[0, 1] / covariance[1, 1], (4 * np.linalg.inv(covariance)[0, 0]) ** -0.5
    exact = scipy.stats.truncnorm(-mean / deviation, np.inf, mean, deviation)
    assert scipy.stats.kstest(z[:, 0], exact.cdf).pvalue > 0.001
    close(precision.colour(whitened), z @ np.linalg.solve(covariance, loadings))


@pytest.mark.parametrize(("levels", "top", "sweeps"), [(2, np.inf, 5), (3, 20.0, 40)])
@in_numpy
def test_a_level_that_carries_its_ties_has_the_chances_of_bayes_rule(rng, levels, top, sweeps):
    """The first variable is only known to lie from 0 to `top`, and the second's z is 1. Rows start at level 1."""
    n, loadings, prior = 4000, np.array([[1.0], [0.5]]), np.array([0.4, 0.1, 0.2, 0.3])
    effects = np.array([[-20.0, 0], [0.5, 1], [20, 0], [40, 2]])
    margins, y = [Margin.of_levels(levels), Margin.linear(np.array([0.0, 1]))], np.ones((n, 2))
    cells, level = Cells.of(margins, y, np.full((n, 1), -1)), Grouping(effects, None, None, prior[None])
    draw = Draw(np.array([[-2.0, 0, 20, 22], [0, 1, 2, 3]])[:, : levels + 1], loadings, 1e9, (level,))
    own = Rows(cells.positions.copy(), np.ones((n, 1), int), np.zeros((n, 1)), np.ones(n))
    own.positions[:, 0] = 0.05
    precision, numbers = rows.of_rows(cells, draw), rows.RowNumbers(rng)
    for _ in range(sweeps):
        residuals = rows.update_levels(cells, draw, [()], own, precision, numbers, carry=True)[0]
        close(residuals, cells.z(draw.knots, own.positions) - effects[own.codes[:, 0]], atol=1e-9)
        given = residuals, rows.explain(residuals, draw, precision)[0], precision
        rows.update_ties_in_turn(cells, draw, own, given, numbers)
    first = scipy.stats.norm(effects[:, 0] + 0.4 * (1 - effects[:, 1]), 1.8**0.5)
    exact = prior * (first.cdf(top) - first.cdf(0)) * scipy.stats.norm.pdf(1, effects[:, 1], 1.25**0.5)
    close(
        np.bincount(own.codes[:, 0], minlength=4) / n, exact / exact.sum(), atol=0.028
    )  # 3.5 standard errors


def test_fills_and_draws_reach_every_class_that_a_tie_allows(rng):
    """A z above 0 allows two classes that lie far apart, so the gap's mean is 0.25 * 0 + 0.75 * 2."""
    effects, n = np.array([[-20.0, -2], [5, 0], [40, 2]]), 2000
    level = Grouping(effects, np.ones(2), np.zeros((2, 0)), np.array([[0.6, 0.1, 0.3]]))
    draw = Draw(np.array([[-2.0, 0, 2], [0, 1, 2]]), np.full((2, 1), 0.1), 1e9, (level,))
    margins = [Margin.of_levels(2), Margin.linear(np.array([0.0, 1]))]
    draws = jax.tree.map(lambda each: np.stack([each] * 50), draw)
    posterior = Posterior(margins, [()], draws, None, None, 0, 0)
    y, codes = np.tile([1, np.nan], (n, 1)), np.full((n, 1), -1)
    close(posterior.imputations(y, codes, 1, rng)[0][0][:, 1].mean(), 1.5, atol=0.1)  # 3.4 standard errors
    close(posterior.expected(y[:1], codes[:1], [True, False])[0][0, 1], 1.5, atol=0.37)  # 3, of 50 visits


def test_a_tail_is_steep_only_if_the_values_are_skewed_and_nears_a_limit_slowly():
    scores = scipy.special.ndtri(np.arange(1, 200) / 200)
    normal, lognormal = Margin.of(20 + scores), Margin.of(np.exp(scores))
    steep = np.log(np.append(lognormal.low, lognormal.high[-1]))  # the knots that make it lognormal
    far = np.array([-4.0, 4])
    close(np.log(lognormal.values(far, steep)), far, atol=0.7)
    assert normal.values(far, -np.exp(-steep / 4) * 4 + 4)[1] < 28
    assert lognormal.values(np.array([-100.0]), steep) > lognormal.low[0] / 100


@in_numpy
def test_a_missing_levels_chances_are_those_of_bayes_rule_under_students_distribution(rng):
    y, loadings, effects = np.array([[0.2, np.nan, 0.9]]), rng.normal(size=(3, 2)), rng.normal(size=(4, 3))
    cells, chances = (
        Cells.of([Margin.linear(np.arange(2.0))] * 3, y, np.array([[-1]])),
        rng.dirichlet(np.ones(4)),
    )
    draw = Draw(
        np.tile([0.0, 1], (3, 1)),
        loadings,
        3.0,
        (Grouping(effects, np.ones(3), np.zeros((3, 0)), chances[None]),),
    )
    own = Rows(cells.positions, np.array([[1]]), np.zeros((1, 2)), np.ones(1))
    found = rows.update_levels(cells, draw, [()], own, rows.of_rows(cells, draw), rows.RowNumbers(rng))[1][0][
        0
    ]
    shape = (loadings @ loadings.T + np.eye(3))[::2, ::2]
    expected = chances * scipy.stats.multivariate_t(shape=shape, df=6).pdf(y[0, ::2] - effects[:, ::2])
    close(found, expected / expected.sum())


def test_stretches_and_shears_keep_the_products_and_the_prior(rng):
    found = []
    for _ in range(1500):
        scales, weights, scores = (
            np.abs(rng.normal(size=3)),
            np.array([0.5, 1, 2, 4]),
            rng.normal(size=(6, 3)),
        )
        own = Components(
            rng.normal(size=(4, 3)) * scales / weights[:, None] ** 0.5, scales, weights, Horseshoe(np.ones(3))
        )
        before, moved = scores @ own.loadings.T, own.reshape(scores, np.ones(6), rng)
        close(moved @ own.loadings.T, before, atol=1e-8)
        found.append(
            [
                np.mean(moved**2),
                np.mean(own.scales**2),
                np.mean(weights @ (own.loadings / own.scales) ** 2) / 4,
            ]
        )
    assert np.all(np.abs(np.mean(found, 0) - 1) < 3.5 * scipy.stats.sem(found))


def test_a_lone_two_valued_variable_is_drawn_at_its_posterior_rate():
    y, z = np.repeat([1, 0, np.nan], [3, 12, 200]), np.linspace(-6, 6, 1000)
    drawn = np.array(jlrs.fit_table(y[:, None]).impute(draws=100))[:, 15:, 0].mean(1)
    rate = scipy.special.ndtr(z)
    mean = np.average(rate, weights=(density := rate**3 * (1 - rate) ** 12))
    close(
        [drawn.mean(), drawn.std()],
        [mean, np.average((rate - mean) ** 2, weights=density) ** 0.5],
        atol=0.035,
    )
