"""Training a language model.

What a run says about itself at the start: to the user, and in the log.
"""

import dataclasses
import datetime
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.commands.doctor import versions
from jtrain.config.schema import SAMPLE_DATA, Settings
from jtrain.data.batches import BatchSource, StepData, StepShape
from jtrain.data.chat_turns import is_dated
from jtrain.data.packing import Sequences, Work
from jtrain.data.preprocess import Transform
from jtrain.files import digest
from jtrain.hf.load import TABLES
from jtrain.jobs.answers import make_answerer, prompt_ids
from jtrain.jobs.dataset import READING, DataSet
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.jobs.language_step import Fitted, Workload, compile_smaller_step, compile_step, compiler_options
from jtrain.jobs.memory_checks import (
    exhausted_the_pool,
    explaining_memory,
    plan_host_memory,
    require_fit,
    require_host_memory,
)
from jtrain.jobs.model import (
    ModelFiles,
    export_dtype,
    first_weights,
    given_token_ids,
    lora_spec,
    open_base,
    read_model,
    require_trainable,
    settle_lora,
    untrained_token_ids,
)
from jtrain.jobs.model_folder import FolderWriter, LanguageExporter, write_assets
from jtrain.jobs.recipe import Fingerprints, Prepared, resolved_config
from jtrain.messages import gib
from jtrain.models.spec import HostTable, blueprint_of, count
from jtrain.parallel import processes
from jtrain.parallel.layout import Machine
from jtrain.parameters import EMBEDDING
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.sampling.sampler import Sampling
from jtrain.train.job import Job
from jtrain.train.step import Metrics, TrainState
from jtrain.train.validation import make_validator


