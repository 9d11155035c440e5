"""Rollouts as batches: groups of completions, packed into sequences in which a group's prompt is written once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jtrain.config.schema import GENERATIONS, Settings
from jtrain.data.batches import StepShape
from jtrain.data.packing import LENGTH_MULTIPLE, NO_SEQUENCE, Batch
from jtrain.parallel.layout import Layout
from jtrain.sampling.choice import Choice
from jtrain.sampling.sampler import Bounds

# A step runs only the micro-batches that its completions fill, so they are no larger than keeps a device busy.
_ENOUGH_TOKENS_ON_GPU, _ENOUGH_TOKENS_ON_CPU = 8192, 256


class Reply(NamedTuple):
    ids: Sequence[int]
    extras: Mapping[str, float | Sequence[float]] = {}
    """For `Batch.extras`: one value for all its tokens, or one for each."""


class Group(NamedTuple):
    prompt: Sequence[int]
    replies: Sequence[Reply]

    @property
    def length(self) -> int:
        return len(self.prompt) + sum(len(reply.ids) for reply in self.replies)


def prompts_per_step(settings: Settings) -> int:
    return settings.objective.prompts_per_step or settings.data.batch_size * settings.training.gradient_accumulation


def rollout_temperature(settings: Settings) -> float:
    given = settings.generation.temperature
    return settings.objective.temperature or 1.0 if given is None else given


@dataclass(frozen=True)
class RolloutShape:
    """Sizes that hold any rollout of a run, so that neither the sampler nor the step is compiled twice."""

    settings: Settings
    longest_prompt: int
    layout: Layout

    @property
    def generations(self) -> int:
        objective = self.settings.objective
        return objective.generations or GENERATIONS if objective.name == "grpo" else 1

    @property
    def choice(self) -> Choice:
        generation = self.settings.generation
        return Choice.of(rollout_temperature(self.settings), generation.top_p, generation.top_k)

    def bounds(self, free_bytes: int) -> Bounds:
        longest = min(self.longest_prompt + self.settings.max_new_tokens, self.settings.data.seq_len)
        return Bounds(prompts_per_step(self.settings) * self.generations, self.longest_prompt, longest, free_bytes)

    @property
    def seq_len(self) -> int:
        return min(LENGTH_MULTIPLE * math.ceil(self._at_most()[1] / LENGTH_MULTIPLE), self.settings.data.seq_len)

    @property
    def batch_size(self) -> int:
        enough = _ENOUGH_TOKENS_ON_GPU if self.layout.hardware.is_gpu else _ENOUGH_TOKENS_ON_CPU
        busy = self.layout.data_size * math.ceil(enough / self.seq_len)
        return min(self.settings.data.batch_size, self._at_most()[0], busy)

    @property
    def micro_batches(self) -> int:
        """The most in a step. With only one, the step would have no loop, and would run it even if it were empty."""
        return max(math.ceil(self._at_most()[0] / self.batch_size), 2)

    def _at_most(self) -> tuple[int, int]:
        """How many sequences the longest possible rollout takes, and their length."""
        data, prompts, new = self.settings.data, prompts_per_step(self.settings), self.settings.max_new_tokens
        group = self.longest_prompt + self.generations * new
        if group > data.seq_len:
            pieces = math.ceil(self.generations / max((data.seq_len - self.longest_prompt) // new, 1))
            return prompts * pieces, self.longest_prompt + math.ceil(self.generations / pieces) * new
        together = min(data.seq_len // group, math.ceil(prompts / data.batch_size)) if data.packing else 1
        return math.ceil(prompts / together), together * group

    def batch(self, groups: Sequence[Group], extras: Sequence[str], first_serial: int) -> tuple[Batch, int]:
        """This process's part of a step's batch, and the number of micro-batches that hold a sequence."""
        layout, shares_prompts = self.layout, self.generations > 1
        rows = pack_groups(groups, self.seq_len, self.settings.data.packing)
        slots = StepShape(self.batch_size, self.micro_batches, layout.data_size, layout.own_devices()).slots(len(rows))
        batch = Batch.empty((first_serial + slots) % 2**31, self.seq_len, shares_prompts)
        batch = batch._replace(extras={name: np.zeros(batch.tokens.shape, np.float32) for name in extras})
        for slot, row in np.ndenumerate(slots):
            column = 0
            for prompt, replies in rows[row] if row != NO_SEQUENCE else ():
                ids = np.concatenate([prompt, *(reply.ids for reply in replies)])
                starts = np.cumsum([len(prompt), *(len(reply.ids) for reply in replies[:-1])]).tolist()
                batch.write(slot, column, ids, np.arange(len(ids)) >= len(prompt), starts if shares_prompts else ())
                for reply, start in zip(replies, starts, strict=True):
                    for name in extras:
                        batch.extras[name][slot][column + start - 1 :][: len(reply.ids)] = reply.extras[name]
                column += len(ids)
        return batch, math.ceil(len(rows) / self.batch_size)


def pack_groups(groups: Sequence[Group], seq_len: int, packing: bool) -> list[list[Group]]:
    """Each sequence's groups. One is split, and its prompt repeated, only if it must be or if that saves a sequence."""
    whole = _first_fit(groups, seq_len, packing, fills_gaps=False)
    return min(whole, _first_fit(groups, seq_len, packing, fills_gaps=True), key=len) if packing else whole


def _first_fit(groups: Sequence[Group], seq_len: int, packing: bool, fills_gaps: bool) -> list[list[Group]]:
    rows: list[list[Group]] = []
    gaps: list[int] = []
    for group in groups:
        first_row = 0 if fills_gaps else len(rows)
        if packing and not fills_gaps:
            first_row = next((row for row, gap in enumerate(gaps) if gap >= group.length), len(rows))
        parts: dict[int, list[Reply]] = {}
        for reply in sorted(group.replies, key=lambda reply: -len(reply.ids)):
            row = first_row
            while row < len(rows) and gaps[row] < len(reply.ids) + (0 if row in parts else len(group.prompt)):
                row += 1
            if row == len(rows):
                rows.append([])
                gaps.append(seq_len)
            if row not in parts:
                parts[row] = []
                rows[row].append(Group(group.prompt, parts[row]))
                gaps[row] -= len(group.prompt)
            parts[row].append(reply)
            gaps[row] -= len(reply.ids)
    return rows
