"""Continuous batching: which sequence is in which slot of the KV cache. It is all on the host, in NumPy.

Every process of a run keeps the same schedule for all devices, so they need not agree on anything.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jtrain.errors import TrainingError
from jtrain.sampling.programs import Decoded, Packed, Slots

_REFILLED_SHARE = 1 / 8  # of the slots. A prefill for each single one would cost more than the idle slots do


class NotFiniteError(TrainingError):
    """The model's logits have NaN or infinity."""


class Request(NamedTuple):
    prompt: Sequence[int]
    """At least one token."""
    max_new_tokens: int
    """At least 1, and within the model's positions."""
    stop_ids: Sequence[int] = ()
    seed: tuple[int, ...] = (0,)
    """Whole numbers that decide all its random draws, such as a seed, a record's number and a sample's."""


@dataclass
class Completion:
    number: int
    """Of its request."""
    ids: list[int] = field(default_factory=list)
    """With the stop token."""
    log_probs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    """`stop` or `length`; None while it goes on."""

    @property
    def text_ids(self) -> list[int]:
        return self.ids[:-1] if self.finish_reason == "stop" else self.ids


class Admission(NamedTuple):
    """What the devices must do before new sequences can be decoded."""

    prefills: list[list[tuple[int, Sequence[int]]]]
    """For each device, its own slots and the tokens to put into them."""
    sources_s: np.ndarray | None
    """Afterwards, the slot of the same device that each is to copy. None if no prompt is shared."""


class Scheduler:
    def __init__(self, requests: Sequence[Request], devices: int, slots: int, keeps_prompts: bool = True) -> None:
        """Each device has so many `slots`. A recurrent state does not keep its prompt: it moves on with each token."""
        self._keeps_prompts = keeps_prompts
        self._requests, self._waiting = requests, deque(range(len(requests)))
        self._devices, self._own_slots, total = devices, slots, devices * slots
        self._running: dict[int, Completion] = {}
        self._prompts: list[bytes | None] = [None] * total
        """What each slot begins with. That stays so after its sequence has ended."""
        stop_ids = np.full((total, max(len(request.stop_ids) for request in requests) or 1), -1, np.int32)
        tokens, positions, remaining = np.zeros((3, total), np.int32)
        self.slots = Slots(tokens, positions, remaining, np.zeros((total, 2), np.uint32), stop_ids)

    @property
    def is_done(self) -> bool:
        return not self._waiting and not self._running

    @property
    def enough_free(self) -> int:
        """With so many slots free, the decode loop should come back for more work."""
        return math.ceil(_REFILLED_SHARE * len(self._prompts)) if self._waiting else len(self._prompts)

    @property
    def longest(self) -> int:
        """The most tokens that a running sequence has."""
        return int(self.slots.positions_s[list(self._running)].max()) + 1

    def admit(self) -> Admission:
        """Gives the free slots to waiting requests. Neighbours share a device, since samples of a prompt are such."""
        prefills: list[list[tuple[int, Sequence[int]]]] = [[] for _ in range(self._devices)]
        own = np.tile(np.arange(self._own_slots, dtype=np.int32), self._devices)
        sources = own.copy()
        if not self._keeps_prompts:
            self._prompts = [None] * len(self._prompts)
        for device in range(self._devices):
            places = range(device * self._own_slots, (device + 1) * self._own_slots)
            free = [slot for slot in places if slot not in self._running]
            share = min(len(free), math.ceil(len(self._waiting) / (self._devices - device)))
            for number in (self._waiting.popleft() for _ in range(share)):
                prompt = self._requests[number].prompt
                key = np.asarray(prompt, np.int32).tobytes()
                # A source must outlast this admission, and be no copy itself.
                holders = [slot for slot in places if self._prompts[slot] == key and sources[slot] == own[slot]]
                slot = next((slot for slot in holders if slot in free), free[0])
                if not holders:
                    prefills[device].append((int(own[slot]), prompt[:-1]))
                elif slot not in holders:
                    sources[slot] = own[holders[0]]
                free.remove(slot)
                self._start(slot, number, key)
        return Admission(prefills, sources if (sources != own).any() else None)

    def _start(self, slot: int, number: int, prompt_key: bytes) -> None:
        request, slots = self._requests[number], self.slots
        self._running[slot], self._prompts[slot] = Completion(number), prompt_key
        slots.tokens_s[slot], slots.positions_s[slot] = request.prompt[-1], len(request.prompt) - 1
        slots.remaining_s[slot] = request.max_new_tokens
        slots.keys_s2[slot] = np.random.SeedSequence(request.seed).generate_state(2)
        slots.stop_ids_sn[slot] = -1
        slots.stop_ids_sn[slot, : len(request.stop_ids)] = request.stop_ids

    def advance(self, decoded: Decoded) -> Iterator[Completion]:
        """Takes the tokens of a decode loop, and yields each running sequence with its own."""
        slots, steps = self.slots, int(decoded.steps)
        for slot, completion in list(self._running.items()):
            tokens, log_probs = decoded.tokens_ks[:steps, slot].tolist(), decoded.log_probs_ks[:steps, slot].tolist()
            for token, log_prob in zip(tokens, log_probs, strict=True):
                if not math.isfinite(log_prob):
                    raise NotFiniteError(
                        f"The model's logits for token {len(completion.ids) + 1} of the answer are not finite. If "
                        "float16 overflowed, set training.mixed_precision=fp32. If its training diverged, take best/ "
                        "or train again at a lower optimizer.lr."
                    )
                completion.ids.append(token)
                completion.log_probs.append(log_prob)
                slots.tokens_s[slot] = token
                slots.positions_s[slot] += 1
                slots.remaining_s[slot] -= 1
                has_stopped = token in self._requests[completion.number].stop_ids
                if has_stopped or not slots.remaining_s[slot]:
                    completion.finish_reason, slots.remaining_s[slot] = "stop" if has_stopped else "length", 0
                    del self._running[slot]
                    break
            yield completion


def packed_rows(admission: Admission, lengths: Sequence[int], slots: int) -> Iterator[Packed]:
    """The prefills, as a row for each device at a time. Rows have one of these rising `lengths`."""
    queues = [deque(each for each in prefills if len(each[1])) for prefills in admission.prefills]
    while any(queues):
        longest = max(len(queue[0][1]) for queue in queues if queue)
        total = max(sum(len(tokens) for _, tokens in queue) for queue in queues)
        length = next((length for length in lengths if length >= total), lengths[-1])
        # Two shorter rows may have less padding than this one.
        shorter = max((each for each in lengths if each < length), default=0)
        if longest <= shorter and total <= 1.5 * shorter:
            length = shorter
        rows = Packed(*(np.full((len(queues), length), padding, np.int32) for padding in (0, 0, slots)))
        for device, queue in enumerate(queues):
            start = 0
            while queue and start + len(queue[0][1]) <= length:
                slot, tokens = queue.popleft()
                place = device, slice(start, start + len(tokens))
                rows.tokens_t[place], rows.positions_t[place], rows.slots_t[place] = tokens, range(len(tokens)), slot
                start += len(tokens)
        yield Packed(*(x.ravel() for x in rows))
