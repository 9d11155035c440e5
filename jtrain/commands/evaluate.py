"""`jtrain eval`: a model's loss and metrics on validation data, alone or against another model."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jtrain import messages
from jtrain.config.keys import flatten
from jtrain.config.schema import Settings
from jtrain.data.packing import Batch, Sequences
from jtrain.data.prompts import Prompt
from jtrain.data.readers import Record
from jtrain.errors import TrainingError, UserError
from jtrain.jobs.answers import Answerer, Loaded, changed_generation, prompts_to_score
from jtrain.jobs.dataset import DataSet
from jtrain.jobs.forward_pass import MicroBatch, OtherModel, make_forward, make_reference
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.jobs.model import Model, untrained_model
from jtrain.jobs.objective import make_objective
from jtrain.jobs.on_policy import sampled_batches
from jtrain.jobs.prompt_set import PromptSet
from jtrain.jobs.reference import ReferenceModel
from jtrain.jobs.rewards import Rewards, length_scalars
from jtrain.jobs.source import Source, run_settings
from jtrain.jobs.tabular import tabular_task
from jtrain.jobs.task_job import TaskJob
from jtrain.models.remat import NO_GRADIENT
from jtrain.objectives.token_loss import TokenLoss
from jtrain.parallel.layout import Layout
from jtrain.run.checkpoints import Checkpoint
from jtrain.sampling.builtin_scorers import BUILT_IN
from jtrain.sampling.rollouts import RolloutShape
from jtrain.sampling.scorers import Scorer, find_scorers
from jtrain.train.job import compiler_options
from jtrain.train.metrics import Evaluation, Scored
from jtrain.train.validation import Validator, validation_batches

_NO_DATA = "There is nothing to evaluate on. Pass --config.data.val=FILE."
_FOR_METRICS = ("generation.", "evaluation.max_records")
_PROMPTING_KEYS = ("data.system", "data.template_vars", "data.chat_template")
_RUNNING_KEYS = ("training.mixed_precision", "kernels.", "sharding.")


def evaluate_source(source: Source | Settings, overrides: Mapping[str, Any], against: Source | None) -> Evaluation:
    """`Settings` stand for their untrained model."""
    checkpoint = source.checkpoint if isinstance(source, Source) else None
    settings = source if isinstance(source, Settings) else None
    if isinstance(source, Source) and source.directory and checkpoint and not source.best:
        is_tabular = checkpoint.metadata["config"]["model"]["mode"] == "tabular"
        settings = run_settings(source.directory, checkpoint, overrides) if is_tabular else None
    if settings and settings.model.mode == "tabular":
        if against or settings.evaluation.metrics:
            raise UserError("Metrics are for a language model's answers, and this model is tabular.")
        return _finite(_of_tabular(settings, checkpoint))

    objective = checkpoint and checkpoint.metadata["identity"].get("objective")
    if objective == TokenLoss.identity:
        messages.warn(f"This run was trained with {objective}. The loss here is the cross-entropy.")
    model = untrained_model(source) if isinstance(source, Settings) else source.model(overrides)
    is_stored = checkpoint is not None and "evaluation.metrics" not in overrides
    metrics = stored_metrics(model.settings) if is_stored else model.settings.evaluation.metrics
    is_sampled = metrics and model.settings.generation.temperature
    if isinstance(source, Source) and "training.seed" in overrides and not is_sampled:
        messages.warn("The seed has no effect, because no answer is sampled. Set --metrics, and --temperature above 0.")
    return evaluate(Loaded(model), model, find_scorers(metrics), against, overrides)


def stored_metrics(settings: Settings) -> list[str]:
    """The built-in ones of a run's config. The run may be someone else's, so no code that it names is run."""
    own = [name for name in settings.evaluation.metrics if name not in BUILT_IN]
    if own:
        messages.note(f"The run's config names {', '.join(own)}. To run such code, name it yourself among the metrics.")
    return [name for name in settings.evaluation.metrics if name in BUILT_IN]


def evaluate(
    loaded: Loaded, model: Model, scorers: Sequence[Scorer], against: Source | None, overrides: Mapping[str, Any]
) -> Evaluation:
    """`model` is that of `loaded`, with the settings that name the data and say how to generate."""
    settings, data = model.settings, _data_of(model)
    if not data.has_validation:
        raise UserError(_NO_DATA)
    is_grpo, rewards = settings.objective.name == "grpo", None
    if is_grpo:
        scorers, rewards = _with_rewards(model, scorers, "objective.rewards" in overrides or model.is_untrained)
    if not scorers and (against or not is_grpo):
        idle = [name for name in overrides if name.startswith(_FOR_METRICS) and not settings.objective.samples]
        if against or idle:
            raise UserError(
                f"{idle[0] if idle else '--against'} is for metrics. Name some, as in --metrics=exact_match."
            )
        return _finite(own_loss(loaded, model, data))

    changed_generation(settings, {}, warns=not settings.objective.samples)  # warns of what has no effect
    reader = Answerer(model, model.is_for_chat).reader()
    prompts = prompts_to_score(data.val_prompts(reader), scorers, settings.evaluation.max_records)
    rival = Loaded(_rival(against, model, overrides)) if against else None
    try:
        sequences = data.val
    except UserError as error:  # prompts alone, or long records, can still be answered
        messages.note(f"There is no loss, only metrics. {error}")
        sequences = None
    result = Evaluation(math.nan, 0, None, {})
    if sequences and not is_grpo:
        result = _finite(own_loss(loaded, model, data))
    scored = _score(loaded, prompts, scorers, settings)
    if is_grpo:
        result = (
            rewards.evaluation(scored) if rewards else Evaluation(math.nan, 0, None, length_scalars(scored.answers))
        )
    result = dataclasses.replace(result, metrics=scored.metrics())
    if rival is None:
        return result
    loaded.unload()  # the device may have room for only one
    theirs = _score_of_rival(rival, prompts, scorers, settings)
    return dataclasses.replace(result, difference=scored.difference(theirs.scores), against=theirs.metrics())


def _data_of(model: Model) -> DataSet | PromptSet:
    data = model.data()
    return PromptSet(data.settings, data.model, date=data.date) if model.settings.objective.samples else data


def _with_rewards(model: Model, metrics: Sequence[Scorer], is_named: bool) -> tuple[list[Scorer], Rewards | None]:
    """GRPO's loss is minus its reward. Unless the user has named the rewards, each must be built in or a metric."""
    settings, known = model.settings, {scorer.name: scorer for scorer in metrics}
    allowed = settings.objective.rewards if is_named else [name for name in model.reward_names if name in BUILT_IN]
    names = [name.rpartition(":")[2] for name in allowed] if is_named else model.reward_names
    known |= {scorer.name: scorer for scorer in find_scorers([], allowed)}
    scorers = [dataclasses.replace(scorer, is_reward=True) for scorer in known.values()]
    if names and known.keys() >= {*names} and len(settings.objective.reward_weights) in (0, len(names)):
        return scorers, Rewards(settings, names)
    messages.note(
        f"There is no loss without all of the rewards: {', '.join(names) or 'none are set'}. Such code is run only if "
        "you name it, among the metrics or in objective.rewards."
    )
    return scorers, None


