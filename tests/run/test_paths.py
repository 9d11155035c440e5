"""Runs and checkpoints under any path, and the paths that are refused."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import support
from run_support import STATE, save, snapshot

import jtrain
from jtrain.data.sources import find_files
from jtrain.files import require_local
from jtrain.main import main
from jtrain.run import arrays, checkpoint_files
from jtrain.run.checkpoints import Checkpoints

ODD = "[2026] a**b ?{x,y} %20 #|;\\'\"$&~ é中\n/logs:/a.__lock"
ORBAX_WORDS = "a.orbax-checkpoint-tmp/a.partial_save/ocdbt.process_0"


def assert_restores(folder):
    restored = Checkpoints(folder).newest().restore(STATE)
    assert all(np.array_equal(restored[name], STATE[name]) for name in STATE)


def as_unmerged(monkeypatch):
    """Saves as jtrain once did: Orbax gets the path as it is, and nothing is read back."""
    monkeypatch.setattr(arrays, "_PLAIN_PATH", re.compile(".*"))
    monkeypatch.setattr(arrays, "read_back", lambda *_: None)
    monkeypatch.setattr(arrays, "open_all", lambda *_: None)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("name", [ODD + os.fsdecode(b"/caf\xe9"), ORBAX_WORDS], ids=["characters", "words"])
def test_a_checkpoint_restores_under_any_path(name, in_background, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path / "temporary"))
    temporary.mkdir()
    save(Checkpoints(tmp_path / name), 1, in_background=in_background)
    assert (tmp_path / name / "1/arrays/state/manifest.ocdbt").is_file()
    assert_restores(tmp_path / name)
    assert not any(temporary.iterdir())


def test_a_path_through_a_link_and_its_parent(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    save(Checkpoints(tmp_path / "link/../saved"), 1)
    assert_restores(tmp_path / "a/saved")


def test_without_a_temporary_folder_an_odd_path_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    Checkpoints(tmp_path / "plain")
    with pytest.raises(jtrain.UserError, match="TMPDIR"):
        Checkpoints(tmp_path / "[1]")


@pytest.mark.parametrize("in_background", [False, True])
def test_a_checkpoint_that_orbax_left_in_parts_restores_unchanged(in_background, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "SMALLEST_GROUP_BYTES", 1)
    with monkeypatch.context() as patch:
        as_unmerged(patch)
        save(Checkpoints(tmp_path / "[1]"), 1, in_background=in_background)
    before = snapshot(moved := (tmp_path / "[1]").rename(tmp_path / "moved"))
    assert_restores(moved)
    assert snapshot(moved) == before


@pytest.mark.slow
def test_a_run_in_parts_in_an_odd_working_directory_opens_and_resumes(base, tmp_path, monkeypatch, capsys):
    shutil.copytree(base, tmp_path / "[2026] project/base")
    monkeypatch.chdir(tmp_path / "[2026] project")
    support.write_jsonl(Path("a.jsonl"), support.ragged_records(8))
    config = support.make_config("base", "*.jsonl", "run", training__max_steps=2)
    with monkeypatch.context() as patch:
        as_unmerged(patch)
        support.train_until(config, 1)
    monkeypatch.chdir(tmp_path)
    stored = json.loads(Path("[2026] project/run/config.json").read_text())
    assert stored["data"]["train"] == str(tmp_path / "[2026] project/*.jsonl")
    config.data.train, config.model.path = stored["data"]["train"], stored["model"]["path"]
    (run := tmp_path / ODD).parent.mkdir(parents=True)
    Path("[2026] project/run").rename(run)
    assert main(["eval", str(run), "--config.data.val=[2026] project/a.jsonl"]) == 0
    assert main(["export", str(run), str(run / "export")]) == 0
    jtrain.fit(resumed := support.variant(config, run))
    jtrain.fit(unbroken := support.variant(config, tmp_path / "unbroken"))
    assert support.events(resumed, "resume") and "damaged" not in capsys.readouterr().err
    support.assert_same_run(resumed, unbroken)
    checkpoint_files.verify(run / "checkpoints/1")


def test_a_folder_that_exists_is_no_pattern(tmp_path):
    for folder in ("[ab]", "a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.jsonl").touch()
    for pattern, folders in {"[ab]": ["[ab]"], "[[]ab]": ["[ab]"], "[ba]": ["a", "b"]}.items():
        found = find_files(f"{tmp_path}/{pattern}/*.jsonl", "train", "data.train")
        assert found == [tmp_path / folder / "x.jsonl" for folder in folders]


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://b", "hf://a/b", "HTTPS://a/b", str(Path("gs://bucket/run"))])
def test_a_url_is_no_place_to_write(url):
    with pytest.raises(jtrain.UserError, match=r"--out is a URL.*gcsfuse"):
        require_local(url, "--out")
    require_local(f"./{url}", "--out")


def test_a_url_as_the_output_dir_or_the_home_creates_nothing(make_config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jtrain.UserError, match=r"training\.output_dir is a URL"):
        jtrain.fit(support.variant(make_config(), "gs://bucket/run"))
    monkeypatch.setenv("JTRAIN_HOME", "s3://bucket/home")
    assert main(["runs"]) == 2 and "JTRAIN_HOME is a URL" in capsys.readouterr().err
    with pytest.raises(jtrain.UserError, match="JTRAIN_HOME is a URL"):
        jtrain.fit(make_config())
    monkeypatch.delenv("JTRAIN_HOME")
    monkeypatch.setenv("JTRAIN_CACHE_DIR", "gs://bucket/cache")
    with pytest.raises(jtrain.UserError, match="JTRAIN_CACHE_DIR is a URL"):
        jtrain.fit(make_config())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "cause"), [("x" * 256, "too long"), ("x/" * 1900, "too long"), ("~no-such-user/run", "unknown user")]
)
def test_a_path_that_cannot_hold_a_run_is_refused(path, cause, make_config):
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.fit(support.variant(make_config(), path))
