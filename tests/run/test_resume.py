"""A run that is stopped, killed or damaged ends as an unbroken one does."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import support
from run_support import snapshot
from support import assert_same_tensors, events, final_tensors, flags, logged, train_until

import jtrain
from jtrain.run import checkpoints

# Three steps an epoch.
RUN = {"training__epochs": 3, "training__lr_scheduler": "cosine", "training__warmup_steps": 2}


@pytest.fixture(scope="module")
def unbroken(base, data, tmp_path_factory):
    config = support.make_config(base, data, tmp_path_factory.mktemp("unbroken"), **RUN)
    jtrain.fit(config)
    return config


@pytest.fixture(scope="module")
def _stopped(base, data, tmp_path_factory):
    config = support.make_config(base, data, tmp_path_factory.mktemp("stopped"), training__save_interval=2, **RUN)
    train_until(config, 4)
    return config.training.output_dir


@pytest.fixture
def stopped(_stopped, make_config, tmp_path):
    """A copy of a run that stopped in the middle of epoch 2, with checkpoints at steps 2 and 4."""
    shutil.copytree(_stopped, tmp_path / "run")
    return lambda **changes: make_config(**RUN | changes)


def assert_ends_as(config, unbroken, resumed_at):
    jtrain.fit(config)
    assert events(config, "resume")[-1]["step"] == resumed_at
    for field in ("loss", "lr", "tokens", "epoch"):
        assert logged(config, field) == logged(unbroken, field)
    assert_same_tensors(final_tensors(config), final_tensors(unbroken))


def test_a_copied_run_resumes_exactly_in_the_middle_and_at_the_end_of_an_epoch(stopped, unbroken):
    train_until(stopped(), 6)
    assert_ends_as(stopped(), unbroken, resumed_at=6)


@pytest.mark.slow
def test_accumulation_does_not_change_the_learning_rates(make_config, unbroken):
    config = make_config(data__batch_size=1, training__gradient_accumulation=4, **RUN)
    jtrain.fit(config)
    assert logged(config, "lr") == logged(unbroken, "lr")


@pytest.mark.slow
def test_a_changed_total_is_announced(stopped, capsys):
    assert jtrain.fit(stopped(training__epochs=4)).step == 12
    assert "had 9 steps and now has 12" in capsys.readouterr().err


def test_a_finished_run_started_again_changes_nothing(unbroken, tmp_path, make_config):
    before = snapshot(shutil.copytree(unbroken.training.output_dir, tmp_path / "run"))
    assert jtrain.fit(make_config(**RUN)).status == "complete"
    assert snapshot(tmp_path / "run") == before


def test_changed_inputs_are_refused_unless_asked_for(stopped, tmp_path, capsys):
    other_data = support.write_jsonl(tmp_path / "other.jsonl", support.ragged_records(10, seed=1))
    other_model = support.write_model(tmp_path / "other", seed=1)
    before = snapshot(tmp_path / "run")
    for change, cause in [
        ({"data__train": other_data}, "training data"),
        ({"model__path": other_model}, "base model's weights"),
        ({"training__seed": 1}, "order of the sequences"),
        ({"lora__rank": 2, "training__allow_changed_inputs": True}, "other shapes"),
        ({"optimizer__name": "sgd"}, "another optimizer"),
    ]:
        with pytest.raises(jtrain.UserError, match=cause):
            jtrain.fit(stopped(**change))
    assert snapshot(tmp_path / "run") == before
    assert "damaged" not in capsys.readouterr().err
    assert jtrain.fit(stopped(data__train=other_data, training__allow_changed_inputs=True)).status == "complete"


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["lost", "cut", "flipped"])
def test_a_damaged_checkpoint_is_kept_and_the_one_before_used(damage, stopped, unbroken, tmp_path, capsys):
    folder = tmp_path / "run/checkpoints"
    largest = max((path for path in (folder / "4").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = largest.read_bytes()
    largest.unlink()
    if damage != "lost":
        largest.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flipped" else b""))
    assert_ends_as(stopped(), unbroken, resumed_at=2)
    assert "is damaged" in capsys.readouterr().err
    assert sorted(path.name for path in folder.iterdir()) == ["2", "4.damaged", "9"]


def test_a_run_with_no_intact_checkpoint_does_not_start_anew(stopped, tmp_path):
    for manifest in tmp_path.glob("run/checkpoints/*/manifest.json"):
        manifest.write_text("")
    with pytest.raises(jtrain.UserError, match="Every checkpoint"):
        jtrain.fit(stopped())


def test_a_newer_format_is_refused(stopped, tmp_path):
    manifest = tmp_path / "run/checkpoints/4/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(jtrain.UserError, match="newer jtrain"):
        jtrain.fit(stopped())


@pytest.mark.slow
def test_a_full_disk_in_the_background_fails_the_run_and_loses_nothing(stopped, unbroken, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = stopped(training__save_interval=5, training__max_checkpoints=1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_json", full)
        with pytest.raises(jtrain.TrainingError, match="No space left"):
            jtrain.fit(config)
    assert [event["step"] for event in events(config, "checkpoint")] == [2, 4]
    assert events(config, "failed") and not events(config, "complete")
    assert_ends_as(config, unbroken, resumed_at=4)


@pytest.mark.slow
def test_a_kill_while_saving_with_one_checkpoint_kept(stopped, unbroken, tmp_path):
    shutil.rmtree(tmp_path / "run/checkpoints/2")
    config = stopped(training__save_interval=5, training__max_checkpoints=1)
    program = (
        "import os, jtrain.main, jtrain.run.checkpoints as c;"
        "c.write_json = lambda *_: os.kill(os.getpid(), 9); jtrain.main.main()"
    )
    assert subprocess.run([sys.executable, "-c", program, *flags(config)]).returncode == -signal.SIGKILL
    assert (tmp_path / "run/checkpoints/.5.partial").exists()
    assert_ends_as(config, unbroken, resumed_at=4)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["9"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number, stopped, unbroken):
    def send(event):
        if event["type"] == "step":
            signal.raise_signal(number)

    handler = signal.getsignal(number)
    result = jtrain.fit(stopped(), hooks=[send])
    assert (result.status, result.step, result.signal) == ("interrupted", 5, number)
    assert signal.getsignal(number) == handler
    assert_ends_as(stopped(), unbroken, resumed_at=5)


def test_a_second_trainer_in_the_same_directory_is_refused(stopped):
    with jtrain.build(stopped()), pytest.raises(jtrain.UserError, match="Another trainer"):
        jtrain.build(stopped())
