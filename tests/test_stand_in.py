"""The stand-in changes torch for good, so whatever uses it gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests" / "device").glob("test_*.py")))
def test_the_gpu_tests_pass_on_the_stand_in(name):
    report = python(
        "-m", "pytest", "-q", f"tests/device/{name}", TORCHSPARSE_TS_STAND_IN="1", TRITON_INTERPRET="1"
    )
    assert "passed" in report or sys.platform != "linux"


def test_the_gpu_benchmark_runs_without_optional_packages(tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "highspy", "statsmodels"]))
from experiments import standin
from experiments.benchmarks import gpu
with standin.standing_in():
    gpu.main(["--device=standin:0", "--size=0.004", "--out={tmp_path}"])
"""
    python("-c", program)
    table = pd.read_csv(tmp_path / "gpu.csv", index_col=0)
    assert len(table) == 9
    assert (table["share that agrees"] == 1).all()


def test_the_launch_benchmark(tmp_path):
    python("-m", "experiments.benchmarks.launches", "--workloads", "wide", "--out", tmp_path)
    counts = pd.read_csv(tmp_path / "launches.csv", index_col=0).loc["wide"]
    assert 0 < counts["synchronisations"] < counts["launches"] / 10
