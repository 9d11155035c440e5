"""The prompts that a config names, for an objective that samples its own completions. They are held in memory."""

import dataclasses
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA
from jtrain.data.batches import BatchSource, RepeatedBatches, StepShape
from jtrain.data.chat_turns import ChatOptions
from jtrain.data.corpus import hold_out
from jtrain.data.packing import Work
from jtrain.data.pairs import is_pair
from jtrain.data.preprocess import SKIPPING_ADVICE
from jtrain.data.prompts import Prompt, PromptReader
from jtrain.data.record_forms import Columns
from jtrain.errors import UserError
from jtrain.jobs.dataset import DataFiles
from jtrain.jobs.model_files import require_positions
from jtrain.sampling.rollouts import prompts_per_step

_TOO_LONG_REASON = "too long to leave room for a completion in data.seq_len"


@dataclass(frozen=True)
class SourcePrompts:
    name: str
    prompts: list[Prompt]
    dropped: Counter[str]

    def __len__(self) -> int:
        return len(self.prompts)


class Prompts:
    """Those of one or more sources, numbered consecutively. As a `SequenceSource`, its batch is a list of them."""

    def __init__(self, sources: Sequence[SourcePrompts], added_tokens: Iterable[int]) -> None:
        self.sources, self.all = list(sources), [prompt for source in sources for prompt in source.prompts]
        self.lengths = np.array([len(prompt.ids) for prompt in self.all])
        self.is_chat = any(prompt.is_chat for prompt in self.all)
        self.added_tokens = sorted({token for prompt in self.all for token in prompt.ids}.intersection(added_tokens))
        content = hashlib.sha256()
        for prompt in self.all:
            content.update(np.array([len(prompt.ids), prompt.key, *prompt.ids], np.uint32).data)
        self.fingerprint = content.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.all)

    def gather(self, numbers: np.ndarray, serials: np.ndarray) -> list[Prompt]:
        return [self.all[number] for number in numbers.ravel() if number >= 0]

    def work(self, numbers: np.ndarray) -> Work:
        return Work.of((length, ()) for length in self.lengths[numbers].tolist())


