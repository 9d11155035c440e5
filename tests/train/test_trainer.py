"""Hooks, stopping, keeping checkpoints, and what a run measures about itself."""

import collections
import shutil
import signal
import subprocess
import sys

import numpy as np
import numpy_model
import pytest
import support
from support import assert_same_tensors, events, final_tensors, flags, logged, write_jsonl

import jtrain
from jtrain.run.resume import Progress


@pytest.mark.slow
def test_fit_and_a_hand_driven_loop_end_the_same(make_config, data):
    result = jtrain.fit(fitted := make_config("fitted", data__val=data, training__epochs=2))
    with jtrain.build(driven := make_config(data__val=data, training__epochs=2)) as trainer:
        for report in trainer.steps():
            trainer.log(doubled=2 * trainer.evaluate().loss)
            if report.step == 2:
                trainer.save()
    assert_same_tensors(final_tensors(driven), final_tensors(fitted))
    assert_same_tensors(result.weights, final_tensors(fitted))
    assert result.tokens == sum(logged(fitted, "tokens")) and result.facts["total_steps"] == 6
    assert events(driven, "scalars")[-1]["scalars"] == {"doubled": 2 * result.val_loss}


@pytest.mark.slow
def test_hooks_see_epochs_and_keep_their_state_over_a_resume(make_config):
    class Counter:
        def __init__(self):
            self.state = {"steps": 0}

        def __call__(self, event):
            self.state["steps"] += event["type"] == "step"
            return dict(self.state) if event["type"] == "epoch_end" else None

    config = make_config(training__epochs=2)
    with jtrain.build(config, hooks=[Counter()]) as trainer:
        next(report for report in trainer.steps() if report.step == 4)
        trainer.save()
    jtrain.fit(config, hooks=[Counter()])
    assert [(event["epoch"], event["step"]) for event in events(config, "epoch_start")] == [(1, 0), (2, 3)]
    assert [event["scalars"]["steps"] for event in events(config, "scalars")] == [3, 6]
    end, mean = events(config, "epoch_end")[1], np.average(logged(config)[3:], weights=logged(config, "targets")[3:])
    assert (end["mean_loss"], end["perplexity"]) == pytest.approx((mean, np.exp(mean))) and end["time_s"] > 0


@pytest.mark.slow
def test_patience_stops_for_good_and_the_best_checkpoint_is_kept(make_config, tmp_path):
    held_out = write_jsonl(tmp_path / "val.jsonl", support.ragged_records(5, seed=1))
    keeping = {"training__save_interval": 1, "training__max_checkpoints": 1, "training__keep_interval": 4}
    config = make_config(data__val=held_out, training__max_steps=50, training__patience=5, **keeping)
    last = jtrain.fit(config).step
    best = min(events(config, "eval")[1:], key=lambda event: event["val_loss"])["step"]
    assert last == best + 5 == events(config, "early_stop")[0]["step"] < 50
    assert {int(path.name) for path in (tmp_path / "run/checkpoints").iterdir()} == {best, last, *range(4, last, 4)}
    assert jtrain.fit(config).step == last and not events(config, "resume")


@pytest.mark.slow
def test_saves_by_time_and_a_damaged_checkpoint_does_not_count_as_kept(make_config, tmp_path, capsys):
    config = make_config(training__save_minutes=1e-9, training__epochs=2)
    with jtrain.build(config) as trainer:
        for report in trainer.steps():
            if report.step == 5:
                trainer.save()
                shutil.rmtree(tmp_path / "run/checkpoints/5/arrays")
    assert [event["step"] for event in events(config, "checkpoint")] == [1, 2, 3, 4, 5, 6]
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["4", "5", "6"]
    assert "step 5 is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_too_little_free_space(make_config, monkeypatch, capsys):
    usage = collections.namedtuple("Usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(1_000_000))
    with pytest.raises(jtrain.UserError, match="Free some space"):
        jtrain.build(make_config())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(2_000_000))
    jtrain.build(make_config(training__save_interval=1)).close()
    assert "the run may need" in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_signal_exits_without_waiting_for_the_save(make_config, tmp_path):
    program = (
        "import os, sys, threading, jtrain.main, jtrain.run.checkpoints as c, jtrain.api as r\n"
        "interrupt = lambda: os.kill(os.getpid(), 2)\n"
        "r.NoiseScale = lambda: lambda event: interrupt() if event['type'] == 'step' else None\n"
        "c.write_json = lambda *_: (interrupt(), threading.Event().wait())\n"
        "sys.exit(jtrain.main.main())"
    )
    command = [sys.executable, "-c", f"import signal; signal.signal(2, signal.default_int_handler)\n{program}"]
    assert subprocess.run([*command, *flags(make_config())], timeout=200).returncode == 128 + signal.SIGINT
    assert not (tmp_path / "run/checkpoints/1").exists()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--grpo"]], ids=["sft", "grpo"])
