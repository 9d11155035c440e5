"""`jtrain eval`: a model's loss and metrics on validation data, alone or against another model."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jtrain import messages
from jtrain.config.keys import flatten
from jtrain.config.schema import Settings
from jtrain.data.prompts import Prompt
from jtrain.data.readers import Record
from jtrain.errors import TrainingError, UserError
from jtrain.jobs.answers import Answerer, Loaded, changed_generation, prompts_to_score
from jtrain.jobs.model import Model, untrained_model
from jtrain.jobs.source import Source, run_settings
from jtrain.jobs.tabular import tabular_task
from jtrain.jobs.task_job import TaskJob
from jtrain.parallel.layout import Layout
from jtrain.run.checkpoints import Checkpoint
from jtrain.sampling.builtin_scorers import BUILT_IN
from jtrain.sampling.scorers import Scorer, find_scorers
from jtrain.train.metrics import Evaluation, Scored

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
    if objective:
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
    settings, data = model.settings, model.data()
    if not data.has_validation:
        raise UserError(_NO_DATA)
    if not scorers:
        idle = [name for name in overrides if name.startswith(_FOR_METRICS)]
        if against or idle:
            raise UserError(
                f"{idle[0] if idle else '--against'} is for metrics. Name some, as in --metrics=exact_match."
            )
        assert data.val is not None
        return _finite(model.evaluate(data.val, settings.data.batch_size, loaded.weights))

    changed_generation(settings, {})  # warns of what has no effect
    reader = Answerer(model, model.is_for_chat).reader()
    prompts = prompts_to_score(data.val_prompts(reader), scorers, settings.evaluation.max_records)
    rival = Loaded(_rival(against, model, overrides)) if against else None
    try:
        sequences = data.val
    except UserError as error:  # prompts alone, or long records, can still be answered
        messages.note(f"There is no loss, only metrics. {error}")
        sequences = None
    result = Evaluation(math.nan, 0, None, {})
    if sequences:
        result = _finite(model.evaluate(sequences, settings.data.batch_size, loaded.weights))
    scored = _score(loaded, prompts, scorers, settings)
    result = dataclasses.replace(result, metrics=scored.metrics())
    if rival is None:
        return result
    loaded.unload()  # the device may have room for only one
    theirs = _score_of_rival(rival, prompts, scorers, settings)
    return dataclasses.replace(result, difference=scored.difference(theirs.scores), against=theirs.metrics())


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
