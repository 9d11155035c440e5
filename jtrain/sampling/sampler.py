"""The sampler: from weights and prompts to completions, on all devices.

It readies the weights once, sizes the KV cache by the free memory, and then lets prefills and the decode loop take
turns. The host sees tokens only between those.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from jtrain.errors import TrainingError, first_line
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.decode.dispatch import CAPACITY_MULTIPLE
from jtrain.kernels.experts.groups import tiling
from jtrain.kernels.nf4.dispatch import fusing_for
from jtrain.kernels.nf4.format import Nf4
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout, Role, device_bytes, put
from jtrain.parameters import Kind, Weights, size_in_bytes
from jtrain.sampling.choice import Choice
from jtrain.sampling.kv_cache import KVCache
from jtrain.sampling.programs import MLP_TOKENS, MOST_STEPS, Packed, Programs, Slots
from jtrain.sampling.scheduler import Completion, Request, Scheduler, packed_rows

_USABLE_SHARE = 0.8  # of the free memory, which is in pieces
_MOST_SLOTS_ON_GPU, _MOST_SLOTS_ON_CPU = 256, 32  # with more, a step's time grows with its tokens
_SHORTEST_ROW_ON_GPU, _SHORTEST_ROW_ON_CPU = 256, 64
_FULL_ROW_ON_CPU = 512
_LOGITS_BYTES = 16  # for each token of the vocabulary: the logits, their noise and their probabilities
_FIRST_ROOM = 1024  # for a lone sequence's new tokens. The cache then doubles, so a generous limit costs no memory
_STREAMED_STEPS = 4


class Bounds(NamedTuple):
    """What the sampler's arrays are sized for. The same bounds give the same programs, and so the same bits."""

    requests: int
    longest_prompt: int
    longest_sequence: int
    free_bytes: int


