"""Attention as it is defined, with every score in memory."""

import jax
import jax.numpy as jnp

from jtrain.kernels.attention.flash import Segments


def attention(q_bthd: jax.Array, k_btgd: jax.Array, v_btgd: jax.Array, segments: Segments) -> jax.Array:
    _, length, heads, head_dim = q_bthd.shape
    q = q_bthd.astype(jnp.float32)
    k, v = (jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2) for x in (k_btgd, v_btgd))
    visible_bqk = segments.visible(0, length, jnp.arange(length))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") * head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(visible_bqk[:, None], scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")
