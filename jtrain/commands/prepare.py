"""`jtrain prepare`: what a config's data looks like once it is tokenised and packed."""

import itertools
from typing import Any

import numpy as np

from jtrain.config.schema import Settings
from jtrain.data.batches import StepShape
from jtrain.data.packing import Sequences, SourceSequences
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError
from jtrain.jobs.dataset import DataSet
from jtrain.jobs.model_files import read_model
from jtrain.run.directory import RunDirectory

_BINS = 10
_SHOWN_TOKENS = 400


def prepare(settings: Settings, examples: int) -> dict[str, Any]:
    if examples < 0:
        raise UserError("--examples must be 0 or more.")
    data = DataSet(settings, read_model(settings), date=RunDirectory(settings.training.output_dir).date())
    batches = data.batches(StepShape(settings.data.batch_size, settings.training.gradient_accumulation))
    train, val = _describe(data.train, data.model.tokenizer, examples), data.val
    data.warn_of_overlap()
    return {
        "train": train,
        "val": _describe(val, data.model.tokenizer, 0) if val else None,
        "steps_per_epoch": batches.steps_per_epoch,
    }


def _describe(sequences: Sequences, tokenizer: Tokenizer, examples: int) -> dict[str, Any]:
    lengths = np.concatenate([source.record_lengths for source in sequences.sources])
    spaced = np.geomspace if lengths.max() > 30 * lengths.min() else np.linspace
    counts, edges = np.histogram(lengths, np.unique(np.rint(spaced(lengths.min(), lengths.max() + 1, _BINS + 1))))
    return {
        "records": sequences.records,
        "tokens": sequences.tokens,
        "targets": sum(map(_count_targets, sequences.sources)),
        "rows": len(sequences),
        "width": sequences.seq_len,
        "packing_efficiency": sequences.tokens / len(sequences) / sequences.seq_len,
        "fingerprint": sequences.fingerprint,
        "lengths": [
            {"from": int(a), "to": int(b) - 1, "records": int(n)}
            for a, b, n in zip(edges, edges[1:], counts, strict=False)
        ],
        "sources": [_describe_source(source, tokenizer, examples) for source in sequences.sources],
    }


def _count_targets(source: SourceSequences) -> int:
    pieces = zip(source.starts.tolist(), source.lengths.tolist(), strict=True)
    return sum(int(np.count_nonzero(source.corpus.is_target[start + 1 : start + length])) for start, length in pieces)


def _describe_source(source: SourceSequences, tokenizer: Tokenizer, examples: int) -> dict[str, Any]:
    tallies, corpus, shown = source.corpus.tallies, source.corpus, []
    for piece in np.argsort(source.starts)[:examples]:
        start, length = source.starts[piece], int(source.lengths[piece])
        window = slice(start, start + min(length, _SHOWN_TOKENS))
        pairs = zip([False, *corpus.is_target[window][1:].tolist()], corpus.ids[window].tolist(), strict=True)
        runs = itertools.groupby(pairs, key=lambda pair: pair[0])
        parts = [{"is_target": flag, "text": tokenizer.decode([token for _, token in run])} for flag, run in runs]
        shown.append({"tokens": length, "is_cut": length > _SHOWN_TOKENS, "parts": parts})
    dropped = {**tallies.dropped, **({"longer than data.seq_len": source.too_long} if source.too_long else {})}
    return {"name": source.name, **vars(tallies), "dropped": dropped, "records": source.records, "examples": shown}
