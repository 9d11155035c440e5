"""Records that are given in Python: any iterable of dicts, a `datasets.Dataset` or a DataFrame.

They are written to a file in the cache, and from there on are data like any other. So a run that was given some can
be resumed, and evaluated from the command line.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jtrain.data.readers import Fields
from jtrain.errors import UserError
from jtrain.files import cache_folder, partial_beside, publish

Records = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
"""Or the path of a file of them."""


def as_path(records: Records, name: str) -> str:
    """A value for a key such as `data.train`. `name` is the argument's. A record's number is its line in the file."""
    if isinstance(records, str | os.PathLike):
        return os.fspath(records)
    folder, content = cache_folder("records"), hashlib.sha256()
    try:
        with partial_beside(folder / name) as partial:
            with partial.open("wb") as file:
                for fields in _as_dicts(records, name):
                    line = json.dumps(fields).encode() + b"\n"
                    content.update(line)
                    file.write(line)
                if not file.tell():
                    raise UserError(f"{name} has no records. If it is an iterator, something may have used it up.")
            path = folder / content.hexdigest()[:16] / f"{name}.jsonl"
            path.parent.mkdir(exist_ok=True)
            publish(partial, path)
    except OSError as error:
        raise UserError(f"Cannot copy {name} to {folder}: {error}. Free space, or set JTRAIN_CACHE_DIR.") from error
    return str(path)


def rows_of(items: Any, name: str) -> Iterable[Any]:
    """What the items are one by one. A table would give its columns."""
    if hasattr(items, "with_format") and not isinstance(items, Mapping):  # a Dataset may be set to give tensors
        return items.with_format(None)
    if hasattr(items, "iter_rows"):  # Polars
        return items.iter_rows(named=True)
    if hasattr(items, "to_pylist"):  # Arrow
        return items.to_pylist()
    if hasattr(items, "itertuples"):  # pandas
        gaps_as_none = items.astype(object).where(items.notna(), None)
        return (dict(zip(items.columns, row, strict=True)) for row in gaps_as_none.itertuples(index=False, name=None))
    if isinstance(items, Mapping):
        keys = ", ".join(map(str, items))[:200]
        raise UserError(
            f"{name} is a mapping with the keys {keys}. Give a list of records, or one split of a data set."
        )
    if not isinstance(items, Iterable):
        raise UserError(f"{name} must be a list of records, a Dataset or a DataFrame, not a {type(items).__name__}.")
    return items


def as_json(value: Any) -> Any:
    """As it would come back from a file. What JSON lacks, such as a date, becomes text, and NaN is a gap."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _as_dicts(records: Any, name: str) -> Iterator[Fields]:
    for number, record in enumerate(rows_of(records, name), 1):
        if not isinstance(record, Mapping):
            raise UserError(
                f"Record {number} of {name} is a {type(record).__name__}. Give dicts, such as "
                '{"prompt": ..., "completion": ...}, {"messages": ...} or {"text": ...}.'
            )
        yield as_json(record)
