"""What a run says about itself at the start: to the user, and in the log."""

from typing import Any

from jtrain.assemble.diagnosis import versions
from jtrain.assemble.fitting import Fitted
from jtrain.assemble.host_memory import plan_host_memory
from jtrain.assemble.machine import Machine
from jtrain.assemble.model import ModelFiles
from jtrain.config.schema import SAMPLE_DATA, Settings
from jtrain.data.feed import Feed
from jtrain.data.rows import Rows
from jtrain.messages import gib
from jtrain.models.blueprint import count


def describe_run(
    settings: Settings, model: ModelFiles, fitted: Fitted, train: Rows, val: Rows | None
) -> dict[str, str]:
    machine, program = fitted.workload.machine, fitted.program
    blueprint, data, schedule = program.task.blueprint, settings.data, program.schedule
    devices = len(machine.plan.devices)
    per_process = min(machine.share_of(data.batch_size) * len(machine.plan.own_devices()), data.batch_size)
    method = "from scratch" if settings.model.init == "random" else "full fine-tune"
    if lora := blueprint.lora:
        method = f"LoRA rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets)}"
        if lora.token_ids:
            method += f", and the rows of {' '.join(model.tokenizer.decode([token]) for token in lora.token_ids)}"
        if settings.lora.quantize_base:
            method = f"Q{method}; base in {'double quantised ' * settings.lora.double_quantize}NF4"
    sharding = f", ZeRO stage {machine.plan.stage} over {machine.plan.shards}" if devices > 1 else ""
    kernels = ", ".join(f"{backend} {operation}" for operation, backend in program.kernels.items())
    if (peak := machine.target.peak_flops) and not machine.target.is_listed:
        kernels += f"; MFU is of an estimated {peak / 1e12:.0f} TFLOP/s"
    source = ", ".join(part.name for part in train.sources).replace(SAMPLE_DATA, "the built-in sample, model-written")
    tallies = [part.corpus.tallies for part in train.sources]
    forms = ", ".join(dict.fromkeys(name for tally in tallies for name in tally.forms))
    unused = ", ".join(dict.fromkeys(name for tally in tallies for name in tally.unused_columns))
    return {
        "Model": f"{settings.model.path or 'new'}: {model.arch.family}, {count(blueprint.base):,} parameters",
        "Method": f"{method}; {count(blueprint.trainable):,} train",
        "Data": f"{source}: {_describe_rows(train)}, {train.tokens / len(train) / train.width:.0%} full",
        "Records": f"read as {forms}" + (f"; unused columns: {unused}" if unused else ""),
        "Validation": _describe_rows(val) if val else "none (set data.val)",
        "Steps": f"{schedule.total_steps:,} of {data.batch_size} rows x {settings.training.gradient_accumulation} "
        f"micro-steps; {machine.share_of(data.batch_size)} rows on a device, {per_process} in a process",
        "Optimizer": f"{settings.optimizer.name}, lr {schedule.peak:g}, {schedule.kind}, "
        f"{schedule.warmup_steps} warm-up steps",
        "Devices": f"{devices} x {machine.target.kind}{sharding}; {program.task.precision}, {kernels}",
        "Memory": f"{describe_savings(fitted)}; {gib(fitted.peak_bytes)} of {gib(machine.device_bytes)} on a device",
        "Output": settings.training.output_dir,
    }


def describe_savings(fitted: Fitted) -> str:
    memory = fitted.workload.settings.memory
    offload = f", offload {memory.offload} ({gib(fitted.offloaded_bytes)} on the host)" * (memory.offload != "none")
    return f"remat {memory.remat}{offload}" + ", weights and moments in bf16" * (memory.state_dtype == "bf16")


def _describe_rows(rows: Rows) -> str:
    return f"{rows.records:,} records, {rows.tokens:,} tokens in {len(rows):,} rows of {rows.width:,}"


def logged_facts(fitted: Fitted) -> dict[str, Any]:
    settings, task = fitted.workload.settings, fitted.program.task
    return {
        "model_name": settings.model.path or f"new {task.blueprint.arch.family}",
        "optimizer_name": settings.optimizer.name,
        "num_params": count(task.blueprint.base),
        "trainable_params": count(task.blueprint.trainable),
        "kernels": fitted.program.kernels,
        "precision": task.precision,
        "remat": settings.memory.remat,
        "offload": settings.memory.offload,
        "peak_bytes": fitted.peak_bytes,
        "host_peak_bytes": plan_host_memory(fitted).peak,
    }


def run_facts(machine: Machine, feed: Feed, total_steps: int) -> dict[str, Any]:
    """Those that any kind of model has."""
    return {
        "total_steps": total_steps,
        "steps_per_epoch": feed.steps_per_epoch,
        "devices": [device.device_kind for device in machine.plan.devices],
        "versions": versions(),
    }
