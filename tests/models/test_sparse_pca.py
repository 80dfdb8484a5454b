"""What the estimator finds. tests/pca/test_estimator_input.py covers what it accepts."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchsparse_ts as ts
from experiments.pca import designs, rotation
from torchsparse_ts.models.sparse_pca import SparsePCA
from torchsparse_ts.pca import sparse_pca
from torchsparse_ts.simulate.var import spiked_var

both_penalties = pytest.mark.parametrize("penalty", ["l1", "l0"])


def factors(seed=0, n=200, p=100, strengths=(10,), size=6):
    """Unit noise, and factors that load equally on consecutive blocks of columns."""
    rng = np.random.default_rng(seed)
    truth = np.array([np.arange(p) // size == block for block in range(len(strengths))]) / size**0.5
    return rng.normal(size=(n, p)) + rng.normal(size=(n, len(truth))) * np.sqrt(strengths) @ truth, truth


def sine(estimate, truth):
    return max(0, 1 - (estimate @ truth) ** 2 / (truth @ truth)) ** 0.5


def persistent(rng, n, p):
    return lfilter([0.19**0.5], [1, -0.9], rng.normal(size=(n + 50, p)), axis=0)[50:]


NOISES = {
    "independent": lambda rng, n, p: rng.normal(size=(n, p)),
    "persistent": persistent,
    "partly persistent": lambda rng, n, p: np.c_[
        persistent(rng, n, p // 3), rng.normal(size=(n, p - p // 3))
    ],
    "heavy tails": lambda rng, n, p: rng.standard_t(3, size=(n, p)),
    "unequal": lambda rng, n, p: rng.normal(size=(n, p)) * rng.lognormal(0, 0.5, p),
}


@parametrize_with_checks([SparsePCA(), SparsePCA(penalty="l0", standardize=True)])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("n", "p"), [(80, 12), (15, 40)])
def test_no_penalty_and_no_clipping_is_pca(n, p):
    X = factors(n=n, p=p)[0] + 10
    ours, theirs = SparsePCA(5, lam=0, clip=None).fit(X), PCA(5, svd_solver="full").fit(X)
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "mean_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    scores = ours.transform(X)
    np.testing.assert_allclose(scores, theirs.transform(X), atol=1e-9)
    np.testing.assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-9)


@both_penalties
@pytest.mark.parametrize("seed", range(3))
def test_auto_finds_each_factor_in_order_and_then_stops(penalty, seed):
    X, truth = factors(seed, strengths=(24, 12, 6))
    model = SparsePCA("auto", penalty).fit(X)
    assert model.detected_.tolist() == [True] * 3
    np.testing.assert_array_equal(model.components_ > 0.2, truth > 0)
    assert np.mean(model.components_ == 0) > 0.8
    assert SparsePCA(4, penalty).fit(X).detected_.tolist() == [True, True, True, False]


@pytest.mark.parametrize(("p", "size"), [(2, 2), (5, 2), (5, 5), (30, 3)])
def test_deflation_does_not_make_up_a_second_component(p, size):
    X, _ = factors(n=3000, p=p, size=size)
    assert SparsePCA("auto").fit(X).n_components_ == 1


@pytest.mark.parametrize("noise", NOISES)
def test_independent_columns_are_not_detected(noise):
    rng = np.random.default_rng(0)
    shapes = [(150, 200), (300, 6)] * 8
    assert not any(SparsePCA().fit(NOISES[noise](rng, *shape)).detected_[0] for shape in shapes)


def test_clipping_rescues_heavy_tails():
    truth, generator = (np.arange(200) < 10) / 10**0.5, torch.Generator().manual_seed(0)
    panels = spiked_var(
        torch.tensor(truth), 0.85, 256, innovations="weibull", batch=(8,), generator=generator
    )
    assert np.mean([sine(SparsePCA().fit(X).components_[0], truth) for X in panels]) < 0.35
    assert np.mean([sine(PCA(1).fit(X).components_[0], truth) for X in panels]) > 0.6


@pytest.mark.parametrize(("p", "strength"), [(5, 4), (300, 40)])
def test_a_dense_factor_is_estimated_about_as_well_as_by_pca(p, strength):
    rng, excess = np.random.default_rng(0), []
    for _ in range(8):
        truth = rng.normal(size=p)
        X = (
            rng.normal(size=(200, p))
            + rng.normal(size=(200, 1)) * truth * (strength / (truth @ truth)) ** 0.5
        )
        excess.append(
            sine(SparsePCA().fit(X).components_[0], truth) - sine(PCA(1).fit(X).components_[0], truth)
        )
    assert np.mean(excess) < 0.05


def test_the_leading_component_comes_before_a_tighter_minor_one():
    X, truth = factors(strengths=(6, 100))
    X[:, 6:12] /= 6
    assert max(map(sine, SparsePCA(2).fit(X).components_, truth)) < 0.25


def test_a_small_group_is_found_in_standardised_data():
    for seed in range(4):
        X, truth = factors(seed, p=500, strengths=(4,))
        model = SparsePCA(standardize=True).fit(X[:, ::-1])
        assert model.detected_[0]
        assert sine(model.components_[0], truth[0, ::-1]) < 0.3


@both_penalties
@pytest.mark.parametrize("unit", [1e-9, 0.01, 100, 1e9])
def test_loadings_do_not_depend_on_a_common_unit_or_on_levels(penalty, unit):
    X, _ = factors(strengths=(10, 5))
    scaled, plain = (SparsePCA(2, penalty).fit(data) for data in (unit * (X + 10), X))
    np.testing.assert_array_equal(scaled.components_ != 0, plain.components_ != 0)
    np.testing.assert_allclose(scaled.beta_ / unit, plain.beta_, atol=1e-6)


@pytest.mark.parametrize("clip", [3, None])
def test_standardised_loadings_do_not_depend_on_the_unit_of_any_column(clip):
    X, _ = factors()
    units = np.logspace(-9, 9, X.shape[1])
    scaled, plain = (SparsePCA(standardize=True, clip=clip).fit(data) for data in (X * units, X))
    np.testing.assert_allclose(scaled.components_, plain.components_, atol=1e-6)
    scores = plain.transform(X)
    np.testing.assert_allclose(scaled.transform(X * units), scores, atol=1e-5)
    np.testing.assert_allclose(
        scaled.inverse_transform(scores) / units, plain.inverse_transform(scores), atol=1e-5
    )


@pytest.mark.parametrize("count", [1, 3, 10, 100])
def test_n_nonzero_gives_exactly_that_many_loadings(count):
    X, _ = factors(strengths=(10, 5))
    model = SparsePCA(2, n_nonzero=count, clip=None).fit(X)
    assert np.count_nonzero(model.components_, axis=1).tolist() == [count, count]
    support = model.components_[0] != 0
    assert support[:6].sum() == min(count, 6)
    np.testing.assert_allclose(
        model.components_[0, support], PCA(1).fit(X[:, support]).components_[0], atol=1e-9
    )


@both_penalties
@pytest.mark.parametrize(
    "chosen", [{}, {"lam": 0.3}, {"radius": 0.1}, {"center": -1.0 * (np.arange(100) < 6)}]
)
def test_the_fit_solves_the_papers_problem_at_the_reported_tuning(penalty, chosen):
    X, _ = factors()
    model = SparsePCA(1, penalty, clip=None, **chosen).fit(X)
    for name, value in chosen.items():
        np.testing.assert_array_equal(getattr(model, f"{name}_")[0], value)
    direct = sparse_pca(
        torch.tensor(X - X.mean(0)), model.lam_[0], penalty, model.center_[0], model.radius_[0]
    )
    np.testing.assert_allclose(model.beta_[0], direct.beta, atol=1e-6)


def test_explained_variance_is_what_each_score_adds_to_the_earlier_ones():
    X, _ = factors(strengths=(20, 10))
    X[:, 6:12] += 0.2 * X[:, :1]
    model = SparsePCA(2, n_nonzero=6).fit(X)
    scores = model.transform(X)
    correlation = np.corrcoef(scores.T)[0, 1]
    expected = scores.var(0, ddof=1) * [1, 1 - correlation**2]
    assert abs(correlation) > 0.1
    np.testing.assert_allclose(model.explained_variance_, expected)
    np.testing.assert_allclose(model.explained_variance_ratio_, expected / X.var(0, ddof=1).sum())


def test_inverse_transform_undoes_transform_for_overlapping_components():
    model, scores = SparsePCA(3, n_nonzero=40).fit(factors()[0]), np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(model.transform(model.inverse_transform(scores)), scores, atol=1e-10)


def test_every_method_works_when_nothing_is_detected():
    X = np.random.default_rng(0).normal(size=(50, 20))
    model = SparsePCA("auto").fit(X)
    assert model.loadings().shape == (20, 0)
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), np.tile(X.mean(0), (50, 1)))
    assert "No component was detected" in repr(model.summary())


def test_components_beyond_the_rank_are_zero_and_say_so():
    X = np.outer(np.random.default_rng(0).normal(size=100), [1, 2, 3])
    with pytest.warns(UserWarning, match="'sparsepca1', 'sparsepca2' came out all zero"):
        model = SparsePCA(3).fit(X)
    np.testing.assert_allclose(model.explained_variance_ratio_, [1, 0, 0], atol=1e-12)
    assert model.detected_.tolist() == [True, False, False]


def test_a_fit_that_stops_early_warns_once():
    with pytest.warns(ConvergenceWarning, match="max_iter=1") as caught:
        model = SparsePCA(2, max_iter=1).fit(factors()[0])
    assert len(caught) == 1
    assert not model.converged_.any()


def test_fred_md_gives_activity_prices_housing_spreads_and_rates(outside_data):
    panel = outside_data("fred_md.csv").loc["1960":"2019-12-31"].dropna(axis=1)
    model = SparsePCA(5, standardize=True).fit(panel)
    leaders = [set(loadings.abs().nlargest(5).index) for _, loadings in model.loadings().items()]
    assert model.detected_.all()
    assert all(map(set.__contains__, leaders, ["INDPRO", "CPIAUCSL", "HOUST", "T10YFFM", "GS5"]))


@pytest.mark.parametrize(
    "index", [pd.date_range("2000", periods=60).astype(str), pd.Index(range(1900, 1960), name="year")]
)
def test_rows_are_put_in_the_order_of_text_dates_and_years(index, rng):
    panel = pd.DataFrame(rng.normal(size=(60, 8)).cumsum(0), index)
    shuffled = SparsePCA().fit(panel.sample(frac=1, random_state=0))
    np.testing.assert_allclose(shuffled.evidence_, SparsePCA().fit(panel.to_numpy()).evidence_)


@pytest.mark.parametrize("shape", [(1000, 100), (100, 300)])
def test_random_walks_are_detected_only_if_they_share_their_steps(shape, rng):
    model = SparsePCA(standardize=True)
    assert sum(model.fit(rng.normal(size=shape).cumsum(0)).detected_[0] for _ in range(10)) <= 1
    steps = rng.normal(size=(10, *shape)) + rng.normal(size=(10, shape[0], 1)) * (np.arange(shape[1]) % 5 < 3)
    assert sum(model.fit(each.cumsum(0)).detected_[0] for each in steps) > 5


def test_one_wild_row_is_no_component(rng):
    assert (
        not SparsePCA().fit(rng.normal(size=(200, 100)) + 10 * (np.arange(200) == 50)[:, None]).detected_[0]
    )


@pytest.mark.parametrize(("design", "bound"), [("block", 0.31), ("dense-weak", 0.54)])
def test_a_slow_sparse_factor_and_a_weak_dense_one(design, bound, generator):
    samples = (designs.DESIGNS[design](generator) for _ in range(30))
    assert np.mean([designs.sine(SparsePCA().fit(X).components_[0], truth) for X, truth in samples]) < bound


def test_rotation_finds_the_sectors_behind_a_broad_factor(generator):
    found = pd.DataFrame(rotation.figures(generator, rotate=True) for _ in range(15)).mean()
    assert found["F1"] >= 0.95
    assert found[["true loadings covered", "zero loadings covered"]].between(0.91, 0.98).all()


def test_a_rotated_fit_in_any_units_and_saved(generator, tmp_path):
    X = designs.sectors(generator)[0].numpy()
    model = SparsePCA(5, standardize=True, rotate=True).fit(X)
    assert model.detected_.tolist() == [True] * 4 + [False]
    scores = model.transform(X)
    np.testing.assert_allclose(
        model.explained_variance_.sum(), (np.linalg.cholesky(np.cov(scores.T)).diagonal() ** 2).sum()
    )
    other = SparsePCA(5, standardize=True, rotate=True).fit(X[:, ::-1] * np.logspace(-3, 3, 60))
    np.testing.assert_allclose(other.components_[1:4, ::-1], model.components_[1:4], atol=1e-3)
    model.save(tmp_path / "model")
    loaded = ts.load(tmp_path / "model")
    assert loaded.conf_int(component=2).equals(model.conf_int(component=2))
    np.testing.assert_array_equal(loaded.transform(X), scores)


def test_rotation_of_a_wide_panel_and_of_too_few_components():
    X, truth = factors(p=1000, strengths=(30, 30))
    model = SparsePCA("auto", rotate=True).fit(X)
    assert sorted(map(tuple, abs(model.components_) > 0.2)) == sorted(map(tuple, truth > 0))
    alone = SparsePCA(rotate=True).fit(X)
    np.testing.assert_array_equal(alone.components_, SparsePCA().fit(X).components_)
    assert "Nothing was rotated" in repr(alone.summary())
    with pytest.raises(ValueError, match="leave out n_nonzero"):
        SparsePCA(2, n_nonzero=3, rotate=True).fit(X)


@pytest.mark.parametrize("deterministic", ["auto", 12, [(12, 6)]])
def test_a_season_is_named_and_can_be_taken_out(deterministic, rng, tmp_path):
    X, truth = factors(n=240, p=30)
    months = pd.date_range("2000", periods=240, freq="MS")
    table = pd.DataFrame(X + 3 * rng.normal(size=(12, 30))[months.month - 1], months).drop(months[[5, 77]])
    assert "sparsepca0 is 9" in SparsePCA().fit(table).summary().facts["Seasonal scores"]

    model = SparsePCA("auto", deterministic=deterministic).fit(table.sample(frac=1, random_state=0))
    adjusted = table - table.groupby(table.index.month).transform("mean")
    expected = SparsePCA("auto").fit(adjusted)
    np.testing.assert_allclose(model.components_, expected.components_, atol=1e-6)
    assert "Seasonal scores" not in model.summary().facts
    model.save(tmp_path / "model")
    scores = ts.load(tmp_path / "model").transform(table[-7:])
    np.testing.assert_allclose(scores, expected.transform(adjusted[-7:]), atol=1e-5)
    np.testing.assert_allclose(
        model.inverse_transform(0 * scores, table.index[-7:]), (table - adjusted)[-7:], atol=1e-9
    )

    gappy = SparsePCA("auto", deterministic=deterministic).fit(table.mask(rng.random(table.shape) < 0.1))
    assert gappy.n_components_ == 1
    assert sine(gappy.components_[0], truth[0]) < 0.2


def test_the_week_of_working_days(rng):
    days = pd.bdate_range("2020", periods=300)
    table = pd.DataFrame(rng.normal(size=(300, 10)) + 2 * (days.day_of_week == 0)[:, None], days)
    assert SparsePCA().fit(table).detected_[0]
    model = SparsePCA(deterministic="auto").fit(table)
    assert not model.detected_[0]
    assert model.summary().facts["Seasons removed"] == "every 7 steps"
