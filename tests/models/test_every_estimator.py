"""What all estimators promise."""

import copy
import doctest
import pickle
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError

import torchsparse_ts as ts
from tests.estimators import CASES, COUNTS, SERIES, fitted


@pytest.mark.parametrize("name", CASES)
def test_a_fit_changes_neither_its_inputs_nor_torchs_state(name, capsys):
    model, data = CASES[name]
    before, state = copy.deepcopy(data), torch.get_rng_state()
    fitted(name).summary()
    for old, new in zip(before, data, strict=True):
        np.testing.assert_array_equal(old, new)
    assert torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr() == ("", "")
    with pytest.raises(NotFittedError):
        model.summary()


@pytest.mark.parametrize("name", CASES)
def test_a_pickled_fit_is_whole_even_if_it_was_made_on_a_gpu(name, monkeypatch):
    model = fitted(name)
    loaded = pickle.loads(pickle.dumps(model))
    object.__setattr__(loaded._result.fit, "workplace", torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pd.testing.assert_frame_equal(loaded.summary().table, model.summary().table)
    if name in SERIES:
        pd.testing.assert_frame_equal(loaded.forecast(2), model.forecast(2))


@pytest.mark.parametrize("name", CASES)
def test_both_solvers_agree(name):
    admm, pivots = (fitted(name, solver=solver).summary().table for solver in ("admm", "pivot"))
    pd.testing.assert_frame_equal(admm, pivots)


@pytest.mark.parametrize("name", SERIES)
def test_simulations_are_seeded(name):
    model = fitted(name)
    assert model.simulate(20, random_state=1).equals(model.simulate(20, random_state=1))
    assert not model.simulate(20, random_state=1).equals(model.simulate(20, random_state=2))


@pytest.mark.parametrize("name", SERIES)
def test_impossible_forecasts_are_refused_at_once(name):
    model = fitted(name)
    with pytest.raises(MemoryError, match="GB"):
        model.forecast(10**8)
    with pytest.raises(ValueError, match="level"):
        model.forecast(2, level=95)
    with pytest.raises(ValueError, match="steps"):
        model.forecast(0)


@pytest.mark.parametrize("name", [*CASES, "pca"])
def test_help_names_every_parameter_and_result_and_its_example_runs(name):
    model = ts.SparsePCA().fit(COUNTS) if name == "pca" else fitted(name)
    text = type(model).__doc__
    described = {word for line in re.findall(r"^ *([\w, ]+) : ", text, re.M) for word in line.split(", ")}
    results = {key for key in dir(model) if re.fullmatch("[a-z].*_", key)}
    assert described - {"shared_coef_"} == {*model.get_params(), *results}
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > 2
    assert not outcome.failed


@pytest.mark.parametrize("name", [*CASES, "pca"])
@pytest.mark.parametrize("failure", ["early", "late"])
def test_a_fit_that_fails_leaves_the_last_one_whole(name, failure, monkeypatch):
    model = ts.SparsePCA().fit(COUNTS) if name == "pca" else fitted(name)
    first, *rest = (COUNTS,) if name == "pca" else CASES[name][1]
    before, parameters = pickle.dumps(model), model.get_params()
    if failure == "early":
        model.set_params(lam=-1)
    else:
        monkeypatch.setattr("torchsparse_ts.results.result.Result.attributes", None)
        monkeypatch.setattr("torchsparse_ts.results.components.adjusted_variances", None)
    with warnings.catch_warnings(action="ignore"), pytest.raises((ValueError, TypeError)):
        model.fit(np.asarray(first) * 50, *rest)
    model, kept = model.set_params(**parameters), pickle.loads(before)
    assert repr(model.summary()) == repr(kept.summary())
    assert pickle.dumps(model.get_params()) == pickle.dumps(kept.get_params())
    if name in SERIES:
        pd.testing.assert_frame_equal(model.forecast(2), kept.forecast(2))


def test_neither_new_parameters_nor_changed_data_reach_a_finished_fit():
    values = COUNTS.to_numpy(copy=True)
    model = ts.Autoregression(2, deterministic=[7]).fit(values)
    before = model.forecast(2)
    values *= 50
    model.deterministic.append("trend")
    pd.testing.assert_frame_equal(model.set_params(max_lag=5, basis=torch.sin).forecast(2), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_cuda_gives_the_cpus_fit(name):
    model = fitted(name, device="cuda")
    pd.testing.assert_frame_equal(model.summary().table, fitted(name).summary().table, rtol=1e-5)
    assert model._result.fit.theta.is_cpu
