"""The decoder's building blocks: linear layers, embeddings and the head, RMSNorm, and rotary position embeddings.

Axes: b batch, t position, h head, d hidden size, v vocabulary, c tokens of a chunk, r trained token rows.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels import fp8
from jtrain.kernels.nf4 import format as nf4
from jtrain.kernels.nf4.format import Nf4
from jtrain.parameters import Kind
from jtrain.stored import StoredAs

MEAN_SQUARE = "mean_square"
"""The name under which gradient checkpointing can save a norm's statistic."""

_LARGEST_FP16_INPUT = 16.0  # leaves a factor of 4,000 for the sum over a row


class Axis(NamedTuple):
    name: str
    size: int


def declare(kind: Kind, axes: tuple[str, ...], first_value: Array) -> nnx.Param:
    """A parameter, with what `ModelSpec` needs to know of it. The axis of stacked layers is not named here."""
    return nnx.Param(first_value, kind=kind, axis_names=axes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unstacked:
    """Stands in for a stack of matrices when a CPU decodes. Its scan would copy each layer's out of the stack."""

    layer: Array
    """The layers' numbers, of which the scan takes one."""
    matrices: Callable[[], Sequence[Array]] = field(metadata={"static": True})
    """Behind a function, so that the scan leaves them alone."""

    @classmethod
    def of(cls, matrices: Sequence[Array]) -> "Unstacked":
        return cls(jnp.arange(len(matrices)), lambda: matrices)

    def project(self, x: Array) -> Array:
        # With the weight on the left, a CPU does not repack it, which for a few tokens takes longer than the product.
        product = functools.partial(jax.lax.dot_general, dimension_numbers=(((1,), (1,)), ((), ())))
        branches = [functools.partial(product, weight_oi) for weight_oi in self.matrices()]
        return jax.lax.switch(self.layer, branches, x.reshape(-1, x.shape[-1])).T.reshape(*x.shape[:-1], -1)


def project(x: Array, weight_oi: Array | Nf4 | Unstacked) -> Array:
    """`x @ weight.T` in the type of `x`. Weights are `[out, in]`, as in Hugging Face's files."""
    if isinstance(weight_oi, Nf4):
        return nf4.project(x, weight_oi)
    if isinstance(weight_oi, Unstacked):
        return weight_oi.project(x)
    # Flat, or XLA on a CPU transposes the activations for the weight's gradient, which takes longer than the product.
    return jnp.einsum("ni,oi->no", x.reshape(-1, x.shape[-1]), weight_oi.astype(x.dtype)).reshape(*x.shape[:-1], -1)


class Linear(nnx.Module):
    """A projection. Its `weight` may be given in NF4 and its `adapter` set from outside: models know of neither."""

    def __init__(self, inputs: Axis, outputs: Axis, *, bias: bool, std: float, key: Array) -> None:
        weight = std * jax.random.normal(key, (outputs.size, inputs.size))
        self.weight = declare(Kind.MATRIX, (outputs.name, inputs.name), weight)
        self.bias = declare(Kind.BIAS, (outputs.name,), jnp.zeros(outputs.size)) if bias else None
        self.adapter: Any = nnx.data(None)
        self.in_fp8 = False

    def __call__(self, x: Array) -> Array:
        return self._add_bias(self._product(x))

    def without_overflow(self, x: Array, dtype: jnp.dtype) -> Array:
        """For an `x` or a result that may pass fp16's 65,504. Under fp16, large rows are scaled, and fp32 comes out."""
        if dtype != jnp.float16:
            return self(x.astype(dtype))
        largest = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True)).astype(jnp.float32)
        scale = jnp.maximum(largest / _LARGEST_FP16_INPUT, 1)
        return self._add_bias(self._product((x / scale).astype(dtype)) * scale)

    def _product(self, x: Array) -> Array:
        y = (fp8.project if self.in_fp8 else project)(x, self.weight.get_value())
        return y if self.adapter is None else y + self.adapter(x)

    def _add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def turn_on_fp8(model: nnx.Module) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            module.in_fp8 = True


class TokenRows(nnx.Module):
    """Rows that train in place of a frozen embedding table's own: PEFT's trainable tokens."""

    def __init__(self, table_vd: Array, ids: tuple[int, ...]) -> None:
        self.rows = declare(Kind.TOKEN_ROWS, ("tokens", "hidden"), table_vd[np.array(ids)])
        self.ids = ids


