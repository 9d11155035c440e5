"""Picks the NF4 backend, checks it on the device at each of the model's matrix shapes, and times what to fuse."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrain import messages
from jtrain.errors import first_line
from jtrain.kernels import dispatch
from jtrain.kernels.dispatch import Timings, least_seconds, quickest
from jtrain.kernels.gpus import Hardware, register_with_triton
from jtrain.kernels.nf4.format import BLOCK, Backend, Nf4, XlaNf4, dequantise, project

Product = tuple[int, int, int]
"""Tokens, and the weight's outputs and inputs."""

_CHECKED_TOKENS = 130
_TIMED_LAYERS = 4  # in one call, or starting it would take longer than a small product


def load_nf4(name: str, hardware: Hardware) -> Backend:
    if name == "xla":
        return XlaNf4()
    from jtrain.kernels.nf4.pallas_triton import TritonNf4

    register_with_triton(hardware)
    return TritonNf4(interpret=not hardware.is_gpu)


def nf4_backends(
    hardware: Hardware, shapes: Collection[tuple[int, ...]] | None, dtype: jnp.dtype
) -> dispatch.Backends[Backend]:
    """The backends, checked on matrices of these `shapes`. With none, nothing is run: the hardware may be absent."""
    check = functools.partial(check_nf4, shapes=shapes, dtype=dtype) if shapes else None
    return dispatch.Backends("nf4", hardware, ("pallas", "xla"), functools.partial(load_nf4, hardware=hardware), check)


def fusing(backend: Any, products: Collection[Product]) -> Backend:
    """The Pallas backend, which decodes the weight inside these products and dequantises it first for others."""
    fused: Backend = dataclasses.replace(backend, fused=frozenset(products))
    return fused


def fusing_for(weight: Nf4, tokens: int) -> Nf4:
    """The weight, for a decode step. Reading it takes all the time there, so the product is fused if it can be."""
    if not hasattr(weight.backend, "fused"):
        return weight
    return dataclasses.replace(weight, backend=fusing(weight.backend, [(tokens, weight.shape[-2], weight.shape[-1])]))


def check_nf4(backend: Backend, shapes: Collection[tuple[int, ...]], dtype: jnp.dtype) -> None:
    """Compares each way in which the backend does a product, and its gradient, with the dense one."""
    ways = {"one token": (1, backend), f"{_CHECKED_TOKENS} tokens": (_CHECKED_TOKENS, backend)}
    if hasattr(backend, "fused"):
        products = [(_CHECKED_TOKENS, outputs, inputs) for outputs, inputs in shapes]
        ways[f"{_CHECKED_TOKENS} tokens, fused,"] = _CHECKED_TOKENS, fusing(backend, products)

    @jax.jit
    def run_both(weight: Nf4, x_ni: jax.Array, d_no: jax.Array) -> dict[str, Any]:
        dense, results = dequantise(weight), {}
        y_no, dx_ni = jnp.dot(x_ni, dense.T, precision="highest"), jnp.dot(d_no, dense, precision="highest")
        for name, (n, way) in ways.items():
            held = dataclasses.replace(weight, backend=way)
            with dispatch.matmul_precision(dtype):
                out, pull_back = jax.vjp(functools.partial(project, weight=held), x_ni[:n])
                results[f"output for {name}"] = out, y_no[:n]
                results[f"input gradient for {name}"] = pull_back(d_no[:n])[0], dx_ni[:n]
        return results

    random = np.random.default_rng(0)
    for outputs, inputs in shapes:
        codes = random.integers(0, 256, (outputs, inputs // 2), np.uint8)
        weight = Nf4(codes, 0.05 + 0.1 * random.random((outputs, inputs // BLOCK), np.float32))
        x_ni, d_no = (random.standard_normal((_CHECKED_TOKENS, n), np.float32) for n in (inputs, outputs))
        dispatch.require_close(run_both(weight, x_ni.astype(dtype), d_no.astype(dtype)), dtype)


def is_decoded_once(product: Product, dtype: jnp.dtype) -> bool:
    """Whether fusing does no more decoding than dequantising first, and so only saves the dense weight's traffic."""
    from jtrain.kernels.nf4.pallas_triton import tokens_and_warps

    return product[0] <= tokens_and_warps(product[0], dtype)[0]


def is_faster_fused(backends: dispatch.Backends[Backend], product: Product, dtype: jnp.dtype) -> bool:
    """Whether the Pallas backend should fuse the product. It does not if the two ways cannot both be timed."""
    timings = Timings(backends.operation, backends.hardware, product, dtype)
    seconds = timings.stored()
    if not seconds:
        backend = backends.verified("pallas")
        try:
            with backends.crash_guard("pallas"):
                ways = {"unfused": fusing(backend, []), "fused": fusing(backend, [product])}
                seconds = product_seconds(ways, product, dtype)
        except Exception as error:  # a compiler or a driver can raise anything
            tokens, outputs, inputs = product
            messages.warn(
                f"The NF4 product of {tokens:,} tokens by {outputs:,} x {inputs:,} could not be timed, "
                f"and is not fused: {first_line(error)}"
            )
            return False
        timings.store(seconds)
    return quickest(seconds) == "fused"


def product_seconds(ways: dict[str, Backend], product: Product, dtype: jnp.dtype) -> dict[str, float]:
    """Each way's time, forward and backward. Tiles may depend on the tokens, so all must agree with the first way."""
    tokens, outputs, inputs = product
    key = jax.random.key(0)
    codes = jax.random.bits(key, (_TIMED_LAYERS, outputs, inputs // 2), jnp.uint8)
    # Small enough that values keep their size from layer to layer.
    scales = jnp.full((_TIMED_LAYERS, outputs, inputs // BLOCK), 1 / math.sqrt(max(outputs, inputs)), jnp.float32)
    x_ni = jax.random.normal(key, (tokens, inputs), dtype)
    seconds, ends = {}, {}
    for name, way in ways.items():
        run = functools.partial(_through_layers, x_ni, Nf4(codes, scales, backend=way))
        seconds[name] = least_seconds(run) / _TIMED_LAYERS
        ends[name] = run()[-_CHECKED_TOKENS:]
    first, *others = ends
    dispatch.require_close({f"{name} result": (ends[name], ends[first]) for name in others}, dtype)
    return seconds


@jax.jit
def _through_layers(x_ni: jax.Array, weights: Nf4) -> jax.Array:
    def there_and_back(x_ni: jax.Array, weight: Nf4) -> tuple[jax.Array, None]:
        y_no, pull_back = jax.vjp(functools.partial(project, weight=weight), x_ni)
        return pull_back(y_no)[0], None

    with dispatch.matmul_precision(x_ni.dtype):
        return jax.lax.scan(there_and_back, x_ni, weights)[0]