def own_loss(loaded: Loaded, model: Model, data: DataSet | PromptSet) -> Evaluation:
    """That of the model's objective, as a validation in its run takes it."""
    settings, layout, val = model.settings, model.local_layout(), data.val
    assert val is not None
    if isinstance(val, Sequences) and settings.objective.name == "sft":
        return model.evaluate(val, settings.data.batch_size, loaded.weights)
    objective = make_objective(settings, vocabulary=model.files.tokenizer.size)
    if isinstance(val, Sequences):
        steps = validation_batches(val, layout, settings.data.batch_size)
        shape = MicroBatch(steps.sequences_per_step, val.seq_len, val.shares_prompts)
        chooser = KernelChooser(steps, [val])
        batches: Iterable[Batch] = (step.batch for step in steps.one_epoch())
    else:
        rollouts, chooser = RolloutShape(settings, int(val.lengths.max()), layout), KernelChooser()
        batches = sampled_batches(loaded.answerer, loaded.weights, val.all[: settings.evaluation.max_records], rollouts)
        shape = MicroBatch(rollouts.batch_size, rollouts.seq_len)
    forward = make_forward(settings, model.spec, layout, shape, NO_GRADIENT, chooser)[0]
    reference, theirs = None, None
    if objective.needs_reference:
        source = _reference_of(model)
        start = OtherModel(source.model.settings, source.model.spec, source.model.dtype)
        reference = make_reference(start, source.other, layout, forward, shape, chooser)
        theirs = source.weights(reference.weights, layout.placed(source.model.spec.parameters))
    validator = Validator(model.spec, layout, forward, objective, compiler_options(settings, layout), reference)
    return validator.evaluate(loaded.weights, batches, theirs)


