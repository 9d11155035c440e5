"""The decoder's building blocks: linear layers, the MLP, embeddings and the head, and RMSNorm.

Axes: b batch, t position, d hidden size, v vocabulary, c tokens of a chunk, r trained token rows.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels import fp8
from jtrain.kernels.fused import GATE_UP, UNFUSED, Fusions, norm, swiglu
from jtrain.kernels.mixed import mixed_project
from jtrain.kernels.nf4 import format as nf4
from jtrain.kernels.nf4.format import Nf4
from jtrain.parameters import Kind, Parameters

MEAN_SQUARE, ROUTING = norm.SAVED_NAME, "routing"
"""The names under which gradient checkpointing can save a norm's statistic, and a router's choices."""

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
    x_ni = x.reshape(-1, x.shape[-1])
    y_no = jnp.einsum("ni,oi->no", x_ni, weight_oi) if weight_oi.dtype == x.dtype else mixed_project(x_ni, weight_oi)
    return y_no.reshape(*x.shape[:-1], -1)


def within_fp16(product: Callable[[Array], Array], x: Array) -> Array:
    """A linear `product` in fp16, of an `x` or with a result that may pass 65,504. Large rows are scaled. In fp32."""
    largest = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True)).astype(jnp.float32)
    scale = jnp.maximum(largest / _LARGEST_FP16_INPUT, 1)
    return product((x / scale).astype(jnp.float16)) * scale


class Linear(nnx.Module):
    """A projection. Its `weight` may be given in NF4 and its `adapter` set from outside: models know of neither."""

    def __init__(
        self,
        inputs: Axis,
        outputs: Axis,
        *,
        bias: bool,
        std: float,
        key: Array,
        kind: Kind = Kind.MATRIX,
        allows_fp8: bool = True,
    ) -> None:
        weight = std * jax.random.normal(key, (outputs.size, inputs.size))
        self.weight = declare(kind, (outputs.name, inputs.name), weight)
        self.bias = declare(Kind.BIAS, (outputs.name,), jnp.zeros(outputs.size)) if bias else None
        self.adapter: Any = nnx.data(None)
        self.outputs, self.allows_fp8, self.in_fp8, self.fusions = outputs.size, allows_fp8, False, UNFUSED

    def __call__(self, x: Array) -> Array:
        return self.add_bias(self._product(x))

    def without_overflow(self, x: Array, dtype: jnp.dtype) -> Array:
        """Under fp16, fp32 comes out."""
        return self.add_bias(within_fp16(self._product, x)) if dtype == jnp.float16 else self(x.astype(dtype))

    def matrix(self, dtype: jnp.dtype) -> Any:
        """The weight, for arithmetic in `dtype`. Its gradient will have the type that it has here."""
        weight = self.weight.get_value()
        if not isinstance(weight, Array) or (self.fusions.fp32_gradients and weight.dtype == jnp.float32):
            return weight
        return weight.astype(dtype)

    def multiply(self, x: Array, matrix: Any) -> Array:
        return (fp8.project if self.in_fp8 else project)(x, matrix)

    def _product(self, x: Array) -> Array:
        y = self.multiply(x, self.matrix(x.dtype))
        return y if self.adapter is None else y + self.adapter(x)

    def add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def project_each(module: nnx.Module, names: tuple[str, ...], x: Array) -> list[Array]:
    """What each of the module's projections makes of `x`. Their adapters share a matmul, and if joined, so do they."""
    linears: list[Linear] = [getattr(module, name) for name in names]
    if names in linears[0].fusions.joined:
        edges = np.cumsum([linear.outputs for linear in linears[:-1]])
        ys = jnp.split(linears[0].multiply(x, joined_matrix(linears, x.dtype)), edges, axis=-1)
    else:
        ys = [linear.multiply(x, linear.matrix(x.dtype)) for linear in linears]
    adapters = {place: linear.adapter for place, linear in enumerate(linears) if linear.adapter is not None}
    narrowed = next(iter(adapters.values())).narrowed(list(adapters.values()), x) if adapters else ()
    for (place, adapter), narrow in zip(adapters.items(), narrowed, strict=True):
        ys[place] += adapter.widened(narrow)
    return [linear.add_bias(y) for linear, y in zip(linears, ys, strict=True)]


def joined_matrix(linears: Sequence[Linear], dtype: jnp.dtype) -> Any:
    """Their weights as one. If that was made beforehand, the first holds it and the others hold None."""
    matrices = [matrix for linear in linears if (matrix := linear.matrix(dtype)) is not None]
    if len(matrices) == 1:
        return matrices[0]
    return nf4.concatenate(matrices) if isinstance(matrices[0], Nf4) else jnp.concatenate(matrices)


def joined_names(parameters: Parameters, fusions: Fusions) -> list[list[str]]:
    """The parameters, in groups. Those of a group are the weights that `joined_matrix` joins, or it has only one."""
    groups = {name: [name] for name in parameters}
    for first, *others in fusions.joined:
        for name in [name for name in parameters if name.endswith(f".{first}.weight")]:
            groups[name] += [groups.pop(name.replace(first, other))[0] for other in others]
    return list(groups.values())


class Mlp(nnx.Module):
    def __init__(self, hidden: Axis, size: int, *, bias: bool, std: float, key: Array) -> None:
        keys, inner = jax.random.split(key, 3), Axis("mlp", size)
        self.gate_proj = Linear(hidden, inner, bias=bias, std=std, key=keys[0])
        self.up_proj = Linear(hidden, inner, bias=bias, std=std, key=keys[1])
        self.down_proj = Linear(inner, hidden, bias=bias, std=std, key=keys[2])

    @jax.named_scope("mlp")
    def __call__(self, x_btd: Array) -> Array:
        dtype, kernel = x_btd.dtype, self.down_proj.fusions.swiglu
        if kernel:
            weights = joined_matrix((self.gate_proj, self.up_proj), dtype), self.down_proj.matrix(dtype)
            return swiglu.mlp(kernel, x_btd.reshape(-1, x_btd.shape[-1]), *weights).reshape(x_btd.shape)
        gate, up = (checkpoint_name(y, swiglu.SAVED_NAME) for y in project_each(self, GATE_UP, x_btd))
        return self.down_proj.without_overflow(swiglu.activation(gate, up), dtype)


def set_arithmetic(model: nnx.Module, fusions: Fusions, in_fp8: bool) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            module.fusions, module.in_fp8 = fusions, in_fp8 and module.allows_fp8
        elif isinstance(module, RMSNorm):
            module.fusions = fusions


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
    def __init__(self, features: Axis, eps: float, offset: int = 0) -> None:
        """It scales by `offset` plus its weight."""
        self.weight = declare(Kind.NORM, (features.name,), jnp.full(features.size, 1 - offset, jnp.float32))
        self.eps, self.offset, self.fusions = eps, offset, UNFUSED

    @jax.named_scope("norm")
    def __call__(self, x: Array, dtype: jnp.dtype) -> Array:
        return norm.reference(x, self._scale(), self.eps, dtype)

    def with_residual(self, x: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
        """`x`, to be added to, and its norm. A kernel can then take both their gradients at once."""
        if not self.fusions.norm:
            return x, self(x, dtype)
        with jax.named_scope("norm"):
            return norm.with_residual(self.fusions.norm, x, self._scale(), self.eps, dtype)

    def _scale(self) -> Array:
        weight = self.weight[...].astype(jnp.float32)
        return weight + self.offset if self.offset else weight