def test_a_killed_run_ends_as_an_unbroken_one(flags):
    shown = subprocess.run(
        [sys.executable, support.ROOT / "scripts/kill_test.py", "--kills=3", *flags], capture_output=True, text=True
    )
    assert shown.returncode == 0 and "3 kills" in shown.stdout and " 0 resumes" not in shown.stdout, (
        shown.stdout + shown.stderr
    )


@pytest.mark.slow
def test_loss_by_position_and_log_sum_exp(make_config, base, tmp_path):
    ids = np.random.default_rng(0).integers(0, 256, 600).tolist()
    train = write_jsonl(tmp_path / "long.jsonl", [{"input_ids": ids}])
    jtrain.fit(config := make_config(data__train=train, data__val=train, data__seq_len=600, data__batch_size=1))
    logits = numpy_model.logits(base, ids)[:-1]
    log_sums = np.log(np.exp(logits).sum(1))
    losses = log_sums - logits[np.arange(599), ids[1:]]
    for scalars in (events(config, kind)[0]["scalars"] for kind in ("step", "eval")):
        assert scalars["loss_by_position"] == pytest.approx([losses[:512].mean(), losses[512:].mean()], abs=1e-4)
        assert (scalars["lse_mean"], scalars["lse_max"]) == pytest.approx((log_sums.mean(), log_sums.max()), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_the_noise_scale_comes_from_a_parts_norm_and_the_wholes(devices, make_config, use_devices, tmp_path):
    random = np.random.default_rng(0)
    train = write_jsonl(
        tmp_path / "train.jsonl", [{"input_ids": row.tolist()} for row in random.integers(0, 9, (8, 32))]
    )
    common = {"data__train": train, "optimizer__lr": 0, "training__shuffle": False}
    jtrain.fit(halves := make_config("halves", **common))
    use_devices(devices)
    jtrain.fit(
        config := make_config(data__batch_size=4 * devices, training__gradient_accumulation=2 // devices, **common)
    )
    small, (big,) = np.square(logged(halves, "grad_norm"))[:devices].mean(), np.square(logged(config, "grad_norm"))
    half = 4 * 31  # McCandlish et al., equations A.2
    signal, variance = (2 * half * big - half * small) / half, (small - big) / (1 / half - 1 / (2 * half))
    assert events(config, "noise_scale")[0]["noise_scale"] == pytest.approx(variance / signal, rel=1e-3)
    assert not events(halves, "noise_scale")


def test_the_scaling_law_predicts_the_final_loss():
    def law(tokens):
        return 1.5 + 40 * tokens**-0.35

    points = [[0, 0, 11.0], *([step, 1000 * step, law(1000 * step)] for step in (10, 20, 30, 40))]
    assert Progress(10, tokens=10_000, validations=points[:2]).predicted_final_loss(400) is None
    assert Progress(20, tokens=20_000, validations=points[:3]).predicted_final_loss(400) < law(20_000)
    assert Progress(40, tokens=40_000, validations=points).predicted_final_loss(400) == pytest.approx(
        law(4e5), abs=0.01
    )


@pytest.mark.slow
def test_profiling_splits_the_time_and_writes_a_trace(make_config, data, tmp_path):
    jtrain.fit(config := make_config(data__val=data, training__profile_interval=2, training__save_interval=1))
    (split,) = events(config, "profile")
    assert all(split[f"{part}_s"] > 0 for part in ("data", "step", "validation", "saving", "other"))
    assert list((tmp_path / "run/profile").rglob("*.xplane.pb"))
    assert ["predicted_final_loss" in event for event in events(config, "eval")] == [False, False, True, True]
    assert logged(config, "mfu") == [None] * 3


@pytest.mark.slow
def test_a_run_outlives_whatever_reads_its_output(make_config, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", "jtrain.main", *flags(make_config())], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.stdout.close()
    assert (tmp_path / "run/final/model.safetensors").exists()


@pytest.mark.slow
def test_a_new_start_sets_an_old_best_aside_and_restores_odd_hook_state(make_config, data, tmp_path):
    class Keeper:
        def __init__(self, **state):
            self.state = state

        def __call__(self, event):
            return None

    with jtrain.build(config := make_config(data__val=data)) as trainer:
        next(trainer.steps())
        trainer.evaluate()
    for hook in (Keeper(best=np.inf, last=np.float32(0.5)), Keeper()):
        with jtrain.build(config, hooks=[hook]) as trainer:
            trainer.save()
    assert hook.state == {"best": np.inf, "last": 0.5}
    assert (tmp_path / "run/best.abandoned").exists() and not (tmp_path / "run/best").exists()
