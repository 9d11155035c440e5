"""The gated delta rule as it is defined, a token at a time. The sampler decodes with its `step`.

Axes: b batch, t position, h head, k key size, v value size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Inputs(NamedTuple):
    """What the rule takes of each token. All have the same leading axes, the last of which is the head."""

    q: Array
    k: Array
    v: Array
    log_decay: Array
    beta: Array
    """How far the value that the state holds for `k` moves towards `v`."""


def step(state_bhkv: Array, token: Inputs) -> tuple[Array, Array]:
    """The new state and the output, in fp32."""
    q_bhk, k_bhk, v_bhv, log_decay_bh, beta_bh = (x.astype(jnp.float32) for x in token)
    state_bhkv *= jnp.exp(log_decay_bh)[..., None, None]
    update_bhv = beta_bh[..., None] * (v_bhv - jnp.sum(state_bhkv * k_bhk[..., None], axis=-2))
    state_bhkv += k_bhk[..., None] * update_bhv[..., None, :]
    return state_bhkv, jnp.sum(state_bhkv * q_bhk[..., None], axis=-2)


def delta_rule(inputs: Inputs, positions_bt: Array) -> Array:
    """`[b, t, h, v]`. The state is emptied wherever a document begins."""

    def scanned(state_bhkv: Array, each: tuple[Inputs, Array]) -> tuple[Array, Array]:
        token, positions_b = each
        return step(jnp.where(positions_b[:, None, None, None] == 0, 0, state_bhkv), token)

    batch, _, heads, key_size = inputs.k.shape
    empty = jnp.zeros((batch, heads, key_size, inputs.v.shape[-1]), jnp.float32)
    return lax.scan(scanned, empty, jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, positions_bt)))[1].swapaxes(0, 1)
