"""A corpus: the tokens of some files, memory-mapped from a cache, and its validation split."""

import array
import functools
import hashlib
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rich.console
import rich.progress

from jtrain import messages
from jtrain.data.documents import Document, Kind, RecordCounts
from jtrain.data.preprocess import Preprocessor
from jtrain.data.readers import Record
from jtrain.data.readers.binary import Vocabulary
from jtrain.data.readers.formats import Reader, format_suffix
from jtrain.data.record_forms import NO_TARGET_REASON, PROMPTS_ADVICE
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

_CACHE_VERSION = 7  # raise it whenever the same input would give other files
# A stored format, apart from `Corpus`'s field names: the cache's files and their types. Every checkpoint has a data
# fingerprint made from the bytes of `_FINGERPRINTED`, in this order. Change either, and no existing run resumes.
_ARRAYS = {"ids": np.uint32, "is_target": np.bool_, "lengths": np.int64, "kinds": np.uint8, "keys": np.uint32}
_ARRAYS["splits"] = np.int32
_FINGERPRINTED = ("ids", "is_target", "lengths", "kinds")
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
    keys: np.ndarray  # for each document, a hash of its record
    splits: np.ndarray  # for each document, its `Document.splits`
    tallies: RecordCounts
    added_tokens: list[int]
    """The tokenizer's added tokens, special or not, that occur."""
    fingerprint: str
    """A hash of the tokens, so that saving a file another way does not change it."""

    @property
    def is_chat(self) -> bool:
        return bool((self.kinds == Kind.CONVERSATION).any())

    @property
    def holds_pairs(self) -> bool:
        return bool(self.splits[0, 0])

    def splits_at(self, start: int) -> list[int]:
        """Those of the document that starts there."""
        return self.splits[self._stops.searchsorted(start, "right")].tolist()

    @functools.cached_property
    def _stops(self) -> np.ndarray:
        return np.cumsum(self.lengths)


def load_corpus(paths: Sequence[Path], preprocessor: Preprocessor, encoding: str | None = None) -> Corpus:
    """Reads the cache, or fills it. With a transform the files are always read, for the function may have changed."""
    files = [(input_digest(path), format_suffix(path)) for path in paths]
    key = digest(_CACHE_VERSION, files, encoding, preprocessor.fingerprint())
    folder = cache_folder("tokens") / key
    summary = None if preprocessor.transform else _intact_summary(folder)
    if summary is None:
        try:
            remove_partials(folder.parent, idle_seconds=_ABANDONED_SECONDS)
            with partial_beside(folder) as partial:
                partial.mkdir()
                summary = _write(partial, _documents(paths, preprocessor, encoding), preprocessor, paths)
                folder = folder.with_name(digest(key, summary["sha256"])) if preprocessor.transform else folder
                if not (preprocessor.transform and _intact_summary(folder)):
                    _publish(partial, folder, summary["sha256"])
        except OSError as error:
            if hasattr(error, "__notes__"):  # the transform's own
                raise
            raise UserError(f"Cannot write {folder}: {error.strerror}. Free space, or set JTRAIN_CACHE_DIR.") from None
    arrays = {name: np.asarray(np.memmap(folder / name, dtype, "r")) for name, dtype in _ARRAYS.items()}
    return Corpus(
        folder,
        ids=arrays["ids"],
        is_target=arrays["is_target"],
        lengths=arrays["lengths"],
        kinds=arrays["kinds"],
        keys=arrays["keys"],
        splits=arrays["splits"].reshape(-1, 2),
        tallies=RecordCounts(**summary["tallies"]),
        added_tokens=summary["added_tokens"],
        fingerprint=summary["fingerprint"],
    )


def _documents(paths: Sequence[Path], preprocessor: Preprocessor, encoding: str | None) -> Iterator[Document]:
    vocabulary = Vocabulary(preprocessor.tokenizer.size, preprocessor.tokenizer.end_of_text_ids())
    is_header = None if preprocessor.transform else preprocessor.columns.is_header
    sizes, done = [path.stat().st_size for path in paths], 0
    reading: list[tuple[Reader, int]] = []

    def records() -> Iterator[Record]:
        nonlocal done
        for path, size in zip(paths, sizes, strict=True):
            reader = Reader(path, is_header, encoding, vocabulary)
            reading[:] = [(reader, size)]
            stream = iter(reader)
            first = list(itertools.islice(stream, 1))  # which tells the file's format
            preprocessor.tallies.formats[reader.format] += 1
            yield from itertools.chain(first, stream)
            reading.clear()
            done += size

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        task, shown = bar.add_task("Tokenising", total=sum(sizes)), time.monotonic()
        for document in preprocessor.documents(records()):
            yield document
            if time.monotonic() - shown > 0.2:
                bar.update(task, completed=done + sum(reader.share_done() * size for reader, size in reading))
                shown = time.monotonic()


