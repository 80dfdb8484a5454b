"""Each sparse PCA script at a tiny size."""

import sys

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts
from experiments.benchmarks import pca as benchmark
from experiments.pca import accuracy, coverage, detection, macro, paper_table, temperatures


@pytest.fixture(scope="module")
def daily():
    return ts.datasets.load_temperatures()["1970":"1974"].to_frame()


def read(path, *options):
    return temperatures.read_daily(temperatures.parser().parse_args([str(path), *options]))


def test_accuracy(run):
    options = ["--designs", "serial-noise", "--alphas", 3, "--replications", 2]
    row = run(accuracy, "pca_accuracy", *options).loc["serial-noise"]
    assert max(row["l1"], row["l0"], row["scikit-learn α=3"]) < row["PCA"]


def test_detection(run):
    table = run(detection, "pca_detection", "--shapes", "60x20", "--replications", 2)
    assert table["60x20"].tolist() == [0] * len(detection.NOISES)


def test_coverage(run):
    row = run(coverage, "pca_coverage", "--replications", 3).loc["serial-noise"]
    assert row["zero loadings"] == pytest.approx(0.95, abs=0.04)


def test_paper_table(run):
    table = run(paper_table, "pca_paper_table", "--rows", 30, "--columns", 20, "--replications", 1)
    np.testing.assert_allclose(table["zero"], 1000 * (1 - table["nu"] ** 2) ** -0.5 / 20, atol=0.005)
    assert table["l0 size stated"].mean() < table["l1 size stated"].mean()


def test_macro(run, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 15)) + np.outer(rng.normal(size=200), 3 * (np.arange(15) < 5))
    dates = pd.date_range("1990", periods=200, freq="MS")
    pd.DataFrame(values, dates, list("abcdefghijklmno")).to_csv(tmp_path / "macro.csv")
    assert sorted(run(macro, "pca_macro", tmp_path / "macro.csv")["largest"].iloc[0].split()) == list("abcde")


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_benchmark(run):
    column = run(benchmark, "benchmark_pca", "--shapes", "100x60", "--replications", 1, "--repeats", 1)[
        "100x60"
    ]
    assert column["sklearn size"] == pytest.approx(column["size"], rel=0.2)
    assert max(column["sine"], column["sklearn sine"]) < 0.5
    assert column["extra MB"] > 0


def test_clemson_varies_most_in_winter(run, tmp_path):
    row = run(temperatures, "temperatures").loc["l1"]
    assert row[["Dec", "Jan", "Feb", "Mar"]].sum() >= 95
    assert len(list(tmp_path.glob("temperatures*.png"))) == 2


@pytest.mark.parametrize(
    ("saved", "options", "cause"),
    [
        ({"date_format": "%d/%m/%Y"}, ["--date-format", "%d/%m/%Y"], "line 2: '01/01/1970'.*--date-format"),
        ({"decimal": ","}, ["--decimal", ","], "line 2: .*--decimal"),
        ({"sep": ";"}, ["--sep", ";"], "--sep"),
    ],
)
def test_an_ambiguous_file_is_refused_until_an_option_settles_it(daily, tmp_path, saved, options, cause):
    daily.to_csv(path := tmp_path / "daily.csv", **saved)
    with pytest.raises(ValueError, match=cause):
        read(path)
    assert read(path, *options).equals(daily["temperature"])


def test_codes_for_gaps_and_repeated_days_are_refused_by_line(daily, tmp_path):
    daily.mask(daily == daily.iloc[3]).to_csv(path := tmp_path / "daily.csv", na_rep="-9999")
    with pytest.raises(ValueError, match=r"line 5: '-9999.0'.*--missing"):
        read(path)
    assert np.isnan(read(path, "--missing", "-9999").iloc[3])
    daily.iloc[[0, 1, 1]].to_csv(path)
    with pytest.raises(ValueError, match="line 4: '1970-01-02' repeats"):
        read(path)


def test_rows_in_any_order_give_the_same_years_and_partial_years_are_dropped(daily):
    series = daily["temperature"].iloc[:-100]
    table = temperatures.by_year(series.iloc[::-1], (1, 9999))
    assert table.shape == (4, 365)
    assert table.loc[1972, "03-01"] == series["1972-03-01"]


def test_an_unquoted_decimal_comma_is_not_cut_off(tmp_path):
    (path := tmp_path / "daily.csv").write_text("date,value\n2020-01-01,12,5\n2020-01-02,11,5\n")
    with pytest.raises(ValueError, match="differ in length"):
        read(path)
