"""The training and validation sequences that a config names, with what a user should hear about them."""

import dataclasses
import datetime
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA, DataSettings, Settings
from jtrain.data.batches import (
    BatchSource,
    CurriculumBatches,
    EachOnce,
    EpochBatches,
    Mixture,
    SequenceSource,
    StepShape,
)
from jtrain.data.chat_turns import ChatOptions
from jtrain.data.corpus import Corpus, Spans, count_shared, load_corpus, split_for_validation
from jtrain.data.documents import Kind, RecordCounts
from jtrain.data.packing import Packer, Sequences, SourceSequences, pack_in_order, pack_tightly
from jtrain.data.preprocess import Preprocessor, Transform
from jtrain.data.prompts import Prompt, PromptReader
from jtrain.data.record_forms import Columns
from jtrain.data.sources import find_files
from jtrain.errors import UserError
from jtrain.jobs.model_files import ModelFiles, require_positions

READING = 2
"""Rises when a release gives some records other tokens, so that a resume can say so. A checkpoint without it has 1."""

# Fields that say where a record is from, and not what it means.
_HARMLESS = re.compile(
    r"(.*_)?(id|idx|index|uid|uuid|hash|url|source|timestamp|date|lang|language|license)"
    r"|unnamed:_0|__index_level_\d+__|created(_at)?|category|topic|tags|dataset|split|model(_name)?|meta(data)?"
)
_TEXT_LABELS = ("label", "labels", "target", "class", "answer", "output", "summary")
_MOST_NAMED = 12


