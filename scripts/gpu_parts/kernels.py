"""The parts of `gpu_check.py` that check and time single kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jtrain
from gpu_parts.part import Results, Setup, Skipped, attention_sizes
from jtrain.kernels.attention.dispatch import ONE_PASS, AttentionShape, attention_backends, attention_seconds
from jtrain.kernels.dispatch import least_seconds, obstacle
from jtrain.kernels.fused.dispatch import FusedShape, fused_backends, fused_seconds
from jtrain.kernels.gpus import Hardware
from jtrain.kernels.nf4.dispatch import fusing, nf4_backends, product_seconds

# The MLP's matrices in the 0.5B and the 7B, as outputs and inputs.
_MATRICES = [(4864, 896), (18944, 3584)]
_SMALL_MATRICES = [(128, 64)]
# The same models' hidden and inner sizes, and the tokens of their micro-batches.
_MODELS, _SMALL_MODELS = [(896, 4864, 32768), (3584, 18944, 4096)], [(128, 128, 16)]
_DOCUMENT_SHARES = (0.08, 0.3, 0.12, 0.22, 0.1, 0.18)  # of a packed sequence
_QUEUED_CALLS = 10


def attention(setup: Setup, backend: str) -> Results:
    """Forward and backward, with no recompute that the backend can avoid. The FLOPs are those that MFU counts."""
    hardware, dtype = start()
    reason = obstacle(backend, hardware)
    if reason and not (setup.small and backend == "pallas"):  # that one is interpreted
        raise Skipped(reason)
    for name, sizes in attention_sizes(setup.small).items():
        shape = AttentionShape(*sizes, dtype, documents=len(_DOCUMENT_SHARES))
        yield from _attention_times(name, backend, hardware, shape)
        if backend == "cudnn":
            yield f"{name} with no documents, ms", 1e3 * _plain_cudnn_seconds(shape)
    if backend == "mosaic":  # last, so that a failure here costs none of the figures above
        for name, sizes in attention_sizes(setup.small).items():
            shape = AttentionShape(*sizes, dtype)
            if ONE_PASS in attention_backends(hardware, shape).names:
                yield from _attention_times(f"{name} in one pass,", ONE_PASS, hardware, shape)
            else:
                yield f"{name} in one pass", f"not timed: JAX {jax.__version__} is too old"


def _attention_times(name: str, backend: str, hardware: Hardware, shape: AttentionShape) -> Results:
    kernel = attention_backends(hardware, shape).verified(backend)
    whole = np.tile(np.arange(shape.length, dtype=np.int32), (shape.batch, 1))
    seconds = attention_seconds(kernel, shape, whole, "saved")
    yield f"{name} forward and backward, ms", 1e3 * seconds
    flops = 12 * int((whole + 1).sum()) * shape.heads * shape.head_dim
    yield f"{name} forward and backward, model TFLOP/s", flops / seconds / 1e12
    yield f"{name} with packed documents, ms", 1e3 * attention_seconds(kernel, shape, _packed(shape), "saved")


def _packed(shape: AttentionShape) -> np.ndarray:
    """The positions in sequences that hold several documents."""
    starts = (np.cumsum(_DOCUMENT_SHARES[:-1]) * shape.length).astype(int)
    documents = np.split(np.arange(shape.length, dtype=np.int32), starts)
    return np.tile(np.concatenate([document - document[0] for document in documents]), (shape.batch, 1))


def _plain_cudnn_seconds(shape: AttentionShape) -> float:
    """cuDNN at its best, as PyTorch calls it: causal, with no documents and one forward pass."""

    @jax.jit
    def run(*qkv: jax.Array) -> tuple[jax.Array, ...]:
        causal = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
        out, pull_back = jax.vjp(causal, *qkv)
        return pull_back(out)

    heads = shape.heads, shape.kv_heads, shape.kv_heads
    qkv = [random_array((shape.batch, shape.length, count, shape.head_dim), shape.dtype) for count in heads]
    return least_seconds(functools.partial(run, *qkv))


def nf4(setup: Setup) -> Results:
    """Forward and backward. Each way is checked against the dense product, and at each size against the others."""
    hardware, dtype = start()
    matrices, token_counts = (_SMALL_MATRICES, [32]) if setup.small else (_MATRICES, [256, 1024, 4096])
    reason = None if setup.small else obstacle("pallas", hardware)
    if reason:
        yield "fused and unfused", f"not timed: Pallas {reason}"
    for outputs, inputs in matrices:
        backends = nf4_backends(hardware, [(outputs, inputs)], dtype)
        for tokens in token_counts:
            product, ways = (tokens, outputs, inputs), {"xla": backends.verified("xla")}
            if not reason:
                pallas = backends.verified("pallas")
                ways |= {"unfused": fusing(pallas, []), "fused": fusing(pallas, [product])}
            for name, seconds in product_seconds(ways, product, dtype).items():
                yield f"{outputs} x {inputs}, {tokens} tokens, {name}, ms", 1e3 * seconds


def fused(setup: Setup, operation: str) -> Results:
    """Forward and backward, checked against the reference and timed against XLA's form."""
    hardware, _ = start()
    for hidden, inner, tokens in _SMALL_MODELS if setup.small else _MODELS:
        size = {"swiglu": inner, "norm": 0, "cross_entropy": 300 if setup.small else 151_936}[operation]
        shape = FusedShape(operation, min(tokens, 4096) if operation == "cross_entropy" else tokens, hidden, size)
        backends = fused_backends(hardware, shape)
        name = backends.names[0]
        reason = obstacle(name, hardware)
        if reason and not (setup.small and name == "pallas"):
            raise Skipped(reason)
        for way in (name, "xla"):
            yield f"hidden size {hidden}, {way}, ms", 1e3 * fused_seconds(backends.verified(way), shape)


