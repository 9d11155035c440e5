"""LoRA (Hu et al. 2021): the adapters, how they are put into a model, and which tokens' rows must train with them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jtrain.errors import UserError, suggest
from jtrain.kernels.experts.groups import Groups
from jtrain.kernels.experts.matmul import Backend, grouped_matmul
from jtrain.models.architecture import Architecture
from jtrain.models.experts import GroupedLinear
from jtrain.models.layers import Embedding, Linear, TokenRows, declare, project
from jtrain.parameters import Kind

Tree = TypeVar("Tree")

NARROWED = "narrowed"
"""The name under which gradient checkpointing can save a product with A."""

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_LINEAR = (*_ATTENTION, *_DELTA_NET, *_MLP, "shared_expert_gate")
EXPERTS = tuple(f"experts.{name}" for name in _MLP)
"""Gate and up are one matrix, whose adapter has twice the rank and alpha, as PEFT gives it for these names."""
FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
TARGETS = (*_LINEAR, *EXPERTS[:2], *FUSED_EXPERTS)
_SHORTHANDS = {
    "all_linear": _LINEAR,
    "attention": _ATTENTION + _DELTA_NET,
    "qv": ("q_proj", "v_proj"),
    "mlp": _MLP,
    "experts": EXPERTS,
}

_DROPOUT_STREAM = 2  # 0 and 1 are the two halves into which the seed is split for new weights

_ROWS_AT_ONCE = 8192
_SHORT = 0.3  # of the median row's norm
_NEAR = 0.08  # of the row's own norm; in SmolLM2, unused tokens are under 0.01 apart and ordinary ones over 0.6


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    rank_stabilised: bool = False
    dropout: float = 0.0
    token_ids: tuple[int, ...] = ()
    """Tokens whose rows train, in the embedding and in the head."""

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rank_stabilised else self.rank)

    @property
    def adapts_experts(self) -> bool:
        return FUSED_EXPERTS[1] in self.targets

    def of_experts(self, projection: str) -> "LoraSpec":
        is_doubled = projection == "gate_up_proj" and EXPERTS[0] in self.targets
        return replace(self, rank=2 * self.rank, alpha=2 * self.alpha) if is_doubled else self


def expand_targets(names: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """Those of `TARGETS` that names and shorthands stand for in this model, in that order."""
    present, chosen = _present_targets(arch), set[str]()
    known = [*present, *(name for name, targets in _SHORTHANDS.items() if {*targets} & {*present})]
    for name in names:
        name = name.replace("-", "_")  # PEFT writes all-linear
        targets = _SHORTHANDS.get(name, (name,))
        if name != "all_linear" and not {*targets} & {*present}:  # with no plain MLP, PEFT too takes the experts'
            targets = tuple(f"experts.{target}" for target in targets)
        if not {*targets} & {*present}:
            raise UserError(f"lora.target_modules: {name} matches nothing. {suggest(name, known)}")
        chosen.update(targets)
    if not chosen:
        raise UserError("lora.target_modules is empty, so nothing would train. Set it to all_linear.")
    if chosen - {*_LINEAR} not in (set(), {*EXPERTS}, {*FUSED_EXPERTS}):
        raise UserError("lora.target_modules: an expert's projections are adapted all together. Name them as experts.")
    return tuple(name for name in present if name in chosen)


def _present_targets(arch: Architecture) -> list[str]:
    has_shared_expert = bool(arch.experts and arch.experts.shared_size)
    present = {
        _ATTENTION: arch.windows,
        _DELTA_NET: arch.delta_net,
        _MLP: arch.intermediate_size or has_shared_expert,
        ("shared_expert_gate",): has_shared_expert,
        (*EXPERTS[:2], *FUSED_EXPERTS): arch.experts,
    }
    return [name for names, is_present in present.items() if is_present for name in names]


class _Dropout(NamedTuple):
    """A token's mask follows from its sequence's key and its place there, not from its device, micro-batch or tile."""

    keys_b: jax.Array
    places: Any = None
    """Each token's index into `[batch, position]`, if the input is not the whole batch."""

    def kept(self, share: float, shape: tuple[int, ...]) -> jax.Array:
        def of_token(row: jax.Array, column: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(self.keys_b[row], column), share, shape[2:])

        return jax.vmap(jax.vmap(of_token))(*(jnp.indices(shape[:2]) if self.places is None else self.places))


class Lora(nnx.Module):
    def __init__(self, weight: nnx.Param, spec: LoraSpec, key: jax.Array) -> None:
        *layers, outputs, inputs = weight.shape
        output_axis, input_axis = weight.axis_names
        bound = inputs**-0.5  # as PEFT starts A
        a = jax.random.uniform(key, (*layers, spec.rank, inputs), minval=-bound, maxval=bound)
        self.a = declare(Kind.LORA_A, ("rank", input_axis), a)
        self.b = declare(Kind.LORA_B, (output_axis, "rank"), jnp.zeros((*layers, outputs, spec.rank)))
        self.spec = spec
        self.dropout: Any = nnx.data(None)

    def __call__(self, x_btd: jax.Array) -> jax.Array:
        return self.widened(self.narrowed([self], x_btd)[0])

    @staticmethod
    def narrowed(adapters: Sequence["Lora"], x_btd: jax.Array) -> list[jax.Array]:
        """The product with each one's A, scaled. They are one matmul, unless each has a dropout mask of its own."""
        spec, matrices = adapters[0].spec, [adapter.a[...].astype(x_btd.dtype) for adapter in adapters]
        if adapters[0].dropout is None:
            products = jnp.split(project(x_btd, jnp.concatenate(matrices)) * spec.scale, len(adapters), axis=-1)
        else:
            share = 1 - spec.dropout
            inputs = (jnp.where(adapter.dropout.kept(share, x_btd.shape), x_btd, 0) for adapter in adapters)
            products = [project(x, a_ri) * (spec.scale / share) for x, a_ri in zip(inputs, matrices, strict=True)]
        return [checkpoint_name(product, NARROWED) for product in products]

    def widened(self, narrow_btr: jax.Array) -> jax.Array:
        return project(narrow_btr, self.b[...].astype(narrow_btr.dtype))


