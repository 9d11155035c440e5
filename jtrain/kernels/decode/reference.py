"""Decode attention as it is defined, over the whole cache."""

import jax
import jax.numpy as jnp
from jax import Array


def attention(q_sgrd: Array, k_lsgcd: Array, v_lsgcd: Array, layer: Array, starts_s: Array, lengths_s: Array) -> Array:
    q_sgrd, k_sgcd, v_sgcd = (x.astype(jnp.float32) for x in (q_sgrd, k_lsgcd[layer], v_lsgcd[layer]))
    scores = jnp.einsum("sgrd,sgcd->sgrc", q_sgrd, k_sgcd, precision="highest") * q_sgrd.shape[-1] ** -0.5
    keys_c = jnp.arange(scores.shape[-1])
    visible_s11c = ((starts_s[:, None] <= keys_c) & (keys_c < lengths_s[:, None]))[:, None, None]
    return jnp.einsum("sgrc,sgcd->sgrd", jax.nn.softmax(scores, where=visible_s11c), v_sgcd, precision="highest")