def _write(
    folder: Path, documents: Iterable[Document], preprocessor: Preprocessor, paths: Sequence[Path]
) -> dict[str, Any]:
    """Writes the arrays and their summary, and returns the summary."""
    lengths, kinds, keys, splits = array.array("q"), array.array("B"), array.array("I"), array.array("i")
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
                splits.extend(document.splits)
            elif document.is_last:
                preprocessor.tallies.dropped[NO_TARGET_REASON] += 1
    if not lengths:
        reasons = " or ".join(preprocessor.tallies.dropped) or NO_TARGET_REASON
        why = preprocessor.tallies.first_bad_record or f"its records are {reasons}."
        if reasons == NO_TARGET_REASON and not preprocessor.reads_pairs:
            why += f" {PROMPTS_ADVICE}"
        name = f"{paths[0]} and the rest" if len(paths) > 1 else str(paths[0])
        raise UserError(f"{name} has nothing to learn from: {why}")
    for name, values in (("lengths", lengths), ("kinds", kinds), ("keys", keys), ("splits", splits)):
        (folder / name).write_bytes(values.tobytes())
    hashes = {name: file_digest(folder / name) for name in _ARRAYS}
    occurs = np.zeros(preprocessor.vocab_size, bool)
    with (folder / "ids").open("rb") as ids:
        for chunk in iter(lambda: ids.read(1 << 22), b""):
            occurs[np.frombuffer(chunk, np.uint32)] = True
    added = [token for token in sorted(preprocessor.tokenizer.backend.get_added_tokens_decoder()) if occurs[token]]
    summary = {
        "sha256": hashes,
        "tallies": vars(preprocessor.tallies),
        "added_tokens": added,
        "fingerprint": digest([hashes[name] for name in _FINGERPRINTED]),
    }
    write_cached(folder / _SUMMARY, summary)
    return json.loads(json.dumps(summary))  # as it will be read back


def _intact_summary(folder: Path) -> dict[str, Any] | None:
    """The summary, or None unless every file is as it was written."""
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


class Spans(NamedTuple):
    """Documents, or parts of them, in a corpus."""

    starts: np.ndarray
    lengths: np.ndarray
    may_split: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus) -> "Spans":
        may_split = (corpus.kinds == Kind.DOCUMENT) & (not corpus.holds_pairs)
        return cls(np.cumsum(corpus.lengths) - corpus.lengths, corpus.lengths, may_split)

    def where(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(array[chosen] for array in self))


def split_for_validation(corpus: Corpus, fraction: float, seq_len: int, source: str) -> tuple[Spans, Spans]:
    """The training and validation parts. A record's side depends on its content alone, so duplicates stay together.

    A document that is itself more than the share, such as a book in one file, gives up its end instead.
    """
    spans = Spans.of(corpus)
    is_book = spans.may_split & (spans.lengths > max(fraction * spans.lengths.sum(), seq_len))
    held = (_uniform(corpus.keys) < fraction) & ~is_book if is_book.any() else hold_out(corpus.keys, fraction, source)
    tails = np.where(is_book, np.clip(np.rint(fraction * spans.lengths), 1, spans.lengths - 2), 0).astype(np.int64)
    train = spans._replace(lengths=spans.lengths - tails)
    # A tail begins one token early, because its first is no target.
    cut = np.where(is_book, spans.lengths - tails - 1, 0)
    return train.where(~held), Spans(spans.starts + cut, spans.lengths - cut, spans.may_split).where(held | is_book)


def hold_out(keys: np.ndarray, fraction: float, source: str) -> np.ndarray:
    """Which records to validate on, by their hashes: at least one, and not all."""
    draws = _uniform(keys)
    held = (draws < fraction) | (draws == draws.min())
    if held.all():
        raise UserError(f"{source} has too few different records for data.val_fraction. Add some, or set data.val.")
    return held


def _uniform(keys: np.ndarray) -> np.ndarray:
    """Maps hashes evenly to [0, 1). Checksums of similar texts are related, which multiplying and folding undoes."""
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(11)) / 2.0**53


def count_shared(train: Corpus, val: Corpus) -> int:
    """How many records of `val` are in `train`. Their hashes find candidates, and their tokens decide."""
    known: dict[int, set[bytes]] = defaultdict(set)
    for key, tokens in _documents_with_keys(train, val.keys):
        known[key].add(tokens)
    count, last = 0, (-1, b"")
    for key, tokens in _documents_with_keys(val, np.array(list(known), np.uint32)):
        is_further_example = key == last[0] and tokens != last[1]  # of one conversation
        if tokens in known[key] and not is_further_example:
            count, last = count + 1, (key, tokens)
    return count


def _documents_with_keys(corpus: Corpus, keys: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """The key, and a digest of the tokens, of each document whose key is in `keys`."""
    stops = np.cumsum(corpus.lengths)
    for index in np.flatnonzero(np.isin(corpus.keys, keys)):
        ids = corpus.ids[stops[index] - corpus.lengths[index] : stops[index]]
        yield int(corpus.keys[index]), hashlib.sha256(ids.data).digest()
