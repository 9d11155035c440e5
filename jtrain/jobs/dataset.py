"""The rows that a config names."""

import datetime
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA, DataSettings, Settings
from jtrain.data.batches import BatchSource, CurriculumBatches, EachOnce, EpochBatches, Mixture, StepShape
from jtrain.data.cache import Corpus, count_shared, load_corpus, remark_on
from jtrain.data.examples import Columns
from jtrain.data.packing import Sequences, SourceSequences, Spans, pack_in_order, pack_tightly, split
from jtrain.data.preprocess import Intake, Kind, Transform
from jtrain.data.sources import find_files
from jtrain.data.turns import ChatOptions
from jtrain.errors import UserError
from jtrain.jobs.model_files import ModelFiles, require_positions

READING = 2
"""Rises when a release gives some records other tokens, so that a resume can say so. A checkpoint without it has 1."""


@dataclass(frozen=True)
class DataSet:
    """Nothing is read until `train` or `val` is asked for."""

    settings: Settings
    model: ModelFiles
    transform: Transform | None = None
    date: datetime.date | None = None
    """For a template that writes today's."""

    @functools.cached_property
    def train(self) -> Sequences:
        data, training = self.settings.data, self.settings.training
        pack = None if not data.packing else pack_tightly if training.shuffle else pack_in_order
        rows = self._rows([(name, corpus, parts[0]) for name, corpus, parts in self._training_sources], pack)
        if rows.is_chat and not self.model.tokenizer.end_of_turn_ids():
            messages.warn(
                "The chat template ends a reply with no special token, so the model will not learn to stop. Add its "
                f"end, {self._turn_end()!r}, with data.add_tokens, or use another template."
            )
        if not rows.is_chat:
            self._warn_of_chat_keys(rows)
        return rows

    def _warn_of_chat_keys(self, rows: Sequences) -> None:
        for name in ("train_on", "system", "template_vars", "overlong"):
            if getattr(self.settings.data, name) == getattr(DataSettings, name):
                continue
            # It applies to a prompt and completion with no template too.
            if name == "train_on" and any((source.corpus.kinds != Kind.DOCUMENT).any() for source in rows.sources):
                continue
            messages.warn(f"data.{name} has no effect, because the training data has no conversations.")

    def _turn_end(self) -> str:
        template = self.model.tokenizer.template
        return template.ending.end.strip() if template else ""

    def warn_of_overlap(self) -> None:
        """`data.val_fraction` keeps twins on one side, so only `data.val` can have any."""
        if self.val is None or self.settings.data.val_fraction:
            return
        held_out = self.val.sources[0]
        for source in self.train.sources:
            if shared := count_shared(source.corpus, held_out.corpus):
                messages.warn(
                    f"{shared:,} records of the validation data ({held_out.name}) are also in the training data "
                    f"({source.name}), so the validation loss will look better than it is."
                )

    @functools.cached_property
    def val(self) -> Sequences | None:
        """Always packed: records cannot see each other, so it changes only the time."""
        data = self.settings.data
        if data.val_fraction:
            return self._rows(
                [(name, corpus, parts[1]) for name, corpus, parts in self._training_sources], pack_tightly
            )
        if not self._val_files:
            return None
        name = data.val or SAMPLE_DATA
        corpus = self._corpus(name, self._val_files, Columns(data.input_column, data.output_column))
        return self._rows([(name, corpus, Spans.of(corpus))], pack_tightly)

    @functools.cached_property
    def _val_files(self) -> list[Path]:
        data = self.settings.data
        is_sample = data.train == SAMPLE_DATA and not data.mixture and not self.settings.training.curriculum
        return find_files(data.val or SAMPLE_DATA, "val", "data.val") if data.val or is_sample else []

    def feed(self, shape: StepShape) -> BatchSource:
        rows, training = self.train, self.settings.training
        seed, sizes = training.seed if training.shuffle else None, list(map(len, rows.sources))
        if stages := training.curriculum:
            orders = (EachOnce(size, seed, int(first)) for size, first in zip(sizes, rows.first_sequence, strict=False))
            last_steps = [stage.until_step for stage in stages if stage.until_step]
            return CurriculumBatches(
                [EpochBatches(rows, order, shape) for order in orders], [s.data for s in stages], last_steps
            )
        weights = [part.weight for part in self.settings.data.mixture]
        return EpochBatches(rows, Mixture(sizes, weights, seed) if weights else EachOnce(len(rows), seed), shape)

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
            files = find_files(name, "train", key if listed else "data.train", held_out=self._val_files)
            corpus = self._corpus(name, files, columns, data.max_records)
            parts = split(corpus, data.val_fraction, data.seq_len, name) if data.val_fraction else (Spans.of(corpus),)
            sources.append((name, corpus, parts))
        return sources

    def _corpus(self, name: str, files: list[Path], columns: Columns, max_records: int | None = None) -> Corpus:
        data, model = self.settings.data, self.model
        require_positions(self.settings, model.arch)
        split_above = data.seq_len if data.overlong == "split" else None
        intake = Intake(
            columns,
            model.tokenizer,
            model.arch.vocab_size,
            data.skip_bad_records,
            self.transform,
            ChatOptions(data.train_on, data.system, split_above, self.date),
            max_records,
        )
        corpus = load_corpus(files, intake, data.encoding)
        remark_on(name, corpus.tallies)
        return corpus

    def _rows(self, sources: list[tuple[str, Corpus, Spans]], pack: Any) -> Sequences:
        seq_len = self.settings.data.seq_len
        rows = Sequences([SourceSequences(*source, seq_len, pack) for source in sources], seq_len)
        for source in (source for source in rows.sources if source.too_long):
            can_split = source.corpus.is_chat and self.settings.data.overlong == "drop"
            advice = " data.overlong=split cuts a conversation between turns." if can_split else ""
            messages.warn(
                f"{source.name}: dropped {source.too_long:,} of {len(source.record_lengths):,} records that are longer "
                f"than data.seq_len ({seq_len}). The longest has {source.record_lengths.max():,} tokens.{advice}"
            )
        return rows
