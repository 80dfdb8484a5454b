import importlib
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import torchsparse_ts as ts
from tests.studies import study_script


def uniform(size, generator, scale=1.0):
    return {"draw": scale * torch.rand(size, 2, generator=generator, device=generator.device)}


def test_two_workers_give_the_single_runs_result(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [*launcher, "--nproc-per-node=2", study_script.__file__, tmp_path]
    subprocess.run(command, check=True, timeout=200, env=os.environ | loopback)
    expected = study_script.run()["coef"]
    for rank in (0, 1):
        results = torch.load(tmp_path / f"result-{rank}.pt")
        assert torch.equal(results["coef"], expected)
        assert len(results["process"].unique()) == 2


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    with subprocess.Popen(
        [sys.executable, study_script.__file__, tmp_path, "2"], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline().strip() == b"hanging"
        child.kill()
    with subprocess.Popen([sys.executable, study_script.__file__, tmp_path]) as second:
        assert second.wait() == 0
    results = torch.load(tmp_path / "result-None.pt")
    assert results["process"].tolist() == [child.pid] * 4 + [second.pid] * 7
    assert torch.equal(results["coef"], study_script.run()["coef"])


def test_chunks_and_seeds_are_independent():
    draws = torch.cat([ts.monte_carlo(uniform, 7, chunk_size=3, seed=seed)["draw"] for seed in (0, 1)])
    assert len(draws.unique()) == 28


@pytest.mark.parametrize(
    ("study", "options", "cause"),
    [
        (uniform, {"seed": 1}, "seed was 0 and is now 1"),
        (uniform, {"chunk_size": 2}, "chunk_size was 100"),
        (partial(uniform, scale=2.0), {}, "settings was {} and is now {'scale': 2.0}"),
        (study_script.study, {}, "study was 'uniform'"),
    ],
)
def test_another_runs_folder_is_refused(tmp_path, study, options, cause):
    ts.monte_carlo(uniform, 4, out=tmp_path)
    with pytest.raises(ValueError, match=cause):
        ts.monte_carlo(study, 4, out=tmp_path, **options)


def test_a_folder_of_format_1_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "run")

    def study(size, generator):
        raise AssertionError("Every chunk is stored.")

    study.__qualname__ = "stored"
    assert ts.monte_carlo(study, 3, chunk_size=2, out=folder, device="cpu")["file"].tolist() == [0, 1, 0]
    record = folder / "settings.json"
    record.write_text(record.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match="has format 2"):
        ts.monte_carlo(study, 3, chunk_size=2, out=folder, device="cpu")


def test_a_result_without_a_row_for_each_replication_is_refused():
    with pytest.raises(ValueError, match="'mean' needs 5 rows"):
        ts.monte_carlo(lambda size, generator: {"mean": 0.5}, 5)


def test_two_closures_or_two_lambdas_cannot_share_a_folder(tmp_path):
    def scaled(factor):
        return lambda size, generator: uniform(size, generator, factor)

    first = ts.monte_carlo(scaled(1.0), 4, chunk_size=2, out=tmp_path)["draw"]
    with pytest.raises(ValueError, match="another study"):
        ts.monte_carlo(scaled(2.0), 4, chunk_size=2, out=tmp_path)
    assert torch.equal(ts.monte_carlo(scaled(1), 4, chunk_size=2, out=tmp_path)["draw"], first)


@pytest.mark.parametrize("edited", ["edited_study.py", "edited_helper.py"])
def test_a_study_whose_module_or_helper_was_edited_is_refused(edited, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_helper.py").write_text("def value():\n    return 1\n")
    (tmp_path / "edited_study.py").write_text(
        "from edited_helper import value\ndef study(n, generator):\n    return {'x': [value() + 1] * n}\n"
    )

    def run():
        for name in ("edited_helper", "edited_study"):
            sys.modules.pop(name, None)
        return ts.monte_carlo(importlib.import_module("edited_study").study, 2, out=tmp_path / "out")["x"]

    assert run().tolist() == run().tolist() == [2, 2]
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("1", "10"))
    with pytest.raises(ValueError, match="another study"):
        run()


def test_truncated_settings_are_named(tmp_path):
    ts.monte_carlo(uniform, 4, out=tmp_path)
    (tmp_path / "settings.json").write_text('{"format": 1, "stu')
    with pytest.raises(ValueError, match=r"settings\.json is damaged"):
        ts.monte_carlo(uniform, 4, out=tmp_path)


@pytest.mark.parametrize("kept", [0, 3, 100, -10])
def test_a_truncated_chunk_is_computed_again_and_a_stray_copy_ignored(kept, tmp_path):
    first = ts.monte_carlo(uniform, 6, chunk_size=2, out=tmp_path)["draw"]
    chunk = tmp_path / "chunk-000001.npz"
    shutil.copy(chunk, tmp_path / "chunk-000002 (1).npz")
    chunk.write_bytes(chunk.read_bytes()[:kept])
    assert torch.equal(ts.monte_carlo(uniform, 6, chunk_size=2, out=tmp_path)["draw"], first)


@pytest.mark.parametrize("before", [20, 25, 40])
def test_a_folder_serves_another_number_of_replications_and_loses_none(before, tmp_path):
    first = ts.monte_carlo(uniform, before, chunk_size=10, out=tmp_path)["draw"]
    written = (tmp_path / "chunk-000001.npz").stat().st_mtime_ns
    found = ts.monte_carlo(uniform, 35, chunk_size=10, out=tmp_path)["draw"]
    assert torch.equal(found, ts.monte_carlo(uniform, 35, chunk_size=10)["draw"])
    assert (tmp_path / "chunk-000001.npz").stat().st_mtime_ns == written
    assert sum(len(np.load(path)["result:draw"]) for path in tmp_path.glob("*.npz")) == max(len(first), 35)


def test_a_path_that_explodes_is_a_missing_replication_and_the_study_goes_on():
    def drift(lags, theta):
        return theta["own"] * lags[:, 0] + theta["bend"] * lags[:, 0] ** 2

    def study(size, generator):
        truth = {"own": 0.3, "bend": 0.13}
        x = ts.simulate.autoregression(drift, truth, 1, 300, batch=size, burn_in=0, generator=generator)
        fit = ts.two_step(*ts.lagged(x, 1), drift, {"own": 0.0, "bend": 0.0})
        return {"lower": fit.conf_int(terms="own")[0], "exploded": x.isnan().all(1)}

    with pytest.warns(RuntimeWarning, match=r"\d+ of 40 paths exploded"):
        results = ts.monte_carlo(study, 40)
    assert results["lower"].isnan().flatten().tolist() == results["exploded"].tolist()
    assert 0.1 < results["lower"].nanmean() < 0.3
