"""Picks the grouped matmul's backend, and checks it on the device at the model's shapes."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.kernels import dispatch
from jtrain.kernels.experts import reference
from jtrain.kernels.experts.groups import Groups
from jtrain.kernels.experts.matmul import Backend, InStack, grouped_matmul
from jtrain.kernels.experts.xla import XlaExperts
from jtrain.kernels.gpus import Hardware, register_with_triton
from jtrain.kernels.nf4.format import BLOCK, Nf4, dequantise, quantise

_CHECKED_EXPERTS = 4


class ExpertsShape(NamedTuple):
    matrices: tuple[tuple[int, ...], ...]
    """The outputs and inputs of each of an expert's, and of its adapters'."""
    tile_rows: tuple[int, ...]
    dtype: jnp.dtype
    is_quantised: bool


def load_experts(name: str, hardware: Hardware) -> Backend:
    if name == "xla":
        return XlaExperts(tiles_at_once=16 if hardware.is_gpu else 1)  # a GPU wants few, large operations
    from jtrain.kernels.experts.pallas_triton import TritonExperts

    register_with_triton(hardware)
    return TritonExperts(interpret=not hardware.is_gpu)


def experts_backends(hardware: Hardware, shape: ExpertsShape, *, present: bool = True) -> dispatch.Backends[Backend]:
    """Nothing is run on hardware that is not `present`."""
    check = functools.partial(check_experts, shape=shape) if present else None
    load = functools.partial(load_experts, hardware=hardware)
    return dispatch.Backends("experts", hardware, ("pallas", "xla"), load, check)


def check_experts(backend: Backend, shape: ExpertsShape) -> None:
    """Compares values and gradients on a busy expert, an idle one and two between, trained and frozen in a stack."""

    @jax.jit
    def run_both(experts_nk: jax.Array, stack_leoi: jax.Array, x_ni: jax.Array, d_no: jax.Array) -> dict[str, Any]:
        groups = Groups.of(experts_nk, _CHECKED_EXPERTS)
        x_ri, d_ro = groups.spread(x_ni), groups.spread(d_no)

        def differentiate(matmul: Any, *inputs: jax.Array) -> tuple[jax.Array, ...]:
            y_ro, pull_back = jax.vjp(functools.partial(matmul, groups=groups), *inputs)
            return y_ro, *pull_back(d_ro.astype(y_ro.dtype))

        frozen: Any = InStack(jnp.int32(1), lambda: stack_leoi)
        weight_eoi = dense_eoi = stack_leoi[1]
        if shape.is_quantised and not any(size % BLOCK for size in weight_eoi.shape[1:]):
            quantised = quantise(stack_leoi, double=False)
            frozen = Nf4(InStack(jnp.int32(1), lambda: quantised.codes), quantised.scales[1])
            dense_eoi = dequantise(quantised)[1]
        with dispatch.matmul_precision(shape.dtype):
            of_trained = differentiate(functools.partial(grouped_matmul, backend), x_ri, weight_eoi)
            of_frozen = differentiate(functools.partial(grouped_matmul, backend, weight_eoi=frozen), x_ri)
        actual = *of_trained, *of_frozen
        expected = [x for w in (weight_eoi, dense_eoi) for x in differentiate(reference.grouped_matmul, x_ri, w)][:-1]
        names = ("output", "input gradient", "weight gradient", "frozen output", "frozen input gradient")
        return dict(zip(names, zip(actual, expected, strict=True), strict=True))

    random = np.random.default_rng(0)
    for (outputs, inputs), rows in itertools.product(shape.matrices, shape.tile_rows):
        tokens = rows * _CHECKED_EXPERTS * 3 // 2  # so many give tiles of that size
        experts_nk = np.stack(
            [np.zeros(tokens, np.int32), random.integers(2, _CHECKED_EXPERTS + 1, tokens, np.int32)], 1
        )
        sizes = (2, _CHECKED_EXPERTS, outputs, inputs), (tokens, inputs), (tokens, outputs)
        arrays = (random.standard_normal(size, np.float32).astype(shape.dtype) for size in sizes)
        dispatch.require_close(run_both(experts_nk, *arrays), shape.dtype)
