"""What the sampler runs on the devices: the prefill of prompts, and the decode loop.

Both are single-device code inside a `shard_map`, and each device has its own slots of the KV cache. A prefill leaves
out a prompt's last token. The first decode step reads it, so only the decode loop needs the head and chooses tokens.

Axes: s slot, t position in a row of packed prompts, k step of the loop.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtrain.kernels import hints
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.decode.dispatch import DecodeAttention
from jtrain.kernels.dispatch import matmul_precision
from jtrain.kernels.experts.matmul import Backend
from jtrain.models.decoder import Decoder
from jtrain.models.layers import Unstacked
from jtrain.models.remat import NO_GRADIENT
from jtrain.models.spec import ModelSpec
from jtrain.parallel.layout import AXES, Layout, Role
from jtrain.parallel.zero import deferred, sum_over_devices
from jtrain.parameters import Weights
from jtrain.sampling.choice import Choice
from jtrain.sampling.contexts import DecodeStep, Prefill
from jtrain.sampling.kv_cache import KVCache

MOST_STEPS = 32
"""In one call of the decode loop."""
MLP_TOKENS = 2048
"""A prefill's MLP takes at most so many tokens at a time."""

_OWN, _CACHE = P(AXES), P(None, AXES)


class Packed(NamedTuple):
    """A row of prompts, one after another. Padding has position 0, and a slot past the last."""

    tokens_t: Any
    positions_t: Any
    slots_t: Any


class Slots(NamedTuple):
    """The sequences that are being generated."""

    tokens_s: Any
    """The last of each, which is not in the cache yet."""
    positions_s: Any
    """Of that token."""
    remaining_s: Any
    """The most tokens that each may still get. A free slot has 0."""
    keys_s2: Any
    """A token's random key is its sequence's, folded with its position."""
    stop_ids_sn: Any
    """Filled up with -1."""


class Decoded(NamedTuple):
    steps: Any
    tokens_ks: Any
    log_probs_ks: Any


