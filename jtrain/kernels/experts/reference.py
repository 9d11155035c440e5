"""The grouped matmul as it is defined, with a copy of the expert's matrix for each tile."""

import jax.numpy as jnp
from jax import Array

from jtrain.kernels.experts.groups import Groups


def grouped_matmul(x_ri: Array, weight_eoi: Array, groups: Groups) -> Array:
    x_tmi = x_ri.astype(jnp.float32).reshape(len(groups.experts_t), groups.tile_rows, -1)
    y_tmo = jnp.einsum("tmi,toi->tmo", x_tmi, weight_eoi.astype(jnp.float32)[groups.experts_t], precision="highest")
    return jnp.where(jnp.arange(len(y_tmo))[:, None, None] < groups.used_tiles, y_tmo, 0).reshape(len(x_ri), -1)
