"""The regression that `model.mode=tabular` names."""

import zlib

import numpy as np

from jtrain.config.schema import Settings
from jtrain.custom.tabular import regression
from jtrain.custom.task import Task
from jtrain.data.sources import find_files
from jtrain.data.split import hold_out
from jtrain.data.table import read_table
from jtrain.errors import UserError

_WIDTH, _LAYERS = 128, 2


def tabular_task(settings: Settings) -> Task:
    data, architecture = settings.data, settings.model.architecture
    if not data.train:
        raise UserError("Set data.train to a JSON or Parquet file whose rows have input and target.")
    train, val = read_table(find_files(data.train, "train", "data.train"), data), None
    if data.val:
        val = read_table(find_files(data.val, "val", "data.val"), data, {name: x.shape[1] for name, x in train.items()})
    elif data.val_fraction:
        held = hold_out(np.array([zlib.crc32(row.data) for row in train["input"]]), data.val_fraction, data.train)
        train, val = ({name: x[side] for name, x in train.items()} for side in (~held, held))
    shape = architecture.hidden_size or _WIDTH, architecture.num_hidden_layers or _LAYERS
    return regression(train, val, *shape, settings.training.seed)
