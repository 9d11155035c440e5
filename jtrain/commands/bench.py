"""Timing a config's real steps, and predicting the run from them. Nothing is written to the run directory."""

import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jtrain.api import count_steps, read_inputs
from jtrain.config.schema import Settings, TrainingSettings
from jtrain.data.packing import Work
from jtrain.errors import UserError
from jtrain.jobs import resume
from jtrain.jobs.memory_checks import saves_in_background
from jtrain.jobs.recipe import Prepared
from jtrain.models.spec import size_in_bytes
from jtrain.parallel import processes
from jtrain.run.directory import RunDirectory
from jtrain.run.resume import Progress
from jtrain.train.job import Job
from jtrain.train.step import TrainState

_DISK_PROBE_BYTES = 64 << 20
_LONG_VALIDATION_SECONDS = 60  # compiling is a small part of that, so it is not worth a second run to leave it out


class _Timed(NamedTuple):
    seconds: float
    work: Work
    targets: int


def benchmark(settings: Settings, steps: int, token_budget: int | None) -> dict[str, Any]:
    started = time.perf_counter()
    machine, recipe, feed = read_inputs(settings)
    training = recipe.settings.training
    read, total_steps = time.perf_counter(), count_steps(training, feed, Progress())
    if token_budget:  # its length decides how the step is compiled
        total_steps = math.ceil(token_budget / feed.at(0).work.tokens)
    directory, identity = RunDirectory(training.output_dir), resume.run_identity(recipe, feed, None)
    prepared = recipe.prepare(machine, feed, total_steps, directory, identity)
    job = prepared.job
    with job.explaining_memory():
        state = jax.block_until_ready(job.first_state())
        ready = time.perf_counter()
        state, (first, *timed) = _run_steps(job, state, 1 + steps)
        validations = list(_validation_seconds(job, state))

    seconds = [step.seconds for step in timed]
    work, targets = Work(*map(sum, zip(*(step.work for step in timed), strict=True))), sum(s.targets for s in timed)
    if token_budget:
        total_steps = math.ceil(token_budget * steps / work.tokens)
    count = _count_validations(training, total_steps) if validations else 0
    in_background = saves_in_background(prepared, machine)
    saves = 1 if in_background else math.ceil(total_steps / (training.save_interval or total_steps))
    parts = {
        "steps": first.seconds + (total_steps - 1) * statistics.mean(seconds),
        "validation": validations[0] + (count - 1) * validations[-1] if validations else 0.0,
        "saving": processes.on_primary(lambda: _saving_seconds(prepared, directory.path, saves, count)),
    }
    return {
        "read_seconds": read - started,
        "compile_and_load_seconds": ready - read,
        "steps": steps,
        "step_seconds": {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)},
        "tokens_per_second": work.tokens / sum(seconds),
        "mfu": job.utilisation(work, targets, sum(seconds)),
        "peak_bytes": _measured_peak_bytes(),
        "compiled_peak_bytes": prepared.facts.get("peak_bytes"),
        "devices": [device.device_kind for device in machine.plan.devices],
        **{name: prepared.facts.get(name) for name in ("kernels", "precision", "remat", "offload")},
        "total_steps": total_steps,
        "predicted_seconds": sum(parts.values()),
        "predicted_parts": parts,
    }


def _run_steps(job: Job, state: TrainState, count: int) -> tuple[TrainState, list[_Timed]]:
    """As the loop does, it reads the next batch while the device is busy."""
    upcoming, timed = job.feed.at(0), []
    for _ in range(count):
        data, started = upcoming, time.perf_counter()
        wait = job.start_step(state, data)
        upcoming = job.feed.at(data.next_cursor)
        state, metrics = wait()
        jax.block_until_ready(state)
        timed.append(_Timed(time.perf_counter() - started, data.work, int(metrics.targets)))
    return state, timed


def _validation_seconds(job: Job, state: TrainState) -> Iterator[float]:
    """With compiling, then without."""
    for _ in range(2):
        if job.validate is None:
            return
        started = time.perf_counter()
        job.validate(state)
        list(job.sample(state))
        yield (seconds := max(processes.gather(time.perf_counter() - started)))
        if seconds > _LONG_VALIDATION_SECONDS:
            return


def _count_validations(training: TrainingSettings, total_steps: int) -> int:
    return 1 + math.ceil(total_steps / (training.eval_interval or training.save_interval or total_steps))


def _saving_seconds(prepared: Prepared, output_dir: Path, saves: int, validations: int) -> float:
    """The checkpoints that steps wait for, and the exports, at the disk's speed."""
    folder = next(path for path in (output_dir, *output_dir.parents) if path.is_dir())
    noise, started = os.urandom(1 << 20) * (_DISK_PROBE_BYTES >> 20), time.perf_counter()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(noise)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another training.output_dir.") from None
    written = saves * size_in_bytes(prepared.shapes) + max(validations, 1) * prepared.exporter.size_in_bytes
    return written * (time.perf_counter() - started) / _DISK_PROBE_BYTES


def _measured_peak_bytes() -> int:
    """On the fullest device; on a CPU, of the whole process."""
    peaks = [stats["peak_bytes_in_use"] for device in jax.local_devices() if (stats := device.memory_stats())]
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(processes.gather(max(peaks, default=resident)))
