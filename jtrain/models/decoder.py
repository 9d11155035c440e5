"""The decoder of Qwen2, Qwen3 and Llama. Attributes have the names that Hugging Face's files use.

Axes: b batch, t position, n tokens of the batch, d hidden size.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from jtrain.data.packing import Batch
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.flash import Segments
from jtrain.models.architecture import Architecture
from jtrain.models.layers import Axis, Embedding, Head, Linear, RMSNorm, Rotation, turn_on_fp8
from jtrain.models.lora import turn_on_dropout
from jtrain.models.remat import LAYER_INPUT, NO_GRADIENT, Remat, in_tiles
from jtrain.parallel.zero import all_gather, all_gather_for, scan_layers

Attend = Callable[[Array, Array, Array], Array]
"""From `q`, `k` and `v` to the output. Training passes in a flash attention kernel, and sampling its KV cache."""


class SelfAttention(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std = jax.random.split(key, 4), arch.init_std
        hidden, head_dim = Axis("hidden", arch.hidden_size), Axis("head_dim", arch.head_dim)
        queries, kv = Axis("heads", arch.heads * arch.head_dim), Axis("kv_heads", arch.kv_heads * arch.head_dim)
        self.q_proj = Linear(hidden, queries, bias=arch.qkv_bias, std=std, key=keys[0])
        self.k_proj = Linear(hidden, kv, bias=arch.qkv_bias, std=std, key=keys[1])
        self.v_proj = Linear(hidden, kv, bias=arch.qkv_bias, std=std, key=keys[2])
        self.o_proj = Linear(queries, hidden, bias=arch.output_bias, std=std, key=keys[3])
        self.q_norm = RMSNorm(head_dim, arch.norm_eps) if arch.qk_norm else None
        self.k_norm = RMSNorm(head_dim, arch.norm_eps) if arch.qk_norm else None
        self.head_dim = arch.head_dim

    @jax.named_scope("self_attn")
    def __call__(self, x_btd: Array, rotation: Rotation, attend: Attend) -> Array:
        batch, length, _ = x_btd.shape
        q, k, v = (
            linear(x_btd).reshape(batch, length, -1, self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            # The norms' backward pass needs their inputs too, so gradient checkpointing may save those.
            q, k = (norm(checkpoint_name(x, "qkv"), x.dtype) for norm, x in ((self.q_norm, q), (self.k_norm, k)))
        q, k, v = (checkpoint_name(x, "qkv") for x in (rotation.apply(q), rotation.apply(k), v))
        mixed = attend(q, k, v).reshape(batch, length, -1)
        return self.o_proj.without_overflow(mixed, x_btd.dtype)


class Mlp(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std = jax.random.split(key, 3), arch.init_std
        hidden, inner = Axis("hidden", arch.hidden_size), Axis("mlp", arch.intermediate_size)
        self.gate_proj = Linear(hidden, inner, bias=arch.mlp_bias, std=std, key=keys[0])
        self.up_proj = Linear(hidden, inner, bias=arch.mlp_bias, std=std, key=keys[1])
        self.down_proj = Linear(inner, hidden, bias=arch.mlp_bias, std=std, key=keys[2])

    @jax.named_scope("mlp")
    def __call__(self, x_btd: Array) -> Array:
        gate, up = (
            checkpoint_name(linear(x_btd), "gate_up").astype(jnp.float32) for linear in (self.gate_proj, self.up_proj)
        )
        return self.down_proj.without_overflow(jax.nn.silu(gate) * up, x_btd.dtype)


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        attention_key, mlp_key = jax.random.split(key)
        hidden = Axis("hidden", arch.hidden_size)
        self.input_layernorm = RMSNorm(hidden, arch.norm_eps)
        self.self_attn = SelfAttention(arch, attention_key)
        self.post_attention_layernorm = RMSNorm(hidden, arch.norm_eps)
        self.mlp = Mlp(arch, mlp_key)

    def __call__(self, x_btd: Array, rotation: Rotation, attend: Attend, dtype: jnp.dtype, mlp_tiles: int) -> Array:
        x_btd = checkpoint_name(x_btd, LAYER_INPUT)
        # Under ZeRO, a module's matrices are shards until `all_gather` makes them whole.
        x_btd += all_gather(self.self_attn)(self.input_layernorm(x_btd, dtype), rotation, attend)

        def add_mlp(modules: tuple[RMSNorm, Mlp], x_btd: Array) -> Array:
            norm, mlp = modules
            return x_btd + mlp(norm(x_btd, dtype))

        mlp, x_btd = all_gather_for(self.mlp, checkpoint_name(x_btd, "residual"))
        return in_tiles(add_mlp, (self.post_attention_layernorm, mlp), x_btd, mlp_tiles)


class Decoder(nnx.Module):
    """Returns hidden states, never logits: the loss applies `head` a chunk at a time."""

    def __init__(self, arch: Architecture, key: Array) -> None:
        embedding_key, layers_key, head_key = jax.random.split(key, 3)
        hidden = Axis("hidden", arch.hidden_size)
        self.embed_tokens = Embedding(arch.vocab_size, hidden, std=arch.init_std, key=embedding_key)
        # One layer whose arrays have a leading axis, so that compile time does not grow with depth.
        self.layers = jax.vmap(lambda key: Layer(arch, key))(jax.random.split(layers_key, arch.layers))
        self.norm = RMSNorm(hidden, arch.norm_eps)
        self.lm_head = None if arch.tied else Embedding(arch.vocab_size, hidden, std=arch.init_std, key=head_key)
        self.arch = arch

    def head(self, dtype: jnp.dtype) -> Head:
        return all_gather(self.embed_tokens if self.lm_head is None else self.lm_head).as_head(dtype)

    def embed(self, tokens_bt: Array, dtype: jnp.dtype, looked_up_btd: Array | None = None) -> Array:
        """`looked_up_btd` are the tokens' embeddings, if the table is offloaded to the host."""
        # Qwen2's residual stream has values that fp16 cannot hold.
        stream_dtype = jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype
        return all_gather(self.embed_tokens)(tokens_bt, stream_dtype, looked_up_btd)

    def __call__(
        self, x_btd: Array, positions_bt: Array, attend: Partial, dtype: jnp.dtype, remat: Remat = NO_GRADIENT
    ) -> Array:
        """`x_btd` comes from `embed`. `attend` is an `Attend` that first takes the layer's number, for a KV cache."""
        rotation = Rotation.at(positions_bt, self.arch.head_dim, self.arch.rope_theta, self.arch.rope_scaling)

        def apply_layer(x_btd: Array, number: Array, layer: Layer, shared: tuple[Rotation, Partial]) -> Array:
            rotation, attend = shared
            return layer(x_btd, rotation, functools.partial(attend, number), dtype, remat.mlp_tiles)

        x_btd = scan_layers(apply_layer, x_btd, self.layers, (rotation, attend), remat.applied_to, remat.unroll)
        return self.norm(x_btd, dtype)


