"""The manual runs: each page's Python blocks in order, and each command as far as its options.

The examples are run when the site is built.
"""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import matplotlib
import pytest

import torchsparse_ts as ts

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
}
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


def test_the_readme_shows_what_its_example_prints_and_that_is_sensible(capsys):
    matplotlib.use("Agg")
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", TEXT["README.md"], re.DOTALL)[:2]
    namespace = {}
    exec(code, namespace)
    assert capsys.readouterr().out.split() == shown.split()

    model = namespace["model"]
    table = model.summary().table.drop("intercept")
    assert table.index.tolist() == ["lag 1", "lag 2", "lag 9"]  # the classical subset model of the sunspots
    assert (table["upper"] - table["lower"]).between(0.1, 0.5).all()
    forecast = model.forecast(15)
    assert forecast["lower"].min() >= 0
    assert forecast["upper"].max() < namespace["sunspots"].max()
    assert 2011 <= forecast["mean"].idxmax() <= 2014
    assert 60 < forecast["mean"].max() < 130
    assert forecast["mean"].loc[2016:2019].min() < forecast["mean"].max() / 2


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
    names = sorted(set(names) - {"datasets", "plot", "simulate"})
    assert [name for name in names if not re.search(rf"[ .]{name}\n", TEXT["reference.md"])] == []
