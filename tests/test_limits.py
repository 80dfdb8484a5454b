"""Work past a limit is refused before it allocates. The cap on memory needs a process of its own."""

import subprocess
import sys

import numpy as np
import pytest

import torchsparse_ts as ts

PROGRAM = """
import resource, signal
import numpy as np
import torchsparse_ts as ts

x = np.random.default_rng(0).normal(size=(3000, 2))
model = ts.Autoregression(1).fit(x[:, 0])
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**28,) * 2)
for call in {calls!r}:
    signal.alarm(10)
    try:
        eval(call)
    except (ValueError, MemoryError) as error:
        print(error)
"""
REFUSALS = {
    "ts.monte_carlo(print, 10**12)": "replications",
    "ts.monte_carlo(print, 10**8, chunk_size=1)": "chunks",
    "ts.TwoStepRegressor(lam='cv', folds=10**9).fit(x, x[:, 0])": "folds must be at most",
    "ts.simulate.inar([0.5], 1.0, 10**9)": "1,000,000,50",
    "ts.simulate.ornstein_uhlenbeck(-1.0, 10**9, 0.1)": "1,000,000,000",
    "ts.simulate.euler_maruyama(lambda x, t: -x, 0.0, 10, 0.1, substeps=10**8)": "steps",
    "ts.simulate.spiked_var([1.0], 0.5, 10**9)": "1,000,000,",
    "model.simulate(10**9)": "1,000,000,000",
    "ts.Autoregression(1, deterministic=(10**9, 10**8)).fit(x)": "harmonics",
    "model.forecast(10**5)": "2,000 paths of 100,000 steps would take",
    "ts.Hawkes(1e9).fit(np.linspace(0, 100, 500) ** 1.01)": "far longer than the record",
    "ts.Hawkes(1.0).fit(x[:, 0], x[:, 1])": "3,000 different values",
}


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_each_limit_is_named_under_a_cap_on_memory_and_time():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(calls=list(REFUSALS))], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for message, cause in zip(done.stdout.splitlines(), REFUSALS.values(), strict=True):
        assert cause in message


def test_records_of_over_two_to_the_sixteen_rows(rng):
    panel = rng.normal(size=(66_000, 10)) + rng.normal(size=(66_000, 1)) * (np.arange(10) < 4)
    assert ts.SparsePCA().fit(panel).components_[0] == pytest.approx(0.5 * (np.arange(10) < 4), abs=0.01)
    assert not ts.Autoregression(1).fit(panel).support_.any()
