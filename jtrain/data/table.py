"""Rows of numbers, for regression."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jtrain.data.records import read_records
from jtrain.errors import UserError, suggest


def read_table(
    path: Path, columns: Mapping[str, str], widths: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """A `[rows, width]` array for each of `columns`, which gives their fields. Unset `widths` are the first row's."""
    rows: dict[str, list[np.ndarray]] = {name: [] for name in columns}
    known = dict(widths or {})
    for place, fields in read_records(path):
        for name, field in columns.items():
            if field not in fields:
                raise UserError(f"{place}: the record has no field {field}. {suggest(field, fields)}")
            try:
                values = np.array(fields[field], np.float32, ndmin=1)
            except (ValueError, TypeError):
                values = np.empty(0, np.float32)
            if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
                raise UserError(f"{place}: {field} must be a list of finite numbers. Mend or remove the record.")
            if len(values) != known.setdefault(name, len(values)):
                raise UserError(f"{place}: {field} has {len(values)} numbers, and earlier rows have {known[name]}.")
            rows[name].append(values)
    if not all(rows.values()):
        raise UserError(f"{path} has no rows.")
    return {name: np.stack(values) for name, values in rows.items()}
