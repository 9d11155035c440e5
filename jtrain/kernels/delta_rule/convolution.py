"""The short causal convolution of each channel, which sees only a token's own document.

Axes: b batch, t position, c channel, w width of the convolution.
"""

import jax.numpy as jnp
from jax import Array

from jtrain.kernels.attention.flash import Segments


def convolve(x_btc: Array, weight_cw: Array, positions_bt: Array, segments: Segments) -> Array:
    """In fp32. The last weight is for the token itself. Before a reply's first token comes its prompt's last."""
    length, index_t = x_btc.shape[1], jnp.arange(x_btc.shape[1])
    y_btc = x_btc * weight_cw[:, -1]
    for back in range(1, weight_cw.shape[1]):
        if segments.prompts is None:
            earlier_btc = jnp.pad(x_btc, ((0, 0), (back, 0), (0, 0)))[:, :length]
        else:
            skipped_bt = jnp.where(index_t - back < segments.starts, segments.starts - segments.prompts.ends, 0)
            earlier_btc = jnp.take_along_axis(x_btc, (index_t - back - skipped_bt)[..., None], axis=1, mode="clip")
        y_btc += jnp.where(positions_bt[..., None] >= back, earlier_btc, 0) * weight_cw[:, -1 - back]
    return y_btc
