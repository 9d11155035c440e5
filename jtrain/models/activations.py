"""A quick estimate of a step's activations, for choosing how much to recompute."""

from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.models.architecture import Architecture
from jtrain.models.decoder import SAVED_ACTIVATIONS


def activation_bytes(arch: Architecture, tokens: int, itemsize: int, remat: str, loss_chunk: int) -> int:
    widths = {
        "qkv": (arch.heads + 2 * arch.kv_heads) * arch.head_dim,
        SAVED_NAME: arch.heads * arch.head_dim,
        "residual": arch.width,
        "gate_up": 2 * arch.mlp_width,
    }
    saved = arch.layers * (arch.width + sum(widths[name] for name in SAVED_ACTIVATIONS[remat]))
    layer_at_work = tokens * 3 * sum(widths.values()) * itemsize
    head_at_work = arch.vocab_size * (min(tokens, loss_chunk) * (4 + itemsize) + arch.width * itemsize)
    return tokens * saved * itemsize + max(layer_at_work, head_at_work)
