"""The gated delta net (Yang et al. 2024), Qwen3.5's linear attention. Its memory of the past has a fixed size.

Axes: b batch, t position, h head, d hidden size, c channels of q, k and v.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels.delta_rule.reference import Inputs
from jtrain.models.architecture import Architecture
from jtrain.models.context import Context
from jtrain.models.layers import Axis, Linear, RMSNorm, declare
from jtrain.parameters import Kind

_UNIT_EPS = 1e-6


class Convolution(nnx.Module):
    def __init__(self, channels: Axis, width: int, *, std: float, key: Array) -> None:
        weight = std * jax.random.normal(key, (channels.size, 1, width))
        self.weight = declare(Kind.CONVOLUTION, (channels.name, "group", "width"), weight)


class DeltaNet(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std, net = jax.random.split(key, 7), arch.init_std, arch.delta_net
        assert net is not None
        hidden, channels = Axis("hidden", arch.hidden_size), Axis("channels", net.channels)
        values, heads = Axis("values", net.values), Axis("value_heads", net.value_heads)
        self.in_proj_qkv = Linear(hidden, channels, bias=False, std=std, key=keys[0])
        self.in_proj_z = Linear(hidden, values, bias=False, std=std, key=keys[1])
        # These two are tiny, and their errors add up over all later tokens.
        self.in_proj_b = Linear(hidden, heads, bias=False, std=std, key=keys[2], allows_fp8=False)
        self.in_proj_a = Linear(hidden, heads, bias=False, std=std, key=keys[3], allows_fp8=False)
        self.out_proj = Linear(values, hidden, bias=False, std=std, key=keys[4])
        self.conv1d = Convolution(channels, net.conv_width, std=std, key=keys[5])
        rates = jax.random.uniform(keys[6], (heads.size,), minval=0.01, maxval=16)  # as transformers starts them
        self.A_log = declare(Kind.BIAS, (heads.name,), jnp.log(rates))
        self.dt_bias = declare(Kind.BIAS, (heads.name,), jnp.ones(heads.size))
        self.norm = RMSNorm(Axis("value_dim", net.value_dim), arch.norm_eps)
        self.sizes = net

    @jax.named_scope("linear_attn")
    def __call__(self, x_btd: Array, number: Array, context: Context) -> Array:
        (batch, length, _), net = x_btd.shape, self.sizes
        projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        qkv_btc, z, b_bth, a_bth = (checkpoint_name(linear(x_btd), "qkv") for linear in projections)
        qkv_btc = jax.nn.silu(context.convolve(number, qkv_btc, self.conv1d.weight[...][:, 0]))
        q, k, v = jnp.split(qkv_btc, (net.keys, 2 * net.keys), axis=-1)
        q, k = (_unit(x.reshape(batch, length, net.key_heads, -1)) for x in (q, k))
        q, k = (jnp.repeat(x, net.value_heads // net.key_heads, axis=2) for x in (q * net.key_dim**-0.5, k))
        v = v.reshape(batch, length, net.value_heads, -1)

        # The rule's outputs can be too small for fp16, and the norm after it makes their gradients too large.
        dtype = jnp.float32 if x_btd.dtype == jnp.float16 else x_btd.dtype
        log_decay_bth = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a_bth.astype(jnp.float32) + self.dt_bias[...])
        beta_bth = jax.nn.sigmoid(b_bth.astype(jnp.float32))
        mixed = context.recur(
            number, Inputs(q.astype(dtype), k.astype(dtype), v.astype(dtype), log_decay_bth, beta_bth)
        )
        gated = self.norm(mixed, jnp.dtype(jnp.float32)).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj.without_overflow(gated, x_btd.dtype)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + _UNIT_EPS)
