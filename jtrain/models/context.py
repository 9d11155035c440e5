"""What a layer is given besides its input: how its tokens see others, and the kernels for that.

Training passes in kernels that keep packed documents apart, and the sampler ones that read and fill its cache.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jtrain.data.packing import NO_TARGET, Batch, Work
from jtrain.kernels import hints
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.delta_rule.chunked import delta_rule
from jtrain.kernels.delta_rule.convolution import convolve
from jtrain.kernels.experts.matmul import Backend
from jtrain.models.architecture import Architecture
from jtrain.models.rope import Rotation

_BLOCK = 128  # about what a kernel computes beyond the edges of a window


class Context(NamedTuple):
    """The functions are `jax.tree_util.Partial`s. Each first takes the layer's number among those of its type."""

    rotation: Rotation
    attend: Any
    """From `q`, `k` and `v` to the output."""
    convolve: Any
    """From a delta net's channels and their weights to the channels, in fp32."""
    recur: Any
    """From the delta rule's `Inputs` to its output."""
    experts: Any
    """The grouped matmul's `Backend`, if the model has experts."""
    is_text_bt: Any
    """Padding goes to no expert."""


def in_documents(arch: Architecture, batch: Batch, attention: Attention, experts: Backend | None) -> Context:
    """For packed sequences. A token sees only its own document, and there no other reply."""
    positions_bt = batch.positions
    segments = Segments.from_positions(positions_bt, batch.replies is not None)
    return Context(
        rotation_at(arch, positions_bt),
        attend=Partial(functools.partial(attend_in_documents, attention, arch), positions_bt, segments),
        convolve=Partial(lambda places, layer, *inputs: convolve(*inputs, *places), (positions_bt, segments)),
        recur=Partial(lambda segments, layer, inputs: delta_rule(inputs, segments), segments),
        experts=experts,
        is_text_bt=(positions_bt > 0) | (jnp.roll(positions_bt, -1, axis=1) == 1) | (batch.targets != NO_TARGET),
    )


def rotation_at(arch: Architecture, positions_bt: Array) -> Rotation:
    return Rotation.at(positions_bt, arch.rotary_dim, arch.rope_theta, arch.rope_scaling)


def attend_in_documents(
    attention: Attention,
    arch: Architecture,
    positions_bt: Array,
    segments: Segments,
    layer: Array,
    q: Array,
    k: Array,
    v: Array,
) -> Array:
    """One layer's attention, within its sliding window if it has one."""
    length = positions_bt.shape[1]
    counted: contextlib.AbstractContextManager = contextlib.nullcontext()
    if arch.window_within(length):
        segments = Segments.from_positions(positions_bt, segments.prompts is not None, window_of(arch, layer, length))
        pairs = Work.of([(length, ())]).attended_pairs
        visited = sum(pairs(window and window + _BLOCK) for window in arch.windows)
        counted = hints.share(visited / (len(arch.windows) * pairs(None)))
    with counted:
        return attention(q, k, v, segments)


def window_of(arch: Architecture, layer: Array, length: int) -> Array:
    """How many positions a query sees in this layer, of at most `length`."""
    return jnp.array([min(window or length, length) for window in arch.windows])[layer]
