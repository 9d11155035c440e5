"""Starting a run again: what stays, what it means, and what is reported."""

import json
import os
import shutil
from pathlib import Path

import pytest
import support
from export_support import edit_json
from run_support import killed_at, names_in, snapshot
from support import assert_same_tensors, events, read_tensors, write_jsonl

import jtrain
from jtrain.files import digest
from jtrain.main import main
from jtrain.run import checkpoint_files
from jtrain.run.model_folders import find_faults, read_manifest, writing_folder
from jtrain.run.resume import changed_training

RUN = {"lora__rank": 2, "training__max_steps": 2, "training__save_interval": 1, "tracking__tensorboard": False}
LONGER = {"training__max_steps": 3}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def first(base, data, tmp_path_factory):
    return jtrain.fit(support.make_config(base, data, tmp_path_factory.mktemp("finished"), data__val=data, **RUN))


@pytest.fixture
def run(first, tmp_path):
    """A copy of a finished LoRA run, with checkpoints at steps 1 and 2."""
    return shutil.copytree(first.output_dir, tmp_path / "run")


@pytest.fixture
def config(run, make_config, data):
    return lambda **changes: make_config(**RUN | {"data__val": data} | changes)


@pytest.fixture
def export(run, tmp_path):
    def export(*flags):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        assert main(["export", str(run), str(out), *flags]) == 0
        return snapshot(out)

    return export


def flip(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def abandon(config):
    with jtrain.build(config) as trainer:
        trainer.log(begun=1)


def store_as_released(run):
    (run / "assets/jtrain.json").unlink()
    edit_json(run / "final/jtrain.json", without=["files", "val_data", "train_loss"])
    edit_json(run / "best/jtrain.json", without=["files", "assets"])
    for file in run.glob("checkpoints/*/manifest.json"):
        stored = json.loads(file.read_text())
        del stored["metadata"]["assets"], stored["metadata"]["config"]["data"]["train_on"]
        file.write_text(json.dumps(checkpoint_files.contents(stored["metadata"], stored["files"])))


@pytest.mark.slow
def test_going_on_keeps_the_users_files_and_exports_none(run, config, export, tmp_path):
    (run / "final").rename(tmp_path / "large disk")
    (run / "final").symlink_to(tmp_path / "large disk")
    for name in ("final", "best", "assets"):
        (run / name / f"{name}.gguf").write_text(name)
    (run / "final/README.md").write_text("mine")
    before = snapshot(run / "final")
    assert jtrain.fit(config()).step == 2 and snapshot(run / "final") == before
    jtrain.fit(config(data__chat_template="none", **LONGER))
    assert read_manifest(tmp_path / "large disk")["step"] == read_manifest(run / "best")["step"] == 3
    for name in ("final", "best", "assets"):
        assert [path.read_text() for path in (run / name).glob("*.gguf")] == [name]
    assert (run / "final/README.md.kept").read_text() == "mine" and not (run / "final/chat_template.jinja").exists()
    assert export().keys() == {*read_manifest(run / "final")["files"], "jtrain.json"}


@pytest.mark.slow
def test_other_validation_data_is_evaluated_and_costs_no_best(run, config, first, tmp_path, capsys):
    bests = []
    for seed in (1, 2):
        bests.append(snapshot(run / "best"))
        other = config(data__val=write_jsonl(tmp_path / f"{seed}.jsonl", support.ragged_records(10, seed)))
        result = jtrain.fit(other)
    assert [snapshot(run / name) for name in ("best.earlier", "best.earlier2")] == bests
    assert "best.earlier2" in capsys.readouterr().err
    assert read_manifest(run / "final")["val_loss"] == result.val_loss != first.val_loss and result.step == 2
    before, again = snapshot(run), jtrain.fit(other)
    assert (again.val_loss, again.facts["config"]) == (result.val_loss, result.facts["config"])
    assert snapshot(run) == before
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.val_loss, abs=1e-5)


def test_each_abandoned_best_is_kept(run, config, first):
    for name in ("checkpoints", "final"):
        shutil.rmtree(run / name)
    (run / "best.abandoned").mkdir()
    (run / "best/notes").write_text("mine")
    abandon(config())
    assert names_in(run / "best") == ["notes"] and not names_in(run / "best.abandoned")
    assert snapshot(run / "best.abandoned2") == snapshot(first.output_dir / "best")