class Sampler:
    """It keeps compiled programs between calls, but no device memory."""

    def __init__(self, programs: Programs, attention_for: Callable[[int], Attention]) -> None:
        """`attention_for` gives the kernel for a row of packed prompts of some length."""
        self._spec, self._layout, self._dtype = programs.spec, programs.layout, programs.dtype
        self._attention_for, self._as_they_are = functools.cache(attention_for), programs
        self.programs = dataclasses.replace(programs, layout=dataclasses.replace(programs.layout, stage=0))
        """For whole weights."""
        self._cast = jax.jit(self._in_compute_dtype, out_shardings=self._layout.replicated)

    def generate(
        self,
        weights: Weights,
        requests: Sequence[Request],
        choice: Choice,
        batch_size: int | None = None,
        bounds: Bounds | None = None,
    ) -> Iterator[Completion]:
        """Yields the completions as they end. `batch_size` is over all devices; with None, the memory decides.

        Without `bounds`, they are those of these requests and of the memory that is free now.
        """
        completions = self._run(weights, requests, choice, batch_size, MOST_STEPS, bounds)
        return (completion for completion in completions if completion.finish_reason)

    def stream(self, weights: Weights, request: Request, choice: Choice) -> Iterator[int]:
        """The tokens of one completion as they come, without the stop token."""
        shown = 0
        for completion in self._run(weights, [request], choice, 1, _STREAMED_STEPS):
            yield from completion.text_ids[shown:]
            shown = len(completion.text_ids)

    def _run(
        self,
        weights: Weights,
        requests: Sequence[Request],
        choice: Choice,
        batch_size: int | None,
        steps: int,
        bounds: Bounds | None = None,
    ) -> Iterator[Completion]:
        if not requests:
            return
        with _explaining_memory():
            bounds = bounds or self._bounds_of(requests)
            row_lengths, capacity = self._row_lengths(bounds.longest_prompt), _rounded_up(bounds.longest_sequence)
            programs, weights, room = self._readied(weights, self._room(bounds))
            slots = self._count_slots(bounds.requests, capacity, batch_size, room)
            room -= slots * self._slot_bytes(capacity)
            decoding = self._for_decoding(weights, slots, room if programs is self.programs else 0)
            first = _rounded_up(bounds.longest_prompt + _FIRST_ROOM)
            cache = self._empty_cache(slots, min(first, capacity) if slots == 1 else capacity)
            scheduler = Scheduler(requests, self._layout.data_size, slots, keeps_prompts=cache.states is None)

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

    def compile_largest(
        self, shapes: Weights, offloaded_bytes: int, choice: Choice, batch_size: int | None, bounds: Bounds
    ) -> tuple[int, int]:
        """The slots on a device, and the most bytes that `generate` adds there to those of the weights.

        It needs no device. `offloaded_bytes` of the `shapes` wait on the host until then.
        """
        layout, capacity = self._layout, _rounded_up(bounds.longest_sequence)
        programs, changed, room = self._readying(shapes, self._room(bounds) - offloaded_bytes)
        slots = self._count_slots(bounds.requests, capacity, batch_size, room)
        row = self._row_lengths(bounds.longest_prompt)[-1]
        weights = shapes | layout.placed(changed, None)

        def own(size: int, *rest: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size * layout.data_size, *rest), dtype, sharding=programs.slot_sharding)

        whole = KVCache.shapes(self._spec.arch, slots * layout.data_size, capacity, self._dtype)
        cache = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=programs.cache_sharding), whole)
        sequences = Slots(own(slots), own(slots), own(slots), own(slots, 2, dtype=jnp.uint32), own(slots, 2))
        decoding = self._for_decoding(weights, slots, 0)
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            traced = [
                programs.prefill.trace(self._attention_for(row), weights, cache, Packed(*[own(row)] * 3)),
                programs.decode.trace(decoding, cache, sequences, choice, MOST_STEPS, 1),
                programs.fork.trace(cache, own(slots)),
            ]
            compiled = [each.lower(lowering_platforms=(layout.platform,)).compile() for each in traced]
        temporaries = [each.memory_analysis().temp_size_in_bytes for each in compiled]
        growing = device_bytes(cache) if slots == 1 else 0
        return slots, offloaded_bytes + size_in_bytes(changed) + device_bytes(cache) + max(*temporaries, growing)

    def _bounds_of(self, requests: Sequence[Request]) -> Bounds:
        longest_prompt = max(len(request.prompt) for request in requests)
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        return Bounds(len(requests), longest_prompt, longest, _free_bytes(self._layout))

    def _room(self, bounds: Bounds) -> int:
        """For the cache and for copies of the weights."""
        return int(_USABLE_SHARE * bounds.free_bytes) - self._prefill_bytes(
            self._row_lengths(bounds.longest_prompt)[-1]
        )

    def _readied(self, weights: Weights, room: int) -> tuple[Programs, Weights, int]:
        """The programs, their weights, and the room that is left."""
        offloaded = {name: x for name, x in weights.items() if not isinstance(x, jax.Array | Nf4)}
        weights = weights | jax.tree.map(put, offloaded, self._layout.shardings(offloaded, Role.WEIGHT))
        programs, changed, room = self._readying(weights, room - size_in_bytes(offloaded))
        return programs, weights | (self._cast({name: weights[name] for name in changed}) if changed else {}), room

    def _readying(self, weights: Weights, room: int) -> tuple[Programs, Weights, int]:
        """The programs, the shapes of the weights to cast and gather for them, and the room that is left.

        If those do not fit, each step does that for a layer at a time, as training does.
        """
        shapes = jax.eval_shape(self._in_compute_dtype, weights)

        def is_ready(array: jax.Array, shape: Any) -> bool:
            return array.dtype == shape.dtype and array.sharding.is_fully_replicated

        changed = {name: x for name, x in shapes.items() if not jax.tree.all(jax.tree.map(is_ready, weights[name], x))}
        if changed and size_in_bytes(changed) > room * 3 // 4:
            return self._as_they_are, {}, room - size_in_bytes(shapes) // self._spec.arch.layers * 2
        return self.programs, changed, room - size_in_bytes(changed)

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
        mixer = max(6 * arch.heads * arch.head_dim, 8 * arch.delta_net.channels if arch.delta_net else 0)
        tile, experts = min(length, MLP_TOKENS), arch.experts
        mlp = arch.intermediate_size * (3 * tile + arch.hidden_size)
        if experts:
            rows = math.prod(tiling(tile, experts.per_token, experts.count))
            mlp = max(mlp, rows * (3 * experts.intermediate_size + 2 * arch.hidden_size))
        return 4 * (length * (4 * arch.hidden_size + mixer) + mlp)

    def _empty_cache(self, slots: int, capacity: int) -> KVCache:
        shapes = KVCache.shapes(self._spec.arch, slots * self._layout.data_size, capacity, self._dtype)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=self.programs.cache_sharding), shapes)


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
