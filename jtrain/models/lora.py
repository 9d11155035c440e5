"""LoRA (Hu et al. 2021): the adapters, how they are put into a model, and which tokens' rows must train with them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jtrain.errors import UserError, suggest
from jtrain.models.layers import Embedding, Linear, TokenRows, declare, project
from jtrain.parameters import Kind

Tree = TypeVar("Tree")

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_SHORTHANDS = {"all_linear": _ATTENTION + _MLP, "attention": _ATTENTION, "qv": ("q_proj", "v_proj"), "mlp": _MLP}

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


def expand_targets(names: Iterable[str]) -> tuple[str, ...]:
    """Projection names, in the model's order, from names and shorthands."""
    projections = _SHORTHANDS["all_linear"]
    chosen: set[str] = set()
    for name in names:
        name = name.replace("-", "_")  # PEFT writes all-linear
        if name not in projections and name not in _SHORTHANDS:
            raise UserError(
                f"lora.target_modules: {name} matches nothing. {suggest(name, [*projections, *_SHORTHANDS])}"
            )
        chosen.update(_SHORTHANDS.get(name, (name,)))
    if not chosen:
        raise UserError("lora.target_modules is empty, so nothing would train. Set it to all_linear.")
    return tuple(name for name in projections if name in chosen)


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
        scale, share = self.spec.scale, 1 - self.spec.dropout
        if self.dropout is not None:
            kept_btd = self.dropout.kept(share, x_btd.shape)
            x_btd, scale = jnp.where(kept_btd, x_btd, 0), scale / share
        return project(project(x_btd, self.a[...]) * scale, self.b[...])


def add_lora(model: nnx.Module, spec: LoraSpec, key: jax.Array) -> None:
    projections = [(path[-1], module) for path, module in nnx.iter_modules(model) if isinstance(module, Linear)]
    for index, (name, linear) in enumerate(projections):
        if name in spec.targets:
            linear.adapter = Lora(linear.weight, spec, jax.random.fold_in(key, index))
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
