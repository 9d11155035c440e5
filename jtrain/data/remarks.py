"""What a user should hear about their data before it is trained on."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jtrain import messages
from jtrain.data.corpus import Corpus
from jtrain.data.intake import Tallies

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
