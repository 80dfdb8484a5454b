"""Triton builds the kernels without a GPU, and numba compiles the pivots once."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import torchsparse_ts as ts
from torchsparse_ts.linalg import compiler

SIZES = ("size", "width", "begun", "count")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "block", "warps"),
    [("resident", 32, 4), ("resident", 64, 8), ("primal_half", 256, 4), ("dual_half", 256, 4)],
)
def test_the_triton_kernels_compile(name, block, warps, capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from torchsparse_ts.solvers.admm import fused

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(fused, name)
    types = {each: "i32" if each in SIZES else "*fp64" for each in kernel.arg_names} | {"block": "constexpr"}
    source = triton.compiler.ASTSource(kernel, types, {"block": block})
    built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps} | fused.OPTIONS)
    assert f"sm_{capability}" in built.asm["ptx"]
    assert built.asm["cubin"]


def test_only_the_first_solve_compiles_and_says_so_and_nothing_is_cached_in_the_package(tmp_path):
    package = tmp_path / "torchsparse_ts"
    shutil.copytree(Path(ts.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    variables |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    program = (
        "import sys, torchsparse_ts as ts; print('imported', file=sys.stderr);"
        "print(ts.dantzig([[1.0]], [3.0], 1.0).theta.item())"
    )
    first, second = (
        subprocess.run(
            [sys.executable, "-c", program], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert first.stdout == second.stdout == "2.0\n"
    assert first.stderr.startswith("imported\ntorchsparse_ts is compiling")
    assert second.stderr == "imported\n"
    assert not list(package.rglob("*.nb[ic]"))


def test_the_checksum_covers_a_constant_imported_from_another_folder(monkeypatch):
    source = compiler.PACKAGE / "simulate" / "count_steps.py"
    before, read = compiler.checksum(source), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "draws.py"))
    assert compiler.checksum(source) != before


def _doubled(x):
    return 2 * x


@pytest.mark.parametrize("fault", ["empty index", "empty code", "full disk"])
def test_a_damaged_or_full_cache_only_costs_time(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def call():
        dispatcher = numba.njit(_doubled)
        dispatcher._cache = compiler.CodeCache(_doubled)
        return dispatcher(21), sum(dispatcher.stats.cache_hits.values())

    def refuse(*_):
        raise OSError("No space left on device")

    if fault == "full disk":
        monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "_open_for_write", refuse)
    assert call() == (42, 0)
    for path in tmp_path.rglob("*.nbi" if fault == "empty index" else "*.nbc"):
        path.write_bytes(b"")
    assert call() == (42, 0)
    assert call() == (42, int(fault != "full disk"))
