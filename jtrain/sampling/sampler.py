"""The sampler: from weights and prompts to completions, on all devices.

It readies the weights once, sizes the KV cache by the free memory, and then lets prefills and the decode loop take
turns. The host sees tokens only between those.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from jtrain.errors import TrainingError, first_line
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.decode.dispatch import CAPACITY_MULTIPLE, DecodeAttention
from jtrain.kernels.nf4.dispatch import fusing_for
from jtrain.kernels.nf4.format import Nf4
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.models.spec import ModelSpec
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout, Role, put
from jtrain.parameters import Kind, Weights, size_in_bytes
from jtrain.sampling.choice import Choice
from jtrain.sampling.kv_cache import KVCache
from jtrain.sampling.programs import MLP_TOKENS, MOST_STEPS, Programs
from jtrain.sampling.scheduler import Completion, Request, Scheduler, packed_rows

_USABLE_SHARE = 0.8  # of the free memory, which is in pieces
_MOST_SLOTS_ON_GPU, _MOST_SLOTS_ON_CPU = 256, 32  # with more, a step's time grows with its tokens
_SHORTEST_ROW_ON_GPU, _SHORTEST_ROW_ON_CPU = 256, 64
_FULL_ROW_ON_CPU = 512
_LOGITS_BYTES = 16  # for each token of the vocabulary: the logits, their noise and their probabilities
_FIRST_ROOM = 1024  # for a lone sequence's new tokens. The cache then doubles, so a generous limit costs no memory
_STREAMED_STEPS = 4


class Sampler:
    """It keeps compiled programs between calls, but no device memory."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        dtype: jnp.dtype,
        known_tokens: int,
        attention_for: Callable[[int], Attention],
        decode_attention: DecodeAttention,
        compiler_options: dict[str, Any],
    ) -> None:
        """`attention_for` gives the kernel for a row of packed prompts of some length."""
        self._spec, self._layout, self._dtype = spec, layout, dtype
        self._attention_for = functools.cache(attention_for)
        self._as_they_are = Programs(spec, layout, dtype, known_tokens, decode_attention, compiler_options)
        self.programs = dataclasses.replace(self._as_they_are, layout=dataclasses.replace(layout, stage=0))
        """For whole weights."""
        self._cast = jax.jit(self._in_compute_dtype, out_shardings=layout.replicated)

    def generate(
        self, weights: Weights, requests: Sequence[Request], choice: Choice, batch_size: int | None = None
    ) -> Iterator[Completion]:
        """Yields the completions as they end. `batch_size` is over all devices; with None, the memory decides."""
        completions = self._run(weights, requests, choice, batch_size, MOST_STEPS)
        return (completion for completion in completions if completion.finish_reason)

    def stream(self, weights: Weights, request: Request, choice: Choice) -> Iterator[int]:
        """The tokens of one completion as they come, without the stop token."""
        shown = 0
        for completion in self._run(weights, [request], choice, 1, _STREAMED_STEPS):
            yield from completion.text_ids[shown:]
            shown = len(completion.text_ids)

    def _run(
        self, weights: Weights, requests: Sequence[Request], choice: Choice, batch_size: int | None, steps: int
    ) -> Iterator[Completion]:
        if not requests:
            return
        with _explaining_memory():
            row_lengths = self._row_lengths(max(len(request.prompt) for request in requests))
            room = int(_USABLE_SHARE * _free_bytes(self._layout)) - self._prefill_bytes(row_lengths[-1])
            programs, weights, room = self._readied(weights, room)
            capacity = _rounded_up(max(len(request.prompt) + request.max_new_tokens for request in requests))
            slots = self._count_slots(len(requests), capacity, batch_size, room)
            room -= slots * self._slot_bytes(capacity)
            decoding = self._for_decoding(weights, slots, room if programs is self.programs else 0)
            first = _rounded_up(max(len(request.prompt) for request in requests) + _FIRST_ROOM)
            cache = self._empty_cache(slots, min(first, capacity) if slots == 1 else capacity)
            scheduler = Scheduler(requests, self._layout.data_size, slots)

            def on_devices(tree: Any) -> Any:
                return jax.tree.map(lambda x: put(x.copy(), programs.slot_sharding), tree)

            while not scheduler.is_done:
                admission = scheduler.admit()
                for packed in packed_rows(admission, row_lengths, slots):
                    attention = self._attention_for(len(packed.tokens_t) // self._layout.data_size)
                    cache = programs.prefill(attention, weights, cache, on_devices(packed))
                if admission.sources_s is not None:
                    cache = programs.fork(cache, on_devices(admission.sources_s))
                if scheduler.longest + steps > cache.capacity and cache.capacity < capacity:
                    cache = cache.grown(min(2 * cache.capacity, capacity))
                sequences = on_devices(scheduler.slots)
                cache, decoded = programs.decode(decoding, cache, sequences, choice, steps, scheduler.enough_free)
                yield from scheduler.advance(jax.device_get(decoded))

    def _readied(self, weights: Weights, room: int) -> tuple[Programs, Weights, int]:
        """The programs, their weights, and the room that is left. Weights are cast and gathered now if they fit.

        If they do not, each step does that for a layer at a time, as training does.
        """
        layout = self._layout
        offloaded = {name: x for name, x in weights.items() if not isinstance(x, jax.Array | Nf4)}
        weights = weights | jax.tree.map(put, offloaded, layout.shardings(offloaded, Role.WEIGHT))
        room -= size_in_bytes(offloaded)
        shapes = jax.eval_shape(self._in_compute_dtype, weights)

        def is_ready(array: jax.Array, shape: Any) -> bool:
            return array.dtype == shape.dtype and array.is_fully_replicated

        changing = [name for name in weights if not jax.tree.all(jax.tree.map(is_ready, weights[name], shapes[name]))]
        needed = size_in_bytes([shapes[name] for name in changing])
        if changing and needed > room * 3 // 4:
            return self._as_they_are, weights, room - size_in_bytes(shapes) // self._spec.arch.layers * 2
        return self.programs, weights | self._cast({name: weights[name] for name in changing}), room - needed

    def _in_compute_dtype(self, weights: Weights) -> Weights:
        """Rounded as training rounds them. A GPU widens a matrix for free as it reads it, and a CPU does not."""

        def cast(name: str, weight: Any) -> Any:
            parameter = self._spec.parameters[name]
            if isinstance(weight, Nf4) or not parameter.allows_16_bits:
                return weight
            if self._layout.hardware.is_gpu and weight.dtype.itemsize < self._dtype.itemsize:
                return weight
            is_master = needs_rounding(parameter, weight, self._dtype)
            return (round_master(weight, self._dtype) if is_master else weight).astype(self._dtype)

        return {name: cast(name, weight) for name, weight in weights.items()}

    def _for_decoding(self, weights: Weights, slots: int, room: int) -> Weights:
        """A CPU copies each layer's matrices out of their stacks in every step, so that is done once here instead.

        Such a program compiles more slowly, which a lone answer would not repay.
        """
        weights = {name: fusing_for(x, slots) if isinstance(x, Nf4) else x for name, x in weights.items()}
        is_matrix = {name: parameter.kind == Kind.MATRIX for name, parameter in self._spec.parameters.items()}
        stacks = {name: x for name, x in weights.items() if is_matrix[name] and not isinstance(x, Nf4)}
        if self._layout.hardware.is_gpu or slots == 1 or size_in_bytes(stacks) > room:
            return weights
        return weights | {name: tuple(_layer_of(x, layer) for layer in range(len(x))) for name, x in stacks.items()}

    def _count_slots(self, requests: int, capacity: int, batch_size: int | None, room: int) -> int:
        """On each device. Few numbers are possible, since each needs its own compile."""
        wanted = self._layout.share_of(requests)
        wanted = 1 << (wanted - 1).bit_length() if wanted < 8 else 8 * math.ceil(wanted / 8)
        if batch_size:
            return min(wanted, self._layout.share_of(batch_size))
        affordable = max(room // self._slot_bytes(capacity) - 1, 1)  # a fork holds one more
        most = _MOST_SLOTS_ON_GPU if self._layout.hardware.is_gpu else _MOST_SLOTS_ON_CPU
        return min(wanted, most, affordable if affordable < 8 else affordable // 8 * 8)

    def _slot_bytes(self, capacity: int) -> int:
        arch = self._spec.arch
        return size_in_bytes(KVCache.shapes(arch, 1, capacity, self._dtype)) + _LOGITS_BYTES * arch.vocab_size

    def _row_lengths(self, longest_prompt: int) -> list[int]:
        """Of prefills. Each needs its own compile, which takes longer on a GPU, where padding costs less."""
        is_gpu = self._layout.hardware.is_gpu
        lengths = [_SHORTEST_ROW_ON_GPU, MLP_TOKENS] if is_gpu else [_SHORTEST_ROW_ON_CPU]
        while lengths[-1] < max(longest_prompt, _FULL_ROW_ON_CPU):
            lengths.append(2 * lengths[-1])
        return lengths

    def _prefill_bytes(self, length: int) -> int:
        """An estimate that errs high: all in fp32, and with one dequantised matrix."""
        arch = self._spec.arch
        attention = length * (4 * arch.hidden_size + 6 * arch.heads * arch.head_dim)
        return 4 * (attention + arch.intermediate_size * (3 * min(length, MLP_TOKENS) + arch.hidden_size))

    def _empty_cache(self, slots: int, capacity: int) -> KVCache:
        shapes = KVCache.shapes(self._spec.arch, slots * self._layout.data_size, capacity, self._dtype)
        return KVCache(*(jnp.zeros(x.shape, x.dtype, device=self.programs.cache_sharding) for x in shapes))


@jax.jit
def _layer_of(stack: jax.Array, layer: int) -> jax.Array:
    return stack[layer]


def _rounded_up(tokens: int) -> int:
    return CAPACITY_MULTIPLE * math.ceil(tokens / CAPACITY_MULTIPLE)


def _free_bytes(layout: Layout) -> int:
    """On the fullest device of any process."""
    usage = [device.memory_stats() for device in jax.local_devices() if device in layout.devices]
    if all(usage):
        free = min(each["bytes_limit"] - each["bytes_in_use"] for each in usage)
    else:  # a CPU's devices share the host's memory
        free = min(layout.device_bytes, psutil.virtual_memory().available * layout.hosts // len(layout.devices))
    return min(processes.gather(free))


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TrainingError(
            f"The device ran out of memory while generating: {first_line(error)}\n"
            "Set a lower generation.batch_size or generation.max_new_tokens, and check that nothing else is using it."
        ) from error