class LanguageRecipe:
    def __init__(self, settings: Settings, transform: Transform | None, date: datetime.date) -> None:
        self._model = model = read_model(settings)
        self._date = date
        self.settings = settings = settle_lora(settings, model)
        require_trainable(settings, model)
        self._data = DataSet(settings, model, transform, date)
        self.rows, self._val = self._data.train, self._data.val
        self._data.warn_of_overlap()
        self._is_chat = self.rows.is_chat
        self._prompts = {text: prompt_ids(model, text, chat=self._is_chat) for text in settings.tracking.sample_prompts}
        if self._prompts and self._val is None:
            messages.warn("tracking.sample_prompts are answered at each validation, and there is none. Set data.val.")
        self._base = open_base(settings, model, given_token_ids(settings, model))
        self.fingerprints = Fingerprints(
            self._base.files.fingerprint() if self._base else None,
            self.rows.fingerprint,
            digest(self._val.fingerprint, self._val.tokens) if self._val else None,
        )
        self.resolved = resolved_config(settings)
        if model.source:  # the Hub's model may move on
            self.resolved["model"]["revision"] = model.source.commit

    def feed(self, shape: StepShape) -> BatchSource:
        return self._data.feed(shape)

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        settings, lora = self.settings, self.settings.lora
        token_ids = self._token_ids(checkpoint)
        blueprint = blueprint_of(self._model.arch, lora_spec(lora, token_ids))
        return {
            "shapes": {name: array.shape for name, array in blueprint.trainable.items()},
            "moments": settings.optimizer.kind_of_state,
            "architecture": dataclasses.asdict(blueprint.arch),
            "lora_scale": blueprint.lora.scale if blueprint.lora else None,
            "token_ids": token_ids if lora.rank else (),
            "quantisation": [lora.quantize_base, lora.quantize_base and lora.double_quantize],
            "chat": self._is_chat,
            "order": self._data.order(),
            "reading": READING,
            "transformed": self._data.transform is not None,
        }

    def _token_ids(self, checkpoint: Checkpoint | None) -> tuple[int, ...]:
        """The rows that train under LoRA. A run keeps those that it began with."""
        ids = list(given_token_ids(self.settings, self._model))
        if checkpoint:
            ids = checkpoint.metadata["identity"].get("token_ids", []) + ids
        elif (base := self._base) and self.settings.lora.rank:
            ids += processes.on_primary(lambda: untrained_token_ids(self._model, base, self.rows))
        return tuple(dict.fromkeys(ids))

    def prepare(
        self, machine: Machine, feed: BatchSource, total_steps: int, directory: RunDirectory, identity: dict[str, Any]
    ) -> Prepared:
        settings, model, dtype = self.settings, self._model, export_dtype(self._model.config, self._base)
        chooser = KernelChooser(feed, [self.rows, self._val] if self._val else [self.rows])
        workload = Workload(
            settings, model.arch, tuple(identity["token_ids"]), machine, self.rows.seq_len, total_steps, dtype, chooser
        )
        fitted = compile_step(workload)
        messages.print_table(describe_run(settings, model, fitted, self.rows, self._val))
        workload.warn_of_whole_matrices()
        require_fit(fitted)
        require_host_memory(fitted)
        if self._is_chat and is_dated(model.tokenizer):
            processes.on_primary(lambda: directory.write_date(self._date))
        assets = functools.partial(write_assets, model=model, dtype=dtype, is_chat=self._is_chat, check=False)
        writer = FolderWriter(assets, self.resolved, identity["base"], fitted.program.task.dtype.name)
        exporter = LanguageExporter(directory, writer, model, workload.blueprint, dtype, self._is_chat)
        return Prepared(self._job(workload, fitted, feed), fitted.program.state, exporter, logged_facts(fitted))

    def _job(self, workload: Workload, fitted: Fitted, feed: BatchSource) -> Job:
        settings, model, machine, program = self.settings, self._model, fitted.workload.machine, fitted.program
        sources = program.task.blueprint, self._base, model.adapter, settings.training.seed
        with explaining_memory(lambda: fitted):
            frozen = first_weights({name: x for name, x in program.frozen.items() if x is not None}, *sources)
        if self._base and program.batch.looked_up is not None:
            frozen[EMBEDDING] = self._base.read(TABLES[0]).astype(program.batch.looked_up.dtype, copy=False)
        table = HostTable(frozen)
        answer = make_answerer(settings, model, program.task.blueprint, machine, chat=self._is_chat)
        options, on_device = compiler_options(settings, machine), table.on_device
        validator = self._val and make_validator(
            program.task, machine.plan, self._val, settings.data.batch_size, options
        )

        def step(state: TrainState, data: StepData) -> tuple[TrainState, Metrics]:
            batch = machine.plan.put_batch(table.added_to(data.batch))
            return fitted.compiled(state, on_device, batch, np.int32(data.micro_steps))

        def step_down(error: Exception) -> bool:
            nonlocal fitted, on_device
            # Other processes would be waiting in a collective of the step that failed.
            if jax.process_count() > 1 or not exhausted_the_pool(error):
                return False
            if (smaller := compile_smaller_step(workload, fitted)) is None:
                return False
            require_host_memory(smaller)
            messages.warn(f"The first step ran out of memory. Going on with {describe_savings(smaller)}.")
            # The same arrays, but NF4 weights say which products they fuse.
            on_device = jax.tree.unflatten(jax.tree.structure(smaller.program.frozen), jax.tree.leaves(on_device))
            fitted = smaller
            return True

        def sample(state: TrainState) -> Iterator[tuple[str, str]]:
            for prompt, ids in self._prompts.items():
                yield prompt, "".join(answer(state.weights | frozen, ids, Sampling(settings.tracking.sample_tokens)))

        def utilisation(work: Work, targets: int, seconds: float) -> float | None:
            if (peak := machine.target.peak_flops) is None:
                return None
            flops = model.arch.training_flops(work.tokens, targets, work.attended_pairs, not settings.lora.rank)
            return flops / seconds / (peak * len(machine.plan.devices))

        return Job(
            feed,
            fitted.workload.total_steps,
            first_state=lambda: program.updater.first_state(first_weights(program.state.weights, *sources), {}),
            step=step,
            validate=(lambda state: validator(state.weights | frozen)) if validator else None,
            is_language=True,
            sample=sample,
            utilisation=utilisation,
            explaining_memory=lambda: explaining_memory(lambda: fitted),
            step_down=step_down,
        )


def describe_run(
    settings: Settings, model: ModelFiles, fitted: Fitted, train: Sequences, val: Sequences | None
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
        "Data": f"{source}: {_describe_rows(train)}, {train.tokens / len(train) / train.seq_len:.0%} full",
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


def _describe_rows(rows: Sequences) -> str:
    return f"{rows.records:,} records, {rows.tokens:,} tokens in {len(rows):,} rows of {rows.seq_len:,}"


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


def run_facts(machine: Machine, feed: BatchSource, total_steps: int) -> dict[str, Any]:
    """Those that any kind of model has."""
    return {
        "total_steps": total_steps,
        "steps_per_epoch": feed.steps_per_epoch,
        "devices": [device.device_kind for device in machine.plan.devices],
        "versions": versions(),
    }