@dataclass(frozen=True)
class PromptSet(DataFiles):
    """Nothing is read until `train` or `val` is asked for."""

    @functools.cached_property
    def train(self) -> Prompts:
        return self._joined([parts[0] for parts in self._training_sources])

    @functools.cached_property
    def val(self) -> Prompts | None:
        data = self.settings.data
        if data.val_fraction:
            return self._joined([parts[1] for parts in self._training_sources])
        if not self._val_files:
            return None
        return self._joined([self._read(data.val or SAMPLE_DATA, self._val_files, self._columns)])

    def val_prompts(self, reader: PromptReader) -> Iterator[Prompt]:
        """They have been read as the run's prompts are, whatever the `reader`."""
        return iter(self.val.all if self.val else ())

    def batches(self) -> BatchSource:
        """Of a step's prompts, all in every process."""
        iterations, shape = self.settings.objective.iterations or 1, StepShape(prompts_per_step(self.settings))
        if any((stage.until_step or 0) % iterations for stage in self.settings.training.curriculum):
            raise UserError("In training.curriculum each until_step must be a multiple of objective.iterations.")
        return RepeatedBatches(
            self._batches(self.train, list(map(len, self.train.sources)), shape, iterations), iterations
        )

    def order(self) -> list[Any]:
        settings = self.settings
        stages = [(stage.until_step, prompts_per_step(settings)) for stage in settings.training.curriculum]
        weights = [part.weight for part in settings.data.mixture]
        return [settings.objective.iterations or 1, settings.data.val_fraction, weights, stages]

    def warn_of_overlap(self) -> None:
        known = {tuple(prompt.ids) for prompt in self.train.all}
        shared = sum(tuple(prompt.ids) in known for prompt in self.val.all) if self.val else 0
        if shared:
            messages.warn(
                f"{shared:,} validation prompts are also in the training data, so it will look better than it is."
            )

    def _joined(self, sources: list[SourcePrompts]) -> Prompts:
        return Prompts(sources, self.model.tokenizer.backend.get_added_tokens_decoder())

    @functools.cached_property
    def _training_sources(self) -> list[list[SourcePrompts]]:
        """Of each source, the part to train on, and the part to validate on."""
        data, sources = self.settings.data, []
        for name, files, columns in self._training_files:
            source = self._read(name, files, columns, data.max_records)
            is_held_out = np.zeros(len(source), bool)
            if data.val_fraction:
                is_held_out = hold_out(np.array([prompt.key for prompt in source.prompts]), data.val_fraction, name)
            parts = (list(itertools.compress(source.prompts, chosen)) for chosen in (~is_held_out, is_held_out))
            sources.append([dataclasses.replace(source, prompts=part) for part in parts])
        return sources

    def _read(self, name: str, files: list[Path], columns: Columns, most: int | None = None) -> SourcePrompts:
        settings, data, arch = self.settings, self.settings.data, self.model.arch
        require_positions(settings, arch)
        options: dict[str, Any] = {"skip_bad_records": True, "transform": self.transform}
        reader = PromptReader(self.model.tokenizer, data.seq_len, columns, ChatOptions(date=self.date), **options)
        prompts: list[Prompt] = []
        dropped, first = Counter[str](), dict[str, str]()
        for prompt in reader.read_files(files, data.encoding):
            if prompt.error and not (prompt.written or data.skip_bad_records):
                raise UserError(f"{prompt.place}: {prompt.error} {SKIPPING_ADVICE}")
            if prompt.error:
                reason = _TOO_LONG_REASON if prompt.written else "bad"
                dropped[reason] += 1
                first.setdefault(reason, prompt.place if prompt.written else f"{prompt.place}: {prompt.error}")
                continue
            self._require_prompt(prompt)
            prompts.append(prompt)
            if len(prompts) == most:
                break
        reasons = [
            f"{count:,} records that are {reason}. The first: {first[reason]}" for reason, count in dropped.items()
        ]
        if not prompts:
            raise UserError(f"{name} has no prompt to train on. {' '.join(f'It has {each}' for each in reasons)}")
        for reason in reasons:
            messages.warn(f"{name}: left out {reason}")
        self._warn_of_odd_prompts(name, prompts)
        return SourcePrompts(name, prompts, dropped)

    def _require_prompt(self, prompt: Prompt) -> None:
        if prompt.is_text:
            raise UserError(
                f"{prompt.place}: the record is a text with no prompt. Such data suits objective.name=sft or distill. "
                "To take each text for a prompt, name its field with data.input_column."
            )

    def _warn_of_odd_prompts(self, name: str, prompts: list[Prompt]) -> None:
        seq_len, wanted = self.settings.data.seq_len, self.settings.max_new_tokens
        rooms = [seq_len - len(prompt.ids) for prompt in prompts if len(prompt.ids) + wanted > seq_len]
        if rooms:
            messages.warn(
                f"{name}: in data.seq_len ({seq_len}), {len(rooms):,} prompts leave room for fewer than the {wanted} "
                f"tokens of generation.max_new_tokens, down to {min(rooms)}. Their completions are cut there."
            )
        special = self.model.tokenizer.special_pattern
        templated = sum(x.is_chat and isinstance(x.written, str) and bool(special.search(x.written)) for x in prompts)
        if templated and "input_ids" not in prompts[0].fields:
            messages.warn(
                f"{name}: {templated:,} prompts have the text of a special token, and go into the chat template as a "
                "user's message. If they are in the template's form already, set data.chat_template=none."
            )
        if is_pair(prompts[0].fields, prompts[0].columns):
            messages.warn(
                f"{name} has preference pairs, which suit objective.name=dpo, simpo or orpo. Only their prompts are "
                "trained on."
            )
