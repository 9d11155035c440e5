"""Picks the fused kernels: checks each on the device at the run's shapes, and times it against XLA's form."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jtrain import messages
from jtrain.errors import first_line
from jtrain.kernels import dispatch
from jtrain.kernels.fused import cross_entropy, norm, swiglu
from jtrain.kernels.gpus import Hardware, register_with_triton

SWIGLU_MULTIPLE = 128
"""The kernel's tiles divide only sizes that this does."""

_TIMED_LAYERS = 4  # in one call, or starting it would take longer than a small kernel
_Z_LOSS, _EPS = 1e-3, 1e-6


class FusedShape(NamedTuple):
    """What a step asks of an operation at a time."""

    operation: str
    tokens: int
    hidden: int
    size: int = 0
    """The MLP's inner size, or the vocabulary's."""


def load_fused(operation: str, name: str, hardware: Hardware) -> Any:
    if name == "xla":
        return None
    if operation == "swiglu":
        from jtrain.kernels.fused.swiglu_mosaic import MosaicSwiglu

        return MosaicSwiglu(interpret=not hardware.is_gpu)
    from jtrain.kernels.fused.pallas_triton import TritonCrossEntropy, TritonNorm

    register_with_triton(hardware)
    return {"cross_entropy": TritonCrossEntropy, "norm": TritonNorm}[operation](interpret=not hardware.is_gpu)


def fused_backends(hardware: Hardware, shape: FusedShape, *, present: bool = True) -> dispatch.Backends[Any]:
    """The kernel, and then `xla`. Nothing is run on hardware that is not `present`."""
    names = "mosaic" if shape.operation == "swiglu" else "pallas", "xla"
    check = functools.partial(check_fused, shape=shape) if present else None
    load = functools.partial(load_fused, shape.operation, hardware=hardware)
    return dispatch.Backends(shape.operation, hardware, names, load, check, key="fused")


def check_fused(kernel: Any, shape: FusedShape) -> None:
    """Compares results and gradients in bf16 with the reference's in fp32. With no kernel, XLA's."""
    operation = _OPERATIONS[shape.operation]
    inputs = operation.inputs(shape._replace(tokens=min(shape.tokens, operation.checked_tokens)))
    actual = jax.jit(functools.partial(operation.run, kernel))(*inputs)
    with dispatch.matmul_precision(jnp.dtype(jnp.float32)):
        exact = (x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in inputs)
        expected = jax.jit(functools.partial(operation.run, None))(*exact)
    pairs = zip(actual, expected, strict=True)
    dispatch.require_close(dict(zip(operation.results, pairs, strict=True)), jnp.bfloat16)


def beats_xla(backends: dispatch.Backends[Any], name: str, shape: FusedShape) -> bool:
    """Whether the kernel, which has passed its check, is faster. It is not if the two cannot both be timed."""
    timings = dispatch.Timings(backends.hardware, shape)
    seconds = timings.stored()
    if not seconds:
        try:
            with backends.crash_guard(name):
                seconds = {"xla": fused_seconds(None, shape), name: fused_seconds(backends.verified(name), shape)}
        except Exception as error:  # a compiler or a driver can raise anything
            messages.warn(
                f"The {name} {shape.operation} kernel could not be timed, and is not used: {first_line(error)}"
            )
            return False
        timings.store(seconds)
    return dispatch.quickest(seconds) == name


def fused_seconds(kernel: Any, shape: FusedShape) -> float:
    """Of a forward and a backward pass. With no kernel, of XLA's."""
    operation = _OPERATIONS[shape.operation]

    @jax.jit
    def repeatedly(*inputs: Array) -> Any:
        results = operation.run(kernel, *inputs)
        for _ in range(_TIMED_LAYERS - 1):
            inputs, _ = jax.lax.optimization_barrier((inputs, results))  # keeps XLA from sharing or dropping a pass
            results = operation.run(kernel, *inputs)
        return results

    return dispatch.least_seconds(functools.partial(repeatedly, *operation.inputs(shape))) / _TIMED_LAYERS


