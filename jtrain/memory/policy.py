"""What the keys under `memory` mean for a step. None of them is `auto` here.

A quick estimate of a step's activations, for choosing how much to recompute.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.config.schema import Settings
from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.kernels.gpus import Target
from jtrain.models.architecture import Architecture
from jtrain.models.layers import MEAN_SQUARE
from jtrain.models.remat import SAVED_ACTIVATIONS, Remat
from jtrain.models.spec import Blueprint
from jtrain.parallel.layout import Machine
from jtrain.parameters import Weights, decays

_MLP_TILES, _LARGEST_TILE = 16, 8192
_UNROLLED_FROM_SECONDS = 1200  # of matmuls in the run; unrolling saves a tenth of them, and costs a minute or two


def recompute_for(settings: Settings, arch: Architecture, machine: Machine, width: int, total_steps: int) -> Remat:
    memory, target, tokens = settings.memory, machine.target, machine.share_of(settings.data.batch_size) * width
    tiles = (
        -(-tokens // int(np.clip(tokens // _MLP_TILES, _smallest_tile(settings, target), _LARGEST_TILE)))
        if memory.remat == "full"
        else 1
    )
    run_tokens = tokens * settings.training.gradient_accumulation * total_steps
    flops = arch.training_flops(run_tokens, run_tokens, 0, not settings.lora.rank)
    is_long = target.has_bf16 and flops >= _UNROLLED_FROM_SECONDS * (target.peak_flops or np.inf)
    # Unrolled, the compiler would be free to gather or dequantise all layers at once.
    fetches = settings.lora.quantize_base or (machine.plan.stage > 1 and machine.plan.shards > 1)
    offload = memory.offload in ("activations", "all")
    return Remat(memory.remat, offload, tiles, unroll=is_long and memory.remat != "full" and not (fetches or offload))


def _smallest_tile(settings: Settings, target: Target) -> int:
    """Tokens. Each tile reads the weights again, which costs least in fused NF4, and most if they have a gradient."""
    return 4096 if not settings.lora.rank else 256 if settings.lora.quantize_base and target.has_bf16 else 1024


def loss_chunk(settings: Settings, target: Target, remat: str) -> int:
    """Each chunk reads the whole head and adds to its gradient, so larger ones are faster where there is room."""
    if not target.is_gpu:
        return 256 if settings.lora.rank else 512
    return 512 if remat == "full" else 4096


def offloads_optimizer(settings: Settings) -> bool:
    return settings.memory.offload in ("optimizer", "all")


def offloads_table(settings: Settings, arch: Architecture, machine: Machine, width: int) -> bool:
    """A tied table is needed whole, as the head. And a step's rows must be fewer than the table's."""
    tokens = machine.share_of(settings.data.batch_size) * width * settings.training.gradient_accumulation
    return settings.memory.offload == "all" and settings.lora.rank > 0 and not arch.tied and tokens < arch.vocab_size


def trained_shapes(settings: Settings, blueprint: Blueprint) -> Weights:
    """Norms and biases are small, and stay fp32."""
    narrow = settings.memory.state_dtype == "bf16"
    return {
        name: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16 if narrow and decays(name) else x.dtype)
        for name, x in blueprint.trainable.items()
    }


def activation_bytes(arch: Architecture, tokens: int, itemsize: int, recompute: Remat, loss_chunk: int) -> int:
    widths = {
        "qkv": (arch.heads + 2 * arch.kv_heads) * arch.head_dim,
        SAVED_NAME: arch.heads * arch.head_dim,
        "residual": arch.hidden_size,
        MEAN_SQUARE: 2,
        "gate_up": 2 * arch.intermediate_size // recompute.mlp_tiles,
    }
    kept_input = 0 if recompute.offload_inputs else arch.hidden_size
    saved = arch.layers * (kept_input + sum(widths[name] for name in SAVED_ACTIVATIONS[recompute.remat]))
    layer_at_work = tokens * 2 * sum(widths.values()) * itemsize
    head_at_work = arch.vocab_size * (min(tokens, loss_chunk) * itemsize + arch.hidden_size * itemsize)
    return tokens * saved * itemsize + max(layer_at_work, head_at_work)
