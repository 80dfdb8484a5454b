"""Work on several threads gives what one gives, and leaves torch as it was."""

import ctypes
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
import torch

import torchsparse_ts as ts
from torchsparse_ts.linalg.lu import inverse_of, solved
from torchsparse_ts.linalg.threads import PART_WORK, on_threads, side_by_side
from torchsparse_ts.solvers.pivots.batch import Workspace
from torchsparse_ts.solvers.pivots.kernel import STEPS

pytestmark = pytest.mark.parametrize("threads", [2], indirect=True)


def test_workers_keep_the_callers_mode_and_change_no_other_thread(threads):
    with torch.inference_mode():
        found = side_by_side(lambda part: (part, torch.is_inference_mode_enabled()), range(5))
    assert found == [(part, True) for part in range(5)]
    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [torch.get_num_threads()] == [threads]


def test_a_workers_error_reaches_the_caller(threads):
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda part: 1 / part, [1, 0, 2])


def test_a_batch_of_wide_matrices_is_inverted_after_the_threads_were_set(rng, threads):
    matrices = rng.normal(size=(2, 3, 160, 160))
    vector = rng.normal(size=160)
    np.testing.assert_allclose(inverse_of(torch.from_numpy(matrices)), np.linalg.inv(matrices), atol=1e-8)
    found = solved(torch.from_numpy(matrices), torch.from_numpy(vector))
    np.testing.assert_allclose(found, np.linalg.inv(matrices) @ vector, atol=1e-7)


@pytest.mark.parametrize("estimator", [ts.Autoregression, ts.INAR])
def test_a_panel_with_a_season_and_gaps_gets_the_answers_of_one_thread(rng, threads, monkeypatch, estimator):
    wave = np.sin(np.arange(700) * 2 * np.pi / 12)[:, None] * (np.arange(14) < 9)
    counts = rng.poisson(8 + 3 * wave).astype(float)
    counts[1:, 1::2] += rng.binomial(counts[:-1, ::2].astype(int), 0.4)
    counts[rng.random(counts.shape) < 0.01] = np.nan

    def answers():
        model = estimator(2).fit(counts)
        return model.coef_, model.stderr_, model.granger()["statistic"], model.graph()["statistic"]

    with monkeypatch.context() as patch:
        patch.setattr("torchsparse_ts.linalg.threads.WORKER_WORK", 1)
        patch.setattr("torchsparse_ts.links.panel.working_numbers", lambda _: 2**14)
        on_two = answers()
    torch.set_num_threads(1)
    for found, expected in zip(on_two, answers(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)


def test_workers_share_out_the_threads_of_mkl(threads):
    count = getattr(ctypes.CDLL(torch._C.__file__), "MKL_Get_Max_Threads", None) or pytest.skip("no MKL")
    before = count()
    assert side_by_side(lambda _: count(), range(2)) == [1, 1]
    assert count() == before


def test_each_problem_is_worked_on_once(threads):
    visits = np.zeros(1000)
    on_threads(lambda span: np.add(visits[span], 1, out=visits[span]), len(visits), PART_WORK // 7)
    assert (visits == 1).all()


def test_an_interrupted_solve_stops_pivoting(threads, rng, monkeypatch):
    started, steps, solve = threading.Event(), [], Workspace.solve

    def watched(self, *arrays):
        started.workspace = self
        started.set()
        solve(self, *arrays)
        steps.append(self.counts[STEPS])

    def interrupted(*_):
        assert started.wait(60)
        while not started.workspace.counts[STEPS]:
            time.sleep(1e-3)
        raise KeyboardInterrupt

    monkeypatch.setattr(Workspace, "solve", watched)
    monkeypatch.setattr(Future, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ts.dantzig(rng.normal(size=(1400, 1400)), rng.normal(size=1400), 1e-3)
    assert steps[0] < 1400  # Its support alone needs so many pivots.
