"""What a run records, and the commands that show it."""

import html.parser
import json
import os
import shutil
import sqlite3
import threading
import time
import types

import pynvml
import pytest
import support
from support import events, logged
from tensorboardX.proto.event_pb2 import Event

import jtrain
from jtrain.events import make_event
from jtrain.kernels.gpus import Hardware
from jtrain.main import main
from jtrain.tracking.status import read_gpu
from jtrain.tracking.trackers import Background, WeightsAndBiases
from jtrain.train.job import Job

MARKUP = "<script>alert(1)</script>[/bold]'); DROP TABLE runs;--\x1b[2J"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JTRAIN_HOME", str(folder := tmp_path_factory.mktemp("home")))
        yield folder


@pytest.fixture(scope="module")
def runs(home, base, data):
    """One that was resumed and completed, and one that failed."""
    common = {"data__val": data, "training__epochs": 2, "tracking__experiment": MARKUP}
    good = support.make_config(
        base, data, home / "good", tracking__sample_prompts=[MARKUP], tracking__sample_tokens=4, **common
    )
    with jtrain.build(good) as trainer:
        for report in trainer.steps():
            if report.step == 2:
                trainer.save()
            if report.step == 4:
                break
    jtrain.fit(good)

    def fail(event):
        if event["type"] == "step":
            raise RuntimeError(MARKUP)

    with pytest.raises(RuntimeError):
        jtrain.fit(bad := support.make_config(base, data, home / "bad", training__seed=7), hooks=[fail])
    return good, bad


