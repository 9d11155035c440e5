"""Rows of numbers, for regression."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jtrain import messages
from jtrain.config.schema import DataSettings
from jtrain.data.conversations import decoded
from jtrain.data.record import plain_name
from jtrain.data.records import Reader
from jtrain.errors import UserError, suggest


def read_table(
    paths: Sequence[Path], data: DataSettings, widths: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """`input` and `target` as `[rows, width]`. Unset `widths` are the first row's."""
    columns = {"input": plain_name(data.input_column or "input"), "target": plain_name(data.output_column or "target")}
    known, rows, problems = dict(widths or {}), [], []
    for path in paths:
        for place, content in Reader(
            path, lambda cells: {*columns.values()} <= {*map(plain_name, cells)}, data.encoding
        ):
            try:
                if not isinstance(content, dict):
                    raise content if isinstance(content, UserError) else UserError("plain text has no rows of numbers.")
                if fields := {plain_name(name): value for name, value in content.items()}:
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


def _numbers(fields: dict[str, Any], field: str, width: int | None) -> np.ndarray:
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
    if len(values) != (width or len(values)):
        raise UserError(f"{field} has {len(values)} numbers, and earlier rows have {width}.")
    return values
