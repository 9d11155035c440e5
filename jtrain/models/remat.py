"""Gradient checkpointing (rematerialisation): which activations the backward pass keeps, offloads or recomputes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.models.layers import MEAN_SQUARE
from jtrain.models.lora import for_tokens

Module = TypeVar("Module")

LAYER_INPUT = "layer_input"

# What each policy keeps for the backward pass, besides a layer's input. Norms, SwiGLU and casts are
# cheaper to redo than to store, so even "none" redoes them.
SAVED_ACTIVATIONS = {
    "none": ("qkv", SAVED_NAME, "residual", MEAN_SQUARE, "gate_up"),
    "selective": ("qkv", SAVED_NAME, "residual", MEAN_SQUARE),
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

    def applied_to(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        if self.keeps_all:
            return layer
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=SAVED_ACTIVATIONS[self.policy],
            names_which_can_be_offloaded=[LAYER_INPUT] if self.offload_inputs else [],
            offload_src="device",
            offload_dst="pinned_host",
        )
        return jax.checkpoint(layer, policy=policy, prevent_cse=self.unroll)


NO_GRADIENT = Remat("none", keeps_all=True)


def in_tiles(apply: Callable[[Module, Array], Array], module: Module, x_btd: Array, tiles: int) -> Array:
    """`apply(module, x_btd)`, for a module that treats each token alone. One tile's activations exist at a time."""
    if tiles == 1:
        return apply(module, x_btd)
    batch, length, hidden = x_btd.shape
    tokens = batch * length
    size = math.ceil(tokens / tiles)
    x_n1sd = jnp.pad(x_btd.reshape(tokens, hidden), ((0, tiles * size - tokens), (0, 0))).reshape(
        tiles, 1, size, hidden
    )

    def apply_to_tile(tile: tuple[Array, Array]) -> Array:
        index_1s, x_1sd = tile
        return apply(for_tokens(module, *jnp.divmod(index_1s, length)), x_1sd)

    index_n1s = jnp.arange(tiles * size).reshape(tiles, 1, size)
    y_n1sd = lax.map(jax.checkpoint(apply_to_tile, prevent_cse=False), (index_n1s, x_n1sd))
    return y_n1sd.reshape(tiles * size, -1)[:tokens].reshape(batch, length, -1)
