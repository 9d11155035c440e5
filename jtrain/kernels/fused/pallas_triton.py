"""The kernels for cross-entropy and RMSNorm in Pallas, lowered through Triton, for compute capability 8.0 and up."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

Ref = Any

_LOGITS_AT_ONCE = 4096
_LARGEST_EXPONENT = 30.0  # leaves bf16 room for the sum over a row, and for a small factor divided by it
_NORM_PROGRAMS = 1024  # enough to fill a GPU, and few enough that their parts of the weight's gradient stay small


@dataclass(frozen=True)
class TritonCrossEntropy:
    interpret: bool

    def exponentiate(self, logits_cv: Array, shift_c: Array) -> tuple[Array, Array, Array]:
        tokens, vocabulary = logits_cv.shape
        row, scalar = pl.BlockSpec((None, vocabulary), lambda c: (c, 0)), pl.BlockSpec((1,), lambda c: (c,))
        return pl.pallas_call(
            _exponentiate_kernel,
            name="cross_entropy",
            grid=(tokens,),
            in_specs=[row, scalar],
            out_specs=[row, scalar, scalar],
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (logits_cv, shift_c, shift_c)],
            input_output_aliases={0: 0},
            compiler_params=triton.CompilerParams(num_warps=8, num_stages=1),
            interpret=self.interpret,
        )(logits_cv, shift_c)


def _exponentiate_kernel(logits_ref: Ref, shift_ref: Ref, values_ref: Ref, total_ref: Ref, raised_ref: Ref) -> None:
    """A program takes one token. Only a loss above `_LARGEST_EXPONENT` makes it go back over what it has written."""
    (vocabulary,) = logits_ref.shape
    size = min(_LOGITS_AT_ONCE, pl.next_power_of_2(vocabulary) // 2)

    def visit(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        totals, shift = carry
        window, exists = pl.ds(block * size, size), block * size + jnp.arange(size) < vocabulary
        logits = triton.load(logits_ref.at[window], mask=exists, other=-jnp.inf).astype(jnp.float32)
        is_raised = logits.max() > shift + _LARGEST_EXPONENT
        raised = jnp.where(is_raised, logits.max(), shift)
        decay, values = jnp.exp(shift - raised), jnp.exp(logits - raised)

        @pl.loop(0, block * is_raised.astype(jnp.int32))
        def _(earlier: Array) -> None:
            written = values_ref.at[pl.ds(earlier * size, size)]
            written[...] = (written[...].astype(jnp.float32) * decay).astype(written.dtype)

        triton.store(values_ref.at[window], values.astype(values_ref.dtype), mask=exists)
        return totals * decay + values, raised

    totals, shift = lax.fori_loop(0, pl.cdiv(vocabulary, size), visit, (jnp.zeros(size, jnp.float32), shift_ref[0]))
    total_ref[0], raised_ref[0] = totals.sum(), shift


@dataclass(frozen=True)
class TritonNorm:
    interpret: bool

    def backward(
        self, x_nd: Array, weight_d: Array, d_x_nd: Array, d_normed_nd: Array, eps: float
    ) -> tuple[Array, Array]:
        tokens, hidden = x_nd.shape
        programs, size = min(pl.cdiv(tokens, 4), _NORM_PROGRAMS), pl.next_power_of_2(hidden)
        d_x_nd, d_weight_parts = pl.pallas_call(
            functools.partial(_norm_backward_kernel, eps=eps),
            name="norm_backward",
            grid=(programs,),
            out_shape=[
                jax.ShapeDtypeStruct(x_nd.shape, x_nd.dtype),
                jax.ShapeDtypeStruct((programs, hidden), jnp.float32),
            ],
            input_output_aliases={3: 0} if d_normed_nd.dtype == x_nd.dtype else {},
            compiler_params=triton.CompilerParams(num_warps=min(max(size // 256, 1), 16), num_stages=1),
            interpret=self.interpret,
        )(x_nd, weight_d, d_x_nd, d_normed_nd)
        return d_x_nd, d_weight_parts.sum(0)


def _norm_backward_kernel(*refs: Ref, eps: float) -> None:
    """Of `p` programs, each takes every `p`-th token."""
    x_ref, weight_ref, d_x_ref, d_normed_ref, total_ref, d_weight_ref = refs
    (tokens, hidden), program, programs = x_ref.shape, pl.program_id(0), d_weight_ref.shape[0]
    size = pl.next_power_of_2(hidden)
    columns, exists = jnp.arange(size), jnp.arange(size) < hidden

    def load(ref: Ref, *row: Array) -> Array:
        return triton.load(ref.at[(*row, columns)], mask=exists, other=0).astype(jnp.float32)

    def visit(step: Array, d_weight: Array) -> Array:
        row = step * programs + program
        x, d_x, d_normed = (load(ref, row) for ref in (x_ref, d_x_ref, d_normed_ref))
        scale = lax.rsqrt((x * x).sum() / hidden + eps)
        unit, d_unit = x * scale, d_normed * weight
        total = d_x + scale * (d_unit - unit * ((d_unit * unit).sum() / hidden))
        triton.store(total_ref.at[row, columns], total.astype(total_ref.dtype), mask=exists)
        return d_weight + d_normed * unit

    weight, steps = load(weight_ref), lax.div(tokens - program + programs - 1, programs)
    d_weight = lax.fori_loop(0, steps, visit, jnp.zeros(size, jnp.float32))
    triton.store(d_weight_ref.at[program, columns], d_weight, mask=exists)
