"""A data file's tokens, made once and then memory-mapped from a cache."""

import array
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.data.encoding import Document, Kind, encode_records
from jtrain.data.examples import Columns
from jtrain.data.records import is_plain_text, read_records
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError
from jtrain.files import cache_folder, digest, file_digest, input_digest, read_json_object, write_json

_CACHE_VERSION = 2  # raise it whenever the same input would give other tokens
_ARRAYS = {"ids": np.uint32, "is_target": np.bool_, "lengths": np.int64, "kinds": np.uint8}


@dataclass(frozen=True)
class Corpus:
    """Documents back to back. Each ends on a target."""

    ids: np.ndarray
    is_target: np.ndarray
    lengths: np.ndarray
    kinds: np.ndarray
    without_targets: int
    """Records that were left out because there is nothing to learn in them."""
    added_tokens: list[int]
    """Those of the tokenizer's added tokens, special or not, that occur."""
    fingerprint: str
    """Of the tokens, so that saving a file another way does not change it."""

    @property
    def is_chat(self) -> bool:
        return bool((self.kinds == Kind.CONVERSATION).any())


def load_corpus(path: Path, columns: Columns, tokenizer: Tokenizer, vocab_size: int) -> Corpus:
    plain = is_plain_text(path)
    if plain and columns.input:
        raise UserError(f"{path} is plain text, which has no field {columns.input}. Unset data.input_column.")
    key = digest(_CACHE_VERSION, input_digest(path), plain, vars(columns), tokenizer.fingerprint(), vocab_size)
    folder = cache_folder("tokens") / key
    if not _is_whole(folder):
        try:
            documents = encode_records(read_records(path), columns, tokenizer, vocab_size)
            _write(folder, documents, path, vocab_size, sorted(tokenizer.backend.get_added_tokens_decoder()))
        except OSError as error:
            raise UserError(f"Cannot write {folder}: {error.strerror}. Free space, or set JTRAIN_CACHE_DIR.") from None
    summary = read_json_object(folder / "summary.json")
    arrays: dict[str, Any] = {name: np.asarray(np.memmap(folder / name, dtype, "r")) for name, dtype in _ARRAYS.items()}
    del summary["sizes"]
    return Corpus(**arrays, **summary)


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _ARRAYS}


def _is_whole(folder: Path) -> bool:
    try:
        return read_json_object(folder / "summary.json").get("sizes") == _sizes(folder)
    except (UserError, OSError):
        return False


def _write(folder: Path, documents: Iterable[Document], source: Path, vocab_size: int, added: list[int]) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as temporary:
        partial = Path(temporary) / "corpus"
        partial.mkdir()
        lengths, kinds, without_targets = array.array("q"), array.array("B"), 0
        occurs = np.zeros(vocab_size, bool)
        with (partial / "ids").open("wb") as ids, (partial / "is_target").open("wb") as is_target:
            for document in documents:
                targets = np.flatnonzero(document.is_target[1:])  # nothing predicts the first token
                if not len(targets):
                    without_targets += 1
                    continue
                length = targets[-1] + 2  # what follows the last target changes no loss
                ids.write(document.ids[:length].tobytes())
                is_target.write(b"\0" + document.is_target[1:length].tobytes())
                occurs[document.ids[:length]] = True
                lengths.append(length)
                kinds.append(document.kind)
        if not lengths:
            raise UserError(f"{source} has nothing to learn from: it is empty, or has no text or assistant turn.")
        (partial / "lengths").write_bytes(lengths.tobytes())
        (partial / "kinds").write_bytes(kinds.tobytes())
        fingerprint = digest([file_digest(partial / name) for name in _ARRAYS])
        summary = {"sizes": _sizes(partial), "without_targets": without_targets, "fingerprint": fingerprint}
        write_json(partial / "summary.json", summary | {"added_tokens": [token for token in added if occurs[token]]})
        if _is_whole(folder):  # another process was quicker
            return
        shutil.rmtree(folder, ignore_errors=True)
        try:
            partial.rename(folder)
        except OSError:
            if not _is_whole(folder):
                raise
