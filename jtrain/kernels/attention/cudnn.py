"""cuDNN's fused attention. From Hopper on it takes documents' offsets; before, their bounds go in as a dense mask."""

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.gpus import Hardware

LONGEST_MASKED_SEQUENCE = 4096
"""The mask grows with the square of the length."""

# cuDNN sizes each possible document as a whole sequence, and its backward pass may keep scratch for all of them: dq in
# fp32, and dk and dv for every query head.
_SCRATCH_BYTES_PER_ELEMENT, _MOST_SCRATCH_BYTES = 8, 4 << 30


def takes_offsets(hardware: Hardware, query_size: int, documents: int) -> bool:
    """Whether `packed_attention` suits queries of so many elements, with up to so many documents in a sequence."""
    scratch_bytes = _SCRATCH_BYTES_PER_ELEMENT * query_size * (documents + 1)
    return (hardware.capability or (0, 0)) >= (9, 0) and scratch_bytes <= _MOST_SCRATCH_BYTES


def masked_attention(q: Array, k: Array, v: Array, segments: Segments) -> Array:
    """Attention under a mask. It costs as much as one long document, however many a sequence holds."""
    length = q.shape[1]
    if length > LONGEST_MASKED_SEQUENCE:
        raise ValueError(
            f"cuDNN attention takes sequences of {LONGEST_MASKED_SEQUENCE:,} tokens at most, not {length:,}."
        )
    visible_b1qk = segments.visible(0, length, jnp.arange(length))[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=visible_b1qk, is_causal=True, implementation="cudnn")


def packed_attention(documents: int, q: Array, k: Array, v: Array, segments: Segments) -> Array:
    """Attention by offsets, for sequences of up to so many documents, followed by padding.

    The padding goes in as one more document, because cuDNN does not write the results of tokens that are in none.
    """
    assert segments.prompts is None, "offsets cannot describe a shared prompt"
    # No public function takes offsets. Imported late, so that `auto` falls back if this one moves.
    from jax._src.cudnn import fused_attention_stablehlo as fused

    if jax.__version_info__ < (0, 11, 1):  # these step through the keys as if they had as many heads as the queries
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    firsts, lengths = segments.offsets(documents + 1)
    offsets = jnp.pad(firsts, ((0, 0), (0, 1)), constant_values=-1)
    out: Array = fused.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=fused.MaskType.PADDING_CAUSAL,
    )
    return out