@dataclass(frozen=True)
class ForwardPass:
    """How the decoder is run on a micro-batch of packed sequences, on one device."""

    attention: Attention
    dtype: jnp.dtype
    head_chunk: int
    """The most tokens whose logits exist at a time."""
    remat: Remat = NO_GRADIENT
    in_fp8: bool = False
    dropout_seed: int | None = None
    """None for no dropout in the adapters."""

    @property
    def precision(self) -> str:
        return "float8" if self.in_fp8 else self.dtype.name

    def for_validation(self) -> "ForwardPass":
        """Runs the model that will be exported. It keeps the MLP's tiles, or it could need more memory than a step."""
        remat = replace(NO_GRADIENT, mlp_tiles=self.remat.mlp_tiles)
        return ForwardPass(self.attention, self.dtype, self.head_chunk, remat)

    def hidden_states(self, model: Decoder, batch: Batch) -> Array:
        """`[n, d]`. A token attends only to its own document, and there to no other reply."""
        if self.dropout_seed is not None:
            turn_on_dropout(model, model.arch.layers, self.dropout_seed, batch.serials)
        if self.in_fp8:
            turn_on_fp8(model)

        def attend(segments: Segments, layer: Array, q: Array, k: Array, v: Array) -> Array:
            return self.attention(q, k, v, segments)

        x_btd = model.embed(batch.tokens, self.dtype, batch.looked_up)
        attend_in_documents = Partial(attend, Segments.from_positions(batch.positions, batch.replies is not None))
        hidden_btd = model(x_btd, batch.positions, attend_in_documents, self.dtype, self.remat)
        return hidden_btd.reshape(-1, hidden_btd.shape[-1])
