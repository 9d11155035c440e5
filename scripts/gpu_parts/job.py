"""The main job, through the command line: it trains, saves, goes on, is stopped, resumes and exports.

This process imports no JAX until the job has ended: a child's peak memory starts at its parent's.
"""

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_parts.part import GIB, ROOT, Results, Setup, require
from jtrain.events import Event, read_events

# The learning rates are high, so that a few steps leave a model that cannot be mistaken for its base.
VARIANTS = {
    "full": ("qwen05b.py", {"optimizer.lr": 1e-4}),
    "qlora": ("qwen05b_qlora.py", {"optimizer.lr": 1e-3}),
    "offload": ("qwen05b.py", {"optimizer.lr": 1e-4, "memory.offload": "all", "memory.remat": "full"}),
}
_HUB_MODEL = "Qwen/Qwen2.5-Coder-0.5B"
_DOWNLOAD_SECONDS = 60
_STEPS_AFTER_SAVE = 3
_LEAST_FALL_IN_LOSS = 0.2
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Start:
    """One process of a run."""

    began: float
    events: list[Event]
    peaks: dict[str, int | None]

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["type"] == kind]

    def steps(self, kind: str) -> list[int]:
        return [event["step"] for event in self.all(kind)]

    def measurements(self, name: str) -> Results:
        steps = self.all("step")
        yield f"{name}: to the end of its first step, s", steps[0]["timestamp"] / 1000 - self.began
        yield f"{name}: tokens/s, median", statistics.median(step["tok_s"] for step in steps)
        yield f"{name}: after its last step, s", (self.events[-1]["timestamp"] - steps[-1]["timestamp"]) / 1000
        for place, peak in self.peaks.items():
            if peak is not None:
                yield f"{name}: peak {place} memory, GiB", peak / GIB


def job(setup: Setup, variant: str) -> Results:
    inputs, run = _inputs(setup), setup.folder / "run"
    save_step = 100 if setup.small else 20  # the signal must arrive before as many steps again are done
    last_step = 2 * save_step
    command = _command(variant, inputs, run, save_step, last_step, setup.small)

    yield "weights", (inputs / "origin.txt").read_text()
    first = _train(command, run, stop_after=save_step + _STEPS_AFTER_SAVE)
    facts = first.all("config")[0]
    yield "parameters", f"{facts['num_params']:,}, of which {facts['trainable_params']:,} train"
    yield "kernels", ", ".join(f"{backend} {operation}" for operation, backend in facts["kernels"].items())
    yield "step", f"{facts['precision']}, remat {facts['remat']}, offload {facts['offload']}"
    yield "compiled peak, GiB", facts["peak_bytes"] / GIB
    yield from first.measurements("first start")
    stop_step, saved = first.steps("step")[-1], first.steps("checkpoint")
    yield "stopped after step", stop_step
    require(saved == [save_step, stop_step], f"It saved steps {saved}, and not {save_step} and {stop_step}.")

    second = _train(command, run, stop_after=None)
    yield from second.measurements("resumed")
    yield from _check_resume(first, second, last_step)
    before, after = first.all("eval")[0]["val_loss"], second.all("eval")[-1]["val_loss"]
    yield "validation loss before", before
    yield "validation loss after", after
    require(after is not None and after < before - _LEAST_FALL_IN_LOSS, "The model has not learnt.")

    os.environ["JAX_PLATFORMS"] = "cpu"
    from gpu_parts.final import check_final

    yield from check_final(run / "final", inputs / "model", inputs / "val.jsonl", last_step, after)


def _inputs(setup: Setup) -> Path:
    """The first job to need them makes them."""
    inputs = setup.scratch / "inputs"
    if not inputs.exists():
        partial, environment = setup.folder / "inputs", os.environ | {"JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "gpu_parts.inputs", str(partial)]
        if not setup.small:
            with contextlib.suppress(subprocess.TimeoutExpired):  # the report says which weights it had
                subprocess.run([*command, f"--download={_HUB_MODEL}"], env=environment, timeout=_DOWNLOAD_SECONDS)
        subprocess.run([*command, *(["--small"] if setup.small else [])], env=environment, check=True)
        partial.rename(inputs)
    return inputs


def _command(variant: str, inputs: Path, run: Path, save_step: int, last_step: int, small: bool) -> list[str]:
    config, changes = VARIANTS[variant]
    keys: dict[str, Any] = changes | {
        "model.path": inputs / "model",
        "data.train": inputs / "train.jsonl",
        "data.val": inputs / "val.jsonl",
        "training.output_dir": run,
        "training.max_steps": last_step,
        "training.save_interval": save_step,
        "training.eval_interval": last_step,
        "training.max_checkpoints": 1,
    }
    if small:
        keys["data.seq_len"] = 64
    if not importlib.util.find_spec("tensorboardX"):
        keys["tracking.tensorboard"] = "false"
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    return [sys.executable, "-m", "jtrain.main", f"--config=configs/{config}", *flags]


def _train(command: Sequence[str], run: Path, stop_after: int | None) -> Start:
    """Runs the command to its end, or sends it SIGTERM once it has logged the step `stop_after`."""
    log, site, peaks = run / "training_log.jsonl", run.with_name("site"), run.with_name("peaks.json")
    site.mkdir(exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("peaks.py"), site / "sitecustomize.py")
    peaks.unlink(missing_ok=True)
    hook = {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}", "GPU_CHECK_PEAKS": str(peaks)}
    earlier, began = len(list(read_events(log))), time.time()
    print(f"$ {shlex.join(command)}")
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | hook) as process:
        while stop_after and process.poll() is None:
            if any(event["type"] == "step" and event["step"] >= stop_after for event in read_events(log)):
                process.terminate()
                break
            time.sleep(_POLL_SECONDS)
    events = list(read_events(log))[earlier:]
    expected = 128 + signal.SIGTERM if stop_after else 0
    last = f"{events[-1]['type']} at step {events[-1].get('step')}" if events else "nothing"
    require(
        process.returncode == expected,
        f"The {'first' if stop_after else 'resumed'} start {_ending(process.returncode)}, where status {expected} "
        f"was due. It last logged {last}.",
    )
    return Start(began, events, json.loads(peaks.read_text()))


def _ending(status: int) -> str:
    return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"


def _check_resume(first: Start, second: Start, last_step: int) -> Results:
    steps = first.steps("step") + second.steps("step")
    require(steps == list(range(1, last_step + 1)), f"The two starts did not take each step once: {steps}.")
    require(last_step in second.steps("checkpoint"), "The last step has no checkpoint.")
    yield "steps that a guard skipped", sum(step["skipped"] for step in first.all("step") + second.all("step"))
    before, after = ([step["loss"] for step in start.all("step") if not step["skipped"]] for start in (first, second))
    require(bool(before and after), "A start skipped all its steps.")
    yield "loss at the start, the stop and the resume", f"{before[0]:.3f}, {before[-1]:.3f}, {after[0]:.3f}"
    require(after[0] < (before[0] + before[-1]) / 2, "The resumed run has lost what the first start learnt.")
