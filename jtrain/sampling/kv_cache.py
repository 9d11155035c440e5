"""One device's KV cache. It has a slot for each sequence that is being generated, and all slots have one capacity.

Beyond a sequence's length, its slot holds whatever an earlier sequence left there. Attention masks that out.
A delta net has no keys and values, only its state and its convolution's last inputs.

Axes: l layer of one type, s slot, g key heads, c capacity, d head size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints
from jtrain.models.architecture import Architecture


class KVCache(NamedTuple):
    keys_lsgcd: Array
    values_lsgcd: Array
    states: Any = None
    """`[l, s, head, key size, value size]`, in fp32."""
    last_inputs: Any = None
    """`[l, s, the convolution's width less one, channel]`, the oldest first."""

    @classmethod
    def shapes(cls, arch: Architecture, slots: int, capacity: int, dtype: jnp.dtype) -> "KVCache":
        shape: Any = jax.ShapeDtypeStruct((len(arch.windows), slots, arch.kv_heads, capacity, arch.head_dim), dtype)
        net, each = arch.delta_net, (arch.recurrent_layers, slots)
        if net is None:
            return cls(shape, shape)
        states = jax.ShapeDtypeStruct((*each, net.value_heads, net.key_dim, net.value_dim), jnp.float32)
        return cls(shape, shape, states, jax.ShapeDtypeStruct((*each, net.conv_width - 1, net.channels), dtype))

    @property
    def slots(self) -> int:
        return self.keys_lsgcd.shape[1]

    @property
    def capacity(self) -> int:
        return self.keys_lsgcd.shape[3]

    def forked(self, sources_s: Array) -> "KVCache":
        """Each slot becomes a copy of the one that `sources_s` names. Most name themselves, and so cost nothing."""
        is_copy_s = sources_s != jnp.arange(self.slots)
        (copies,) = jnp.nonzero(is_copy_s, size=self.slots)

        def copy(number: Array, cache: KVCache) -> KVCache:
            slot = copies[number]
            wholes = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, sources_s[slot], 1, axis=1), cache)
            # Fused with the read, the write would not be known to be safe in place, and XLA would copy the cache.
            wholes = lax.optimization_barrier(wholes)
            return jax.tree.map(lambda x, whole: lax.dynamic_update_slice_in_dim(x, whole, slot, axis=1), cache, wholes)

        with hints.trips(0):
            return lax.fori_loop(0, is_copy_s.sum(), copy, self)

    def grown(self, capacity: int) -> "KVCache":
        keys, values = (jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, capacity - self.capacity), (0, 0))) for x in self[:2])
        return self._replace(keys_lsgcd=keys, values_lsgcd=values)
