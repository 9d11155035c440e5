"""What the keys under `memory` mean for a step: gradient checkpointing, tiles, chunks, offload and the state's type."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.config.schema import MemorySettings
from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.kernels.gpus import Hardware
from jtrain.models.architecture import Architecture, LayerKind
from jtrain.models.layers import MEAN_SQUARE, ROUTING
from jtrain.models.remat import SAVED_ACTIVATIONS, Remat
from jtrain.models.spec import ModelSpec
from jtrain.parallel.layout import Layout
from jtrain.parameters import Weights

_MLP_TILES, _LARGEST_TILE = 16, 8192
_UNROLLED_FROM_SECONDS = 1200  # of matmuls in the run; unrolling saves a tenth of them, and costs a minute or two


@dataclass(frozen=True)
class MemoryPolicy:
    settings: MemorySettings
    """With no `auto`."""
    spec: ModelSpec
    is_quantised: bool
    layout: Layout
    tokens: int
    """Of one device's share of a micro-batch."""
    micro_batches: int
    total_steps: int
    may_unroll: bool = True

    @functools.cached_property
    def remat(self) -> Remat:
        policy, layout, hardware = self.settings.remat, self.layout, self.layout.hardware
        offloads = self.settings.offload in ("activations", "all")
        if policy == "full":
            tile = int(np.clip(self.tokens // _MLP_TILES, self._smallest_tile, _LARGEST_TILE))
            return Remat(policy, offloads, mlp_tiles=math.ceil(self.tokens / tile))
        run_tokens = self.tokens * self.micro_batches * self.total_steps
        flops = self.spec.arch.training_flops(
            run_tokens, run_tokens, lambda window: 0, weights_train=not self.spec.lora
        )
        is_long = hardware.has_bf16 and flops >= _UNROLLED_FROM_SECONDS * (hardware.peak_flops or np.inf)
        # Unrolled, the compiler would be free to all-gather or dequantise all layers at once.
        expands_weights = self.is_quantised or (layout.stage > 1 and layout.shards > 1)
        compiles_slowly = self.spec.arch.experts is not None or self.spec.arch.delta_net is not None
        is_ruled_out = expands_weights or offloads or compiles_slowly or not self.may_unroll
        return Remat(policy, offloads, unroll=is_long and not is_ruled_out)

    @property
    def _smallest_tile(self) -> int:
        """Each tile reads the weights again, which costs least in fused NF4, and most if they have a gradient."""
        if not self.spec.lora or self.spec.arch.experts:  # each expert gets only a few of a tile's tokens
            return 4096
        return 256 if self.is_quantised and self.layout.hardware.has_bf16 else 1024

    @property
    def offloads_optimizer(self) -> bool:
        return self.settings.offload in ("optimizer", "all")

    @property
    def offloads_embedding(self) -> bool:
        """A tied table is needed whole, as the head. And the rows that a step looks up must be fewer than it has."""
        arch = self.spec.arch
        is_worth_it = self.tokens * self.micro_batches < arch.vocab_size
        return self.settings.offload == "all" and self.spec.lora is not None and not arch.tied and is_worth_it

    @property
    def trained_shapes(self) -> Weights:
        in_bf16 = self.settings.state_dtype == "bf16"
        return {
            name: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16 if in_bf16 and x.allows_16_bits else x.dtype)
            for name, x in self.spec.trainable.items()
        }

    def activation_bytes(self, itemsize: int) -> int:
        """A quick estimate, for ruling out a policy without compiling it."""
        arch, remat, tokens = self.spec.arch, self.remat, self.tokens
        sizes = [_activation_sizes(arch, kind, remat.mlp_tiles) for kind in arch.kinds]
        kept_input = 0 if remat.offload_inputs else arch.hidden_size
        saved = sum(kept_input + sum(own.get(name, 0) for name in SAVED_ACTIVATIONS[remat.policy]) for own in sizes)
        layer_at_work = tokens * 2 * max(sum(own.values()) for own in sizes)
        chunk = min(tokens, head_chunk(self.spec, self.layout.hardware, remat))
        return itemsize * (tokens * saved + max(layer_at_work, arch.vocab_size * (chunk + arch.hidden_size)))


def _activation_sizes(arch: Architecture, kind: LayerKind, mlp_tiles: int) -> dict[str, int]:
    """Of one token in one layer, under each name that can be saved."""
    inputs, outputs = (arch.heads + 2 * arch.kv_heads) * arch.head_dim, arch.heads * arch.head_dim
    inner, routing = arch.intermediate_size, 0
    if kind.is_recurrent and arch.delta_net:
        inputs, outputs = arch.delta_net.channels + arch.delta_net.values, arch.delta_net.values
    if kind.has_experts and arch.experts:
        inner, routing = arch.experts.active_size, arch.experts.count
    residual, gate_up = arch.hidden_size, 2 * inner // mlp_tiles
    return {
        "qkv": inputs,
        SAVED_NAME: outputs,
        "residual": residual,
        MEAN_SQUARE: 2,
        ROUTING: routing,
        "gate_up": gate_up,
    }


def head_chunk(spec: ModelSpec, hardware: Hardware, remat: Remat) -> int:
    """Each chunk reads the whole head and adds to its gradient, so larger ones are faster where there is room."""
    if not hardware.is_gpu:
        return 256 if spec.lora else 512
    return 512 if remat.policy == "full" else 4096
