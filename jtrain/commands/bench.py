"""Timing a config in the real training loop, and predicting its run. Nothing is written to the run directory."""

import contextlib
import itertools
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtrain.api import count_steps, make_job, make_listeners
from jtrain.config.keys import with_values
from jtrain.config.schema import Settings, TrainingSettings
from jtrain.errors import UserError
from jtrain.events import TrainingLog
from jtrain.jobs.memory_checks import saves_in_background
from jtrain.parallel import processes
from jtrain.parameters import size_in_bytes
from jtrain.run.checkpoints import Checkpoints
from jtrain.run.directory import RunDirectory
from jtrain.run.resume import Progress
from jtrain.train.job import Job
from jtrain.train.outputs import Outputs
from jtrain.train.step import TrainState
from jtrain.train.trainer import Trainer

_DISK_PROBE_BYTES = 64 << 20
_LONG_VALIDATION_SECONDS = 60  # compiling is a small part of that, so it is not worth a second run to leave it out
# Nothing but steps may happen between the steps that are timed.
_TURNED_OFF = (
    *("training.eval_interval", "training.save_interval", "training.save_minutes", "training.keep_interval"),
    *("training.profile_interval", "guards.spike_factor"),
)


def benchmark(settings: Settings, steps: int, token_budget: int | None) -> dict[str, Any]:
    started, training = time.perf_counter(), settings.training
    job = make_job(with_values(settings, dict.fromkeys(_TURNED_OFF, 0)))
    read, total_steps = time.perf_counter(), count_steps(training, job.batches, Progress())
    if token_budget:  # its length decides how the step is compiled
        total_steps = math.ceil(token_budget / job.batches.at(0).work.tokens)

    with tempfile.TemporaryDirectory(prefix="jtrain-") as scratch, job.explaining_memory():
        directory, identity = RunDirectory(scratch), job.identity(None)
        job.compile(total_steps, directory, identity)
        job.total_steps = max(total_steps, steps + 2)  # even a short run must not end while it is timed
        state = jax.block_until_ready(job.state_at(None))
        ready = time.perf_counter()
        with _make_trainer(job, state, directory, identity) as trainer:
            validations = _validation_seconds(trainer, job, state)
            first, *reports = itertools.islice(trainer.steps(), 1 + steps)

    seconds = np.diff([report.elapsed_s for report in (first, *reports)]).tolist()
    tokens = sum(report.tokens for report in reports)
    step_seconds = statistics.mean(seconds)
    if token_budget:
        total_steps = math.ceil(token_budget * steps / tokens)
    elif total_steps > 1:  # the steps that were timed may have had shorter or longer records than the run has
        step_seconds *= job.relative_cost(range(1, total_steps)) / job.relative_cost(range(1, 1 + steps))
    count = _count_validations(training, total_steps) if validations else 0
    in_background = saves_in_background(job.step.state, job.devices, job.facts)
    saves = 1 if in_background else math.ceil(total_steps / (training.save_interval or total_steps))
    parts = {
        "steps": first.tokens / first.tok_s + (total_steps - 1) * step_seconds,
        "validation": validations[0] + (count - 1) * validations[-1] if validations else 0.0,
        "saving": processes.on_primary(lambda: _saving_seconds(job, saves, count)),
    }
    # A report's MFU is of the step's own time, and this one is of the loop's.
    seconds_at_peak = [report.mfu * report.tokens / report.tok_s for report in reports if report.mfu is not None]
    return {
        "read_seconds": read - started,
        "compile_and_load_seconds": ready - read,
        "steps": steps,
        "step_seconds": {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)},
        "tokens_per_second": tokens / sum(seconds),
        "mfu": sum(seconds_at_peak) / sum(seconds) if seconds_at_peak else None,
        "peak_bytes": _measured_peak_bytes(),
        "compiled_peak_bytes": job.facts.get("peak_bytes"),
        **{name: job.facts.get(name) for name in ("devices", "kernels", "precision", "remat", "offload")},
        "total_steps": total_steps,
        "predicted_seconds": sum(parts.values()),
        "predicted_parts": parts,
    }


def _make_trainer(job: Job, state: TrainState, directory: RunDirectory, identity: dict[str, Any]) -> Trainer:
    """As `fit` makes it, but it only writes a log, and Ctrl-C ends it at once."""
    outputs = Outputs(directory, Checkpoints(directory.checkpoints), job, identity, saves_in_background=False)
    log = [TrainingLog(directory.log, job.settings.training.log_interval)] if processes.is_primary() else []
    listeners, rollbacks = make_listeners(job.settings, [], log)
    return Trainer(
        job,
        state,
        Progress(),
        outputs,
        listeners,
        rollbacks,
        contextlib.ExitStack(),
        runs_ahead=True,
        saves_on_signal=False,
    )


def _validation_seconds(trainer: Trainer, job: Job, state: TrainState) -> list[float]:
    """Of the run's first validation, which compiles, and then of another."""

    def timed(validate: Callable[[], object]) -> float:
        started = time.perf_counter()
        validate()
        return max(processes.gather(time.perf_counter() - started))

    if not job.has_validation:
        return []
    first = timed(trainer.evaluate)
    if first > _LONG_VALIDATION_SECONDS:
        return [first]
    return [first, timed(lambda: (job.validate(state), job.score(state), *job.samples(state)))]


def _count_validations(training: TrainingSettings, total_steps: int) -> int:
    return 1 + math.ceil(total_steps / (training.eval_interval or training.save_interval or total_steps))


def _saving_seconds(job: Job, saves: int, validations: int) -> float:
    """The checkpoints that steps wait for, and the exports, at the disk's speed."""
    output_dir = RunDirectory(job.settings.training.output_dir).path
    folder = next(path for path in (output_dir, *output_dir.parents) if path.is_dir())
    noise, started = os.urandom(1 << 20) * (_DISK_PROBE_BYTES >> 20), time.perf_counter()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(noise)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another training.output_dir.") from None
    written = saves * size_in_bytes(job.step.state) + max(validations, 1) * job.export_bytes
    return written * (time.perf_counter() - started) / _DISK_PROBE_BYTES


def _measured_peak_bytes() -> int:
    """On the fullest device; on a CPU, of the whole process."""
    peaks = [device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices() if device.memory_stats()]
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(processes.gather(max(peaks, default=resident)))