def test_a_reader_finds_a_best_whose_write_was_cut_short(run, export, first):
    expected = export("--best")
    facts = {name: value for name, value in read_manifest(run / "best").items() if name != "files"}
    flip(run / "best" / WEIGHTS)
    writing = writing_folder(run / "best", **facts)
    shutil.copytree(first.output_dir / "best", partial := writing.__enter__(), dirs_exist_ok=True)
    (partial / "jtrain.json").unlink()
    with killed_at(9):
        writing.__exit__(None, None, None)
    assert (run / "best/.jtrain-pending").exists() and export("--best") == expected
    (run / "best").rename(run / ".best.previous")
    assert export("--best") == expected


def test_an_export_fills_the_working_directory(run, tmp_path, monkeypatch, capsys):
    (here := tmp_path / "closed/here").mkdir(parents=True)
    monkeypatch.chdir(here)
    changed = here.parent.stat().st_mtime_ns
    assert main(["export", str(run), "gs://bucket/model"]) == main(["report", str(run), "-o", "s3://a/b.html"]) == 2
    assert capsys.readouterr().err.count("mount the storage") == 2
    assert main(["export", str(run), "."]) == 0
    assert Path(WEIGHTS).is_file() and here.parent.stat().st_mtime_ns == changed
    assert main(["export", str(run), "."]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_an_abandoned_start_changes_no_meaning(is_released, run, config, export, tmp_path, capsys):
    def meaning():
        capsys.readouterr()
        assert main(["eval", str(run)]) == 0
        return capsys.readouterr().out, export(), export("--best")

    if is_released:
        store_as_released(run)
    expected = meaning()
    other = {"lora__alpha": 64, "data__system": "Be brief.", "model__path": support.write_model(tmp_path / "b", seed=1)}
    abandon(config(training__allow_changed_inputs=True, model__architecture__rope_theta=5, **other, **LONGER))
    assert meaning() == expected
    assert jtrain.fit(config()).step == 2 and json.loads((run / "config.json").read_text())["lora"]["alpha"] is None
    assert meaning() == expected


@pytest.mark.slow
def test_older_weights_keep_their_meaning_while_they_last(run, config, export):
    expected, best = export(), export("--best")
    other = {"lora__alpha": 64, "data__system": "Be brief.", "training__allow_changed_inputs": True, "data__val": None}
    jtrain.fit(config(**other, **LONGER))
    assert b"Be brief." in export()["chat_template.jinja"] and export("--best") == best
    flip(run / "checkpoints/3/manifest.json")
    assert export() == expected
    flip(run / "checkpoints/3/manifest.json")
    for name in ("best", "checkpoints/1", "checkpoints/2"):
        shutil.rmtree(run / name, ignore_errors=True)
    abandon(config(**other, training__max_steps=4))
    assert not names_in(run / "assets.earlier")


def test_a_base_that_a_start_found_elsewhere_is_used(config, export, base, tmp_path):
    abandon(config(model__path=shutil.copytree(base, tmp_path / "moved"), **LONGER))
    for flags in ((), ("--best",)):
        assert json.loads(export(*flags)["adapter_config.json"])["base_model_name_or_path"] == str(tmp_path / "moved")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "name", "is_released"),
    [(os.unlink, WEIGHTS, False), (flip, WEIGHTS, False), (flip, "jtrain.json", False), (os.unlink, WEIGHTS, True)],
)
def test_a_damaged_final_is_written_again(damage, name, is_released, run, config, first, capsys):
    if is_released:
        store_as_released(run)
    damage(run / "final" / name)
    shutil.rmtree(run / "assets")
    assert jtrain.fit(config()).val_loss == first.val_loss
    assert "final" in capsys.readouterr().err and not find_faults(run / "final") and (run / "assets").is_dir()
    assert (run / "final" / WEIGHTS).read_bytes() == (first.output_dir / "final" / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_a_run_that_a_hook_stopped_mends_its_final_and_trains_no_further(run, config):
    longer = config(training__max_steps=9)
    stopped = jtrain.fit(longer, hooks=[lambda event: jtrain.Action.STOP if event["type"] == "step" else None])
    (run / "final" / WEIGHTS).unlink()
    assert jtrain.fit(longer).step == stopped.step == 3
    assert_same_tensors(read_tensors(run / "final"), stopped.weights)
    with pytest.raises(jtrain.UserError, match=r"optimizer\.lr"):
        jtrain.fit(config(training__max_steps=9, optimizer__lr=0.5))


@pytest.mark.slow
def test_a_damaged_best_is_not_trusted(run, config, first, tmp_path, capsys):
    flip(run / "best" / WEIGHTS)
    assert main(["export", str(run), str(tmp_path / "out"), "--best"]) == 2
    assert main(["generate", str(run / "best"), "--prompt=a", "--system=b", "--raw"]) == 2  # before it compiles
    assert capsys.readouterr().err.count(f"{WEIGHTS} is damaged") == 2
    jtrain.fit(config())
    assert_same_tensors(read_tensors(run / "best"), read_tensors(first.output_dir / "best"))
    edit_json(run / "best/jtrain.json", val_loss=0.0)
    flip(run / "best" / WEIGHTS)
    jtrain.fit(config(**LONGER))
    assert read_manifest(run / "best")["step"] == 3 and (run / "best.damaged" / WEIGHTS).exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("optimizer.lr", 0.5), ("training.seed", 1), ("data.batch_size", 2), ("training.max_steps", 1)],
        *[("lora.alpha", 9), ("training.mixed_precision", "bf16"), ("data.system", "Hi"), ("guards.zclip_z", 7)],
    ],
)
def test_a_finished_run_refuses_what_would_have_trained_otherwise(key, value, run, config):
    before = snapshot(run)
    with pytest.raises(jtrain.UserError, match=rf"{key} \(was.*another training.output_dir"):
        jtrain.fit(config(**{key: value}, training__allow_changed_inputs=True))
    assert snapshot(run) == before


