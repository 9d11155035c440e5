"""Training a language model."""

import contextlib
import datetime
import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA, GenerationSettings, Settings
from jtrain.data.batches import StepData
from jtrain.data.chat_turns import is_dated
from jtrain.data.fitting import FittedBatches
from jtrain.data.packing import Batch, Sequences, Work
from jtrain.data.preprocess import Transform
from jtrain.errors import UserError, suggest
from jtrain.files import digest
from jtrain.hf.load import TABLES
from jtrain.jobs import memory_checks
from jtrain.jobs.answers import Answerer, changed_generation, prompts_to_score, scoring_fingerprint
from jtrain.jobs.dataset import READING, DataSet
from jtrain.jobs.fitted_steps import FittedSteps, as_if_padded
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.jobs.language_step import StepBuilder, fastest_that_fits, next_smaller
from jtrain.jobs.model import untrained_model
from jtrain.jobs.model_files import require_trainable
from jtrain.jobs.model_folder import FolderWriter, note_vllm_limits, write_assets
from jtrain.jobs.objective import make_objective
from jtrain.jobs.prompt_set import Prompts, PromptSet
from jtrain.jobs.reference import ReferenceModel
from jtrain.messages import counted, gib
from jtrain.models.spec import EMBEDDING, HostEmbedding
from jtrain.objectives.token_loss import LossFunction
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout, put
from jtrain.parameters import Weights, count
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.sampling.scheduler import Completion, NotFiniteError
from jtrain.sampling.scorers import Metric, Scorer, find_scorers, listed
from jtrain.train.job import Fingerprints, Job, StepResult, compiler_options
from jtrain.train.metrics import Evaluation, Scored
from jtrain.train.step import LanguageStep, TrainState
from jtrain.train.validation import Validator, validation_batches


