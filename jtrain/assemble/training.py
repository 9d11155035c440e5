"""From a config to a trainer. Every input is checked before anything is compiled or overwritten."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from ml_collections import ConfigDict

from jtrain import messages
from jtrain.assemble import resume
from jtrain.assemble.advice import explaining_memory, require_fit
from jtrain.assemble.answers import make_answerer, prompt_ids
from jtrain.assemble.data import training_rows, validation_rows
from jtrain.assemble.fitting import Fitted, Workload, compile_step
from jtrain.assemble.lora import given_token_ids, lora_spec, require_trainable, settle_lora, untrained_token_ids
from jtrain.assemble.machine import Machine
from jtrain.assemble.model import ModelFiles, read_model
from jtrain.assemble.outputs import RunOutputs, resolved_config
from jtrain.assemble.program import Program
from jtrain.assemble.summary import describe_run, logged_facts
from jtrain.assemble.weights import export_dtype, first_weights, open_base
from jtrain.config.keys import KEYS, flatten, to_settings
from jtrain.config.schema import Settings, TrainingSettings
from jtrain.data.feed import Feed, StepData
from jtrain.data.rows import Rows, Work
from jtrain.errors import UserError
from jtrain.events import Action, Hook, Tracker
from jtrain.hf.pretrained import Pretrained
from jtrain.hooks.cadence import every
from jtrain.hooks.divergence import EndWhenDiverged
from jtrain.models.blueprint import Blueprint
from jtrain.models.generation import Sampling
from jtrain.nn.names import Weights
from jtrain.optim.loss_scale import LossScale
from jtrain.parallel import launch, processes
from jtrain.trackers.console import ConsoleProgress
from jtrain.trackers.log import TrainingLog
from jtrain.train.checkpoints import Checkpoint, Checkpoints
from jtrain.train.loop import Job, Progress, Trainer
from jtrain.train.reports import Result
from jtrain.train.run_directory import RunDirectory
from jtrain.train.step import Metrics, TrainState
from jtrain.train.validation import make_validator


@dataclass(frozen=True)
class _Inputs:
    settings: Settings
    model: ModelFiles
    base: Pretrained | None
    base_fingerprint: str | None
    train: Rows
    val: Rows | None
    prompts: dict[str, list[int]]


def fit(config: ConfigDict, *, hooks: Sequence[Hook] = (), trackers: Sequence[Tracker] = ()) -> Result:
    """Trains to the end, resuming the run in `training.output_dir` if there is one."""
    with build(config, hooks=hooks, trackers=trackers) as trainer:
        for _ in trainer.steps():
            pass
    assert trainer.result is not None
    return trainer.result


def build(config: ConfigDict, *, hooks: Sequence[Hook] = (), trackers: Sequence[Tracker] = ()) -> Trainer:
    """A trainer that is ready for its next step, for a caller who wants to own the loop."""
    settings = to_settings(config)
    launch.start(settings.training.distributed)
    machine = Machine.local().sharded(settings.sharding)
    inputs = processes.primary_first(lambda: _read_inputs(settings))
    settings, training, model = inputs.settings, inputs.settings.training, inputs.model
    resolved = resolved_config(settings, model)
    _require_one_run(resolved, inputs)

    with contextlib.ExitStack() as resources:
        directory = RunDirectory(training.output_dir)
        resources.enter_context(directory.claim())
        checkpoints = Checkpoints(directory.checkpoints, training.max_checkpoints)
        checkpoint = checkpoints.newest()
        if checkpoint is None and directory.final.exists():
            raise UserError(
                f"{directory.path} has a finished model but no checkpoint, so training would start anew and replace "
                "it. Choose another training.output_dir, or move final/ away."
            )
        token_ids = _token_ids(inputs, checkpoint)
        blueprint = Blueprint(model.arch, lora_spec(settings.lora, token_ids))
        identity = resume.run_identity(settings, blueprint, inputs.base_fingerprint, inputs.train)
        progress = resume.resumed_progress(checkpoint, identity, settings) if checkpoint else Progress()
        feed = _feed(inputs, machine)
        total_steps = _total_steps(training, feed, progress)
        if checkpoint:
            resume.announce_changes(checkpoint, resolved, total_steps)
        if (training.warmup_steps or 0) > total_steps:
            messages.note(f"The run ends after {total_steps} steps, inside its {training.warmup_steps} of warm-up.")

        dtype = export_dtype(model.config, inputs.base)
        fitted = compile_step(
            Workload(settings, model.arch, token_ids, machine, inputs.train.width, total_steps, dtype)
        )
        messages.print_table(describe_run(settings, model, fitted, inputs.train, inputs.val))
        fitted.workload.warn_of_whole_matrices()
        require_fit(fitted)
        with explaining_memory(fitted):
            state, frozen = _load(inputs, fitted.program, checkpoint)
        facts = logged_facts(fitted)
        outputs = RunOutputs(
            directory, checkpoints, resolved, identity, facts, model, blueprint.lora, dtype, inputs.val
        )
        hooks = [
            every(training.eval_interval or training.save_interval, Action.EVALUATE),
            every(training.save_interval, Action.SAVE),
            EndWhenDiverged(),
            *hooks,
        ]
        own: list[Tracker] = [TrainingLog(directory.log, training.log_interval), ConsoleProgress(training.log_interval)]
        trackers = [*own, *trackers] if processes.is_primary() else []
        job = _make_job(inputs, fitted, frozen, feed)
        return Trainer(job, state, progress, outputs, hooks, trackers, resources.pop_all())


def _read_inputs(settings: Settings) -> _Inputs:
    model = read_model(settings)
    settings = settle_lora(settings, model)
    require_trainable(settings, model)
    train, val = training_rows(settings, model), validation_rows(settings, model)
    prompts = {text: prompt_ids(model, text, chat=train.corpus.is_chat) for text in settings.tracking.sample_prompts}
    if prompts and val is None:
        messages.warn("tracking.sample_prompts are answered at each validation, and there is none. Set data.val.")
    base = open_base(settings, model, given_token_ids(settings, model))
    return _Inputs(settings, model, base, base.files.fingerprint() if base else None, train, val, prompts)


def _require_one_run(resolved: dict, inputs: _Inputs) -> None:
    """Paths may differ between hosts; what they hold may not."""
    facts = {name: value for name, value in flatten(resolved) if not KEYS[name].rules.is_path} | {
        "the model's weights": inputs.base_fingerprint,
        "the training data": inputs.train.corpus.fingerprint,
        "the validation data": inputs.val.corpus.fingerprint if inputs.val else None,
    }
    processes.require_same(facts, "Give all processes the same config and files.")


def _token_ids(inputs: _Inputs, checkpoint: Checkpoint | None) -> tuple[int, ...]:
    """The rows that train under LoRA. A run keeps those that it began with."""
    ids = list(given_token_ids(inputs.settings, inputs.model))
    if checkpoint:
        ids = checkpoint.metadata["identity"]["token_ids"] + ids
    elif (base := inputs.base) and inputs.settings.lora.rank:
        ids += processes.on_primary(lambda: untrained_token_ids(inputs.model, base, inputs.train))
    return tuple(dict.fromkeys(ids))


def _feed(inputs: _Inputs, machine: Machine) -> Feed:
    training, plan = inputs.settings.training, machine.plan
    shape, seed = (inputs.settings.data.batch_size, training.gradient_accumulation), training.seed
    return Feed(
        inputs.train, *shape, seed=seed if training.shuffle else None, devices=len(plan.devices), own=plan.own_devices()
    )


def _total_steps(training: TrainingSettings, feed: Feed, progress: Progress) -> int:
    if training.max_steps and not training.epochs:
        return training.max_steps
    by_epochs = progress.step + feed.steps_until(training.epochs or 1, progress.cursor)
    return min(by_epochs, training.max_steps or by_epochs)


def _load(inputs: _Inputs, program: Program, checkpoint: Checkpoint | None) -> tuple[TrainState, Weights]:
    sources = program.task.blueprint, inputs.base, inputs.model.adapter, inputs.settings.training.seed
    frozen = first_weights(program.frozen, *sources)
    if checkpoint:
        return checkpoint.restore(program.state), frozen
    weights = first_weights(program.state.weights, *sources)
    shardings = jax.tree.map(lambda spec: spec.sharding, program.state[1:])
    rest = jax.jit(lambda weights: (program.optimizer.init(weights), LossScale.first()), out_shardings=shardings)
    return TrainState(weights, *rest(weights)), frozen


def _make_job(inputs: _Inputs, fitted: Fitted, frozen: Weights, feed: Feed) -> Job:
    settings, machine, task = inputs.settings, fitted.workload.machine, fitted.program.task
    answer = make_answerer(settings, inputs.model, task.blueprint, machine, chat=inputs.train.corpus.is_chat)

    def step(state: TrainState, data: StepData) -> tuple[TrainState, Metrics]:
        return fitted.compiled(state, frozen, machine.plan.put_rows(data.batch), np.int32(data.micro_steps))

    def sample(trainable: Weights) -> Iterator[tuple[str, str]]:
        for prompt, ids in inputs.prompts.items():
            yield prompt, "".join(answer(trainable | frozen, ids, Sampling(settings.tracking.sample_tokens)))

    def utilisation(work: Work, targets: int, seconds: float) -> float | None:
        if (peak := machine.target.peak_flops) is None:
            return None
        flops = inputs.model.arch.training_flops(work.tokens, targets, work.attended_pairs, not settings.lora.rank)
        return flops / seconds / (peak * len(machine.plan.devices))

    validate = make_validator(task, machine.plan, frozen, inputs.val, settings.data.batch_size) if inputs.val else None
    explain = functools.partial(explaining_memory, fitted)
    return Job(step, validate, sample, feed, fitted.workload.total_steps, utilisation, explain)
