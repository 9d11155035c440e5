"""The tokens of some files, made once and then memory-mapped from a cache."""

import array
import contextlib
import itertools
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.progress

from jtrain.data.encoding import Document, Kind, encode
from jtrain.data.examples import NO_TARGET_REASON
from jtrain.data.formats.llmq import Vocabulary
from jtrain.data.intake import Intake, Tallies
from jtrain.data.record import Record
from jtrain.data.records import Reader, kind_suffix
from jtrain.errors import UserError
from jtrain.files import cache_folder, digest, file_digest, input_digest, read_json_object, write_json

_CACHE_VERSION = 5  # raise it whenever the same input would give other tokens
_ARRAYS = {"ids": np.uint32, "is_target": np.bool_, "lengths": np.int64, "kinds": np.uint8, "keys": np.uint32}
_ABANDONED_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Corpus:
    """Documents back to back. Each ends on a target."""

    folder: Path
    ids: np.ndarray
    is_target: np.ndarray
    lengths: np.ndarray
    kinds: np.ndarray
    keys: np.ndarray
    tallies: Tallies
    added_tokens: list[int]
    """Those of the tokenizer's added tokens, special or not, that occur."""
    fingerprint: str
    """Of the tokens, so that saving a file another way does not change it."""

    @property
    def is_chat(self) -> bool:
        return bool((self.kinds == Kind.CONVERSATION).any())


def load_corpus(paths: Sequence[Path], intake: Intake, encoding: str | None = None) -> Corpus:
    """With a transform the files are always read, because nothing can tell whether a function has changed."""
    files = [(input_digest(path), kind_suffix(path)) for path in paths]
    key = digest(_CACHE_VERSION, files, encoding, intake.fingerprint())
    folder = cache_folder("tokens") / key
    if intake.transform or not _is_whole(folder):
        try:
            with _scratch_folder(folder.parent) as partial:
                fingerprint = _write(partial, _documents(paths, intake, encoding), intake, paths)
                folder = folder.with_name(digest(key, fingerprint)) if intake.transform else folder
                _publish(partial, folder)
        except OSError as error:
            if hasattr(error, "__notes__"):  # the transform's own
                raise
            raise UserError(f"Cannot write {folder}: {error.strerror}. Free space, or set JTRAIN_CACHE_DIR.") from None
    summary = read_json_object(folder / "summary.json")
    arrays: dict[str, Any] = {name: np.asarray(np.memmap(folder / name, dtype, "r")) for name, dtype in _ARRAYS.items()}
    tallies = Tallies(**summary["tallies"])
    return Corpus(
        folder, **arrays, tallies=tallies, added_tokens=summary["added_tokens"], fingerprint=summary["fingerprint"]
    )


def _documents(paths: Sequence[Path], intake: Intake, encoding: str | None) -> Iterator[Document]:
    vocabulary = Vocabulary(intake.tokenizer.size, intake.tokenizer.end_of_text_ids())
    is_header = None if intake.transform else intake.columns.is_header
    sizes, done = [path.stat().st_size for path in paths], 0
    reading: list[tuple[Reader, int]] = []

    def records() -> Iterator[Record]:
        nonlocal done
        for path, size in zip(paths, sizes, strict=True):
            reader = Reader(path, is_header, encoding, vocabulary)
            reading[:] = [(reader, size)]
            stream = iter(reader)
            first = list(itertools.islice(stream, 1))  # which tells the kind of the file
            intake.tallies.formats[reader.kind] += 1
            yield from itertools.chain(first, stream)
            reading.clear()
            done += size

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        task, shown = bar.add_task("Tokenising", total=sum(sizes)), time.monotonic()
        for document in encode(intake.items(records()), intake.tokenizer):
            yield document
            if time.monotonic() - shown > 0.2:
                bar.update(task, completed=done + sum(reader.share_done * size for reader, size in reading))
                shown = time.monotonic()


def _write(folder: Path, documents: Iterable[Document], intake: Intake, paths: Sequence[Path]) -> str:
    lengths, kinds, keys = array.array("q"), array.array("B"), array.array("I")
    length = 0
    with (folder / "ids").open("wb", 1 << 20) as ids, (folder / "is_target").open("wb", 1 << 20) as is_target:
        for document in documents:
            flags = document.is_target
            if document.is_first:
                flags, length = b"\0" + flags[1:], 0  # nothing predicts the first token
            if document.is_last:
                flags = flags.rstrip(b"\0")  # what follows the last target changes no loss
            kept = document.ids[: len(flags)]
            length += len(kept)
            ids.write(kept.data)
            is_target.write(flags[: len(kept)])
            if document.is_last and length:
                lengths.append(length)
                kinds.append(document.kind)
                keys.append(document.key)
            elif document.is_last:
                intake.tallies.dropped[NO_TARGET_REASON] += 1
    if not lengths:
        reasons = " or ".join(intake.tallies.dropped) or NO_TARGET_REASON
        why = intake.tallies.first_bad_record or f"its records are {reasons}."
        raise UserError(f"{paths[0]}{' and the rest' * (len(paths) > 1)} has nothing to learn from: {why}")
    for name, values in (("lengths", lengths), ("kinds", kinds), ("keys", keys)):
        (folder / name).write_bytes(values.tobytes())
    fingerprint = digest([file_digest(folder / name) for name in _ARRAYS if name != "keys"])
    occurs = np.zeros(intake.vocab_size, bool)
    with (folder / "ids").open("rb") as ids:
        while chunk := ids.read(1 << 22):
            occurs[np.frombuffer(chunk, np.uint32)] = True
    added = [token for token in sorted(intake.tokenizer.backend.get_added_tokens_decoder()) if occurs[token]]
    summary = {
        "sizes": _sizes(folder),
        "tallies": vars(intake.tallies),
        "added_tokens": added,
        "fingerprint": fingerprint,
    }
    write_json(folder / "summary.json", summary)
    return fingerprint


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _ARRAYS}


def _is_whole(folder: Path) -> bool:
    try:
        return read_json_object(folder / "summary.json").get("sizes") == _sizes(folder)
    except (UserError, OSError):
        return False


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    for left in parent.glob(".partial-*"):  # by a process that was killed
        with contextlib.suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as temporary:
        (Path(temporary) / "corpus").mkdir()
        yield Path(temporary) / "corpus"


def _publish(partial: Path, folder: Path) -> None:
    """A rename cannot replace a folder, so of several processes the first wins, and the others use its work."""
    if folder.exists() and not _is_whole(folder):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        partial.rename(folder)
    except OSError:
        if not _is_whole(folder):
            raise
