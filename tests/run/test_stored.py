"""Runs that released versions stored, one for each format version. They are never written again."""

import contextlib
import json
import shutil
import sqlite3

import pytest
import support

import jtrain
from jtrain.main import main


@pytest.mark.parametrize(
    "archive", sorted((support.ROOT / "tests/stored").glob("*.tar.gz")), ids=lambda path: path.name
)
def test_a_stored_run_opens_and_resumes(archive, tmp_path, monkeypatch, capsys):
    """It stopped after 2 of 4 steps. `expected.json` has the losses of the run that was not stopped."""
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JTRAIN_HOME", str(tmp_path / "home"))
    assert main(["runs", "--json"]) == main(["report", "run"]) == 0
    assert '"interrupted"' in capsys.readouterr().out
    result = jtrain.fit(config := jtrain.load_config("config.yaml"))
    assert result.status == "complete" and [event["step"] for event in support.events(config, "resume")] == [2]
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert support.logged(config) == pytest.approx(expected, abs=1e-4)
    with contextlib.closing(sqlite3.connect("run/metrics.sqlite")) as store:
        stored = store.execute("SELECT value FROM metrics WHERE name = 'loss' ORDER BY step")
        assert [value for (value,) in stored] == pytest.approx(expected, abs=1e-4)
