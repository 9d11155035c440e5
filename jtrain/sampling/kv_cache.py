"""One device's KV cache. It has a slot for each sequence that is being generated, and all slots have one capacity.

Beyond a sequence's length, its slot holds whatever an earlier sequence left there. Attention masks that out.

Axes: l layer, s slot, g key heads, c capacity, d head size, n tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints
from jtrain.models.architecture import Architecture


class KVCache(NamedTuple):
    keys_lsgcd: Array
    values_lsgcd: Array

    @classmethod
    def shapes(cls, arch: Architecture, slots: int, capacity: int, dtype: jnp.dtype) -> "KVCache":
        shape = jax.ShapeDtypeStruct((arch.layers, slots, arch.kv_heads, capacity, arch.head_dim), dtype)
        return cls(shape, shape)  # type: ignore[arg-type]

    @property
    def slots(self) -> int:
        return self.keys_lsgcd.shape[1]

    @property
    def capacity(self) -> int:
        return self.keys_lsgcd.shape[3]

    def written(self, layer: Array, slots_n: Array, positions_n: Array, k_ngd: Array, v_ngd: Array) -> "KVCache":
        """With these tokens' keys and values. A token whose slot is past the last is left out."""
        place = layer, slots_n[:, None], jnp.arange(k_ngd.shape[1]), positions_n[:, None]
        return KVCache(*(x.at[place].set(new, mode="drop") for x, new in zip(self, (k_ngd, v_ngd), strict=True)))

    def forked(self, sources_s: Array) -> "KVCache":
        """Each slot becomes a copy of the one that `sources_s` names. Most name themselves, and so cost nothing."""
        is_copy_s = sources_s != jnp.arange(self.slots)
        (copies,) = jnp.nonzero(is_copy_s, size=self.slots)

        def copy(number: Array, cache: KVCache) -> KVCache:
            slot = copies[number]
            wholes = (lax.dynamic_slice_in_dim(x, sources_s[slot], 1, axis=1) for x in cache)
            # Fused with the read, the write would not be known to be safe in place, and XLA would copy the cache.
            pairs = zip(cache, lax.optimization_barrier(tuple(wholes)), strict=True)
            return KVCache(*(lax.dynamic_update_slice_in_dim(x, whole, slot, axis=1) for x, whole in pairs))

        with hints.trips(0):
            return lax.fori_loop(0, is_copy_s.sum(), copy, self)

    def grown(self, capacity: int) -> "KVCache":
        return KVCache(*(jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, capacity - self.capacity), (0, 0))) for x in self))