class Head(NamedTuple):
    """The language model's head. `TokenRows` are applied to the logits, because the table is too large to copy."""

    table_vd: Array
    ids_r: Any = None
    rows_rd: Any = None

    def logits(self, hidden_cd: Array) -> Array:
        """In bf16 if the arithmetic is, as in transformers; else in fp32."""
        dtype = hidden_cd.dtype if hidden_cd.dtype == jnp.bfloat16 else jnp.float32
        logits_cv = jnp.einsum("cd,vd->cv", hidden_cd, self.table_vd, preferred_element_type=dtype)
        if self.ids_r is None:
            return logits_cv
        own_cr = jnp.einsum("cd,rd->cr", hidden_cd, self.rows_rd, preferred_element_type=dtype)
        return logits_cv.at[:, self.ids_r].set(own_cr, unique_indices=True)

    def hidden_gradient(self, d_logits_cv: Array) -> Array:
        d_hidden_cd = d_logits_cv @ self.table_vd
        if self.ids_r is None:
            return d_hidden_cd
        return d_hidden_cd + d_logits_cv[:, self.ids_r] @ (self.rows_rd - self.table_vd[self.ids_r])

    def weight_gradient(self, d_logits_cv: Array, hidden_cd: Array) -> Array:
        """Of the `TokenRows` if there are any, else of the table."""
        chosen = d_logits_cv if self.ids_r is None else d_logits_cv[:, self.ids_r]
        return jnp.einsum("cv,cd->vd", chosen, hidden_cd, preferred_element_type=jnp.float32)


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, hidden: Axis, *, std: float, key: Array) -> None:
        weight = std * jax.random.normal(key, (vocab_size, hidden.size))
        self.weight = declare(Kind.EMBEDDING, ("vocab", hidden.name), weight)
        self.adapter: Any = nnx.data(None)

    def __call__(self, tokens: Array, dtype: jnp.dtype, looked_up: Array | None = None) -> Array:
        """`looked_up` are the tokens' rows, if the table is kept on the host."""
        x = (self.weight[...][tokens] if looked_up is None else looked_up).astype(dtype)
        if self.adapter is None:
            return x
        matches = tokens[..., None] == np.array(self.adapter.ids)
        return jnp.where(matches.any(-1, keepdims=True), self.adapter.rows[...][matches.argmax(-1)].astype(dtype), x)

    def as_head(self, dtype: jnp.dtype) -> Head:
        table_vd = self.weight[...].astype(dtype)
        if self.adapter is None:
            return Head(table_vd)
        return Head(table_vd, np.array(self.adapter.ids), self.adapter.rows[...].astype(dtype))


class RMSNorm(nnx.Module):
    def __init__(self, features: Axis, eps: float) -> None:
        self.weight = declare(Kind.NORM, (features.name,), jnp.ones(features.size))
        self.eps = eps

    @jax.named_scope("norm")
    def __call__(self, x: Array, dtype: jnp.dtype) -> Array:
        exact = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(checkpoint_name(jnp.mean(exact * exact, axis=-1, keepdims=True), MEAN_SQUARE) + self.eps)
        return (exact * scale * self.weight[...].astype(jnp.float32)).astype(dtype)


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling: it slows the long wavelengths by `factor`, keeps the short ones, and blends between."""

    factor: Annotated[float, StoredAs("factor")]
    low_freq_factor: Annotated[float, StoredAs("low_freq_factor")]
    high_freq_factor: Annotated[float, StoredAs("high_freq_factor")]
    original_max_position_embeddings: Annotated[float, StoredAs("original_max_position_embeddings")]

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * frequencies / self.factor


class Rotation(NamedTuple):
    """RoPE at a batch's positions, shared by all layers."""

    cos_bt1d: Array
    sin_bt1d: Array

    @classmethod
    def at(cls, positions_bt: Array, head_dim: int, theta: float, scaling: Llama3Scaling | None) -> "Rotation":
        # Rounded to fp32 where transformers rounds: at late positions the last bit of a frequency shows.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        if scaling:
            frequencies = scaling.apply(frequencies)
        angles = positions_bt[:, :, None, None].astype(jnp.float32) * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, x_bthd: Array) -> Array:
        low, high = jnp.split(x_bthd.astype(jnp.float32), 2, axis=-1)
        cos, sin = self
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(x_bthd.dtype)