def shown(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    text = capsys.readouterr().out
    assert "\x1b" not in text
    return text


def test_the_state_file_and_heartbeat(runs, home):
    state = json.loads((home / "good/training_state.json").read_text())
    expected = {"status": "complete", "step": 6, "epoch": 2, "total_epochs": 2, "steps_per_epoch": 3, "batch_size": 4}
    assert state.items() >= expected.items() and state["loss_history"] == logged(runs[0])
    assert (home / "good/heartbeat").read_text() == f"{state['timestamp_ms']}\t6\n"
    assert json.loads((home / "bad/training_state.json").read_text())["status"] == "failed"


def test_the_store_and_tensorboard_have_each_step(runs, home):
    store = sqlite3.connect(home / "good/metrics.sqlite")
    assert [
        value for (value,) in store.execute("SELECT value FROM metrics WHERE name = 'loss' ORDER BY step")
    ] == logged(runs[0])
    assert store.execute("PRAGMA user_version").fetchone() == (1,)
    losses = {}
    for content in (path.read_bytes() for path in sorted((home / "good/tensorboard").iterdir())):
        while content:  # a length and its checksum, the event, and its checksum
            length = int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            losses.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    assert list(losses.values()) == pytest.approx(logged(runs[0]))


def test_the_stored_names_of_the_state_file_and_the_store(runs, home):
    assert " ".join(json.loads((home / "good/training_state.json").read_text())) == (
        "epoch loss learning_rate gradient_norm tokens_per_second format_version status loss_history step total_steps "
        "start_timestamp_ms steps_per_epoch model_name total_epochs optimizer_name batch_size timestamp_ms gpus"
    )
    store = sqlite3.connect(home / "good/metrics.sqlite")
    for table, columns in {
        "experiments": "id name",
        "runs": "id experiment_id path status reason step total_steps started_ms updated_ms",
        "parameters": "run_id name value",
        "metrics": "run_id name step value",
    }.items():
        assert [column[1] for column in store.execute(f"PRAGMA table_info({table})")] == columns.split()


def test_runs_lists_shows_and_compares(runs, home, capsys):
    listed = json.loads(shown(capsys, "runs", "--json"))["runs"]
    assert [(run["experiment"], run["status"], run["step"]) for run in listed] == [
        (MARKUP, "complete", 6),
        ("default", "failed", 1),
    ]
    assert listed[0]["metrics"]["val_loss"] == events(runs[0], "eval")[-1]["val_loss"]
    assert MARKUP[:-4] in shown(capsys, "runs") and "failed" not in shown(capsys, "runs", f"--experiment={MARKUP}")
    assert "data.seq_len" in shown(capsys, "runs", "show", 2)
    compared = shown(capsys, "runs", "compare", 1, home / "bad")
    assert "training.seed" in compared and "data.seq_len" not in compared
    assert main(["runs", "show", "3"]) == main(["runs", "compare", "1"]) == 2


def test_the_monitor_tells_a_dead_run_by_its_heartbeat(runs, home, tmp_path, capsys):
    assert "complete" in shown(capsys, "monitor", home / "good") and MARKUP[:-4] in shown(
        capsys, "monitor", home / "bad"
    )
    killed = shutil.copytree(home / "good", tmp_path / "killed")
    lines = [event | {"timestamp": 0} for event in support.read_jsonl(killed / "training_log.jsonl")[:-1]]
    log = support.write_jsonl(killed / "training_log.jsonl", lines)
    log.write_text(log.read_text() + '{"type": "st')
    for age, status in ((1, "running"), (300, "dead")):
        (killed / "heartbeat").write_text(f"{int(1000 * (time.time() - age))}\t6\n")
        view = shown(capsys, "monitor", killed, "--once")
        assert (
            f"killed  {status}" in view
            and "step 6/6" in view
            and any("\u2801" <= character <= "\u28ff" for character in view)
        )
    assert main(["monitor", str(tmp_path)]) == 2


def test_the_report_is_self_contained_and_text_stays_text(runs, home, capsys):
    class Page(html.parser.HTMLParser):
        tags, text = (), ""

        def handle_starttag(self, tag, attributes):
            self.tags += (tag, *dict(attributes))

        def handle_data(self, data):
            self.text += data

    shown(capsys, "report", home / "good", home / "bad")
    page = Page()
    page.feed((home / "good/report.html").read_text())
    assert "polyline" in page.tags and not {"script", "link", "src", "href"} & set(page.tags)
    assert f"Answers to {MARKUP[:-4]}" in page.text and f"failed: {MARKUP[:-4]}" in page.text
    assert "training.seed" in page.text.partition("Differences in config")[2].partition("Curves")[0]
    assert main(["report", str(home / "good"), f"--output={home}/good/config.json"]) == 2


@pytest.mark.slow
def test_trackers_that_cannot_write_do_not_stop_the_run(make_config, tmp_path, monkeypatch, capsys):
    support.train_until(config := make_config(), 1)
    for name in ("training_state.json", "metrics.sqlite", "training_log.jsonl"):
        (tmp_path / "run" / name).unlink()
        (tmp_path / "run" / name).mkdir()
    monkeypatch.setenv("JTRAIN_HOME", str(tmp_path / "run/config.json/home"))
    assert jtrain.fit(config).status == "complete"
    warnings = capsys.readouterr().err
    assert all(f"{name} failed" in warnings for name in ("StateFile", "RunStore", "Registry", "TrainingLog"))
    assert "TensorBoard" not in warnings


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The library, offline, in a session of its own. `wandb.started` has each run that it has started."""
    import wandb

    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": tmp_path, "CACHE_DIR": tmp_path}
    for name, value in offline.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    init, started = wandb.init, []

    def recording_init(**options):
        started.append(init(**options))
        return started[-1]

    monkeypatch.setattr(wandb, "init", recording_init)
    monkeypatch.setattr(wandb, "started", started, raising=False)
    yield wandb
    wandb.finish()
    wandb.teardown()


def track_one_step(folder):
    tracker = WeightsAndBiases(folder, 1)
    tracker.record(make_event("config", config={"tracking": {"wandb_project": "tests", "experiment": "default"}}))
    tracker.record(make_event("step", step=1, total_steps=1, loss=0.625))
    tracker.record(make_event("complete", step=1))
    tracker.close()


@pytest.mark.slow
def test_weights_and_biases_offline(make_config, tmp_path, wandb, capsys):
    jtrain.fit(config := make_config(tracking__wandb_project="tests"))
    assert "turned off" not in capsys.readouterr().err
    (record,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    assert all(str(loss).encode() in record.read_bytes() for loss in logged(config))


def test_an_open_wandb_run_gets_the_metrics_and_stays_the_users(tmp_path, wandb, monkeypatch):
    run = wandb.init(dir=tmp_path, name="mine", config={"tracking": "mine"})
    defined = []
    monkeypatch.setattr(run, "define_metric", lambda name, step_metric: defined.append(name))
    run.summary["status"] = "mine"
    track_one_step(tmp_path)
    run.log({"accuracy": 0.5})  # a finished run would raise
    assert wandb.started == [run] and wandb.run is run and run.name == "mine" and defined == ["loss"]
    assert (run.summary["loss"], run.summary["status"]) == (0.625, "mine")
    assert run.config["tracking"] == "mine" and run.config["jtrain"]["tracking"]["wandb_project"] == "tests"
    assert not (tmp_path / "wandb_id").exists()


def test_a_wandb_run_that_is_not_the_global_one_is_left_alone(tmp_path, wandb):
    run = wandb.init(dir=tmp_path, reinit="create_new")
    track_one_step(tmp_path)
    run.log({"accuracy": 0.5})
    assert wandb.started[1] is not run and "loss" not in dict(run.summary)


@pytest.mark.slow
def test_a_hook_can_log_to_the_run_that_jtrain_started(make_config, wandb):
    seen = []
    jtrain.fit(make_config(tracking__wandb_project="tests"), hooks=[lambda event: seen.append(wandb.run)])
    assert seen[-2] is wandb.started[0] and wandb.run is None


def test_the_users_wandb_variables_win(tmp_path, wandb, monkeypatch, capsys):
    (tmp_path / "wandb_id").write_text("earlier")
    (tmp_path / "elsewhere").mkdir()
    own = {"RUN_ID": "i", "NAME": "n", "PROJECT": "p", "ENTITY": "e", "RUN_GROUP": "g", "TAGS": "a,b", "RESUME": "auto"}
    for name, value in (own | {"DIR": str(tmp_path / "elsewhere")}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    track_one_step(tmp_path)
    (run,) = wandb.started
    assert (run.id, run.name, run.project, run.entity, run.group, run.tags) == ("i", "n", "p", "e", "g", ("a", "b"))
    assert run.settings.resume == "auto" and list(tmp_path.glob("elsewhere/wandb/offline-run-*-i"))
    assert (tmp_path / "wandb_id").read_text() == "i" and "logged to p, not to tests" in capsys.readouterr().err


def test_a_directory_continues_its_wandb_run_unless_told_never_to(tmp_path, wandb, monkeypatch):
    track_one_step(tmp_path)
    track_one_step(tmp_path)
    monkeypatch.setenv("WANDB_RESUME", "never")
    track_one_step(tmp_path)
    first, second, third = wandb.started
    assert first.id == second.id != third.id and (first.name, first.group) == (tmp_path.name, "default")


def test_wandb_may_be_disabled(tmp_path, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    track_one_step(tmp_path)
    track_one_step(tmp_path)
    assert wandb.started[0].disabled and not list(tmp_path.glob("wandb*"))


def test_gpu_readings_with_one_that_the_gpu_lacks(monkeypatch):
    def unsupported(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda gpu: "Tesla T4")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda gpu: types.SimpleNamespace(gpu=97))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda gpu: types.SimpleNamespace(used=1, total=2))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda gpu: 69_500)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda gpu, sensor: unsupported(gpu))
    assert list(read_gpu(None).values()) == ["Tesla T4", 97, 1, 2, None, 69.5]


@pytest.mark.parametrize(
    ("kind", "capability", "multiprocessors", "data_sheet", "within"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 989.4, 0),
        ("NVIDIA H100 PCIe", (9, 0), 114, 756, 0),
        ("NVIDIA A10G", (8, 6), 80, 70, 0),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, 209.5, 0),
        ("NVIDIA A100-PCIE-40GB", (8, 0), 108, 312, 0.01),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (8, 0), 14, 312 / 7, 0.1),
        ("NVIDIA RTX A6000", (8, 6), 84, 154.8, 0.1),
        ("NVIDIA GeForce RTX 4080", (8, 9), 76, 97.5, 0.1),
        ("NVIDIA GeForce RTX 2080 Ti", (7, 5), 68, 53.8, 0.1),
        ("Tesla V100-SXM2-16GB", (7, 0), 80, 125, 0.1),
    ],
)
def test_mfu_uses_the_gpus_own_peak_or_an_estimate(kind, capability, multiprocessors, data_sheet, within):
    hardware = Hardware(kind, capability, multiprocessors)
    assert hardware.peak_flops == pytest.approx(data_sheet * 1e12, rel=within + 1e-9)
    assert hardware.is_listed == (within == 0)


def test_there_is_no_mfu_without_tensor_cores():
    assert Hardware("cpu", None).peak_flops is Hardware("Tesla P100", (6, 0), 56).peak_flops is None


@pytest.mark.slow
def test_trackers_hear_of_a_step_while_the_next_one_runs(make_config, monkeypatch):
    order, start_step = [], Job.start_step

    class Tracker:
        def record(self, event):
            if event["type"] == "step":
                order.append(event["step"])

        def close(self):
            pass

    monkeypatch.setattr(Job, "start_step", lambda *arguments: order.append("start") or start_step(*arguments))
    jtrain.fit(make_config(), trackers=[Tracker()])
    assert order == ["start", "start", 1, "start", 2, 3]
    order.clear()
    jtrain.fit(make_config("hooked"), trackers=[Tracker()], hooks=[lambda event: None])
    assert order == ["start", 1, "start", 2, "start", 3]


def test_a_tracker_whose_disk_comes_back_catches_up(capsys):
    class Flaky(list):
        __hash__, record, tried, written = object.__hash__, list.append, threading.Event(), ()

        def flush(self):
            if not self.tried.is_set():
                self.tried.set()
                raise OSError("busy")
            self.written = tuple(self)

        def close(self):
            self.clear()

    background = Background([flaky := Flaky()])
    background.record("first")
    flaky.tried.wait()
    background.record("last")
    background.close()
    assert flaky.written == ("first", "last") and "tried again" in capsys.readouterr().err
