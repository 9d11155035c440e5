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
from jtrain.jobs.objective import make_objective
from jtrain.jobs.prompt_set import Prompts, PromptSet, SourcePrompts
from jtrain.run.directory import RunDirectory

_BINS = 10
_SHOWN_TOKENS = 400


def prepare(settings: Settings, examples: int) -> dict[str, Any]:
    if examples < 0:
        raise UserError("--examples must be 0 or more.")
    make_objective(settings)  # refuses what training would
    inputs = settings, read_model(settings), None, RunDirectory(settings.training.output_dir).date()
    data = PromptSet(*inputs) if settings.objective.samples else DataSet(*inputs)
    shape = StepShape(settings.data.batch_size, settings.training.gradient_accumulation)
    batches = data.batches() if isinstance(data, PromptSet) else data.batches(shape)
    train, val = _describe(data.train, data.model.tokenizer, examples), data.val
    data.warn_of_overlap()
    return {
        "train": train,
        "val": _describe(val, data.model.tokenizer, 0) if val else None,
        "steps_per_epoch": batches.steps_per_epoch,
    }


def _describe(sequences: Sequences | Prompts, tokenizer: Tokenizer, examples: int) -> dict[str, Any]:
    if isinstance(sequences, Prompts):
        return _describe_prompts(sequences, tokenizer, examples)
    return {
        "records": sequences.records,
        "tokens": sequences.tokens,
        "targets": sum(map(_count_targets, sequences.sources)),
        "rows": len(sequences),
        "width": sequences.seq_len,
        "packing_efficiency": sequences.tokens / len(sequences) / sequences.seq_len,
        "fingerprint": sequences.fingerprint,
        "lengths": _histogram(np.concatenate([source.record_lengths for source in sequences.sources])),
        "sources": [_describe_source(source, tokenizer, examples) for source in sequences.sources],
    }


def _describe_prompts(prompts: Prompts, tokenizer: Tokenizer, examples: int) -> dict[str, Any]:
    """They have no targets, and are packed only once they have completions."""

    def describe(source: SourcePrompts) -> dict[str, Any]:
        shown = [_example(np.array(x.ids), np.zeros(len(x.ids), bool), tokenizer) for x in source.prompts[:examples]]
        return {"name": source.name, "dropped": source.dropped, "records": len(source), "examples": shown}

    return {
        "records": len(prompts),
        "tokens": int(prompts.lengths.sum()),
        "targets": 0,
        **dict.fromkeys(("rows", "width", "packing_efficiency")),
        "fingerprint": prompts.fingerprint,
        "lengths": _histogram(prompts.lengths),
        "sources": list(map(describe, prompts.sources)),
    }


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    spaced = np.geomspace if lengths.max() > 30 * lengths.min() else np.linspace
    counts, edges = np.histogram(lengths, np.unique(np.rint(spaced(lengths.min(), lengths.max() + 1, _BINS + 1))))
    return [
        {"from": int(a), "to": int(b) - 1, "records": int(n)} for a, b, n in zip(edges, edges[1:], counts, strict=False)
    ]


def _example(ids: np.ndarray, is_target: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    pairs = zip(is_target[:_SHOWN_TOKENS].tolist(), ids[:_SHOWN_TOKENS].tolist(), strict=True)
    runs = itertools.groupby(pairs, key=lambda pair: pair[0])
    parts = [{"is_target": flag, "text": tokenizer.decode([token for _, token in run])} for flag, run in runs]
    return {"tokens": len(ids), "is_cut": len(ids) > _SHOWN_TOKENS, "parts": parts}


def _count_targets(source: SourceSequences) -> int:
    pieces = zip(source.starts.tolist(), source.lengths.tolist(), strict=True)
    return sum(int(np.count_nonzero(source.corpus.is_target[start + 1 : start + length])) for start, length in pieces)


def _describe_source(source: SourceSequences, tokenizer: Tokenizer, examples: int) -> dict[str, Any]:
    tallies, corpus, shown = source.corpus.tallies, source.corpus, []
    for piece in np.argsort(source.starts)[:examples]:
        start, length = source.starts[piece], int(source.lengths[piece])
        ids = corpus.ids[start : start + length]
        is_target = np.append(False, corpus.is_target[start + 1 : start + length])
        split = corpus.splits_at(start)[1] or length
        rejected = {"rejected": _example(ids[split:], is_target[split:], tokenizer)} if corpus.holds_pairs else {}
        shown.append(_example(ids[:split], is_target[:split], tokenizer) | rejected)
    dropped = {**tallies.dropped, **({"longer than data.seq_len": source.too_long} if source.too_long else {})}
    return {"name": source.name, **vars(tallies), "dropped": dropped, "records": source.records, "examples": shown}
