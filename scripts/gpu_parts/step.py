"""The parts of `gpu_check.py` that run or plan a whole step, of a new model on random tokens."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import jtrain
from gpu_parts import trace
from gpu_parts.part import GIB, TINY, Results, Setup, Skipped, model_sizes, require, step_shape
from jtrain.commands.bench import benchmark
from jtrain.commands.plan import make_plan
from jtrain.config.keys import to_settings
from jtrain.kernels.gpus import GPUS, Hardware

_LONG_RUN_STEPS = 10_000  # so that the step is compiled for speed, as that of a long run is
_TIMED_STEPS, _TRACED_STEP = 3, 2
# Each memory option, and by how much it may change the loss.
_SAVINGS = {
    "offload": ({"memory.offload": "all", "memory.remat": "full"}, 0.01),
    "bf16 state": ({"memory.state_dtype": "bf16"}, 0.1),
    "fp8": ({"training.mixed_precision": "fp8"}, 0.1),
}


def step(setup: Setup) -> Results:
    config = _timed_config(setup)
    yield "step", f"{config.training.gradient_accumulation} x {config.data.batch_size} x {config.data.seq_len} tokens"
    result = benchmark(to_settings(config), _TIMED_STEPS, None)
    yield "GPU", result["devices"][0]
    yield "attention", result["kernels"]["attention"]
    yield "remat", result["remat"]
    yield "tokens/s", result["tokens_per_second"]
    yield "MFU", result["mfu"]
    yield "compile, s", result["compile_and_load_seconds"]
    yield "peak GiB", result["peak_bytes"] / GIB


def profile(setup: Setup) -> Results:
    """From the trace that `training.profile_interval` writes. XLA uses no CUDA graphs while it is traced."""
    config = _timed_config(setup)
    config.training.profile_interval = _TRACED_STEP
    with jtrain.build(config) as trainer:
        for report in trainer.steps():
            if report.step == _TRACED_STEP:
                break
    yield "the traced step, ms", 1e3 * report.tokens / report.tok_s
    traces = list(Path(config.training.output_dir).rglob("*.xplane.pb"))
    require(len(traces) == 1, f"The profiler wrote {len(traces)} traces, and not one.")
    launches = trace.read_launches(jax.profiler.ProfileData.from_file(str(traces[0])), on_gpu=not setup.small)
    for row in trace.by_name(launches):  # the log gets them all, with their whole names
        print(f"{row['ms']:12.3f} ms {row['launches']:8} x {row['kernel']}")
    yield from trace.summarise(launches)


def plan(setup: Setup) -> Results:
    """What `jtrain plan` says of the step that the part `step` measures."""
    kind = setup.results_of("machine")["device"]
    gpu = next((name for name, known in GPUS.items() if known.kind == kind), None)
    if gpu is None:
        raise Skipped(f"plan does not know the {kind}")
    jax.config.update("jax_platforms", "cpu")
    result, measured = make_plan(to_settings(_timed_config(setup)), gpu, 1, 1), setup.results_of("step")
    yield "remat", result["remat"]
    yield "peak GiB", result["peak_bytes"] / GIB
    yield "best case, tokens/s", result["best_case"]["tokens_per_second"]
    yield "expected, tokens/s", result["expected"]["tokens_per_second"]
    if "peak GiB" in measured:
        yield "measured peak over planned", measured["peak GiB"] * GIB / result["peak_bytes"]
        yield "measured speed over expected", measured["tokens/s"] / result["expected"]["tokens_per_second"]


def savings(setup: Setup) -> Results:
    """Each option's loss after a few steps of a tiny model, against the plain run's."""

    def last_loss(name: str, changes: dict[str, str]) -> float:
        config = _config(setup.folder / name, TINY, 1, 4, 128)
        common = {"kernels.attention": "xla", "optimizer.lr": 1e-3, "training.max_steps": 5}
        config.update_from_flattened_dict(common | changes)
        return float(jtrain.fit(config).final_loss)

    plain = last_loss("plain", {})
    for name, (changes, tolerance) in _SAVINGS.items():
        if name == "fp8" and not Hardware.of(jax.devices()[0]).has_fp8:
            yield f"{name}, change in loss", "not checked: needs compute capability 8.9"
            continue
        change = abs(last_loss(name, changes) - plain)
        yield f"{name}, change in loss", change
        require(change < tolerance, f"{name} changes the loss by {change}, and may by {tolerance}.")


def _timed_config(setup: Setup) -> ConfigDict:
    gpu_gib = 0 if setup.small else setup.results_of("machine")["GPU memory for XLA, GiB"]
    return _config(setup.folder, model_sizes(setup.small), *step_shape(setup.small, gpu_gib))


def _config(folder: Path, sizes: dict[str, Any], micro_batches: int, batch_size: int, length: int) -> ConfigDict:
    folder.mkdir(exist_ok=True)
    data = folder / "train.jsonl"
    sequences = np.random.default_rng(0).integers(256, size=(micro_batches * batch_size, length))
    data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in sequences.tolist()))
    config = jtrain.default_config()
    config.model.init = "random"
    config.model.architecture.update({name.replace("key_value", "kv"): value for name, value in sizes.items()})
    config.data.update(train=str(data), tokenizer="jtrain:bytes", seq_len=length, batch_size=batch_size)
    config.training.update(
        output_dir=str(folder / "run"), max_steps=_LONG_RUN_STEPS, gradient_accumulation=micro_batches
    )
    config.tracking.tensorboard = False
    return config
