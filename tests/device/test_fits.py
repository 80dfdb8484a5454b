"""Every estimator, and all that surrounds a fit, on a GPU."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from experiments.benchmarks.separate import many_series
from tests.estimators import CASES, COUNTS, PATH, SERIES, fitted
from tests.storage import saved_cases
from torchsparse_ts.estimation.select import pruning
from torchsparse_ts.linalg import devices
from torchsparse_ts.models.base import TwoStepModel

pytestmark = pytest.mark.cuda


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", CASES)
def test_estimators_give_the_cpus_tables_and_forecasts(name, solver, gpu):
    model, expected = pickle.loads(pickle.dumps(fitted(name, device=gpu, solver=solver))), fitted(name)
    assert model.summary().facts["Device"] == str(gpu)
    pd.testing.assert_frame_equal(model.summary().table, expected.summary().table)
    if name in ("inar", "ou"):
        pd.testing.assert_frame_equal(model.granger(), expected.granger())
    if name in SERIES:
        pd.testing.assert_frame_equal(model.forecast(2, n_paths=10), expected.forecast(2, n_paths=10))


@pytest.mark.parametrize(
    "options",
    [
        {"positive": True},
        {"variance": "sparse", "self_weight": True, "keep": [1]},
        {"lam": "cv", "threshold": 0.05, "variance": "linear"},
        {"drift": "exponential", "variance": "kernel", "cov_type": "hac"},
        {
            "drift": lambda y, theta: (y @ theta).exp(),
            "variance": lambda y, h: h[0] + h[1] * y[:, 0].exp(),
            "h_init": [1, 1],
        },
    ],
)
def test_two_step(options, solver, gpu, generator):
    X = designs.normal((2, 80, 5), generator)
    y = torch.poisson(X[..., 0].exp(), generator)
    found, expected = (
        ts.two_step(X.to(gpu), y.to(gpu), solver=solver, **options),
        ts.two_step(X, y, **options),
    )
    assert found.coef.device == gpu
    for ask in (ts.Fit.conf_int, lambda fit: fit.contrasts([1, 1, 0, 0, 0])):
        torch.testing.assert_close(ask(found), ask(expected), check_device=False, rtol=1e-4, atol=1e-6)


def test_gaps_runs_and_categories(gpu, rng):
    runs = [COUNTS[:150].mask(rng.random((150, 2)) < 0.05), COUNTS[150:]]
    exog = [pd.Series(rng.choice(list("xyz"), len(run)), run.index, name="kind") for run in runs]
    found, expected = (ts.INAR(2, device=device).fit(runs, exog).summary().table for device in (gpu, "cpu"))
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    "name", ["factor", "runs", "shared-counts", "vector", "noisy", "marked", "seasonal-counts"]
)
@pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")
def test_backgrounds_vector_drifts_and_shared_fits(name, gpu, monkeypatch):
    expected = saved_cases.CASES[name](np.random.default_rng(0)).summary().table
    options = TwoStepModel._options
    monkeypatch.setattr(TwoStepModel, "_options", lambda self, data: options(self, data, device=gpu))
    summary = saved_cases.CASES[name](np.random.default_rng(0)).summary()
    assert summary.facts["Device"] == str(gpu)
    pd.testing.assert_frame_equal(summary.table, expected, rtol=1e-4)


@pytest.mark.parametrize("table", ["granger", "edges", "graph"])
def test_tests_of_links(table, gpu, rng):
    panel = rng.normal(size=(200, 6))
    panel[1:, 1] += panel[:-1, 0] + panel[1:, 2] ** 3
    models = (ts.Autoregression(2, device=at).fit(panel) for at in (gpu, "cpu"))
    pd.testing.assert_frame_equal(*(getattr(model, table)() for model in models))


def test_a_large_batch_is_pruned_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr(pruning, "FEW_SLOTS", 0)
    found, expected = (ts.INAR(3, device=at).fit(COUNTS).coef_ for at in (gpu, "cpu"))
    np.testing.assert_allclose(found, expected)


def test_closures_and_recording_errors(gpu, rng):
    panel = rng.normal(50, 2, size=(300, 2))
    panel[::7, 0] = 0
    panel[100, 1] = 500
    found, expected = (ts.Autoregression(2, device=at).fit(panel) for at in (gpu, "cpu"))
    assert list(found.background_["kind"]) == ["closure"]
    assert list(found.outliers_["time"]) == [100]
    pd.testing.assert_frame_equal(found.outliers_, expected.outliers_)


def test_the_search_for_seasons_slots_and_shifts(gpu, rng):
    days = pd.date_range("2020", periods=500)
    panel = pd.DataFrame(rng.normal(size=(500, 3)), days)
    panel[0] += 2 * np.sin(np.arange(500) / 3)
    panel[1] += 8 * (days.day == 1)
    panel[2] += 9 * (np.arange(500) > 300)
    found, expected = (ts.Autoregression(2, device=at).fit(panel).background_ for at in (gpu, "cpu"))
    assert set(found["kind"]) == {"season", "shift"}
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)


def test_a_fit_that_runs_out_of_memory_is_halved(gpu, meter, generator):
    X = designs.normal((40, 300, 10), generator)
    data = X.to(gpu), (X[..., 0] + designs.normal((40, 300), generator)).to(gpu)
    expected = ts.two_step(*data).coef.cpu()
    meter.reset(meter.held + (meter.peak - meter.held) / 2)
    torch.testing.assert_close(ts.two_step(*data).coef.cpu(), expected)


@pytest.mark.parametrize("closed_over_on_gpu", [False, True])
@pytest.mark.parametrize("fitted_on_gpu", [False, True])
def test_a_users_functions_may_close_over_tensors_of_any_device(closed_over_on_gpu, fitted_on_gpu, gpu):
    def fit(kind, scale, device, *arguments, **data):
        functions = {"basis": lambda y: y * scale, "self_weight": lambda y: 1 / (9 + (y * scale)[:, 0] ** 2)}
        model = kind(*arguments, lambda y, theta: (y * scale) @ theta, device=device, **functions)
        return model.fit(PATH, **data).forecast(2, n_paths=10)

    scale = torch.tensor([1.0, 2.0], dtype=torch.float64)
    places = scale.to(gpu if closed_over_on_gpu else "cpu"), gpu if fitted_on_gpu else "cpu"
    for kind, arguments, data in [(ts.Autoregression, (1,), {}), (ts.Diffusion, (), {"dt": 0.2})]:
        expected = fit(kind, scale, "cpu", *arguments, **data)
        pd.testing.assert_frame_equal(fit(kind, *places, *arguments, **data), expected)


def test_small_arguments_follow_the_data(gpu):
    path, steps = torch.from_numpy(PATH), torch.full((len(PATH) - 1,), 0.2, dtype=torch.float64)
    expected = ts.OrnsteinUhlenbeck().fit(path, 0.2).coef_
    for data, dt in [(path.to(gpu), steps), (path, steps.to(gpu))]:
        np.testing.assert_allclose(ts.OrnsteinUhlenbeck().fit(data, dt).coef_, expected)
    assert ts.dantzig_path(path, path[:, 0], steps[:2].to(gpu)).theta.is_cpu


def test_a_gpu_is_chosen_for_much_work_only(gpu, monkeypatch):
    def place(data):
        return ts.INAR(2).fit(data).summary().facts.get("Device")

    assert place(COUNTS) is None
    monkeypatch.setattr(devices, "GPU_MIN_WORK", COUNTS.size * 4)
    assert place(COUNTS).startswith(gpu.type)
    assert place(COUNTS["a"]) is None
    assert place(torch.tensor(COUNTS.to_numpy())) is None


def test_a_fit_from_a_gpu_that_this_machine_lacks(gpu):
    model = fitted("inar")
    object.__setattr__(model._result.fit, "workplace", torch.device(gpu.type, 99))
    pd.testing.assert_frame_equal(model.summary().table, fitted("inar").summary().table)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("chosen", [{"detrend": True}, {"penalty": "l0"}, {"n_nonzero": 4}, {"lam": 0}])
def test_sparse_pca(chosen, gpu, generator):
    panel = ts.simulate.spiked_var((torch.arange(30) < 5).double(), 0.9, 100, generator=generator)
    found, expected = (ts.SparsePCA(2, **chosen).fit(data).beta_ for data in (panel.to(gpu), panel))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_descent_waits_at_most_three_times_an_iteration(gpu, meter, generator):
    leading = (torch.arange(30) < 5).double()
    X = ts.simulate.spiked_var(leading, 0.9, 100, batch=(20,), generator=generator).to(gpu)
    meter.reset(torch.inf)
    solution = ts.sparse_pca(X, 0.5, center=leading, radius=0.1)
    assert meter.waits.total() <= 3 * int(solution.n_iter.max()) + 10


def test_simulators_follow_the_generator_whatever_holds_their_parameters(gpu):
    half, few = torch.tensor([0.5], dtype=torch.float64), {"burn_in": 2}

    def study(size, generator):
        options = {"batch": (size,), "generator": generator}
        paths = [
            ts.simulate.inar(half, 1.0, 5, size=2.0, **few, **options),
            ts.simulate.inar(half, 1.0, 5, thinning="binomial", **few, **options),
            ts.simulate.autoregression(
                lambda y, theta: y[:, :1] @ (theta * half), half, 5, 1, **few, **options
            ),
            ts.simulate.ornstein_uhlenbeck(-half[None], 5, half[0], **options),
            ts.simulate.euler_maruyama(lambda x, _: -x * half, half, 5, 0.1, **options),
            ts.simulate.hawkes(half, 0.5, 10.0, **options)[0],
            ts.simulate.spiked_var(half.repeat(3), 0.5, 5, **options),
        ]
        return {"on the GPU": [all(path.device == gpu for path in paths)] * size}

    assert ts.monte_carlo(study, 4, chunk_size=2)["on the GPU"].all()


@pytest.mark.parametrize("thinning", ["poisson", "binomial", "negative_binomial"])
def test_counts_have_the_law_that_they_have_on_a_cpu(thinning, gpu):
    def moments(device):
        generator = torch.Generator(device).manual_seed(0)
        options = {
            "thinning": thinning,
            "size": 3.0,
            "batch": (20_000,),
            "burn_in": 15,
            "generator": generator,
        }
        counts = ts.simulate.inar([[[0.4, 0.2], [0.0, 0.3]]], [1.0, 2.0], 2, **options).flatten(1).cpu()
        return counts.mean(0), counts.T.cov()

    torch.testing.assert_close(moments(gpu), moments("cpu"), rtol=0.08, atol=0.15)


def test_explosive_counts_are_refused_as_on_a_cpu(gpu):
    with pytest.raises(ValueError, match="exploded"):
        ts.simulate.inar([3.0], 1.0, 10, burn_in=50, generator=torch.Generator(gpu).manual_seed(0))


def garch(y, theta, variance):
    variance = theta[0] + theta[1] * y[:, 0] ** 2 + theta[2] * variance
    return torch.distributions.Normal(theta[3] * y[:, 0], variance.sqrt()), variance


@pytest.mark.parametrize(
    "settings",
    [
        {"drift": garch, "theta_init": [0.5, 0.1, 0.3, 0.0], "keep": [0, 1, 2], "state_init": 1.0},
        {
            "drift": lambda y, theta: torch.where(y[:, 0] > theta[0], theta[1], theta[2]),
            "theta_init": [0, 1, 1],
        },
        {"loss": ts.Quantile(0.8)},
    ],
)
def test_a_law_a_threshold_and_a_loss_give_the_cpus_tables(settings, gpu, rng):
    x = rng.normal(size=300)
    for t in range(1, 300):
        x[t] = 0.4 * x[t - 1] + x[t] * (0.5 + 0.4 * x[t - 1] ** 2) ** 0.5
    model, expected = (ts.Autoregression(1, device=device, **settings).fit(x) for device in (gpu, "cpu"))
    # A law's information comes from draws, which differ between devices.
    np.testing.assert_allclose(model.conf_int(), expected.conf_int(), atol=0.05)
    assert model.forecast(2, n_paths=10).notna().all().all()


def test_weights_and_groups(gpu, rng):
    X = rng.normal(size=(100, 4))
    data = X, X[:, 0] + rng.normal(size=100), rng.uniform(1, 2, 100), np.arange(100) // 5
    model, expected = (ts.TwoStepRegressor(device=device).fit(*data) for device in (gpu, "cpu"))
    pd.testing.assert_frame_equal(model.summary().table, expected.summary().table)


def test_separate_series_give_the_cpus_tables_and_forecasts(gpu):
    table = many_series(12).mask(lambda each: (each.index.year == 2000)[:, None] & (each.columns == 3))
    model, expected = (ts.Autoregression(3, links=False, device=each).fit(table) for each in (gpu, "cpu"))
    pd.testing.assert_frame_equal(model.summary().table, expected.summary().table)
    pd.testing.assert_frame_equal(model.background_, expected.background_)
    for options in {}, {"combine": False}, {"given": {0: [50.0]}}:
        pd.testing.assert_frame_equal(
            *(each.forecast(2, n_paths=10, **options) for each in (model, expected))
        )