class LanguageJob(Job):
    step: LanguageStep
    sequences: Sequences | None = None
    """None if it trains on its own completions."""
    _longest_prompt: int | None = None
    _fitted: FittedSteps | None = None
    """Set if some steps take a smaller shape than the padded one."""

    def __init__(
        self,
        settings: Settings,
        devices: Layout,
        date: datetime.date,
        transform: Transform | None = None,
        loss: LossFunction | None = None,
        metrics: Metric | Sequence[Metric] = (),
        rewards: Metric | Sequence[Metric] = (),
    ) -> None:
        if listed(rewards) and settings.objective.name != "grpo":
            raise UserError(f"rewards= is for GRPO, and objective.name is {settings.objective.name}. Set it to grpo.")
        named = [*settings.evaluation.metrics, *listed(metrics)], [*settings.objective.rewards, *listed(rewards)]
        self._scorers = find_scorers(*named)
        self._reward_scorers = [scorer for scorer in self._scorers if scorer.is_reward]
        self.best_by = _best_by(settings, self._scorers)
        self._model = model = untrained_model(settings)
        self._objective = make_objective(model.settings, loss, model.files.tokenizer.size)
        self._objective.zero_statistics(settings.data.seq_len)  # tries a user's loss before any data is read
        self.loss_is_cross_entropy = self._objective.identity is None
        super().__init__(model.settings, devices)
        require_trainable(self.settings, model.files)
        if model.files.source:  # the Hub's model may move on
            self.resolved["model"]["revision"] = model.files.source.commit
        self._reference = ReferenceModel.of(self.settings, model) if self._objective.needs_reference else None

        model.date = self._date = date
        self._read_data(transform)
        self._data.warn_of_overlap()
        self._is_chat = self._train.is_chat
        if self._val is None and not named[0]:  # rewards are metrics too, but only if there is something to score
            self._scorers = []
        self.scorers = {scorer.name: scorer.version for scorer in self._scorers}
        self._read_prompts()

        self._other_loss = {} if self.loss_is_cross_entropy else {"objective": self._objective.identity}
        self._other_loss |= {"reference": self._reference.fingerprint} if self._reference else {}
        self.fingerprints = Fingerprints(
            model.base.files.fingerprint() if model.base else None,
            self._train.fingerprint,
            # Validations under two different losses do not compare, any more than on different data.
            digest(self._val.fingerprint, *self._val_scope, *self._other_loss.values()) if self._val else None,
            self._other_loss.get("reference"),
        )

    def _read_data(self, transform: Transform | None) -> None:
        data = DataSet(self.settings, self._model.files, transform, self._date)
        self.sequences, self.batches = data.train, data.batches(self._step_shape)
        self._data: DataSet | PromptSet = data
        self._train: Sequences | Prompts = data.train
        self._val: Sequences | Prompts | None = data.val
        self._val_scope: list[Any] = [data.val.tokens] if data.val else []
        """What decides the validation loss, besides the records and the objective."""

    def _read_prompts(self) -> None:
        """Those that each validation answers: the samples, and the records to score."""
        settings, evaluation = self.settings, self.settings.evaluation
        is_for_chat = self._is_chat or settings.model.init != "random"  # as for `eval` of this run
        self._answerer = answerer = Answerer(self._model, is_for_chat, shows_progress=False)
        as_trained = answerer.reader(raw=not self._is_chat)
        self._samples = [answerer.text_prompt(text, as_trained) for text in settings.tracking.sample_prompts]
        if self._samples and self._val is None:
            messages.warn("tracking.sample_prompts are answered at each validation, and there is none. Set data.val.")
        if self._val is None and (self._scorers or evaluation.best != "loss"):
            raise UserError("Metrics and evaluation.best need validation data. Set data.val or data.val_fraction.")
        if self._scorers:
            changed_generation(settings, {}, warns=not settings.objective.samples)  # warns of what has no effect
            self._scored = prompts_to_score(
                self._data.val_prompts(answerer.reader()), self._scorers, evaluation.max_records
            )
            self.scoring = scoring_fingerprint(self._scored, settings)
        elif evaluation.max_records and not settings.objective.samples:
            messages.warn("evaluation.max_records has no effect without evaluation.metrics.")

    def _own_identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        model, lora = self._model, self.settings.lora
        if checkpoint:  # a run keeps the token rows that it began with
            model.train_tokens([*checkpoint.metadata["identity"].get("token_ids", []), *model.token_ids])
        elif model.base and lora.rank:
            untrained = processes.on_primary(lambda: model.untrained_token_ids(self._train))
            model.train_tokens([*model.token_ids, *untrained])
        spec = model.spec
        return self._other_loss | {
            "shapes": {name: parameter.shape for name, parameter in spec.trainable.items()},
            "moments": self.settings.optimizer.kind_of_state,
            "architecture": spec.arch.identity(),
            "lora_scale": spec.lora.scale if spec.lora else None,
            "token_ids": spec.lora.token_ids if spec.lora else (),
            "quantisation": [lora.quantize_base, lora.quantize_base and lora.double_quantize],
            "chat": self._is_chat,
            "order": self._data.order(),
            "reading": READING,
            "transformed": self._data.transform is not None,
        }

    def _compile(self, directory: RunDirectory, identity: dict[str, Any]) -> dict[str, Any]:
        settings, model, spec = self.settings, self._model, self._model.spec
        known = [data for data in (self._train, self._val) if isinstance(data, Sequences)]
        chooser = KernelChooser(self.batches if known else None, known)
        sizes = known[0].seq_len if known else settings.data.seq_len, self.total_steps, model.dtype
        more = chooser, self._reference.other if self._reference else None, self._longest_prompt
        self._asked = StepBuilder(settings, spec.arch, model.token_ids, self._objective, self.devices, *sizes, *more)
        self._built = built = fastest_that_fits(self._asked)
        self.step = step = built.step
        messages.print_table(self._describe())
        built.warn_of_whole_matrices()
        memory_checks.require_fit(built)
        memory_checks.require_host_memory(built)
        self._compile_fitted()

        if self._is_chat and is_dated(model.files.tokenizer):
            processes.on_primary(lambda: directory.write_date(self._date))
        self._directory, self.parameters = directory, spec.trainable
        self._write_assets = functools.partial(
            write_assets, model=model.files, dtype=model.dtype, is_chat=self._is_chat
        )
        unchecked = functools.partial(self._write_assets, check=False)
        self._writer = FolderWriter(unchecked, self.resolved, identity["base"], step.forward.dtype.name)
        self.export_bytes = memory_checks.export_bytes(built)

        with self.explaining_memory():
            self._frozen = model.weights({name: x for name, x in step.frozen.items() if x is not None})
            self._reference_weights: list[Weights] = []
            """The step's last argument, if it takes one."""
            if self._reference and step.reference:
                self._reference_weights = [self._reference.weights(step.reference.weights, step.state.weights)]
        if model.base and step.batch.looked_up is not None:
            self._frozen[EMBEDDING] = model.base.read(TABLES[0]).astype(step.batch.looked_up.dtype, copy=False)
        self._embedding = HostEmbedding(self._frozen)
        options = compiler_options(settings, step.layout)
        self._validator = Validator(spec, step.layout, step.forward, self._objective, options, step.reference)
        return {
            "model_name": settings.model.path or f"new {spec.arch.family}",
            "optimizer_name": settings.optimizer.name,
            "num_params": count(spec.base),
            "trainable_params": count(spec.trainable),
            "kernels": step.kernels,
            "precision": step.forward.precision,
            "remat": built.settings.memory.remat,
            "offload": built.settings.memory.offload,
            "peak_bytes": built.peak_bytes,
            "host_peak_bytes": memory_checks.host_memory_needed(built).peak,
        }

    def _compile_fitted(self) -> None:
        if self.settings.data.packing or not isinstance(self._data, DataSet):
            return
        fitted, self._fitted = FittedSteps(self._built, self._data, self._step_shape), None
        self.batches = self._data.batches(self._step_shape)
        if fitted.builders:
            self._fitted, self.batches = fitted, FittedBatches(self.batches, fitted.fitter, list(fitted.builders))

    def _first_state(self) -> TrainState:
        return self.step.first_state(self._model.weights(self.step.state.weights), {})

    def _run_step(self, state: TrainState, data: StepData) -> StepResult:
        if data.fitted is None:
            return self._call(self._built, state, data.batch, data.micro_batches)
        assert self._fitted is not None
        shape, batch, micro_batches = data.fitted
        state, metrics = self._call(self._fitted.builders[shape], state, batch, micro_batches)
        return state, as_if_padded(metrics, self._built.seq_len)

    def _call(self, built: StepBuilder, state: TrainState, batch: Batch, micro_batches: int) -> StepResult:
        step = built.step
        # All steps take the same arrays, but NF4 weights say which products they fuse.
        structure = jax.tree.structure([step.frozen, *([step.reference.weights] if step.reference else [])])
        arrays = jax.tree.leaves([self._embedding.on_device, *self._reference_weights])
        frozen, *reference = jax.tree.unflatten(structure, arrays)
        placed = step.layout.put_batch(self._embedding.added_to(batch))
        return built.compiled(state, frozen, placed, np.int32(micro_batches), *reference)

    def try_largest_step(self, state: TrainState, data: StepData) -> TrainState:
        if data.fitted is None or not self.devices.hardware.is_gpu:  # a host swaps instead of refusing
            return state

        def placed(values: Any, like: Any) -> Any:
            return jax.tree.map(lambda value, x: put(value, x.sharding), values, like)

        # Any loss is over this ceiling, so the update is skipped. One micro-batch takes as much memory as all.
        (guards, loss_scale), like = jax.device_get((state.guards, state.loss_scale)), self.step.state
        skipping = placed(guards._replace(ceiling=np.float32(-np.inf)), like.guards)
        state, _ = jax.block_until_ready(self._call(self._built, state._replace(guards=skipping), data.batch, 1))
        return state._replace(guards=placed(guards, like.guards), loss_scale=placed(loss_scale, like.loss_scale))

    def relative_cost(self, steps: range) -> float:
        return self._fitted.mean_positions(steps) if self._fitted else 1.0

    def shrink_step(self, error: Exception) -> bool:
        # Other processes would be waiting in a collective of the step that failed.
        if jax.process_count() > 1 or not memory_checks.exhausted_the_pool(error):
            return False
        smaller = next_smaller(self._asked, self._built)
        if smaller is None:
            return False
        memory_checks.require_host_memory(smaller)
        messages.warn(f"The first step ran out of memory. Going on with {_describe_memory(smaller)}.")
        self._built, self.step = smaller, smaller.step
        self._compile_fitted()
        return True

    def explaining_memory(self) -> contextlib.AbstractContextManager:
        return memory_checks.explaining_memory(lambda: self._built)

    def validate(self, state: TrainState) -> Evaluation:
        assert isinstance(self._val, Sequences)
        steps = validation_batches(self._val, self.step.layout, self.settings.data.batch_size).one_epoch()
        batches = (data.batch for data in steps)
        return self._validator.evaluate(state.weights | self._frozen, batches, *self._reference_weights)

    def samples(self, state: TrainState) -> Iterator[tuple[str, str]]:
        tracking, answerer = self.settings.tracking, self._answerer
        greedy = GenerationSettings(tracking.sample_tokens, batch_size=self.settings.generation.batch_size)
        requests = answerer.requests(self._samples, greedy, seed=0)
        try:
            texts = list(map(answerer.text_of, answerer.in_order(state.weights | self._frozen, requests, greedy)))
        except NotFiniteError:  # the guards decide whether training goes on
            texts = ["[no answer: the model's logits are not finite]"] * len(requests)
        return zip(tracking.sample_prompts, texts, strict=True)

    def score(self, state: TrainState) -> Scored | None:
        if not self._scorers:
            return None
        try:
            return self._answerer.score(state.weights | self._frozen, self._scored, self._scorers, self.settings)
        except NotFiniteError:
            messages.warn("This validation has no metrics, because the model's logits are not finite.")
            return None

    def score_again(self, answers: list[list], names: Collection[str]) -> Scored:
        completions = [Completion(number, ids, finish_reason=reason) for number, (ids, reason) in enumerate(answers)]
        scorers = [scorer for scorer in self._scorers if scorer.name in names]
        return self._answerer.score_completions(self._scored, completions, scorers)

    def generate(self, state: TrainState, prompts: Any, options: dict[str, Any]) -> Any:
        return self._answerer.generate(lambda: state.weights | self._frozen, prompts, **options)

    def mfu(self, work: Work, targets: int, seconds: float) -> float | None:
        spec, peak = self.step.spec, self.devices.hardware.peak_flops
        if peak is None:
            return None
        targets = work.reply_tokens or targets  # a preference's are pairs
        flops = spec.arch.training_flops(work.tokens, targets, work.attended_pairs, weights_train=not spec.lora)
        return flops / seconds / (peak * len(self.devices.devices))

    def write_assets(self, in_use: Collection[str | None] | None) -> str:
        return self._directory.assets.update(self._write_assets, self._writer.base_fingerprint, in_use)

    def export(self, destination: Path, state: TrainState, facts: dict[str, Any]) -> None:
        spec = self.step.spec
        self._writer.write_trained(
            destination, state.weights, spec, self._model.dtype, facts, self._model.exported_base
        )
        if spec.lora and destination == self._directory.final and processes.is_primary():
            note_vllm_limits(self._directory.path, self.resolved, spec.lora)

    def _describe(self) -> dict[str, str]:
        settings, step, layout, spec = self.settings, self.step, self.step.layout, self.step.spec
        schedule, devices = self._built.schedule, len(layout.devices)
        other = settings.objective.teacher or settings.objective.reference
        sharding = f", ZeRO stage {layout.stage} over {layout.shards}" if devices > 1 else ""
        kernels = ", ".join(f"{backend} {operation}" for operation, backend in step.kernels.items())
        if layout.hardware.peak_flops and not layout.hardware.is_listed:
            kernels += f"; MFU is of an estimated {layout.hardware.peak_flops / 1e12:.0f} TFLOP/s"
        data = self._describe_data()
        steps = data.pop("Steps")
        return {
            "Model": f"{settings.model.path or 'new'}: {spec.arch.family}, {count(spec.base):,} parameters",
            "Method": f"{self._describe_method()}; {count(spec.trainable):,} train",
            **({"Teacher" if settings.objective.teacher else "Reference": other} if other else {}),
            **data,
            **(
                {"Metrics": f"{', '.join(self.scorers)}, on {counted(len(self._scored), 'record')}"}
                if self._scorers
                else {}
            ),
            "Steps": steps,
            "Optimizer": f"{settings.optimizer.name}, lr {schedule.peak:g}, {schedule.kind}, "
            f"{schedule.warmup_steps} warm-up steps",
            "Devices": f"{devices} x {layout.hardware.kind}{sharding}; {step.forward.precision}, {kernels}",
            "Memory": f"{_describe_memory(self._built)}; {gib(self._built.peak_bytes)} of {gib(layout.device_bytes)} "
            "on a device",
            "Output": settings.training.output_dir,
        }

    def _describe_data(self) -> dict[str, str]:
        train, layout, batch_size = self.sequences, self.step.layout, self.settings.data.batch_size
        assert train is not None
        on_device = layout.share_of(batch_size)
        in_process = min(on_device * len(layout.own_devices()), batch_size)
        micro_batches = counted(self.settings.training.gradient_accumulation, "micro-batch", "micro-batches")
        fullness = train.tokens / len(train) / train.seq_len
        tallies = [part.corpus.tallies for part in train.sources]
        forms = ", ".join(dict.fromkeys(name for tally in tallies for name in tally.forms))
        unused = ", ".join(dict.fromkeys(name for tally in tallies for name in tally.unused_columns))
        return {
            "Data": f"{self._source_names()}: {_describe_size(train)}, {fullness:.0%} full",
            "Records": f"read as {forms}" + (f"; unused columns: {unused}" if unused else ""),
            "Validation": _describe_size(self._val) if isinstance(self._val, Sequences) else "none (set data.val)",
            "Steps": f"{self.total_steps:,} of {counted(batch_size, 'sequence')} x {micro_batches}; "
            f"{on_device} on a device, {in_process} in a process",
        }

    def _source_names(self) -> str:
        names = ", ".join(source.name for source in self._train.sources)
        return names.replace(SAMPLE_DATA, "the built-in sample, model-written")

    def _describe_method(self) -> str:
        settings, lora = self.settings, self.step.spec.lora
        method = "from scratch" if settings.model.init == "random" else "full fine-tune"
        if lora:
            method = f"LoRA rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets)}"
        if lora and lora.token_ids:
            tokens = (self._model.files.tokenizer.decode([token]) for token in lora.token_ids)
            method += f", and the rows of {' '.join(tokens)}"
        if settings.lora.quantize_base:
            method = f"Q{method}; base in {'double quantised NF4' if settings.lora.double_quantize else 'NF4'}"
        return method if self.loss_is_cross_entropy else f"{method}, with {self._objective.identity}"


def _best_by(settings: Settings, scorers: Sequence[Scorer]) -> str:
    best, known = settings.evaluation.best, ["loss", *(scorer.name for scorer in scorers)]
    if settings.objective.name != "grpo":  # its validation has no targets
        known.insert(1, "token_accuracy")
    name = best.rpartition(":")[2] if best in (*settings.evaluation.metrics, *settings.objective.rewards) else best
    if name not in known:
        raise UserError(f"evaluation.best is {best}, which is not among evaluation.metrics. {suggest(name, known)}")
    return name


def _describe_memory(built: StepBuilder) -> str:
    memory = built.settings.memory
    parts = [f"remat {memory.remat}"]
    if memory.offload != "none":
        parts.append(f"offload {memory.offload} ({gib(built.offloaded_bytes)} on the host)")
    if memory.state_dtype == "bf16":
        parts.append("weights and moments in bf16")
    return ", ".join(parts)


def _describe_size(data: Sequences) -> str:
    records, sequences = counted(data.records, "record"), counted(len(data), "sequence")
    return f"{records}, {data.tokens:,} tokens in {sequences} of {data.seq_len:,}"