@pytest.mark.parametrize("is_released", [False, True])
def test_a_finished_run_takes_other_keys_and_reports_as_it_ran(is_released, run, config, first, data, tmp_path):
    if is_released:
        store_as_released(run)
    before, moved = snapshot(run), shutil.copy(data, tmp_path)
    harmless = {"training__log_interval": 5, "tracking__experiment": "b", "lora__alpha": 4, "data__train": moved}
    result = jtrain.fit(config(**harmless, training__save_interval=7))
    assert result.facts == json.loads(json.dumps(first.facts)) and result.val_loss == first.val_loss
    assert snapshot(run) == before


def test_another_first_adapter_is_a_change_and_a_moved_one_is_none(run, config, tmp_path):
    def changes(before, after):
        return changed_training(*(config(lora__adapter=x).to_dict() for x in (before, after)), same_identity=True)

    copy = shutil.copytree(run / "final", tmp_path / "copy")
    assert not changes(run / "final", copy) and not changes(tmp_path / "gone", copy)
    flip(copy / WEIGHTS)
    assert changes(run / "final", copy).keys() == {"lora.adapter"}


@pytest.mark.slow
def test_a_shorter_length_ends_an_unfinished_run(run, config):
    support.train_until(config(training__max_steps=9), 3)
    result = jtrain.fit(config())
    assert result.step == read_manifest(run / "final")["step"] == 3
    assert jtrain.fit(config()).val_loss == result.val_loss and len(events(config(), "complete")) == 2


@pytest.mark.slow
def test_an_unsaved_end_outlives_new_keys(run, config):
    shutil.rmtree(run / "checkpoints")
    stored = json.loads((run / "config.json").read_text())
    del stored["data"]["train_on"]
    (run / "config.json").write_text(json.dumps(stored))
    del stored["format_version"]
    (run / ".unsaved-end").write_text(digest(stored))
    abandon(config())
    with pytest.raises(jtrain.UserError, match="finished model but no checkpoint"):
        jtrain.fit(config(optimizer__lr=0.5))
    assert jtrain.fit(config()).status == "complete"


def test_a_new_run_overwrites_no_file_of_another_program(make_config, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/heartbeat").write_text("mine")
    with pytest.raises(jtrain.UserError, match="has a heartbeat"):
        jtrain.build(make_config())
