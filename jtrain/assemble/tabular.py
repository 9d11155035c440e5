"""The regression that `model.mode=tabular` names."""

from pathlib import Path

from jtrain.config.schema import Settings
from jtrain.custom.tabular import regression
from jtrain.custom.task import Task
from jtrain.data.table import read_table
from jtrain.errors import UserError

_WIDTH, _LAYERS = 128, 2


def tabular_task(settings: Settings) -> Task:
    data, architecture = settings.data, settings.model.architecture
    if not data.train:
        raise UserError("Set data.train to a JSON or Parquet file whose rows have input and target.")
    columns = {"input": data.input_column or "input", "target": data.output_column or "target"}
    train = read_table(Path(data.train).expanduser(), columns)
    widths = {name: array.shape[1] for name, array in train.items()}
    val = read_table(Path(data.val).expanduser(), columns, widths) if data.val else None
    shape = architecture.hidden_size or _WIDTH, architecture.num_hidden_layers or _LAYERS
    return regression(train, val, *shape, settings.training.seed)