class ExpertLora(nnx.Module):
    """An adapter for each expert, with A and B as PEFT lays them out."""

    def __init__(self, weight: nnx.Param, spec: LoraSpec, key: jax.Array) -> None:
        *layers, experts, outputs, inputs = weight.shape
        _, output_axis, input_axis = weight.axis_names
        bound = inputs**-0.5
        a = jax.random.uniform(key, (*layers, experts * spec.rank, inputs), minval=-bound, maxval=bound)
        self.a = declare(Kind.LORA_A, ("rank", input_axis), a)
        self.b = declare(Kind.LORA_B, (output_axis, "rank"), jnp.zeros((*layers, outputs, spec.rank * experts)))
        self.spec = spec

    def __call__(self, x_rd: jax.Array, groups: Groups, backend: Backend) -> jax.Array:
        a_eri, b_eor = by_expert(self.a[...], self.b[...], self.spec.rank)
        return grouped_matmul(backend, grouped_matmul(backend, x_rd, a_eri, groups) * self.spec.scale, b_eor, groups)


def by_expert(a: Any, b: Any, rank: int) -> tuple[Any, Any]:
    """Each expert's A and B. PEFT orders A's rows by expert first, and B's columns by rank first."""
    return a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)


def add_lora(model: nnx.Module, spec: LoraSpec, key: jax.Array) -> None:
    projections = [(path[-1], module) for path, module in nnx.iter_modules(model) if isinstance(module, Linear)]
    for index, (name, linear) in enumerate(projections):
        if name in spec.targets:
            linear.adapter = Lora(linear.weight, spec, jax.random.fold_in(key, index))
    grouped = [(path[-1], module) for path, module in nnx.iter_modules(model) if isinstance(module, GroupedLinear)]
    for index, (name, experts) in enumerate(grouped if spec.adapts_experts else (), len(projections)):
        experts.adapter = ExpertLora(experts.weight, spec.of_experts(str(name)), jax.random.fold_in(key, index))
    if spec.token_ids:
        for table in [module for _, module in nnx.iter_modules(model) if isinstance(module, Embedding)]:
            table.adapter = TokenRows(table.weight[...], spec.token_ids)


def turn_on_dropout(model: nnx.Module, layers: int, seed: int, serials_b: jax.Array) -> None:
    stream = jax.random.fold_in(jax.random.key(seed), _DROPOUT_STREAM)
    keys_b = jax.vmap(functools.partial(jax.random.fold_in, stream))(serials_b)
    adapters = [module for _, module in nnx.iter_modules(model) if isinstance(module, Lora)]
    keys = jax.vmap(lambda key: jax.random.split(key, (len(adapters), layers)), out_axes=-1)(keys_b)
    for adapter, keys_lb in zip(adapters, keys, strict=True):
        adapter.dropout = _Dropout(keys_lb)


def for_tokens(module: Tree, rows_bt: jax.Array, columns_bt: jax.Array) -> Tree:
    """`module`, for an input that holds only the tokens at these places of the batch."""

    def is_dropout(node: Any) -> bool:
        return isinstance(node, _Dropout)

    return jax.tree.map(
        lambda x: x._replace(places=(rows_bt, columns_bt)) if is_dropout(x) else x, module, is_leaf=is_dropout
    )


def untrained_rows(table_vd: np.ndarray, candidates: Sequence[int]) -> list[int]:
    """Those of the `candidates` whose embeddings pretraining never learnt.

    Tokens that never occur all get the same updates, so their rows decay towards zero or towards each other. Tokens
    that were added afterwards usually sit at the mean.
    """
    ids = np.array(candidates)
    rows_cd = table_vd[ids].astype(np.float32)
    lengths_c = np.linalg.norm(rows_cd, axis=1)
    squares, total_d, nearest_c = [], np.zeros(table_vd.shape[1]), np.full(len(ids), np.inf)
    for start in range(0, len(table_vd), _ROWS_AT_ONCE):
        chunk = table_vd[start : start + _ROWS_AT_ONCE].astype(np.float32)
        squares.append(np.square(chunk).sum(1))
        total_d += chunk.sum(0)
        squared_distances = lengths_c[:, None] ** 2 + squares[-1] - 2 * rows_cd @ chunk.T
        is_other = ids[:, None] != start + np.arange(len(chunk))
        nearest_c = np.minimum(nearest_c, squared_distances.min(1, where=is_other, initial=np.inf))
    nearest_c = np.minimum(nearest_c, np.square(rows_cd - total_d / len(table_vd)).sum(1))
    is_short = lengths_c < _SHORT * np.sqrt(np.median(np.concatenate(squares)))
    return ids[is_short | (nearest_c <= (_NEAR * lengths_c) ** 2)].tolist()
