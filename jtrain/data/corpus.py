"""The tokens of some files, made once and then memory-mapped from a cache."""

import array
import itertools
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.progress

from jtrain import messages
from jtrain.data.encoding import Document, Kind, encode
from jtrain.data.examples import NO_TARGET_REASON
from jtrain.data.formats.llmq import Vocabulary
from jtrain.data.intake import Intake, Tallies
from jtrain.data.record import Record
from jtrain.data.records import Reader, kind_suffix
from jtrain.errors import UserError
from jtrain.files import (
    cache_folder,
    digest,
    file_digest,
    input_digest,
    partial_beside,
    publish,
    read_cached,
    remember_digest,
    remove_partials,
    write_cached,
)

_CACHE_VERSION = 6  # raise it whenever the same input would give other files
_ARRAYS = {"ids": np.uint32, "is_target": np.bool_, "lengths": np.int64, "kinds": np.uint8, "keys": np.uint32}
_SUMMARY = "summary.json"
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
    summary = None if intake.transform else _intact_summary(folder)
    if summary is None:
        try:
            remove_partials(folder.parent, idle_seconds=_ABANDONED_SECONDS)
            with partial_beside(folder) as partial:
                partial.mkdir()
                summary = _write(partial, _documents(paths, intake, encoding), intake, paths)
                folder = folder.with_name(digest(key, summary["sha256"])) if intake.transform else folder
                if not (intake.transform and _intact_summary(folder)):
                    _publish(partial, folder, summary["sha256"])
        except OSError as error:
            if hasattr(error, "__notes__"):  # the transform's own
                raise
            raise UserError(f"Cannot write {folder}: {error.strerror}. Free space, or set JTRAIN_CACHE_DIR.") from None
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


def _write(folder: Path, documents: Iterable[Document], intake: Intake, paths: Sequence[Path]) -> dict[str, Any]:
    """Returns the summary."""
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
    hashes = {name: file_digest(folder / name) for name in _ARRAYS}
    occurs = np.zeros(intake.vocab_size, bool)
    with (folder / "ids").open("rb") as ids:
        while chunk := ids.read(1 << 22):
            occurs[np.frombuffer(chunk, np.uint32)] = True
    added = [token for token in sorted(intake.tokenizer.backend.get_added_tokens_decoder()) if occurs[token]]
    summary = {
        "sha256": hashes,
        "tallies": vars(intake.tallies),
        "added_tokens": added,
        "fingerprint": digest([hashes[name] for name in _ARRAYS if name != "keys"]),
    }
    write_cached(folder / _SUMMARY, summary)
    return json.loads(json.dumps(summary))  # as it will be read back


def _intact_summary(folder: Path) -> dict[str, Any] | None:
    """None unless every file is as it was written."""
    if not folder.exists():
        return None
    summary = read_cached(folder / _SUMMARY)
    damaged = [_SUMMARY]
    if summary:
        hashes = {name: input_digest(folder / name) for name in _ARRAYS if (folder / name).is_file()}
        damaged = [name for name in _ARRAYS if hashes.get(name) != summary["sha256"][name]]
    if damaged:
        messages.warn(f"The token cache {folder} is damaged ({', '.join(damaged)}), so it is made again.")
        return None
    return summary


def _publish(partial: Path, folder: Path, hashes: dict[str, str]) -> None:
    try:
        publish(partial, folder)
    except OSError:
        if not folder.is_dir():
            raise
        # It is damaged, or another process was faster. File by file, so that none is ever missing for a reader.
        for name in (*_ARRAYS, _SUMMARY):
            publish(partial / name, folder / name)
    for name, sha256 in hashes.items():
        remember_digest(folder / name, sha256)