@dataclass(frozen=True)
class DataFiles:
    """Which files a config names for what, and in which order training takes what they hold."""

    settings: Settings
    model: ModelFiles
    transform: Transform | None = None
    date: datetime.date | None = None
    """For a chat template that writes today's date."""

    @property
    def has_validation(self) -> bool:
        return bool(self.settings.data.val_fraction or self._val_files)

    @property
    def _columns(self) -> Columns:
        data, objective = self.settings.data, self.settings.objective
        expected = "pairs" if objective.takes_pairs else "prompts" if objective.samples else ""
        return Columns(data.input_column, data.output_column, expected)

    @property
    def _sample(self) -> str:
        """On-policy distillation takes the prompts of the conversations."""
        return "" if self.settings.objective.on_policy else self._columns.expected

    @functools.cached_property
    def _val_files(self) -> list[Path]:
        data = self.settings.data
        is_sample = data.train == SAMPLE_DATA and not data.mixture and not self.settings.training.curriculum
        return (
            find_files(data.val or SAMPLE_DATA, "val", "data.val", sample=self._sample) if data.val or is_sample else []
        )

    @functools.cached_property
    def _training_files(self) -> list[tuple[str, list[Path], Columns]]:
        data, stages = self.settings.data, self.settings.training.curriculum
        usual, key = self._columns, "training.curriculum" if stages else "data.mixture"
        listed = [
            (p.data, Columns(p.input_column, p.output_column, usual.expected) if p.input_column else usual)
            for p in stages or data.mixture
        ]
        if listed and data.train not in (None, SAMPLE_DATA, *(name for name, _ in listed)):
            messages.warn(f"{key} names the data, so data.train ({data.train}) is not used.")
        if not listed and not data.train:
            raise UserError(f"Set data.train to a file or folder, or to {SAMPLE_DATA} for the built-in sample.")
        return [
            (name, find_files(name, "train", key if listed else "data.train", self._val_files, self._sample), columns)
            for name, columns in listed or [(str(data.train), usual)]
        ]

    def _batches(self, train: SequenceSource, sizes: list[int], shape: StepShape, steps_each: int = 1) -> BatchSource:
        """`sizes` are the sources'. Each batch will serve `steps_each` steps."""
        training = self.settings.training
        seed, stages = training.seed if training.shuffle else None, training.curriculum
        if stages:
            orders = (EachOnce(size, seed, sum(sizes[:index])) for index, size in enumerate(sizes))
            batches = [EpochBatches(train, order, shape) for order in orders]
            last_steps = [stage.until_step // steps_each for stage in stages if stage.until_step]
            return CurriculumBatches(batches, [stage.data for stage in stages], last_steps)
        weights = [part.weight for part in self.settings.data.mixture]
        return EpochBatches(train, Mixture(sizes, weights, seed) if weights else EachOnce(len(train), seed), shape)


@dataclass(frozen=True)
class DataSet(DataFiles):
    """Nothing is read until `train` or `val` is asked for."""

    @functools.cached_property
    def train(self) -> Sequences:
        pack = pack_tightly if self.settings.training.shuffle else pack_in_order
        sources = [(name, corpus, parts[0]) for name, corpus, parts in self._training_sources]
        sequences = self._pack(sources, pack if self.settings.data.packing else None)
        if sequences.is_chat and not self.model.tokenizer.end_of_turn_ids():
            template = self.model.tokenizer.template
            end = template.ending.end.strip() if template else ""
            messages.warn(
                "The chat template ends a reply with no special token, so the model will not learn to stop. Add its "
                f"end, {end!r}, with data.add_tokens, or use another template."
            )
        if not sequences.is_chat:
            self._warn_of_chat_keys(sequences)
        return sequences

    @functools.cached_property
    def val(self) -> Sequences | None:
        """Always packed: records cannot see each other, so it changes only the time."""
        data = self.settings.data
        if data.val_fraction:
            sources = [(name, corpus, parts[1]) for name, corpus, parts in self._training_sources]
            return self._pack(sources, pack_tightly)
        if not self._val_files:
            return None
        name = data.val or SAMPLE_DATA
        corpus = self._corpus(name, self._val_files, self._columns)
        return self._pack([(name, corpus, Spans.of(corpus))], pack_tightly)

    def val_prompts(self, reader: PromptReader) -> Iterator[Prompt]:
        """The validation records in their files' order. They are read again, since a corpus has only their tokens."""
        data, reader = self.settings.data, dataclasses.replace(reader, transform=self.transform)
        if not data.val_fraction:
            yield from dataclasses.replace(reader, columns=self._columns).read_files(self._val_files, data.encoding)
            return
        for (_, files, columns), (_, corpus, parts) in zip(self._training_files, self._training_sources, strict=True):
            is_held_out = np.isin(Spans.of(corpus).starts, parts[1].starts)
            keys = set(corpus.keys[is_held_out].tolist())
            # Training has judged the records, as far as it reads them.
            own = dataclasses.replace(reader, columns=columns, skip_bad_records=True)
            yield from own.read_files(files, data.encoding, keys)

    def batches(self, shape: StepShape) -> BatchSource:
        return self._batches(self.train, list(map(len, self.train.sources)), shape)

    def order(self) -> list[Any]:
        """What, besides the tokens and the shuffling, decides which sequences a cursor means. Checkpoints store it."""
        data, training = self.settings.data, self.settings.training
        stages = [(stage.until_step, data.batch_size * training.gradient_accumulation) for stage in training.curriculum]
        return [data.seq_len, data.packing, data.val_fraction, [part.weight for part in data.mixture], stages]

    def warn_of_overlap(self) -> None:
        """`data.val_fraction` keeps duplicates on one side, so only `data.val` can have any."""
        if self.val is None or self.settings.data.val_fraction:
            return
        held_out = self.val.sources[0]
        for source in self.train.sources:
            shared = count_shared(source.corpus, held_out.corpus)
            if shared:
                messages.warn(
                    f"{shared:,} records of the validation data ({held_out.name}) are also in the training data "
                    f"({source.name}), so the validation loss will look better than it is."
                )

    def _warn_of_chat_keys(self, sequences: Sequences) -> None:
        for name in ("train_on", "system", "template_vars", "overlong"):
            if getattr(self.settings.data, name) == getattr(DataSettings, name):
                continue
            # It applies to a prompt and completion with no template too.
            if name == "train_on" and any((part.corpus.kinds != Kind.DOCUMENT).any() for part in sequences.sources):
                continue
            messages.warn(f"data.{name} has no effect, because the training data has no conversations.")

    @functools.cached_property
    def _training_sources(self) -> list[tuple[str, Corpus, tuple[Spans, ...]]]:
        data = self.settings.data
        sources: list[tuple[str, Corpus, tuple[Spans, ...]]] = []
        for name, files, columns in self._training_files:
            corpus = self._corpus(name, files, columns, data.max_records)
            if data.val_fraction:
                sources.append((name, corpus, split_for_validation(corpus, data.val_fraction, data.seq_len, name)))
            else:
                sources.append((name, corpus, (Spans.of(corpus),)))
        return sources

    def _corpus(self, name: str, files: list[Path], columns: Columns, max_records: int | None = None) -> Corpus:
        data, model = self.settings.data, self.model
        require_positions(self.settings, model.arch)
        split_above = data.seq_len if data.overlong == "split" else None
        chat = ChatOptions(data.train_on, data.system, split_above, self.date)
        preprocessor = Preprocessor(
            columns,
            model.tokenizer,
            model.arch.vocab_size,
            data.skip_bad_records,
            self.transform,
            chat,
            max_records,
        )
        corpus = load_corpus(files, preprocessor, data.encoding)
        _report_tallies(name, corpus.tallies)
        return corpus

    def _pack(self, sources: list[tuple[str, Corpus, Spans]], pack: Packer | None) -> Sequences:
        seq_len = self.settings.data.seq_len
        sequences = Sequences([SourceSequences(*source, seq_len, pack) for source in sources], seq_len)
        for source in (source for source in sequences.sources if source.too_long):
            can_split = (
                source.corpus.is_chat and not source.corpus.holds_pairs and self.settings.data.overlong == "drop"
            )
            advice = " data.overlong=split cuts a conversation between turns." if can_split else ""
            advice += " A pair counts its prompt once, and both replies." if source.corpus.holds_pairs else ""
            messages.warn(
                f"{source.name}: dropped {source.too_long:,} of {len(source.record_lengths):,} records that are longer "
                f"than data.seq_len ({seq_len}). The longest has {source.record_lengths.max():,} tokens.{advice}"
            )
        return sequences


def _report_tallies(name: str, tallies: RecordCounts) -> None:
    """Tells the user what was left out of the source `name`, or is odd in it."""
    for reason, count in tallies.dropped.items():
        first = f" The first: {tallies.first_bad_record}" if reason == "bad" else ""
        messages.warn(f"{name}: left out {count:,} records that are {reason}.{first}")
    _warn_of_unused_keys(name, tallies)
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


def _warn_of_unused_keys(name: str, tallies: RecordCounts) -> None:
    unused = {key: count for key, count in tallies.unused_columns.items() if not _HARMLESS.fullmatch(key)}
    if not unused:
        return
    listed = ", ".join(f"{key} in {count:,}" for key, count in list(unused.items())[:_MOST_NAMED])
    more = f", and {len(unused) - _MOST_NAMED} more" if len(unused) > _MOST_NAMED else ""
    advice = ""
    labels = [key for key in _TEXT_LABELS if key in unused]
    if labels and "text" in tallies.forms:
        advice = (
            f" The model learns to continue the text. For it to answer with the {labels[0]}, set "
            f"data.input_column=text and data.output_column={labels[0]}."
        )
    messages.warn(f"{name}: these keys have no effect on training: {listed} records{more}.{advice}")
