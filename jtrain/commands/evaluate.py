"""The validation loss of a run, or of a config's untrained model."""

import math
from collections.abc import Mapping
from typing import Any

from jtrain import messages
from jtrain.config.schema import Settings
from jtrain.errors import TrainingError, UserError
from jtrain.jobs.model import Model, newest_checkpoint, run_settings, trained_model, untrained_model
from jtrain.jobs.tabular import tabular_task
from jtrain.jobs.task_job import TaskJob
from jtrain.parallel import launch
from jtrain.parallel.layout import Layout
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.train.metrics import Evaluation


def evaluate(source: Settings | RunDirectory, overrides: Mapping[str, Any]) -> Evaluation:
    launch.start(preallocate=False)
    if isinstance(source, Settings):
        is_tabular = source.model.mode == "tabular"
        result = _of_tabular(source, None) if is_tabular else _of_language(untrained_model(source))
    else:
        checkpoint = newest_checkpoint(source)
        objective = checkpoint.metadata["identity"].get("objective")
        if objective:
            messages.warn(f"This run was trained with {objective}. The loss here is the cross-entropy.")
        if checkpoint.metadata["config"]["model"]["mode"] == "tabular":
            result = _of_tabular(run_settings(source, checkpoint, overrides), checkpoint)
        else:
            result = _of_language(trained_model(source, overrides, checkpoint))
    if result is None:
        raise UserError("There is nothing to evaluate on. Pass --config.data.val=FILE.")
    if not math.isfinite(result.loss):
        raise TrainingError("The loss is not finite: training diverged, or fp16 overflowed. Try best/, or fp32.")
    return result


def _of_tabular(settings: Settings, checkpoint: Checkpoint | None) -> Evaluation | None:
    job = TaskJob(settings, Layout.local(), tabular_task(settings), is_tabular=True)
    return job.evaluate(checkpoint) if job.has_validation else None


def _of_language(model: Model) -> Evaluation | None:
    sequences = model.validation_sequences()
    return model.evaluate(sequences, model.settings.data.batch_size) if sequences else None
