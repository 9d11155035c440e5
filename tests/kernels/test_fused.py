"""The fused kernels that Triton lowers, interpreted, and how they are chosen. SwiGLU's are under `gpu_compile`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support

import jtrain
from jtrain.data.packing import NO_TARGET
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.kernels.dispatch import KernelMismatch
from jtrain.kernels.fused import GATE_UP, QKV, dispatch, norm, pallas_triton
from jtrain.kernels.fused.dispatch import FusedShape
from jtrain.kernels.fused.pallas_triton import TritonCrossEntropy, TritonNorm
from jtrain.kernels.gpus import Hardware
from jtrain.kernels.nf4.format import Nf4, quantise
from jtrain.models.layers import Head
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.layout import Layout

BF16 = jnp.dtype("bfloat16")


def assert_close_in_bf16(actual, expected, share=0.02):
    np.testing.assert_allclose(np.float32(actual), expected, atol=share * np.abs(expected).max())


@pytest.mark.parametrize(("vocabulary", "z_loss"), [(50, 0.0), (300, 0.01)])
def test_cross_entropy_in_place_equals_autodiff_of_optax(vocabulary, z_loss, monkeypatch):
    """Small integers, so that bf16 holds the logits exactly. Some rise by over 100 in a late block, or twice."""
    monkeypatch.setattr(pallas_triton, "_LOGITS_AT_ONCE", 64)
    random = np.random.default_rng(0)
    hidden, table = (np.float32(random.integers(-1, 2, (rows, 8))) for rows in (13, vocabulary))
    hidden[:, 0], table[:, 0] = 0, 0
    hidden[:3, 0], table[[vocabulary // 2, -1], 0] = (1, 2, 3), (20, 60)
    targets = np.where(np.arange(13) % 5 == 4, NO_TARGET, random.integers(0, vocabulary // 2, 13))

    def plain(hidden, table):
        logits, counts = hidden @ table.T, targets != NO_TARGET
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(targets, 0)) * counts
        return 1e-6 * jnp.sum(losses + z_loss * counts * jax.nn.logsumexp(logits, axis=1) ** 2), losses

    @jax.jit
    def fused(hidden, table):
        total = jax.new_ref(jnp.zeros(table.shape))
        head = ChunkedHead(Head(table), 8, jnp.float32(1e-6), total, kernel=TritonCrossEntropy(interpret=True))
        losses, _, d_hidden = head.cross_entropy(hidden, targets, z_loss)
        return losses, d_hidden, total[...]

    (d_hidden, d_table), losses = jax.grad(plain, (0, 1), has_aux=True)(hidden, table)
    actual = fused(hidden.astype(BF16), table.astype(BF16))
    assert losses.max() > 150
    np.testing.assert_allclose(actual[0], losses, rtol=1e-5, atol=1e-5)
    for ours, theirs in zip(actual[1], d_hidden, strict=True):
        assert_close_in_bf16(ours, theirs)
    assert_close_in_bf16(actual[2], d_table)


def test_the_norms_gradient_joins_the_residuals():
    random = np.random.default_rng(0)
    x, d_x, d_normed = random.standard_normal((3, 2, 7, 48), np.float32)
    weight = random.standard_normal(48, np.float32)

    def plain(x, weight):
        return x, x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 0.1) * weight

    def fused(x, weight):
        return norm.with_residual(TritonNorm(interpret=True), x, weight, 0.1, x.dtype)

    for ours, theirs in zip(*(jax.vjp(f, x, weight)[1]((d_x, d_normed)) for f in (fused, plain)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class WithoutResidual(TritonNorm):
    def backward(self, x, weight, d_x, d_normed, eps):
        return super().backward(x, weight, 0 * d_x, d_normed, eps)


class WithoutSoftmax(TritonCrossEntropy):
    def exponentiate(self, logits, shift):
        values, *rest = super().exponentiate(logits, shift)
        return values.at[1:].set(0), *rest


NORM, CROSS_ENTROPY = FusedShape("norm", 9, 64), FusedShape("cross_entropy", 9, 64, 300)


@pytest.mark.parametrize(("kind", "shape"), [(WithoutResidual, NORM), (WithoutSoftmax, CROSS_ENTROPY)])
def test_the_check_finds_a_wrong_kernel(kind, shape):
    dispatch.check_fused(kind.__base__(interpret=True), shape)
    with pytest.raises(KernelMismatch, match="gradient"):
        dispatch.check_fused(kind(interpret=True), shape)


@pytest.mark.parametrize(
    ("kind", "seconds", "changes", "is_used"),
    [
        (TritonNorm, [2, 1], {}, True),
        (TritonNorm, [1, 2], {}, False),
        (WithoutResidual, [], {}, False),
        (TritonNorm, [], {"kernels__fused": "pallas"}, True),
        (TritonNorm, [], {"kernels__fused": "xla"}, False),
        (TritonNorm, [], {"training__deterministic": True}, False),
    ],
)
def test_a_kernel_is_used_if_it_is_right_and_faster_than_xla(
    kind, seconds, changes, is_used, monkeypatch, tmp_path, capsys
):
    settings, clock = support.step_builder(Layout.local(), **changes).settings, iter(seconds)
    monkeypatch.setenv("JTRAIN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Layout, "hardware", Hardware("NVIDIA H100", (9, 0)))
    monkeypatch.setattr(dispatch, "load_fused", lambda _, name, hardware: None if name == "xla" else kind(True))
    monkeypatch.setattr(dispatch.dispatch, "least_seconds", lambda run: jax.block_until_ready(run()) and next(clock))
    for _ in range(2):  # the second start finds the timings
        assert bool(KernelChooser().fused(settings, Layout.local(), [NORM])) == is_used
    warnings = capsys.readouterr().err
    assert ("failed its check" in warnings) == (kind is WithoutResidual) and "timed" not in warnings


def test_fused_kernels_are_refused_outside_bf16():
    with pytest.raises(jtrain.UserError, match=r"kernels\.fused=pallas needs bf16"):
        support.step_builder(Layout.local(), kernels__fused="pallas").step.compile()


class PlainSwiglu:
    """Stands in for the Mosaic kernels, which cannot be interpreted under gradient checkpointing."""

    def forward(self, x, gate_up):
        return x @ gate_up.T, self.activation(x @ gate_up.T)

    def backward(self, d_out, down, gate_up):
        inner, pull_back = jax.vjp(self.activation, gate_up)
        return *pull_back(d_out @ down), inner

    def activation(self, gate_up):
        gate, up = jnp.split(gate_up, 2, axis=1)
        return jax.nn.silu(gate) * up


@pytest.mark.parametrize(
    ("changes", "unroll", "fusions"),
    [
        ({}, True, {"joined": (QKV, GATE_UP), "swiglu": PlainSwiglu()}),
        ({"lora__rank": 4, "lora__target_modules": "qv"}, True, {"joined": (QKV, GATE_UP), "swiglu": PlainSwiglu()}),
        ({"lora__rank": 4, "lora__quantize_base": True, "lora__double_quantize": True}, False, {"joined": (QKV,)}),
    ],
    ids=["full", "some adapters", "qlora"],
)
def test_joined_projections_give_the_same_step(changes, unroll, fusions, monkeypatch):
    sgd = {"optimizer__name": "sgd", "optimizer__lr": 1.0, "training__grad_clip": 0, "memory__remat": "none"}
    plain, joined = (support.step_builder(Layout.local(), **sgd | changes) for _ in range(2))
    weights, batch = support.step_inputs(plain)
    for name, like in plain.step.frozen.items():
        if isinstance(like, Nf4):
            quantised = jax.vmap(functools.partial(quantise, double=True))(weights[name])
            weights[name] = dataclasses.replace(quantised, backend=like.backend)
    inputs = weights, batch
    expected, _ = support.take_step(plain, *inputs)
    support.change_remat(monkeypatch, unroll=unroll)
    forward = joined.step.forward
    forward = dataclasses.replace(forward, fusions=dataclasses.replace(forward.fusions, **fusions))
    vars(joined)["step"] = dataclasses.replace(joined.step, forward=forward)
    support.assert_same_tensors(support.take_step(joined, *inputs)[0], expected, atol=1e-6)
