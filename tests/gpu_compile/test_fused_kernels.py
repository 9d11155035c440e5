import functools

import absent
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain.kernels.fused import dispatch, swiglu, swiglu_mosaic
from jtrain.kernels.fused.dispatch import FusedShape


def test_swiglu_in_the_epilogues_equals_autodiff_of_the_plain_mlp(monkeypatch):
    """With padding, two bands of tokens, and more slabs than stages."""
    monkeypatch.setattr(swiglu_mosaic, "_TILES_IN_A_BAND", 1)
    tokens, hidden, inner, random = 130, 256, 256, np.random.default_rng(0)
    shapes = (tokens, hidden), (tokens, hidden), (2 * inner, hidden), (hidden, inner)
    x, d_out, gate_up, down = (random.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    x[0] *= 64  # gates whose exponentials overflow
    d_out[0] /= 4096
    weights = np.float32(gate_up) / 16, np.float32(down) / 16

    def plain(x, gate_up, down):
        return (jax.nn.silu(x @ gate_up[:inner].T) * (x @ gate_up[inner:].T)) @ down.T

    out, pull_back = jax.vjp(functools.partial(swiglu.mlp, swiglu_mosaic.MosaicSwiglu(interpret=True)), x, *weights)
    expected, expected_pull_back = jax.vjp(plain, np.float32(x), *weights)
    for ours, theirs in zip((out, *pull_back(d_out)), (expected, *expected_pull_back(np.float32(d_out))), strict=True):
        errors = np.linalg.norm(np.float32(ours) - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        assert errors.max() < 0.02


@pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
def test_cross_entropy_and_the_norm_spill_no_registers(gpu):
    cases = (
        FusedShape("cross_entropy", 512, 896, 151_936),
        FusedShape("norm", 1000, 896),
        FusedShape("norm", 4096, 5120),
    )
    hardware, operations = absent.gpus(gpu).hardware, [dispatch._OPERATIONS[case.operation] for case in cases]

    def run_all(*inputs):
        kernels = (dispatch.load_fused(case.operation, "pallas", hardware) for case in cases)
        return [each.run(kernel, *own) for each, kernel, own in zip(operations, kernels, inputs, strict=True)]

    shapes = [jax.eval_shape(functools.partial(x.inputs, case)) for x, case in zip(operations, cases, strict=True)]
    compiled = absent.compile_function(gpu, run_all, shapes, absent.NO_SPILLS)
    assert "cross_entropy" in compiled.as_text() and "norm_backward" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 512 * 151_936 * 2  # the logits, once


@pytest.mark.parametrize(
    ("remat", "tokens", "steps", "is_used"),
    [
        ("none", 512, 100, False),
        ("none", 1024, 100, True),
        ("full", 1024, 100, False),
        ("full", 2048, 100, True),
        ("none", 512, 10**6, True),  # so long a run is unrolled
    ],
)
def test_swiglu_is_fused_where_the_tokens_repay_joining_the_weights(remat, tokens, steps, is_used):
    changes = {"memory__remat": remat, "data__batch_size": 1, "data__seq_len": tokens}
    assert ("swiglu" in absent.step_builder(absent.gpus("h100"), steps=steps, **changes).step.kernels) == is_used
