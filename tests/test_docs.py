"""The manual runs: each page's Python blocks in order, and each command as far as its options."""

import argparse
import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path

import matplotlib
import pytest

import torchsparse_ts as ts

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
COMMANDS = sorted({line for text in TEXT.values() for line in re.findall(r"-m (experiments\.[^`\n]+)", text)})


@pytest.mark.parametrize("page", [name for name, text in TEXT.items() if "```python" in text])
def test_python_blocks_run(page, tmp_path, monkeypatch, capsys):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", TEXT[page], re.DOTALL):
        exec(compile(block, page, "exec"), namespace)
    assert capsys.readouterr().out


@pytest.mark.parametrize("name", ["macro_graph", "own_drift", "counterfactual", "components", "network"])
def test_examples_end_in_a_picture(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "picture.png")])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert (tmp_path / "picture.png").stat().st_size > 10_000


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_are_understood(command, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, argv):
        parse(parser, argv)
        raise SystemExit(0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    module, *options = shlex.split(command)
    script = importlib.import_module(module)
    if hasattr(script, "__path__"):
        script = importlib.import_module(f"{module}.__main__")
    with pytest.raises(SystemExit, match="0"):
        script.main(options)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", TEXT[page]):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_reference_names_everything_public():
    names = [*ts.__all__, *ts.plot.__all__, *ts.simulate.__all__, *ts.datasets.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", TEXT["reference.md"])] == []
