"""What counts as a saved checkpoint, which ones are kept, and that nothing of the user's is deleted with the others."""

import contextlib
import itertools
import json
import os
import shutil

import numpy as np
import pytest
from run_support import STATE, save, snapshot

import jtrain
from jtrain.run import arrays, checkpoint_files
from jtrain.run.checkpoints import Checkpoints

USERS_FILES = (
    "notes.txt",
    "arrays/plots/a.png",
    "arrays/state/.DS_Store",
    "arrays/state/array_metadatas/process_0 (1)",
)


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")


def rehash(folder, step):
    names = (name for name in checkpoint_files.file_names(folder) if name != checkpoint_files.NAME)
    manifest = checkpoint_files.contents({"progress": {"step": step}}, checkpoint_files.hash_files(folder, names))
    (folder / checkpoint_files.NAME).write_text(json.dumps(manifest))


def lose_values(folder):
    max(folder.rglob("*/d/*"), key=lambda path: path.stat().st_size).unlink()


@pytest.fixture(scope="module")
def _one(tmp_path_factory):
    save(Checkpoints(folder := tmp_path_factory.mktemp("one")), 1)
    return folder / "1"


@pytest.fixture
def stored(_one, tmp_path):
    """Puts checkpoints of those steps in `tmp_path`."""

    def make(*steps):
        for step in steps:
            rehash(shutil.copytree(_one, tmp_path / str(step)), step)

    return make


@pytest.mark.parametrize("in_background", [False, True])
def test_a_first_checkpoint_that_cannot_be_read_back_is_not_saved(in_background, stored, tmp_path, monkeypatch):
    stored(1)
    read = arrays.read
    monkeypatch.setattr(arrays, "read", lambda path, *rest, **more: lose_values(path) or read(path, *rest, **more))
    with pytest.raises(jtrain.TrainingError, match=r"step 2 .* cannot be read back"):
        save(Checkpoints(tmp_path, keep=1), 2, in_background)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_only_the_first_is_read_back_and_to_the_host_in_groups(tmp_path, monkeypatch):
    groups, load = [], arrays.ocp.load
    monkeypatch.setattr(arrays, "SMALLEST_GROUP_BYTES", 1)
    monkeypatch.setattr(arrays.ocp, "load", lambda path, group: groups.append(load(path, group)) or groups[-1])
    save(saved := Checkpoints(tmp_path), 1)
    save(saved, 2)
    assert [{name: type(x) for name, x in group.items()} for group in groups] == [{"a": np.ndarray}, {"b": np.ndarray}]


def test_one_that_passes_its_hashes_and_does_not_open_is_damaged(stored, tmp_path, capsys):
    stored(1, 2)
    (tmp_path / "2/arrays/state/manifest.ocdbt").write_text("")
    rehash(tmp_path / "2", 2)
    assert Checkpoints(tmp_path).newest().folder.name == "1" and "cannot be read" in capsys.readouterr().err
    save(saved := Checkpoints(tmp_path, keep=2), 3)
    assert saved.steps() == [1, 2, 3]


def test_one_whose_values_do_not_load_gives_a_message(stored, tmp_path):
    stored(1)
    checkpoint = Checkpoints(tmp_path).newest()
    lose_values(tmp_path / "1")
    rehash(tmp_path / "1", 1)
    with pytest.raises(jtrain.UserError, match=r"cannot be loaded.*the one before"):
        checkpoint.restore(STATE)


def spare(keep, *saved, interval=0, damaged=()):
    by_step = dict(enumerate(saved, 1))
    retention = checkpoint_files.Retention(keep, interval)
    return sorted(checkpoint_files.choose_to_delete(by_step, retention, lambda step: step not in damaged)[0])


def test_the_best_on_each_validation_set_is_kept():
    losses = [("old", 3.0), ("old", 2.0), ("new", 1.0), ("new", 1.5), ("new", 1.7), ("new", 1.8)]
    saved = [{"val_loss": loss, "progress": {"val_data": data}} for data, loss in losses]
    assert spare(1, *saved) == [1, 4, 5]
    assert spare(1, *saved, damaged=[3]) == [1, 5]


@pytest.mark.parametrize(
    ("before", "keep", "expected"),
    [
        ({"max_checkpoints": 0}, 2, [5]),
        ({"max_checkpoints": 0}, 1, [5, 6]),
        ({"max_checkpoints": 2, "keep_interval": 2}, 2, [1, 3, 5]),
        ({"max_checkpoints": 5}, 2, [1, 5]),  # back at the default, as when a flag is forgotten
        ({"max_checkpoints": 5}, 1, [1, 2, 3, 4, 5, 6]),
        ({"max_checkpoints": 1}, 0, []),
    ],
)
def test_the_settings_under_which_a_checkpoint_was_saved_keep_it(before, keep, expected):
    earlier, later = ({"config": {"training": training}} for training in (before, {"max_checkpoints": keep}))
    assert spare(keep, *[earlier] * 4, *[later] * 3) == expected


