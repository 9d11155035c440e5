"""`model.mode=tabular`: regression with a small MLP. It uses only `Task`, and so shows how to bring your own model."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jtrain import messages
from jtrain.config.schema import DataSettings, Settings
from jtrain.data.conversations import decoded
from jtrain.data.corpus import hold_out
from jtrain.data.readers import plain_name
from jtrain.data.readers.formats import Reader
from jtrain.data.sources import find_files
from jtrain.errors import UserError, suggest
from jtrain.jobs.task import Task

Table = dict[str, np.ndarray]

_HIDDEN_SIZE, _LAYERS = 128, 2


class Statistic(nnx.Variable):
    """Saved with the model, but not trained."""


class Mlp(nnx.Module):
    """Standardises its inputs and outputs, so that a column's unit does not matter."""

    def __init__(self, table: Table, hidden_size: int, layers: int, rngs: nnx.Rngs) -> None:
        self.input_mean, self.input_spread = _statistics(table["input"])
        self.target_mean, self.target_spread = _statistics(table["target"])
        sizes = [table["input"].shape[1], *[hidden_size] * layers, table["target"].shape[1]]
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(sizes)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = (x - self.input_mean[...]) / self.input_spread[...]
        *hidden, last = self.layers
        for layer in hidden:
            x = jax.nn.gelu(layer(x))
        return last(x) * self.target_spread[...] + self.target_mean[...]


def _statistics(columns: np.ndarray) -> tuple[Statistic, Statistic]:
    mean, spread = columns.mean(0, np.float64), columns.std(0, np.float64)
    return Statistic(jnp.float32(mean)), Statistic(jnp.float32(np.where(spread > 0, spread, 1)))


def squared_error(model: Mlp, batch: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    error = model(batch["input"]) - batch["target"]
    return jnp.mean(error**2), {"absolute_error": jnp.mean(jnp.abs(error))}


def regression(train: Table, val: Table | None, hidden_size: int, layers: int, seed: int) -> Task:
    return Task(model=Mlp(train, hidden_size, layers, nnx.Rngs(seed)), loss=squared_error, train=train, val=val)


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
    shape = architecture.hidden_size or _HIDDEN_SIZE, architecture.num_hidden_layers or _LAYERS
    return regression(train, val, *shape, settings.training.seed)


def read_table(
    paths: Sequence[Path], data: DataSettings, sizes: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """`input` and `target` as `[rows, size]`. Unset `sizes` are the first row's."""
    columns = {"input": plain_name(data.input_column or "input"), "target": plain_name(data.output_column or "target")}
    known, rows, problems = dict(sizes or {}), [], []
    for path in paths:
        for place, content in Reader(
            path, lambda cells: {*columns.values()} <= {*map(plain_name, cells)}, data.encoding
        ):
            try:
                if not isinstance(content, dict):
                    raise content if isinstance(content, UserError) else UserError("plain text has no rows of numbers.")
                fields = {plain_name(name): value for name, value in content.items()}
                if fields:
                    rows.append({name: _numbers(fields, field, known.get(name)) for name, field in columns.items()})
                    known = {name: len(values) for name, values in rows[0].items()}
            except UserError as error:
                if not data.skip_bad_records:
                    raise UserError(f"{place}: {error}") from None
                problems.append(f"{place}: {error}")
    if problems:
        messages.warn(f"Dropped {len(problems)} bad records. The first: {problems[0]}")
    if not rows:
        raise UserError(f"{paths[0]} has no rows.")
    return {name: np.stack([row[name] for row in rows]) for name in columns}


def _numbers(fields: dict[str, Any], field: str, size: int | None) -> np.ndarray:
    if field not in fields:
        raise UserError(f"the record has no field {field}. {suggest(field, fields)}")
    try:
        value = fields[field]
        # Python would read the decimal comma in 1,5 as a pair.
        is_scalar = isinstance(value, str) and not value.lstrip().startswith("[")
        values = np.array(float(value) if is_scalar else decoded(value, field), np.float32, ndmin=1)
    except (ValueError, TypeError, OverflowError):
        values = np.empty(0, np.float32)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise UserError(f"{field} must be a list of finite numbers, with decimal points. Mend or remove the record.")
    if len(values) != (size or len(values)):
        raise UserError(f"{field} has {len(values)} numbers, and earlier rows have {size}.")
    return values
