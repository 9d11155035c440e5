"""The rows that a config names."""

import functools
from dataclasses import dataclass
from typing import Any

from jtrain import messages
from jtrain.assemble.model import ModelFiles
from jtrain.assemble.program import require_positions
from jtrain.config.schema import SAMPLE_DATA, Settings
from jtrain.data.corpus import Corpus, load_corpus
from jtrain.data.examples import Columns
from jtrain.data.feed import CurriculumFeed, EpochFeed, Feed, StepShape
from jtrain.data.intake import Intake, Transform
from jtrain.data.order import EachOnce, Mixture
from jtrain.data.packing import pack_in_order, pack_tightly
from jtrain.data.rows import Rows, SourceRows
from jtrain.data.sources import find_files
from jtrain.data.split import Spans, split
from jtrain.errors import UserError


@dataclass(frozen=True)
class DataSet:
    """Nothing is read until `train` or `val` is asked for."""

    settings: Settings
    model: ModelFiles
    transform: Transform | None = None

    @functools.cached_property
    def train(self) -> Rows:
        data, training = self.settings.data, self.settings.training
        pack = None if not data.packing else pack_tightly if training.shuffle else pack_in_order
        rows = self._rows([(name, corpus, parts[0]) for name, corpus, parts in self._training_sources], pack)
        if rows.is_chat and not self.model.tokenizer.end_of_turn_ids():
            messages.warn("The chat template ends a reply with no special token, so the model will not learn to stop.")
        return rows

    @functools.cached_property
    def val(self) -> Rows | None:
        """Always packed: records cannot see each other, so it changes only the time."""
        data = self.settings.data
        if data.val_fraction:
            return self._rows(
                [(name, corpus, parts[1]) for name, corpus, parts in self._training_sources], pack_tightly
            )
        is_sample = data.train == SAMPLE_DATA and not data.mixture and not self.settings.training.curriculum
        if not (name := data.val or (SAMPLE_DATA if is_sample else None)):
            return None
        corpus = self._corpus(name, "val", "data.val", Columns(data.input_column, data.output_column))
        return self._rows([(name, corpus, Spans.of(corpus))], pack_tightly)

    def feed(self, shape: StepShape) -> Feed:
        rows, training = self.train, self.settings.training
        seed, sizes = training.seed if training.shuffle else None, list(map(len, rows.sources))
        if stages := training.curriculum:
            orders = (EachOnce(size, seed, int(first)) for size, first in zip(sizes, rows.first_row, strict=False))
            last_steps = [stage.until_step for stage in stages if stage.until_step]
            return CurriculumFeed(
                [EpochFeed(rows, order, shape) for order in orders], [s.data for s in stages], last_steps
            )
        weights = [part.weight for part in self.settings.data.mixture]
        return EpochFeed(rows, Mixture(sizes, weights, seed) if weights else EachOnce(len(rows), seed), shape)

    def order(self) -> list[Any]:
        """What, besides the tokens and the shuffling, decides which rows a cursor means."""
        data, training = self.settings.data, self.settings.training
        stages = [(stage.until_step, data.batch_size * training.gradient_accumulation) for stage in training.curriculum]
        return [data.seq_len, data.packing, data.val_fraction, [part.weight for part in data.mixture], stages]

    @functools.cached_property
    def _training_sources(self) -> list[tuple[str, Corpus, tuple[Spans, ...]]]:
        data, stages = self.settings.data, self.settings.training.curriculum
        usual, key = Columns(data.input_column, data.output_column), "training.curriculum" if stages else "data.mixture"
        listed = [
            (p.data, Columns(p.input_column, p.output_column) if p.input_column else usual)
            for p in stages or data.mixture
        ]
        if listed and data.train not in (None, SAMPLE_DATA, *(name for name, _ in listed)):
            messages.warn(f"{key} names the data, so data.train ({data.train}) is not used.")
        if not listed and not data.train:
            raise UserError(f"Set data.train to a file or folder, or to {SAMPLE_DATA} for the built-in sample.")
        sources: list[tuple[str, Corpus, tuple[Spans, ...]]] = []
        for name, columns in listed or [(str(data.train), usual)]:
            corpus = self._corpus(name, "train", key if listed else "data.train", columns)
            parts = split(corpus, data.val_fraction, data.seq_len, name) if data.val_fraction else (Spans.of(corpus),)
            sources.append((name, corpus, parts))
        return sources

    def _corpus(self, name: str, which: str, key: str, columns: Columns) -> Corpus:
        data, model = self.settings.data, self.model
        require_positions(self.settings, model.arch)
        intake = Intake(columns, model.tokenizer, model.arch.vocab_size, data.skip_bad_records, self.transform)
        corpus = load_corpus(find_files(name, which, key), intake, data.encoding)
        tallies = corpus.tallies
        for reason, count in tallies.dropped.items():
            first = f" The first: {tallies.first_bad_record}" if reason == "bad" else ""
            messages.warn(f"{name}: left out {count:,} records that are {reason}.{first}")
        if tallies.empty_prompts:
            messages.warn(f"{name}: {tallies.empty_prompts:,} conversations have an empty prompt. They are kept.")
        if tallies.quoting_special_tokens:
            messages.warn(
                f"{name}: {tallies.quoting_special_tokens:,} conversations have the text of a special token in a "
                "user's, system or tool message. It becomes that token, as in transformers."
            )
        return corpus

    def _rows(self, sources: list[tuple[str, Corpus, Spans]], pack: Any) -> Rows:
        seq_len = self.settings.data.seq_len
        rows = Rows([SourceRows(*source, seq_len, pack) for source in sources], seq_len)
        for source in (source for source in rows.sources if source.too_long):
            messages.warn(
                f"{source.name}: dropped {source.too_long:,} of {len(source.record_lengths):,} records that are longer "
                f"than data.seq_len ({seq_len}). The longest has {source.record_lengths.max():,} tokens."
            )
        return rows
