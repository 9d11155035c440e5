"""Gradient checkpointing (rematerialisation): which activations the backward pass keeps, offloads or recomputes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import fp8
from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.kernels.fused import swiglu
from jtrain.models.layers import MEAN_SQUARE, ROUTING
from jtrain.models.lora import NARROWED, for_tokens

Module = TypeVar("Module")
Sums = TypeVar("Sums")

LAYER_INPUT = "layer_input"

# What each policy keeps for the backward pass, besides a layer's input. Norms, SwiGLU and casts are
# cheaper to redo than to store, so even "none" redoes them.
_SMALL = MEAN_SQUARE, ROUTING, NARROWED, fp8.SAVED_NAME
SAVED_ACTIVATIONS = {
    "none": ("qkv", SAVED_NAME, "residual", *_SMALL, swiglu.SAVED_NAME),
    "selective": ("qkv", SAVED_NAME, "residual", *_SMALL),
    "full": (),
}


@dataclass(frozen=True)
class Remat:
    policy: str
    """A key of `SAVED_ACTIVATIONS`."""
    offload_inputs: bool = False
    """Layers' inputs wait in the host's memory."""
    mlp_tiles: int = 1
    """The MLP takes the tokens in so many parts, one at a time."""
    unroll: bool = False
    """A loop over layers copies what it saves into stacks. Unrolled, it does not, but takes longer to compile."""
    keeps_all: bool = False
    """No `jax.checkpoint` at all."""

    def applied_to(self, layer: Callable[..., Any], is_unrolled: bool) -> Callable[..., Any]:
        """Unless a loop holds one layer, the compiler must be kept from sharing or hoisting what is recomputed."""
        if self.keeps_all:
            return layer
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=SAVED_ACTIVATIONS[self.policy],
            names_which_can_be_offloaded=[LAYER_INPUT] if self.offload_inputs else [],
            offload_src="device",
            offload_dst="pinned_host",
        )
        return jax.checkpoint(layer, policy=policy, prevent_cse=is_unrolled)


NO_GRADIENT = Remat("none", keeps_all=True)


def in_tiles(
    apply: Callable[[Module, Array, Array], tuple[Array, Sums]],
    module: Module,
    x_btd: Array,
    is_text_bt: Array,
    tiles: int,
) -> tuple[Array, Sums]:
    """`apply`, for a module that treats each token alone, and may also return sums over the tokens that are text.

    One tile's activations exist at a time.
    """
    if tiles == 1:
        return apply(module, x_btd, is_text_bt)
    batch, length, _ = x_btd.shape
    tokens = batch * length
    size = math.ceil(tokens / tiles)

    def split(x: Array) -> Array:
        flat = x.reshape(tokens, *x.shape[2:])
        return jnp.pad(flat, [(0, tiles * size - tokens)] + [(0, 0)] * (flat.ndim - 1)).reshape(
            tiles, 1, size, *x.shape[2:]
        )

    def apply_to_tile(tile: tuple[Array, Array, Array]) -> tuple[Array, Sums]:
        index_1s, x_1sd, is_text_1s = tile
        return apply(for_tokens(module, *jnp.divmod(index_1s, length)), x_1sd, is_text_1s)

    each = jnp.arange(tiles * size).reshape(tiles, 1, size), split(x_btd), split(is_text_bt)
    y_n1sd, sums = lax.map(jax.checkpoint(apply_to_tile, prevent_cse=False), each)
    return y_n1sd.reshape(tiles * size, -1)[:tokens].reshape(batch, length, -1), jax.tree.map(lambda x: x.sum(0), sums)
