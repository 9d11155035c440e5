"""The decoder of every supported family. Attributes have the names that Hugging Face's files use.

Axes: b batch, t position, n tokens of the batch, d hidden size.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.data.packing import Batch
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.experts.matmul import Backend
from jtrain.kernels.fused import QKV, UNFUSED, Fusions
from jtrain.models.architecture import Architecture, LayerKind
from jtrain.models.context import Context, in_documents
from jtrain.models.delta_net import DeltaNet
from jtrain.models.experts import Load, SparseMlp
from jtrain.models.layers import Axis, Embedding, Head, Linear, Mlp, RMSNorm, project_each, set_arithmetic
from jtrain.models.lora import turn_on_dropout
from jtrain.models.remat import LAYER_INPUT, NO_GRADIENT, Remat, in_tiles
from jtrain.parallel.zero import all_gather, all_gather_for, scan_layers


class SelfAttention(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std = jax.random.split(key, 4), arch.init_std
        hidden, head_dim = Axis("hidden", arch.hidden_size), Axis("head_dim", arch.head_dim)
        queries, kv = Axis("heads", arch.heads * arch.head_dim), Axis("kv_heads", arch.kv_heads * arch.head_dim)
        with_gates = Axis("heads", 2 * queries.size) if arch.gates_attention else queries
        self.q_proj = Linear(hidden, with_gates, bias=arch.qkv_bias, std=std, key=keys[0])
        self.k_proj = Linear(hidden, kv, bias=arch.qkv_bias, std=std, key=keys[1])
        self.v_proj = Linear(hidden, kv, bias=arch.qkv_bias, std=std, key=keys[2])
        self.o_proj = Linear(queries, hidden, bias=arch.output_bias, std=std, key=keys[3])
        self.q_norm = RMSNorm(head_dim, arch.norm_eps, arch.norm_offset) if arch.qk_norm else None
        self.k_norm = RMSNorm(head_dim, arch.norm_eps, arch.norm_offset) if arch.qk_norm else None
        self.head_dim, self.is_gated = arch.head_dim, arch.gates_attention

    @jax.named_scope("self_attn")
    def __call__(self, x_btd: Array, number: Array, context: Context) -> Array:
        batch, length, _ = x_btd.shape
        q, k, v = (x.reshape(batch, length, -1, self.head_dim) for x in project_each(self, QKV, x_btd))
        if self.is_gated:  # each head's query is followed by its gate
            q, gate = q[:, :, 0::2], checkpoint_name(q[:, :, 1::2], "qkv")
        if self.q_norm is not None and self.k_norm is not None:
            # The norms' backward pass needs their inputs too, so gradient checkpointing may save those.
            q, k = (norm(checkpoint_name(x, "qkv"), x.dtype) for norm, x in ((self.q_norm, q), (self.k_norm, k)))
        q, k, v = (checkpoint_name(x, "qkv") for x in (context.rotation.apply(q), context.rotation.apply(k), v))
        mixed = context.attend(number, q, k, v)
        if self.is_gated:
            mixed *= jax.nn.sigmoid(gate)
        return self.o_proj.without_overflow(mixed.reshape(batch, length, -1), x_btd.dtype)


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, kind: LayerKind, key: Array) -> None:
        mixer_key, mlp_key = jax.random.split(key)
        hidden = Axis("hidden", arch.hidden_size)
        self.input_layernorm = RMSNorm(hidden, arch.norm_eps, arch.norm_offset)
        self.self_attn = None if kind.is_recurrent else SelfAttention(arch, mixer_key)
        self.linear_attn = DeltaNet(arch, mixer_key) if kind.is_recurrent else None
        self.post_attention_layernorm = RMSNorm(hidden, arch.norm_eps, arch.norm_offset)
        self.mlp = (
            SparseMlp(arch, mlp_key)
            if kind.has_experts
            else Mlp(hidden, arch.intermediate_size, bias=arch.mlp_bias, std=arch.init_std, key=mlp_key)
        )

    def __call__(
        self, x_btd: Array, number: Array, context: Context, dtype: jnp.dtype, mlp_tiles: int
    ) -> tuple[Array, Load | None]:
        x_btd, mixer = checkpoint_name(x_btd, LAYER_INPUT), self.self_attn or self.linear_attn
        assert mixer is not None
        x_btd, normed_btd = self.input_layernorm.with_residual(x_btd, dtype)
        # Under ZeRO, a module's matrices are shards until `all_gather` makes them whole.
        x_btd += all_gather(mixer)(normed_btd, number, context)

        def add_mlp(
            modules: tuple[RMSNorm, Mlp | SparseMlp], x_btd: Array, is_text_bt: Array
        ) -> tuple[Array, Load | None]:
            norm, mlp = modules
            x_btd, normed_btd = norm.with_residual(x_btd, dtype)
            if isinstance(mlp, Mlp):
                return x_btd + mlp(normed_btd), None
            y_btd, load = mlp(normed_btd, is_text_bt, context.experts)
            return x_btd + y_btd, load

        mlp, x_btd = all_gather_for(self.mlp, checkpoint_name(x_btd, "residual"))
        return in_tiles(add_mlp, (self.post_attention_layernorm, mlp), x_btd, context.is_text_bt, mlp_tiles)


class Decoder(nnx.Module):
    """Returns hidden states, never logits: the loss applies `head` a chunk at a time."""

    def __init__(self, arch: Architecture, key: Array) -> None:
        embedding_key, layers_key, head_key = jax.random.split(key, 3)
        hidden, keys = Axis("hidden", arch.hidden_size), jax.random.split(layers_key, arch.layers)
        self.embed_tokens = Embedding(arch.vocab_size, hidden, std=arch.init_std, key=embedding_key)

        # Each layer of the pattern is one whose arrays have a leading axis, so compile time does not grow with depth.
        def stack(place: int, kind: LayerKind) -> Layer:
            return jax.vmap(lambda key: Layer(arch, kind, key))(keys[place :: len(arch.pattern)])

        stacks = {str(place): stack(place, kind) for place, kind in enumerate(arch.pattern)}
        self.layers = stacks["0"] if len(stacks) == 1 else nnx.Dict(stacks)
        self.norm = RMSNorm(hidden, arch.norm_eps, arch.norm_offset)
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
        self, x_btd: Array, context: Context, dtype: jnp.dtype, remat: Remat = NO_GRADIENT
    ) -> tuple[Array, Load | None]:
        """`x_btd` comes from `embed`. If there are experts, it also returns their load."""
        types, layers = [kind.is_recurrent for kind in self.arch.pattern], self.layers
        stacks = [layers] if isinstance(layers, Layer) else [layers[str(place)] for place in range(len(types))]

        def apply_layer(
            place: int, x_btd: Array, repeat: Array, layer: Layer, context: Context
        ) -> tuple[Array, Load | None]:
            number = repeat * types.count(types[place]) + types[:place].count(types[place])
            return layer(x_btd, number, context, dtype, remat.mlp_tiles)

        x_btd, load = scan_layers(apply_layer, x_btd, stacks, context, remat.applied_to)
        return self.norm(x_btd, dtype), load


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
    experts: Backend | None = None
    fusions: Fusions = UNFUSED

    @property
    def precision(self) -> str:
        return "float8" if self.in_fp8 else self.dtype.name

    def for_validation(self) -> "ForwardPass":
        """Runs the model that will be exported. It keeps the MLP's tiles, or it could need more memory than a step."""
        remat = replace(NO_GRADIENT, mlp_tiles=self.remat.mlp_tiles)
        return replace(self, remat=remat, in_fp8=False, dropout_seed=None)

    def hidden_states(self, model: Decoder, batch: Batch) -> Array:
        return self(model, batch)[0]

    def __call__(self, model: Decoder, batch: Batch) -> tuple[Array, Load | None]:
        """`[n, d]`, and the experts' load."""
        arch = model.arch
        if self.dropout_seed is not None:
            turn_on_dropout(model, arch.layers // len(arch.pattern), self.dropout_seed, batch.serials)
        set_arithmetic(model, self.fusions, self.in_fp8)
        x_btd = model.embed(batch.tokens, self.dtype, batch.looked_up)
        context = in_documents(arch, batch, self.attention, self.experts)
        hidden_btd, load = model(x_btd, context, self.dtype, self.remat)
        return hidden_btd.reshape(-1, hidden_btd.shape[-1]), load
