"""The tokens of some files, made once and then memory-mapped from a cache.

What a user should hear about their data before it is trained on.
"""

import array
import hashlib
import itertools
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.progress

from jtrain import messages
from jtrain.data.examples import NO_TARGET_REASON
from jtrain.data.preprocess import Document, Intake, Kind, Tallies, encode
from jtrain.data.readers.binary import Vocabulary
from jtrain.data.readers.files import Reader, kind_suffix
from jtrain.data.record import Record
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


# Fields that say where a record is from, and not what it means.
_HARMLESS = re.compile(
    r"(.*_)?(id|idx|index|uid|uuid|hash|url|source|timestamp|date|lang|language|license)"
    r"|unnamed:_0|__index_level_\d+__|created(_at)?|category|topic|tags|dataset|split|model(_name)?|meta(data)?"
)
_TEXT_LABELS = ("label", "labels", "target", "class", "answer", "output", "summary")
_MOST_NAMED = 12


def remark_on(name: str, tallies: Tallies) -> None:
    """`name` is that of the source."""
    for reason, count in tallies.dropped.items():
        first = f" The first: {tallies.first_bad_record}" if reason == "bad" else ""
        messages.warn(f"{name}: left out {count:,} records that are {reason}.{first}")
    _remark_on_unused(name, tallies)
    if tallies.empty_replies:
        messages.warn(f"{name}: {tallies.empty_replies:,} empty replies are left out of the targets.")
    if tallies.empty_prompts:
        messages.warn(f"{name}: {tallies.empty_prompts:,} conversations have an empty prompt. They are kept.")
    if tallies.quoting_special_tokens:
        messages.warn(
            f"{name}: {tallies.quoting_special_tokens:,} conversations have the text of a special token in a "
            "user's, system or tool message. It becomes that token, as in transformers."
        )
    if tallies.starting_inside_token:
        messages.warn(
            f"{name}: in {tallies.starting_inside_token:,} conversations, the start of a reply and the whitespace that "
            "ends its prompt make one token, which generation never sees. Strip replies that begin with a newline. For "
            "replies without reasoning, switch it off: data.template_vars='{enable_thinking: false}'."
        )
    if tallies.several_examples:
        messages.note(
            f"{name}: {tallies.several_examples:,} conversations become several examples each, so that every turn "
            "has the context that it would have at generation, or fits data.seq_len."
        )


def _remark_on_unused(name: str, tallies: Tallies) -> None:
    unused = {key: count for key, count in tallies.unused_columns.items() if not _HARMLESS.fullmatch(key)}
    if not unused:
        return
    listed = ", ".join(f"{key} in {count:,}" for key, count in list(unused.items())[:_MOST_NAMED])
    more = f", and {len(unused) - _MOST_NAMED} more" if len(unused) > _MOST_NAMED else ""
    advice = ""
    if "text" in tallies.forms and (labels := [key for key in _TEXT_LABELS if key in unused]):
        advice = (
            f" The model learns to continue the text. For it to answer with the {labels[0]}, set "
            f"data.input_column=text and data.output_column={labels[0]}."
        )
    messages.warn(f"{name}: these keys have no effect on training: {listed} records{more}.{advice}")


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
    """Each as its key and a digest of its tokens."""
    stops = np.cumsum(corpus.lengths)
    for index in np.flatnonzero(np.isin(corpus.keys, keys)):
        ids = corpus.ids[stops[index] - corpus.lengths[index] : stops[index]]
        yield int(corpus.keys[index]), hashlib.sha256(ids.data).digest()
