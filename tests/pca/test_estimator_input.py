"""What `SparsePCA` accepts, and what it refuses by name."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import detrend, lfilter

from torchsparse_ts.models.sparse_pca import SparsePCA


@pytest.fixture
def frame():
    """A dated panel of whole numbers in which the first four columns share a persistent factor."""
    rng = np.random.default_rng(0)
    values = lfilter([1], [1, -0.5], rng.normal(size=(120, 12)), axis=0)
    values[:, :4] += 2 * values[:, :1]
    dates = pd.date_range("2020-01-01", periods=120)
    return pd.DataFrame((10 * values).round(), index=dates, columns=list("abcdefghijkl"))


def assert_same_fit(model, expected):
    np.testing.assert_allclose(model.beta_, expected.beta_, atol=1e-6)
    np.testing.assert_allclose(model.explained_variance_ratio_, expected.explained_variance_ratio_, rtol=1e-6)


FORMS = {
    "nullable integers": lambda frame: frame.astype("Int64"),
    "float32": lambda frame: frame.to_numpy(np.float32),
    "lists": lambda frame: frame.to_numpy().tolist(),
    "reversed view": lambda frame: frame.to_numpy()[::-1],
    "tensor with grad": lambda frame: torch.tensor(frame.to_numpy(), requires_grad=True),
    "newest first": lambda frame: frame.iloc[::-1],
    "shuffled dates": lambda frame: frame.sample(frac=1, random_state=0),
    "periods": lambda frame: frame.to_period(),
    "time zone": lambda frame: frame.tz_localize("Asia/Tokyo"),
    "text labels": lambda frame: frame.set_axis(frame.index.astype(str)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("trend", [False, True])
def test_other_forms_of_the_data_give_the_clean_result(frame, form, trend):
    model = SparsePCA(detrend=trend).fit(FORMS[form](frame))
    assert_same_fit(model, SparsePCA(detrend=trend).fit(frame))
    assert model.transform(FORMS[form](frame)).dtype == np.float64


def test_the_users_array_is_left_alone(frame):
    values = frame.to_numpy().copy()
    SparsePCA(2, detrend=True, standardize=True, lam=0).fit_transform(values)
    np.testing.assert_array_equal(values, frame)


@pytest.mark.parametrize("chosen", [{}, {"standardize": True}, {"standardize": True, "detrend": True}])
def test_constant_columns_are_left_out_and_the_rest_is_unchanged(frame, chosen):
    model = SparsePCA(2, **chosen).fit(frame.assign(zero=0, level=1e9 + 0.1))
    np.testing.assert_allclose(model.beta_[:, :-2], SparsePCA(2, **chosen).fit(frame).beta_)
    assert not model.beta_[:, -2:].any()
    assert "'zero', 'level'" in repr(model.summary())


def test_identical_columns_get_identical_loadings(frame):
    model = SparsePCA(2).fit(frame.assign(twin=frame["a"], total=frame["b"] + frame["c"]))
    assert model.converged_.all()
    assert model.loadings().loc["twin", "sparsepca0"] == pytest.approx(model.components_[0, 0])


@pytest.mark.parametrize("trend", [False, True])
def test_scores_do_not_depend_on_the_other_rows(frame, trend):
    model = SparsePCA(2, standardize=True, detrend=trend)
    scores = model.fit_transform(frame)
    np.testing.assert_allclose(
        np.vstack([model.transform(frame.iloc[[row]]) for row in range(5)]), scores[:5]
    )
    np.testing.assert_allclose(model.transform(pd.concat([frame, frame])), np.vstack([scores, scores]))


def test_detrending_equals_fitting_scipys_residuals(frame):
    trending = frame + np.outer(np.arange(120), np.arange(12))
    model, residuals = SparsePCA(detrend=True).fit(trending), detrend(frame, axis=0)
    plain = SparsePCA().fit(residuals)
    assert_same_fit(model, plain)
    scores = model.transform(trending)
    np.testing.assert_allclose(scores, plain.transform(residuals), atol=1e-5)
    restored = trending - residuals + plain.inverse_transform(scores)
    np.testing.assert_allclose(model.inverse_transform(scores), restored, atol=1e-5)


@pytest.mark.parametrize("by_year", [False, True])
def test_a_trend_follows_the_index_across_gaps_and_into_the_future(frame, by_year):
    frame = frame.set_axis(np.arange(1900, 2020)) if by_year else frame
    trending, seen = frame + np.outer(np.arange(120), np.arange(12)), np.r_[0:30, 50:100]
    model, plain = (SparsePCA(detrend=True).fit(data.iloc[seen]) for data in (trending, frame))
    np.testing.assert_allclose(model.trend_ - plain.trend_, np.arange(12), atol=1e-9)
    np.testing.assert_allclose(
        model.transform(trending.iloc[100:]), plain.transform(frame.iloc[100:]), atol=1e-5
    )


def test_a_rows_time_comes_from_its_label_or_position_and_not_from_its_values(frame):
    values = frame.to_numpy() + np.outer(np.arange(120), np.arange(12))
    past, future = np.split(values, 2)
    model = SparsePCA(detrend=True).fit(past)
    scores = model.transform(past)
    np.testing.assert_allclose(model.transform(past + 1e-6), scores, atol=1e-5)
    with pytest.warns(UserWarning, match="pass time="):
        np.testing.assert_allclose(model.transform(values), model.transform(pd.DataFrame(values)))
    with pytest.raises(ValueError, match="pass time="):
        SparsePCA(detrend=True).fit(frame.set_axis(range(12), axis=1)).transform(past)
    numbered = pd.DataFrame(future, index=range(60, 120))
    np.testing.assert_allclose(model.transform(future, time=range(60, 120)), model.transform(numbered))


def test_a_dated_trend_refuses_row_numbers(frame):
    with pytest.raises(ValueError, match="each row's date"):
        SparsePCA(detrend=True).fit(frame).transform(frame.iloc[:5].reset_index(drop=True))


def test_a_named_center_is_matched_by_name(frame):
    center = pd.Series([30.0, 20, 20, 20, *[0] * 8], index=frame.columns)
    with pytest.raises(ValueError, match="out of order"):
        SparsePCA(center=center[::-1]).fit(frame)
    np.testing.assert_array_equal(SparsePCA(center=center).fit(frame).center_[0], center)


SPOILED = {
    "column 'note', row 2020-01-01": lambda frame: frame.assign(note="x"),
    "column 'when'": lambda frame: frame.assign(when=frame.index),
    "inf in column 'c', row 2020-01-01": lambda frame: frame.assign(c=np.inf),
    "more than one row for '2020-01-04": lambda frame: frame.iloc[[*range(120), 3]],
    "no date or time in row 0": lambda frame: frame.set_axis([pd.NaT, *frame.index[1:]]),
    "Every column of X is constant": lambda frame: 0 * frame,
    "Rescale": lambda frame: 1e100 * frame,
    "1 sample": lambda frame: frame.iloc[:1],
}


@pytest.mark.parametrize("cause", SPOILED)
def test_bad_data_are_refused_by_name(frame, cause):
    with pytest.raises(ValueError, match=cause):
        SparsePCA().fit(SPOILED[cause](frame))


def test_changed_columns_are_named(frame):
    model = SparsePCA().fit(frame)
    with pytest.raises(ValueError, match="out of order: 'l'"):
        model.transform(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="missing: 'a'; unseen: 'z'"):
        model.transform(frame.rename(columns={"a": "z"}))


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"n_components": 13}, "n_components must be an integer from 1 to 12 or 'auto'"),
        ({"n_components": 0.9}, "n_components"),
        ({"penalty": "l2"}, "penalty"),
        ({"lam": -1}, "lam"),
        ({"lam": "cv"}, "lam"),
        ({"radius": np.nan}, "radius"),
        ({"clip": True}, "clip"),
        ({"detrend": "constant"}, "detrend"),
        ({"n_nonzero": 13}, "n_nonzero"),
        ({"n_nonzero": 3, "lam": 1}, "leave out lam"),
        ({"center": np.ones(5)}, "center must have shape"),
        ({"center": np.zeros(12)}, "cannot be zero"),
    ],
)
def test_bad_parameters_are_named(frame, chosen, cause):
    with pytest.raises(ValueError, match=cause):
        SparsePCA(**chosen).fit(frame)


def test_tables_carry_names_and_dates_and_show_markup_as_text(frame):
    frame = frame.rename(columns={"a": "<b>x</b>", "b": "$a_$"})
    model = SparsePCA().set_output(transform="pandas").fit(frame)
    assert model.transform(frame).index.equals(frame.index)
    assert model.loadings().index.equals(frame.columns)
    assert "<b>x</b> +0." in repr(model.summary())
    assert "&lt;b&gt;x&lt;/b&gt;" in model.summary()._repr_html_()
    assert "<b>" not in model.summary()._repr_html_()
