"""The stand-in changes torch for good, so whatever uses it gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **variables):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests" / "device").glob("test_*.py")))
def test_the_gpu_tests_pass_on_the_stand_in(name):
    report = python("pytest", "-q", f"tests/device/{name}", TORCHSPARSE_TS_STAND_IN="1", TRITON_INTERPRET="1")
    assert "passed" in report or sys.platform != "linux"


def test_the_launch_benchmark(tmp_path):
    python("experiments.benchmarks.launches", "--workloads", "wide", "--out", tmp_path)
    counts = pd.read_csv(tmp_path / "launches.csv", index_col=0).loc["wide"]
    assert 0 < counts["synchronisations"] < counts["launches"] / 10
