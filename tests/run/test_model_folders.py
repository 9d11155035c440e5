"""Writing a model's folder around the user's files, with a crash at every point."""

import itertools
import json
import os
import shutil

import pytest
from run_support import killed_at, names_in

import jtrain
from jtrain.run import model_folders
from jtrain.run.model_folders import is_vacant, recover, writing_folder

INDEX = "model.safetensors.index.json"
OLD = {f"model-0000{n}-of-00003.safetensors": f"old {n}" for n in (1, 2, 3)} | {INDEX: "old", "README.md": "old"}
NEW = {f"model-0000{n}-of-00002.safetensors": f"new {n}" for n in (1, 2)} | {INDEX: "new", "README.md": "new"}
NEW["additional_chat_templates/tool_use.jinja"] = "new"
USERS = {"model.gguf": "mine", "notes/today.md": "mine", "additional_chat_templates/mine.txt": "mine"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(folder, files, step):
    with writing_folder(folder, step=step) as partial:
        put(partial, files)


def texts(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path != folder / model_folders.MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


@pytest.mark.parametrize("is_link", [False, True])
def test_a_crash_at_any_point_leaves_the_old_or_the_new_and_the_users_files(is_link, tmp_path):
    seen = []
    for point in itertools.count():
        folder = tmp_path / str(point) / "best"
        folder.parent.mkdir()
        if is_link:
            folder.symlink_to(folder.with_name("elsewhere"))
        write(folder, OLD, 1)
        put(folder, USERS | {"README.md": "edited"})
        (folder / "link").symlink_to("nowhere")
        is_done = False
        with killed_at(point):
            write(folder, NEW, 2)
            is_done = True
        found = texts(folder)
        assert USERS.items() <= found.items() and "edited" in found.values() and (folder / "link").is_symlink()
        assert INDEX not in found or {"old": OLD, "new": NEW}[found[INDEX]].keys() - {"README.md"} <= found.keys()
        with killed_at(1):
            recover(folder)
        recover(folder)
        seen.append(model_folders.read_manifest(folder)["step"])
        assert not model_folders.find_faults(folder)
        write(folder, NEW, 2)
        assert texts(folder) == NEW | USERS | {"README.md.kept": "edited"} and folder.is_symlink() == is_link
        if is_done:
            break
    assert seen == sorted(seen) and seen[0] == 1 and seen.count(2) > len(NEW)


@pytest.mark.parametrize("exists", [False, True])
def test_an_unfinished_first_write_is_no_model_and_blocks_nothing(exists, tmp_path):
    for point in itertools.count():
        folder = tmp_path / str(point) / "out"
        (folder / "lost+found" if exists else folder.parent).mkdir(parents=True)
        with killed_at(point):
            write(folder, OLD, 1)
        if (folder / model_folders.MANIFEST).exists():
            assert texts(folder) == OLD and not is_vacant(folder)
            break
        assert is_vacant(folder) and (INDEX not in texts(folder) or OLD.items() <= texts(folder).items())
        write(folder, NEW, 2)
        assert texts(folder) == NEW and names_in(folder.parent) == ["out"]


def test_a_failed_write_changes_nothing(tmp_path):
    write(tmp_path, OLD, 1)
    with pytest.raises(jtrain.TrainingError, match="No space"), writing_folder(tmp_path, step=2) as partial:
        put(partial, NEW)
        raise OSError("No space")
    assert texts(tmp_path) == OLD


def test_what_is_in_the_way_is_kept_under_a_new_name_each_time(tmp_path, capsys):
    write(tmp_path, {"README.md": "old"}, 1)
    put(tmp_path, {"README.md": "first", "model.safetensors": "would hide the shards", f"{INDEX}/a": "folder"})
    write(tmp_path, NEW, 2)
    assert capsys.readouterr().err.count("is kept as") == 3
    put(tmp_path, {"README.md": "second"})
    write(tmp_path, NEW, 3)
    kept = {"README.md.kept": "first", "README.md.kept2": "second", f"{INDEX}.kept/a": "folder"}
    assert texts(tmp_path) == NEW | kept | {"model.safetensors.kept": "would hide the shards"}


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    put(tmp_path, {"mine": "mine"})
    files = dict.fromkeys(["../mine", str(tmp_path / "mine")], model_folders.describe_file(tmp_path / "mine"))
    put(tmp_path / "final", {model_folders.MANIFEST: json.dumps({"step": 1, "files": files})})
    write(tmp_path / "final", NEW, 2)
    assert (tmp_path / "mine").exists()


def as_released(folder, files, **facts):
    card = "---\ntags:\n- jtrain\n---\n\n# a\n\nTrained with jtrain. Load this folder with `b`.\n\n| | |\n|---|---|\n"
    put(folder, files | {"README.md": card} | {model_folders.MANIFEST: json.dumps({"format_version": 1, **facts})})


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_manifest_with_no_list_goes_by_the_names(is_edited, tmp_path):
    as_released(tmp_path, OLD | {"chat_template.jinja": "old"}, step=1)
    put(tmp_path, users := USERS | {"adapter_model.safetensors": "mine"})
    edits = {"README.md": "mine", "chat_template.jinja": "mine"} if is_edited else {}
    put(tmp_path, edits)
    for name in edits:
        os.utime(tmp_path / name, (2**32, 2**32))
    write(tmp_path, NEW, 2)
    assert texts(tmp_path) == NEW | users | {f"{name}.kept": text for name, text in edits.items()}


@pytest.mark.parametrize("has_new", [False, True])
def test_a_swap_of_the_first_release_is_completed(has_new, tmp_path):
    as_released(tmp_path / ".best.previous", OLD | USERS, step=1)
    as_released(tmp_path / ".best.partial", NEW, step=2)
    if not has_new:
        shutil.rmtree(tmp_path / ".best.partial")
    recover(best := tmp_path / "best")
    assert names_in(tmp_path) == ["best"] and model_folders.read_manifest(best)["step"] == 1 + has_new
    assert texts(best).keys() == ((NEW if has_new else OLD) | USERS).keys()
