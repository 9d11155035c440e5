"""The regression that `model.mode=tabular` names."""

import zlib

import numpy as np

from jtrain import messages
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
    val_files = find_files(data.val, "val", "data.val") if data.val else []
    train_files = find_files(data.train, "train", "data.train", val_files)
    if {path.resolve() for path in train_files} & {path.resolve() for path in val_files}:
        messages.warn("data.val has files of data.train, so the validation loss is measured on training data.")
    train, val = read_table(train_files, data), None
    if val_files:
        val = read_table(val_files, data, {name: x.shape[1] for name, x in train.items()})
    elif data.val_fraction:
        held = hold_out(np.array([zlib.crc32(row.data) for row in train["input"]]), data.val_fraction, data.train)
        train, val = ({name: x[side] for name, x in train.items()} for side in (~held, held))
    shape = architecture.hidden_size or _WIDTH, architecture.num_hidden_layers or _LAYERS
    return regression(train, val, *shape, settings.training.seed)