@dataclass(frozen=True, eq=False)
class Programs:
    spec: ModelSpec
    layout: Layout
    """Its stage says whether the weights that the programs get are sharded."""
    dtype: jnp.dtype
    known_tokens: int
    decode_attention: DecodeAttention
    experts: Backend | None
    compiler_options: dict[str, Any]

    @property
    def cache_sharding(self) -> NamedSharding:
        return NamedSharding(self.layout.mesh, _CACHE)

    @property
    def slot_sharding(self) -> NamedSharding:
        """For `Packed` and `Slots`, which hold one device's part after another's."""
        return NamedSharding(self.layout.mesh, _OWN)

    @functools.cached_property
    def prefill(self) -> Any:
        """Takes an attention kernel, the weights, the cache and `Packed` prompts, and returns the cache."""

        def prefill(attention: Attention, weights: Weights, cache: KVCache, packed: Packed) -> KVCache:
            on_device = functools.partial(self._prefill, attention)
            return self._with_model(on_device, weights, (_CACHE, _OWN), _CACHE)(cache, packed)

        return jax.jit(prefill, static_argnums=0, donate_argnums=2, compiler_options=self.compiler_options)

    @functools.cached_property
    def fork(self) -> Any:
        """`KVCache.forked`, within each device."""
        return jax.jit(self.layout.per_device(KVCache.forked, (_CACHE, _OWN), _CACHE), donate_argnums=0)

    @functools.cached_property
    def decode(self) -> Any:
        """Runs `most_steps` steps, or until `enough_free` slots are free. Returns the cache and all tokens."""

        def decode(
            weights: Weights, cache: KVCache, slots: Slots, choice: Choice, most_steps: Array, enough_free: Array
        ) -> tuple[KVCache, Decoded]:
            on_devices = self._with_model(self._decode, weights, (_CACHE, _OWN, P(), P(), P()), (_CACHE, P()))
            return on_devices(cache, slots, choice, most_steps, enough_free)

        return jax.jit(decode, donate_argnums=1, compiler_options=self.compiler_options)

    def _with_model(self, function: Callable[..., Any], weights: Weights, in_specs: tuple, out_specs: Any) -> Any:
        """`function` on each device, with the model as its first argument. A tuple in `weights` has each layer's."""
        layout = self.layout

        def on_device(own: Weights, *arguments: Any) -> Any:
            unstacked = {name: Unstacked.of(x) for name, x in own.items() if isinstance(x, tuple)}
            rest = deferred(layout, weights, {name: own[name] for name in own if name not in unstacked}, self.dtype)
            with matmul_precision(self.dtype):
                return function(self.spec.model(rest | unstacked), *arguments)

        in_specs = layout.specs(weights, Role.WEIGHT), *in_specs
        return functools.partial(layout.per_device(on_device, in_specs, out_specs), weights)

    def _prefill(self, attention: Attention, model: Decoder, cache: KVCache, packed: Packed) -> KVCache:
        prefill = Prefill(model.arch, jax.tree.map(jax.new_ref, cache), packed.slots_t, packed.positions_t, attention)
        context = prefill.context((1, len(packed.tokens_t)), self.experts)
        tiled = dataclasses.replace(NO_GRADIENT, mlp_tiles=math.ceil(len(packed.tokens_t) / MLP_TOKENS))
        model(model.embed(packed.tokens_t[None], self.dtype), context, self.dtype, tiled)
        return jax.tree.map(jax.freeze, prefill.refs)

    def _decode(
        self, model: Decoder, cache: KVCache, slots: Slots, choice: Choice, most_steps: Array, enough_free: Array
    ) -> tuple[KVCache, Decoded]:
        def step(carry: tuple[KVCache, Slots, Decoded, Array]) -> tuple[KVCache, Slots, Decoded, Array]:
            cache, slots, done, _ = carry
            cache, logits_sv = self._read_last_tokens(model, cache, slots)
            keys_s = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.keys_s2), slots.positions_s)
            tokens_s, log_probs_s = choice(logits_sv, keys_s, self.known_tokens)
            goes_on_s = (slots.remaining_s > 1) & (tokens_s[:, None] != slots.stop_ids_sn).all(1)
            remaining_s = jnp.where(goes_on_s, slots.remaining_s - 1, 0)
            slots = slots._replace(tokens_s=tokens_s, positions_s=slots.positions_s + 1, remaining_s=remaining_s)
            tokens_ks, log_probs_ks = done.tokens_ks.at[done.steps], done.log_probs_ks.at[done.steps]
            done = Decoded(done.steps + 1, tokens_ks.set(tokens_s), log_probs_ks.set(log_probs_s))
            # All devices take the same steps, as they must if the weights are sharded.
            return cache, slots, done, (done.steps < most_steps) & (sum_over_devices(jnp.sum(~goes_on_s)) < enough_free)

        shape = MOST_STEPS, cache.slots
        nothing = Decoded(jnp.int32(0), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
        with hints.trips(1):  # so the cost model gives the figures of one step
            cache, _, done, _ = lax.while_loop(lambda carry: carry[3], step, (cache, slots, nothing, jnp.bool_(True)))
        return cache, Decoded(done.steps, *lax.all_gather(done[1:], AXES, axis=1, tiled=True))

    def _read_last_tokens(self, model: Decoder, cache: KVCache, slots: Slots) -> tuple[KVCache, Array]:
        """Adds each sequence's last token to the cache, and returns the logits of the next."""
        written_s = jnp.where(slots.remaining_s > 0, jnp.arange(cache.slots), cache.slots)
        step = DecodeStep(
            model.arch, jax.tree.map(jax.new_ref, cache), written_s, slots.positions_s, self.decode_attention
        )
        context = step.context((cache.slots, 1), self.experts)
        hidden_s1d, _ = model(model.embed(slots.tokens_s[:, None], self.dtype), context, self.dtype)
        return jax.tree.map(jax.freeze, step.refs), model.head(self.dtype).logits(hidden_s1d[:, 0])
