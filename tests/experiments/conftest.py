import json

import pandas as pd
import pytest


@pytest.fixture
def run(tmp_path):
    """Run a script, check that it leaves its whole report, and return the table called `name`."""

    def table_of(script, name, *options):
        script.main([*map(str, options), "--device", "cpu", "--out", str(tmp_path)])
        table = pd.read_csv(tmp_path / f"{name}.csv", index_col=0)
        assert len((tmp_path / f"{name}.md").read_text(encoding="utf-8").splitlines()) == len(table) + 2
        assert "torch" in json.loads((tmp_path / f"{name}.json").read_bytes())["versions"]
        assert not list(tmp_path.glob("unfinished/*"))
        return table

    return table_of