def _reference_of(model: Model) -> ReferenceModel:
    settings, start = model.settings, model
    if not (settings.objective.teacher or settings.objective.reference or model.is_untrained):
        start = dataclasses.replace(untrained_model(model.began_as or settings), token_ids=model.token_ids)
    source = ReferenceModel.of(settings, start)
    stored = model.checkpoint.metadata["identity"].get("reference") if model.checkpoint else None
    if stored not in (None, source.fingerprint):
        messages.warn("The reference model or the teacher has other weights than this run was trained with.")
    return source


def _score(
    loaded: Loaded, prompts: Sequence[Prompt], scorers: Sequence[Scorer], settings: Settings, whose: str = ""
) -> Scored:
    scored = loaded.answerer.score(loaded.weights, prompts, scorers, settings)
    if scored.cut_short:
        messages.note(f"{scored.cut_short:,} answers{whose} were cut short by generation.max_new_tokens.")
    return scored


def _rival(against: Source, first: Model, overrides: Mapping[str, Any]) -> Model:
    """A run is prompted as it was trained. Any other model is prompted as the first is, so that only weights differ."""
    values = {name: value for name, value in overrides.items() if name.startswith((*_RUNNING_KEYS, *_PROMPTING_KEYS))}
    if against.directory is None:
        own = dict(flatten(dataclasses.asdict(first.settings)))
        values |= {name: own[name] for name in _PROMPTING_KEYS if own[name]}
    elif (
        against.checkpoint
        and first.base
        and against.checkpoint.metadata["identity"]["base"] == first.base.files.fingerprint()
    ):
        values |= {name: value for name, value in overrides.items() if name.startswith("model.")}  # the base has moved
    model = against.model_for_generating(values)
    _ = model.base  # a fault in its files shows before the first model's work
    return model


def _score_of_rival(rival: Loaded, prompts: Sequence[Prompt], scorers: Sequence[Scorer], settings: Settings) -> Scored:
    """On the same records, by its own tokenizer and template. One that it cannot answer has no score."""
    reader = dataclasses.replace(rival.answerer.reader(), skip_bad_records=True)
    own = [
        next(dataclasses.replace(reader, columns=prompt.columns).read([Record(prompt.place, prompt.fields)]))
        for prompt in prompts
    ]
    scored = _score(rival, prompts_to_score(own, scorers, None), scorers, settings, " of the other model")
    each = {name: iter(scores) for name, scores in scored.scores.items()}
    aligned = {name: [None if prompt.error else next(scores) for prompt in own] for name, scores in each.items()}
    return dataclasses.replace(scored, scores=aligned)


def _of_tabular(settings: Settings, checkpoint: Checkpoint | None) -> Evaluation:
    job = TaskJob(settings, Layout.local(), tabular_task(settings), is_tabular=True)
    if not job.has_validation:
        raise UserError(_NO_DATA)
    return job.evaluate(checkpoint)


def _finite(result: Evaluation) -> Evaluation:
    if not math.isfinite(result.loss):
        raise TrainingError("The loss is not finite: training diverged, or fp16 overflowed. Try best/, or fp32.")
    return result
