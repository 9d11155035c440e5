"""The validation loss of a run, or of a config's untrained model."""

import math
from collections.abc import Mapping
from typing import Any

from jtrain.config.schema import Settings
from jtrain.errors import TrainingError, UserError
from jtrain.jobs import loaded
from jtrain.jobs.tabular import tabular_task
from jtrain.jobs.task_job import CustomRecipe
from jtrain.parallel import launch
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.train.metrics import Evaluation


def evaluate(source: Settings | RunDirectory, overrides: Mapping[str, Any]) -> Evaluation:
    launch.start(preallocate=False)
    if isinstance(source, Settings):
        is_tabular = source.model.mode == "tabular"
        result = _of_tabular(source, None) if is_tabular else _of_language(loaded.untrained_model(source))
    elif (checkpoint := loaded.newest_checkpoint(source)).metadata["config"]["model"]["mode"] == "tabular":
        result = _of_tabular(loaded.run_settings(source, checkpoint, overrides), checkpoint)
    else:
        result = _of_language(loaded.trained_model(source, overrides, checkpoint))
    if result is None:
        raise UserError("There is nothing to evaluate on. Pass --config.data.val=FILE.")
    if not math.isfinite(result.loss):
        raise TrainingError("The loss is not finite: training diverged, or fp16 overflowed. Try best/, or fp32.")
    return result


def _of_tabular(settings: Settings, checkpoint: Checkpoint | None) -> Evaluation | None:
    return CustomRecipe(settings, tabular_task(settings), is_tabular=True).evaluate(checkpoint)


def _of_language(model: loaded.StoredModel) -> Evaluation | None:
    rows = model.validation_rows()
    return model.evaluate(rows, model.settings.data.batch_size) if rows else None
