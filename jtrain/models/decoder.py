"""The decoder of Qwen2, Qwen3 and Llama. Attributes have the names that Hugging Face's files use.

Axes: b batch, t position, d model width.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.models.architecture import Architecture
from jtrain.nn.embedding import Embedding, Head
from jtrain.nn.linear import Linear
from jtrain.nn.norm import RMSNorm
from jtrain.nn.rope import Rotation
from jtrain.parallel.zero import fetch

Attend = Callable[[Array, Array, Array], Array]

# What each kind of recompute keeps for the backward pass, besides a layer's input. Norms, rotations and casts are
# cheaper to redo than to store, so even "none" redoes them.
SAVED_ACTIVATIONS = {
    "none": ("qkv", SAVED_NAME, "residual", "gate_up"),
    "selective": ("qkv", SAVED_NAME, "residual"),
    "full": (),
}


class SelfAttention(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std = jax.random.split(key, 4), arch.init_std
        queries, kv = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        self.q_proj = Linear(arch.width, queries, bias=arch.qkv_bias, std=std, key=keys[0])
        self.k_proj = Linear(arch.width, kv, bias=arch.qkv_bias, std=std, key=keys[1])
        self.v_proj = Linear(arch.width, kv, bias=arch.qkv_bias, std=std, key=keys[2])
        self.o_proj = Linear(queries, arch.width, bias=arch.output_bias, std=std, key=keys[3])
        self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else None
        self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else None
        self.head_dim = arch.head_dim

    def __call__(self, x_btd: Array, rotation: Rotation, attend: Attend) -> Array:
        batch, length, _ = x_btd.shape
        q, k, v = (
            checkpoint_name(linear(x_btd), "qkv").reshape(batch, length, -1, self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, q.dtype), self.k_norm(k, k.dtype)
        mixed = attend(rotation.apply(q), rotation.apply(k), v).reshape(batch, length, -1)
        return self.o_proj.without_overflow(mixed, x_btd.dtype)


class Mlp(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std = jax.random.split(key, 3), arch.init_std
        self.gate_proj = Linear(arch.width, arch.mlp_width, bias=arch.mlp_bias, std=std, key=keys[0])
        self.up_proj = Linear(arch.width, arch.mlp_width, bias=arch.mlp_bias, std=std, key=keys[1])
        self.down_proj = Linear(arch.mlp_width, arch.width, bias=arch.mlp_bias, std=std, key=keys[2])

    def __call__(self, x_btd: Array) -> Array:
        gate, up = (
            checkpoint_name(linear(x_btd), "gate_up").astype(jnp.float32) for linear in (self.gate_proj, self.up_proj)
        )
        return self.down_proj.without_overflow(jax.nn.silu(gate) * up, x_btd.dtype)


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = SelfAttention(arch, attention_key)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = Mlp(arch, mlp_key)

    def __call__(self, x_btd: Array, rotation: Rotation, attend: Attend, dtype: jnp.dtype) -> Array:
        x_btd += self.self_attn(self.input_layernorm(x_btd, dtype), rotation, attend)
        x_btd = checkpoint_name(x_btd, "residual")
        return x_btd + self.mlp(self.post_attention_layernorm(x_btd, dtype))


class Decoder(nnx.Module):
    """Returns hidden states, never logits: the loss applies `head` a chunk at a time."""

    def __init__(self, arch: Architecture, key: Array) -> None:
        embedding_key, layers_key, head_key = jax.random.split(key, 3)
        self.embed_tokens = Embedding(arch.vocab_size, arch.width, std=arch.init_std, key=embedding_key)
        # One layer whose arrays have a leading axis, so that compile time does not grow with depth.
        self.layers = jax.vmap(lambda key: Layer(arch, key))(jax.random.split(layers_key, arch.layers))
        self.norm = RMSNorm(arch.width, arch.norm_eps)
        self.lm_head = None if arch.tied else Embedding(arch.vocab_size, arch.width, std=arch.init_std, key=head_key)
        self.arch = arch

    def head(self, dtype: jnp.dtype) -> Head:
        return fetch(self.embed_tokens if self.lm_head is None else self.lm_head, dtype).as_head(dtype)

    def __call__(
        self, tokens_bt: Array, positions_bt: Array, attend: Callable[..., Array], dtype: jnp.dtype, remat: str | None
    ) -> Array:
        """`attend` takes the layer's number, then `q`, `k` and `v`. `remat` is None when no gradient is taken."""
        rotation = Rotation.at(positions_bt, self.arch.head_dim, self.arch.rope_theta, self.arch.rope_scaling)

        def apply_layer(x_btd: Array, numbered: tuple[Array, Layer]) -> tuple[Array, None]:
            number, layer = numbered
            # Fetched inside the recomputed part, so that the backward pass fetches it again instead of keeping it.
            return fetch(layer, dtype)(x_btd, rotation, functools.partial(attend, number), dtype), None

        if remat:
            policy = jax.checkpoint_policies.save_only_these_names(*SAVED_ACTIVATIONS[remat])
            apply_layer = jax.checkpoint(apply_layer, policy=policy, prevent_cse=False)
        # Qwen2's residual stream has values that fp16 cannot hold.
        x_btd = fetch(self.embed_tokens, dtype)(tokens_bt, jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype)
        x_btd, _ = jax.lax.scan(apply_layer, x_btd, (jnp.arange(self.arch.layers), self.layers))
        return self.norm(x_btd, dtype)
