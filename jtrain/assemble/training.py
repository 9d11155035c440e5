"""From a config to a trainer. Every input is checked before anything is compiled or overwritten."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from jtrain import messages
from jtrain.assemble import resume
from jtrain.assemble.answers import make_answerer, prompt_ids
from jtrain.assemble.data import training_rows, validation_rows
from jtrain.assemble.lora import given_token_ids, lora_spec, require_trainable, settle_lora, untrained_token_ids
from jtrain.assemble.model import ModelFiles, read_model
from jtrain.assemble.outputs import RunOutputs, resolved_config
from jtrain.assemble.program import Machine, Program, make_program
from jtrain.assemble.summary import describe_run, logged_facts
from jtrain.assemble.weights import export_dtype, first_weights, open_base
from jtrain.config.keys import to_settings
from jtrain.config.schema import Settings, TrainingSettings
from jtrain.data.feed import Feed
from jtrain.data.rows import Rows, Work
from jtrain.errors import UserError
from jtrain.events import Action, Hook, Tracker
from jtrain.hooks.cadence import every
from jtrain.hooks.divergence import EndWhenDiverged
from jtrain.models.blueprint import Blueprint, Weights
from jtrain.models.generation import Sampling
from jtrain.trackers.console import ConsoleProgress, print_summary
from jtrain.trackers.log import TrainingLog
from jtrain.train.checkpoints import Checkpoints
from jtrain.train.loop import Job, Progress, Trainer
from jtrain.train.reports import Result
from jtrain.train.run_directory import RunDirectory
from jtrain.train.step import TrainState
from jtrain.train.validation import make_validator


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
    model = read_model(settings)
    settings = settle_lora(settings, model)
    require_trainable(settings, model)
    training, batch_size = settings.training, settings.data.batch_size
    train_rows, val_rows = training_rows(settings, model), validation_rows(settings, model)
    prompts = _sample_prompts(settings, model, train_rows, val_rows)
    token_ids = given_token_ids(settings, model)
    base = open_base(settings, model, token_ids)
    base_dtype = export_dtype(model.config, base)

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
        if checkpoint:
            token_ids = tuple(dict.fromkeys([*checkpoint.metadata["identity"]["token_ids"], *token_ids]))
        elif base and settings.lora.rank:
            token_ids = tuple(dict.fromkeys([*token_ids, *untrained_token_ids(model, base, train_rows)]))
        blueprint = Blueprint(model.arch, lora_spec(settings.lora, token_ids))
        identity = resume.run_identity(settings, blueprint, base.files.fingerprint() if base else None, train_rows)
        progress = resume.resumed_progress(checkpoint, identity, settings) if checkpoint else Progress()

        machine = Machine.local()
        seed = training.seed if training.shuffle else None
        feed = Feed(
            train_rows, batch_size, training.gradient_accumulation, seed=seed, row_multiple=len(machine.plan.devices)
        )
        total_steps = _total_steps(training, feed, progress)
        resolved = resolved_config(settings, model)
        if checkpoint:
            resume.announce_changes(checkpoint, resolved, total_steps)
        if (training.warmup_steps or 0) > total_steps:
            messages.note(f"The run ends after {total_steps} steps, inside its {training.warmup_steps} of warm-up.")

        program = make_program(settings, blueprint, machine, train_rows.width, total_steps, base_dtype)
        print_summary(describe_run(settings, model, machine, program, train_rows, val_rows))
        compiled = program.compile() if progress.step < total_steps else None
        load = functools.partial(
            first_weights, blueprint=blueprint, base=base, adapter=model.adapter, seed=training.seed
        )
        frozen = load(program.frozen)
        state = checkpoint.restore(program.state) if checkpoint else _first_state(program, load(program.state.weights))

        def step(state: TrainState, *data: Any) -> Any:
            assert compiled is not None
            return compiled(state, frozen, *data)

        answer = make_answerer(settings, model, blueprint, machine, chat=train_rows.corpus.is_chat)

        def sample(trainable: Weights) -> Iterator[tuple[str, str]]:
            for prompt, ids in prompts.items():
                yield prompt, "".join(answer(trainable | frozen, ids, Sampling(settings.tracking.sample_tokens)))

        validate = make_validator(program.task, machine.plan, frozen, val_rows, batch_size) if val_rows else None
        job = Job(step, validate, sample, feed, total_steps, functools.partial(_utilisation, blueprint, machine))
        facts = logged_facts(machine, program)
        outputs = RunOutputs(
            directory, checkpoints, resolved, identity, facts, model, blueprint.lora, base_dtype, val_rows
        )
        hooks = [
            every(training.eval_interval or training.save_interval, Action.EVALUATE),
            every(training.save_interval, Action.SAVE),
            EndWhenDiverged(),
            *hooks,
        ]
        trackers = [
            TrainingLog(directory.log, training.log_interval),
            ConsoleProgress(training.log_interval),
            *trackers,
        ]
        return Trainer(job, state, progress, outputs, hooks, trackers, resources.pop_all())


def _sample_prompts(settings: Settings, model: ModelFiles, train: Rows, val: Rows | None) -> dict[str, list[int]]:
    prompts = settings.tracking.sample_prompts
    if prompts and val is None:
        messages.warn("tracking.sample_prompts are answered at each validation, and there is none. Set data.val.")
    return {prompt: prompt_ids(model, prompt, chat=train.corpus.is_chat) for prompt in prompts}


def _total_steps(training: TrainingSettings, feed: Feed, progress: Progress) -> int:
    if training.max_steps and not training.epochs:
        return training.max_steps
    by_epochs = progress.step + feed.steps_until(training.epochs or 1, progress.cursor)
    return min(by_epochs, training.max_steps or by_epochs)


def _first_state(program: Program, weights: Weights) -> TrainState:
    shardings = jax.tree.map(lambda spec: spec.sharding, program.state.optimizer)
    return TrainState(weights, jax.jit(program.optimizer.init, out_shardings=shardings)(weights))


def _utilisation(blueprint: Blueprint, machine: Machine, work: Work, seconds: float) -> float | None:
    if machine.target.peak_flops is None:
        return None
    flops = blueprint.arch.training_flops(*work, weights_train=blueprint.lora is None)
    return flops / seconds / (machine.target.peak_flops * len(machine.plan.devices))
