"""How the decoder's layers fill and read the KV cache: for a row of packed prompts, and for one token of each slot.

The layers' scan carries only hidden states, so the cache goes through it in `jax.Ref`s.

Axes: s slot, t position in a row, n tokens, h head, g key heads, r query heads of one, d head size, c channel,
w width of the convolution.
"""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jtrain.kernels import hints
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.decode.dispatch import DecodeAttention
from jtrain.kernels.delta_rule import chunked, reference
from jtrain.kernels.delta_rule.convolution import convolve
from jtrain.kernels.delta_rule.reference import Inputs
from jtrain.kernels.experts.matmul import Backend
from jtrain.models.architecture import Architecture
from jtrain.models.context import Context, attend_in_documents, rotation_at, window_of
from jtrain.sampling.kv_cache import KVCache


@dataclass(frozen=True, eq=False)
class _Cached(abc.ABC):
    arch: Architecture
    refs: KVCache
    slots_n: Array
    """Each token's. Padding has one past the last."""
    positions_n: Array

    @property
    def is_text_n(self) -> Array:
        return self.slots_n < self.refs.slots

    def context(self, shape_bt: tuple[int, int], experts: Backend | None) -> Context:
        rotation = rotation_at(self.arch, self.positions_n.reshape(shape_bt))
        attend, convolve, recur = map(Partial, (self._attend, self._convolve, self._recur))
        return Context(rotation, attend, convolve, recur, experts, self.is_text_n.reshape(shape_bt))

    @abc.abstractmethod
    def _attend(self, layer: Array, q: Array, k: Array, v: Array, /) -> Array: ...

    @abc.abstractmethod
    def _convolve(self, layer: Array, x: Array, weight_cw: Array, /) -> Array: ...

    @abc.abstractmethod
    def _recur(self, layer: Array, inputs: Inputs, /) -> Array: ...

    def _store(self, layer: Array, k_ngd: Array, v_ngd: Array) -> list[Array]:
        """Returns all keys and values."""
        place = layer, self.slots_n[:, None], jnp.arange(k_ngd.shape[1]), self.positions_n[:, None]
        refs: Any = self.refs[:2]
        filled = [ref[...].at[place].set(new, mode="drop") for ref, new in zip(refs, (k_ngd, v_ngd), strict=True)]
        for ref, value in zip(refs, filled, strict=True):
            ref[...] = value
        return filled


@dataclass(frozen=True, eq=False)
class Prefill(_Cached):
    attention: Attention

    @property
    def _segments(self) -> Segments:
        return Segments.from_positions(self.positions_n[None])

    @property
    def _is_last_t(self) -> Array:
        return self.is_text_n & (self._segments.ends[0] == jnp.arange(len(self.slots_n)) + 1)

    def _attend(self, layer: Array, q_1thd: Array, k_1tgd: Array, v_1tgd: Array) -> Array:
        self._store(layer, k_1tgd[0], v_1tgd[0])
        places = self.positions_n[None], self._segments
        return attend_in_documents(self.attention, self.arch, *places, layer, q_1thd, k_1tgd, v_1tgd)

    def _convolve(self, layer: Array, x_1tc: Array, weight_cw: Array) -> Array:
        ref, segments = self.refs.last_inputs, self._segments
        places_t = jnp.arange(len(self.slots_n)) - segments.ends[0] + ref.shape[2]
        slots_t = jnp.where(places_t >= 0, self.slots_n, self.refs.slots)
        ref[...] = ref[...].at[layer, slots_t, places_t].set(x_1tc[0], mode="drop")
        return convolve(x_1tc, weight_cw, self.positions_n[None], segments)

    def _recur(self, layer: Array, inputs: Inputs) -> Array:
        outputs, updates = chunked.outputs_and_updates(inputs, self._segments)
        (lasts,), row = jnp.nonzero(self._is_last_t, size=self.refs.slots), jax.tree.map(lambda x: x[0], inputs)

        def store(number: Array, states: Array) -> Array:
            slot = self.slots_n[lasts[number]]
            return states.at[layer, slot].set(chunked.state_after(row, updates[0], self.slots_n == slot))

        with hints.trips(1):
            self.refs.states[...] = lax.fori_loop(0, self._is_last_t.sum(), store, self.refs.states[...])
        return outputs


@dataclass(frozen=True, eq=False)
class DecodeStep(_Cached):
    """What a slot holds from before its sequence's first position is an earlier sequence's, and is masked."""

    attention: DecodeAttention

    def _attend(self, layer: Array, q_s1hd: Array, k_s1gd: Array, v_s1gd: Array) -> Array:
        keys, values = self._store(layer, k_s1gd[:, 0], v_s1gd[:, 0])
        q_sgrd = q_s1hd.reshape(self.refs.slots, k_s1gd.shape[2], -1, q_s1hd.shape[3])
        lengths_s = jnp.where(self.is_text_n, self.positions_n + 1, 0)
        starts_s = jnp.maximum(lengths_s - window_of(self.arch, layer, self.refs.capacity), 0)
        return self.attention(q_sgrd, keys, values, layer, starts_s, lengths_s).reshape(q_s1hd.shape)

    def _convolve(self, layer: Array, x_s1c: Array, weight_cw: Array) -> Array:
        inputs_swc = jnp.concatenate([self.refs.last_inputs[layer], x_s1c], axis=1)
        self.refs.last_inputs[layer] = inputs_swc[:, 1:]
        is_own_sw = self.positions_n[:, None] >= jnp.arange(weight_cw.shape[1])[::-1]
        return jnp.sum(jnp.where(is_own_sw[..., None], inputs_swc, 0) * weight_cw.T, axis=1, keepdims=True)

    def _recur(self, layer: Array, inputs: Inputs) -> Array:
        states = jnp.where(self.positions_n[:, None, None, None] > 0, self.refs.states[layer], 0)
        self.refs.states[layer], outputs = reference.step(states, jax.tree.map(lambda x: x[:, 0], inputs))
        return outputs[:, None].astype(inputs.v.dtype)