def rates(setup: Setup) -> Results:
    """What XLA's own kernels reach: the rates on which `plan` bases its estimate. Attention's are in its parts."""
    hardware, dtype = start()
    matrices, tokens = (_SMALL_MATRICES, 256) if setup.small else (_MATRICES, 16384)
    if hardware.peak_flops:
        yield "data sheet, TFLOP/s", hardware.peak_flops / 1e12
    for outputs, inputs in matrices:
        x, w, dy = (random_array(shape, dtype) for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs)))
        products = {
            "forward": ("ni,oi->no", x, w),
            "input gradient": ("no,oi->ni", dy, w),
            "weight gradient": ("no,ni->oi", dy, x),
        }
        for name, (subscripts, *operands) in products.items():
            seconds = _queued_seconds(functools.partial(jnp.einsum, subscripts), *operands)
            yield f"matmul, shortest side {inputs}, {name}, TFLOP/s", 2 * tokens * outputs * inputs / seconds / 1e12

    a, b = (random_array((1 << (16 if setup.small else 27),), jnp.float32) for _ in range(2))  # far beyond the L2 cache
    yield "memory, read and written, TB/s", 3 * a.nbytes / _queued_seconds(jnp.add, a, b) / 1e12
    launches = 20 if setup.small else 500
    seconds = _queued_seconds(functools.partial(tiny_kernels, launches), random_array((128,), jnp.float32))
    yield "launch, microseconds", 1e6 * seconds / launches


def tiny_kernels(count: int, x: jax.Array) -> jax.Array:
    """Each waits for the one before, and the barriers keep XLA from fusing them."""
    for _ in range(count):
        x = jax.lax.optimization_barrier(x + 1)
    return x


def _queued_seconds(function: Callable[..., jax.Array], *operands: jax.Array) -> float:
    """Of one call among several that are queued, so that the device does not wait for Python."""
    compiled = jax.jit(function)

    def run() -> Any:
        for _ in range(_QUEUED_CALLS - 1):
            compiled(*operands)
        return compiled(*operands)

    return least_seconds(run) / _QUEUED_CALLS


def random_array(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Not zeros, on which a GPU draws less power and runs faster."""
    return jax.random.normal(jax.random.key(0), shape, dtype)


def start() -> tuple[Hardware, jnp.dtype]:
    jtrain.start(jtrain.default_config())
    hardware = Hardware.of(jax.devices()[0])
    return hardware, jnp.dtype(jnp.bfloat16 if hardware.has_bf16 else jnp.float16)