def _normal(*shapes_and_scales: tuple[tuple[int, ...], float]) -> list[Array]:
    return [
        scale * jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
        for seed, (shape, scale) in enumerate(shapes_and_scales)
    ]


def _swiglu_inputs(shape: FusedShape) -> list[Array]:
    _, tokens, hidden, inner = shape
    weights = [((inner, hidden), hidden**-0.5)] * 2 + [((hidden, inner), inner**-0.5)]
    return _normal(*[((tokens, hidden), 1)] * 2, *weights)


def _run_swiglu(kernel: Any, x_nd: Array, d_out_nd: Array, *weights: Array) -> tuple[Array, ...]:
    def fused(x_nd: Array, gate_id: Array, up_id: Array, down_di: Array) -> Array:
        return swiglu.mlp(kernel, x_nd, jnp.concatenate([gate_id, up_id]), down_di)

    policy = jax.checkpoint_policies.save_only_these_names(swiglu.SAVED_NAME)
    plain = jax.checkpoint(swiglu.reference, policy=policy)  # as in a step, which saves no activation
    out_nd, pull_back = jax.vjp(fused if kernel else plain, x_nd, *weights)
    return out_nd, *pull_back(d_out_nd)


def _norm_inputs(shape: FusedShape) -> list[Array]:
    *streams, weight_d = _normal(*[((shape.tokens, shape.hidden), 1)] * 3, ((shape.hidden,), 1))
    return [*streams, weight_d.astype(jnp.float32)]


def _run_norm(kernel: Any, x_nd: Array, d_x_nd: Array, d_normed_nd: Array, weight_d: Array) -> tuple[Array, ...]:
    def both(x_nd: Array, weight_d: Array) -> tuple[Array, Array]:
        if kernel:
            return norm.with_residual(kernel, x_nd, weight_d, _EPS, x_nd.dtype)
        return x_nd, norm.reference(x_nd, weight_d, _EPS, x_nd.dtype)

    return jax.vjp(both, x_nd, weight_d)[1]((d_x_nd, d_normed_nd))


def _cross_entropy_inputs(shape: FusedShape) -> list[Array]:
    """The head is narrow, so that the passes over the logits take the time. One token's loss is in the hundreds."""
    hidden_cd, table_vd = _normal(((shape.tokens, 64), 0.25), ((shape.size, 64), 1))
    targets_c = jax.random.randint(jax.random.key(0), (shape.tokens,), 0, shape.size)
    hidden_cd = hidden_cd.at[0].set(2 * table_vd[-1])
    return [hidden_cd, table_vd, targets_c]


def _run_cross_entropy(kernel: Any, hidden_cd: Array, table_vd: Array, targets_c: Array) -> tuple[Array, ...]:
    logits_cv = hidden_cd @ table_vd.T
    if kernel:
        loss_c, _, (d_cv, factor_c) = cross_entropy.in_place(kernel, logits_cv, targets_c, _Z_LOSS)
        return jnp.log1p(loss_c), (d_cv @ table_vd) * factor_c[:, None]
    loss_c, _, d_cv = cross_entropy.reference(logits_cv, targets_c, _Z_LOSS)
    return jnp.log1p(loss_c), jax.lax.optimization_barrier(d_cv.astype(logits_cv.dtype)) @ table_vd


class _Operation(NamedTuple):
    inputs: Callable[[FusedShape], list[Array]]
    run: Callable[..., tuple[Array, ...]]
    """Takes the kernel, or None for XLA's form, and then the inputs."""
    results: tuple[str, ...]
    checked_tokens: int


_SWIGLU_RESULTS = "output", "input gradient", "gate's gradient", "up's gradient", "down's gradient"
_OPERATIONS = {
    "swiglu": _Operation(_swiglu_inputs, _run_swiglu, _SWIGLU_RESULTS, 2300),  # two bands of tiles, and some padding
    "norm": _Operation(_norm_inputs, _run_norm, ("input gradient", "weight gradient"), 130),
    "cross_entropy": _Operation(_cross_entropy_inputs, _run_cross_entropy, ("loss", "gradient"), 130),
}
