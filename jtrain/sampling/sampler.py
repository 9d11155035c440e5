"""Generating text a token at a time, with a KV cache."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jtrain.errors import TrainingError
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.spec import HostEmbedding, ModelSpec
from jtrain.parallel.layout import Layout, Role
from jtrain.parallel.zero import deferred
from jtrain.parameters import Weights

_PROMPT_CHUNK = 64
_CAPACITY_MULTIPLE = 256  # so that prompts of similar length share compiled code
_FIRST_ROOM = 1024  # for new tokens. The cache then doubles, so a generous `max_new_tokens` costs no memory


class NotFiniteError(TrainingError):
    """The model's logits have NaN or infinity."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def choose(self, known: np.ndarray, random: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(known.argmax())
        weights = np.exp((known.astype(np.float64) - known.max()) / self.temperature)
        order = np.argsort(-weights)
        running = np.cumsum(weights[order])
        kept = running[np.searchsorted(running, self.top_p * running[-1])]  # up to the token that crosses top_p
        return int(order[np.searchsorted(running, random.random() * kept)])


class Sampler:
    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        dtype: jnp.dtype,
        known_tokens: int,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        """Ids from `known_tokens` on are never chosen: a table may have more rows than the tokenizer has tokens."""
        self._spec, self._layout, self._dtype, self._known_tokens = spec, layout, dtype, known_tokens
        self._advance = jax.jit(self._read_on_each_device, donate_argnums=1, compiler_options=compiler_options)

    def continuation(
        self, weights: Weights, prompt: Sequence[int], stop_ids: Collection[int], sampling: Sampling
    ) -> Iterator[int]:
        """The tokens after `prompt`, up to but without a stop token."""
        table = HostEmbedding(weights)

        def advance(cache: Array, tokens_t: np.ndarray, start: int, last: int) -> tuple[Array, Array]:
            return self._advance(table.on_device, cache, tokens_t, table.look_up(tokens_t[None]), start, last)

        arch, random = self._spec.arch, np.random.default_rng(sampling.seed)
        new_tokens = min(sampling.max_new_tokens, arch.max_positions - len(prompt))
        capacity = math.ceil((len(prompt) + min(new_tokens, _FIRST_ROOM)) / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        shape = (2, arch.layers, capacity, arch.kv_heads, arch.head_dim)
        cache = jnp.zeros(shape, self._dtype, device=self._layout.replicated)
        for start in range(0, len(prompt), _PROMPT_CHUNK):
            chunk = np.array(prompt[start : start + _PROMPT_CHUNK], np.int32)
            # What the padding writes to the cache is overwritten before anything can see it.
            padded = np.pad(chunk, (0, _PROMPT_CHUNK - len(chunk)))
            cache, logits = advance(cache, padded, start, len(chunk) - 1)
        for position in range(len(prompt), len(prompt) + new_tokens):
            token = sampling.choose(self._checked(logits, position - len(prompt)), random)
            if token in stop_ids:
                return
            yield token
            if position == cache.shape[2]:
                room = min(position, len(prompt) + new_tokens - position)
                cache = jnp.pad(cache, ((0, 0), (0, 0), (0, room), (0, 0), (0, 0)))
            cache, logits = advance(cache, np.array([token], np.int32), position, 0)

    def _checked(self, logits: Array, done: int) -> np.ndarray:
        known = np.asarray(logits)[: self._known_tokens]
        if not np.isfinite(known).all():
            overflow = (
                "If float16 overflowed, set training.mixed_precision=fp32. " if self._dtype == jnp.float16 else ""
            )
            raise NotFiniteError(
                f"The model's logits for token {done + 1} of the answer are not finite. {overflow}"
                "If its training diverged, take best/ or train again at a lower optimizer.lr."
            )
        return known

    def _read_on_each_device(self, weights: Weights, *arguments: Array) -> tuple[Array, Array]:
        def read(own: Weights, arguments: tuple) -> tuple[Array, Array]:
            return self._read(deferred(self._layout, weights, own, self._dtype), *arguments)

        return self._layout.per_device(read, (self._layout.specs(weights, Role.WEIGHT), P()), P())(weights, arguments)

    def _read(
        self, weights: Weights, cache: Array, tokens_t: Array, looked_up_btd: Array | None, start: Array, last: Array
    ) -> tuple[Array, Array]:
        """Adds `tokens_t` to the cache from position `start`, and scores what follows the one at index `last`."""
        model, cache_ref = self._spec.model(weights), jax.new_ref(cache)
        positions_t = start + jnp.arange(len(tokens_t))
        with matmul_precision(self._dtype):
            attend = jax.tree_util.Partial(_cached_attention(cache_ref, positions_t))
            x_btd = model.embed(tokens_t[None], self._dtype, looked_up_btd)
            hidden_btd = model(x_btd, positions_t[None], attend, self._dtype)
            logits_cv = model.head(self._dtype).logits(lax.dynamic_slice_in_dim(hidden_btd[0], last, 1))
        return jax.freeze(cache_ref), logits_cv[0].astype(jnp.float32)


def _cached_attention(cache_ref: jax.Ref, positions_t: Array) -> Callable[..., Array]:
    def attend(layer: Array, q_bthd: Array, k_btgd: Array, v_btgd: Array) -> Array:
        _, length, _, head_dim = q_bthd.shape
        window = jax.ds(positions_t[0], length)
        cache_ref[0, layer, window], cache_ref[1, layer, window] = k_btgd[0], v_btgd[0]
        q_tgrd = q_bthd.reshape(length, k_btgd.shape[2], -1, head_dim)
        scores = jnp.einsum("tgrd,kgd->grtk", q_tgrd, cache_ref[0, layer], preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * head_dim**-0.5, where=jnp.arange(scores.shape[-1]) <= positions_t[:, None])
        return jnp.einsum("grtk,kgd->tgrd", weights.astype(q_bthd.dtype), cache_ref[1, layer]).reshape(q_bthd.shape)

    return attend
