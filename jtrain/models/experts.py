"""A mixture of experts in an MLP's place: the router, the experts, and Qwen3.5's shared expert.

Axes: b batch, t position, n tokens, d hidden size, e expert, k experts of a token, r rows of the grouped matmul.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels.experts.groups import Groups
from jtrain.kernels.experts.matmul import Backend, grouped_matmul
from jtrain.kernels.mixed import mixed_einsum
from jtrain.models.architecture import Architecture
from jtrain.models.layers import ROUTING, Axis, Linear, Mlp, declare, within_fp16
from jtrain.parameters import Kind


class Load(NamedTuple):
    """Sums over the tokens for each expert, in fp32. The decoder stacks its layers' along a leading axis."""

    picks: Array
    probabilities: Array


class Router(nnx.Module):
    def __init__(self, hidden: Axis, experts: Axis, *, std: float, key: Array) -> None:
        weight = std * jax.random.normal(key, (experts.size, hidden.size))
        self.weight = declare(Kind.ROUTER, (experts.name, hidden.name), weight)

    def __call__(self, x_nd: Array) -> Array:
        logits_ne = mixed_einsum(x_nd.dtype, "nd,ed->ne", x_nd, self.weight[...])
        return jax.nn.softmax(checkpoint_name(logits_ne, ROUTING))


class GroupedLinear(nnx.Module):
    """A projection for each expert. As in `Linear`, its `weight` may be in NF4, and its `adapter` set from outside."""

    def __init__(self, experts: Axis, inputs: Axis, outputs: Axis, *, std: float, key: Array) -> None:
        weight = std * jax.random.normal(key, (experts.size, outputs.size, inputs.size))
        self.weight = declare(Kind.EXPERTS, (experts.name, outputs.name, inputs.name), weight)
        self.adapter: Any = nnx.data(None)

    def __call__(self, x_rd: Array, groups: Groups, backend: Backend) -> Array:
        y_rd = grouped_matmul(backend, x_rd, self.weight.get_value(), groups)
        return y_rd if self.adapter is None else y_rd + self.adapter(x_rd, groups, backend)


class Experts(nnx.Module):
    def __init__(self, experts: Axis, hidden: Axis, size: int, *, std: float, key: Array) -> None:
        keys = jax.random.split(key)
        self.gate_up_proj = GroupedLinear(experts, hidden, Axis("gate_up", 2 * size), std=std, key=keys[0])
        self.down_proj = GroupedLinear(experts, Axis("mlp", size), hidden, std=std, key=keys[1])

    def __call__(self, x_nd: Array, weights_nk: Array, groups: Groups, backend: Backend) -> Array:
        gate_up = checkpoint_name(self.gate_up_proj(groups.spread(x_nd), groups, backend), "gate_up")
        gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
        # Weighted here and not at the end, so that the weights' gradient does not need the last product.
        inner = jax.nn.silu(gate) * up * groups.spread_picks(weights_nk)
        down = functools.partial(self.down_proj, groups=groups, backend=backend)
        return groups.summed(within_fp16(down, inner) if x_nd.dtype == jnp.float16 else down(inner.astype(x_nd.dtype)))


class SparseMlp(nnx.Module):
    def __init__(self, arch: Architecture, key: Array) -> None:
        keys, std, sizes = jax.random.split(key, 4), arch.init_std, arch.experts
        assert sizes is not None
        hidden, experts = Axis("hidden", arch.hidden_size), Axis("experts", sizes.count)
        self.gate = Router(hidden, experts, std=std, key=keys[0])
        self.experts = Experts(experts, hidden, sizes.intermediate_size, std=std, key=keys[1])
        if sizes.shared_size:
            self.shared_expert = Mlp(hidden, sizes.shared_size, bias=False, std=std, key=keys[2])
            self.shared_expert_gate = Linear(
                hidden, Axis("gate", 1), bias=False, std=std, key=keys[3], kind=Kind.ROUTER
            )
        self.sizes = sizes

    @jax.named_scope("mlp")
    def __call__(self, x_btd: Array, is_text_bt: Array, backend: Backend) -> tuple[Array, Load]:
        x_nd, is_text_n1, sizes = x_btd.reshape(-1, x_btd.shape[-1]), is_text_bt.reshape(-1, 1), self.sizes
        probabilities_ne = self.gate(x_nd)
        best_nk = jax.lax.top_k(jax.lax.stop_gradient(probabilities_ne), sizes.per_token)[1]
        experts_nk = checkpoint_name(jnp.where(is_text_n1, best_nk, sizes.count), ROUTING)
        is_picked_nke = experts_nk[:, :, None] == jnp.arange(sizes.count)
        weights_nk = jnp.where(is_picked_nke, probabilities_ne[:, None], 0).sum(-1)
        if sizes.renormalises:
            weights_nk /= jnp.where(is_text_n1, weights_nk.sum(-1, keepdims=True), 1)

        groups = jax.tree.map(lambda x: checkpoint_name(x, ROUTING), Groups.of(experts_nk, sizes.count))
        y_btd = self.experts(x_nd, weights_nk, groups, backend).reshape(x_btd.shape)
        if sizes.shared_size:
            shared_btd = checkpoint_name(self.shared_expert(x_btd), "gate_up")
            y_btd += jax.nn.sigmoid(self.shared_expert_gate(x_btd)) * shared_btd
        return y_btd, Load(is_picked_nke.sum((0, 1), jnp.float32), probabilities_ne.sum(0, where=is_text_n1))