@pytest.mark.slow
def test_a_resume_without_the_flag_keeps_them_and_says_how_to_remove_them(make_config, tmp_path, capsys):
    jtrain.fit(make_config(training__max_steps=1, training__max_checkpoints=0))
    jtrain.fit(make_config(training__max_steps=4, training__save_interval=1))
    assert Checkpoints(tmp_path / "run/checkpoints").steps() == [1, 3, 4]
    assert capsys.readouterr().err.count("kept as it asked: 1. To free their space") == 1


def test_a_users_files_in_a_checkpoint_do_not_damage_it_and_outlive_it(stored, tmp_path, capsys):
    stored(1)
    for name in USERS_FILES:
        write(tmp_path / "1" / name)
    saved = Checkpoints(tmp_path, keep=1)
    assert np.array_equal(saved.newest().restore(STATE)["a"], STATE["a"])
    save(saved, 2)
    assert saved.steps() == [2] and snapshot(tmp_path / "1") == dict.fromkeys(USERS_FILES, b"mine")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("rewinds", [False, True])
def test_what_is_linked_damaged_or_the_users_is_never_deleted(rewinds, stored, tmp_path):
    stored(1, 2, 3, 4, 5)
    (tmp_path / "2").symlink_to((tmp_path / "2").rename(tmp_path / "elsewhere"))
    (tmp_path / "3/arrays").symlink_to((tmp_path / "3/arrays").rename(tmp_path / "arrays"))
    lose_values(tmp_path / "4")
    for name in ("6/model.gguf", "7", "007/a", ".x.partial/arrays/_METADATA", ".8.partial/arrays/a"):
        write(tmp_path / name)
    (tmp_path / ".9.partial").symlink_to("elsewhere")
    before, saved = snapshot(tmp_path), Checkpoints(tmp_path, keep=1)
    saved.remove_partial()
    if rewinds:
        assert saved.rewind(before=2, not_before=0).folder.name == "1" and saved.steps() == [1]
    else:
        save(saved, 10)
        assert saved.steps() == [2, 3, 4, 10]
    after = {name.replace(".abandoned", "") for name in snapshot(tmp_path)}
    assert {name.split("/")[0] for name in before.keys() - after} == ({"5"} if rewinds else {"1", "5"})


def test_a_users_copy_under_another_number_is_not_pruned_and_pushes_out_nothing(stored, tmp_path):
    stored(1)
    shutil.copytree(tmp_path / "1", tmp_path / "20260101")
    save(saved := Checkpoints(tmp_path, keep=1), 2)
    assert saved.steps() == [2, 20260101]
    saved.rewind(before=3, not_before=0)
    checkpoint_files.verify(tmp_path / "20260101.abandoned")


def test_a_save_sets_aside_what_is_in_its_way(tmp_path):
    for name in ("1/notes.txt", ".1.partial/notes.txt"):
        write(tmp_path / name)
    saved = Checkpoints(tmp_path)
    assert saved.newest() is None and not saved.has(1)
    save(saved, 1)
    assert saved.steps() == [1]
    assert {"1.kept/notes.txt", ".1.partial.kept/notes.txt"} < snapshot(tmp_path).keys()


def test_a_checkpoint_of_which_no_file_has_arrived_does_not_let_the_run_start_anew(tmp_path):
    (tmp_path / "4/arrays").mkdir(parents=True)
    with pytest.raises(jtrain.UserError, match="Every checkpoint"):
        Checkpoints(tmp_path).newest()


def test_all_that_a_killed_save_wrote_is_removed(stored, tmp_path):
    stored(1)
    (tmp_path / "1").rename(tmp_path / ".1.partial")
    Checkpoints(tmp_path).remove_partial()
    assert not any(tmp_path.iterdir())


def test_a_kill_at_any_point_of_a_deletion(stored, tmp_path, monkeypatch):
    def dying(function):
        def call(*arguments, **options):
            if next(calls) == last_call:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    for last_call in itertools.count(1):
        stored(1)
        write(tmp_path / "1/arrays/state/notes.txt")
        calls = itertools.count()
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            checkpoint_files.delete(tmp_path / "1")
        saved = Checkpoints(tmp_path)
        assert saved.steps() == []
        saved.remove_partial()
        assert snapshot(tmp_path) == {"1/arrays/state/notes.txt": b"mine"}
        if next(calls) <= last_call:
            break
        shutil.rmtree(tmp_path / "1")
    assert last_call > 10
