"""The validation loss of a run, or of a config's untrained model."""

from collections.abc import Mapping
from typing import Any

from jtrain.assemble import loaded
from jtrain.assemble.custom import CustomRecipe
from jtrain.assemble.tabular import tabular_task
from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.parallel import launch
from jtrain.train.reports import Evaluation
from jtrain.train.run_directory import RunDirectory


def evaluate(source: Settings | RunDirectory, overrides: Mapping[str, Any]) -> Evaluation:
    launch.start(preallocate=False)
    settings = source if isinstance(source, Settings) else loaded.run_settings(source, overrides)
    if settings.model.mode == "tabular":
        checkpoint = None if isinstance(source, Settings) else loaded.newest_checkpoint(source)
        result = CustomRecipe(settings, tabular_task(settings), is_tabular=True).evaluate(checkpoint)
    else:
        model = (
            loaded.untrained_model(source) if isinstance(source, Settings) else loaded.trained_model(source, overrides)
        )
        rows = model.validation_rows()
        result = model.evaluate(rows, settings.data.batch_size) if rows else None
    if result is None:
        raise UserError("There is nothing to evaluate on. Pass --config.data.val=FILE.")
    return result
