import re

import absent
import jax
import pytest
import support

from jtrain.kernels.attention import pallas_triton
from jtrain.kernels.attention.dispatch import load_attention
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.nf4.pallas_triton import TritonNf4
from jtrain.memory.hlo import memory_use

ATTENTION_KERNELS = ("attention_forward", "attention_dq", "attention_dkv")


def compile_attention(
    gpu, heads, kv_heads, head_dim, dtype, options=absent.NO_SPILLS, shares_prompts=False, window=None
):
    attention = load_attention("pallas", absent.gpus(gpu).hardware)

    def differentiate(positions, q, k, v):
        segments = Segments.from_positions(positions, shares_prompts, window)
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, segments), q, k, v)
        return pull_back(out)

    qkv = [jax.ShapeDtypeStruct((2, 1000, count, head_dim), dtype) for count in (heads, kv_heads, kv_heads)]
    return absent.compile_function(gpu, differentiate, [jax.ShapeDtypeStruct((2, 1000), "int32"), *qkv], options)


@pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
@pytest.mark.parametrize("shape", [(14, 2, 64, "float16"), (28, 4, 128, "bfloat16"), (12, 2, 128, "float16")], ids=str)
def test_attention_spills_no_registers(gpu, shape):
    text = compile_attention(gpu, *shape).as_text()
    assert all(name in text for name in ATTENTION_KERNELS)


@pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
@pytest.mark.parametrize("shape", [(14, 2, 64, "bfloat16"), (28, 4, 128, "bfloat16")], ids=str)
def test_attention_with_shared_prompts_spills_no_registers(gpu, shape):
    text = compile_attention(gpu, *shape, shares_prompts=True).as_text()
    assert all(name in text for name in ATTENTION_KERNELS)


def test_attention_compiles_in_fp32():
    assert "attention_dkv" in compile_attention("l4", 28, 4, 128, "float32", options=None).as_text()


def test_a_spill_would_be_noticed(monkeypatch):
    monkeypatch.setattr(pallas_triton, "_tilings", lambda *_: [pallas_triton.Tiling(64, 32, 2, 1)] * 3)
    with pytest.raises(Exception, match="spill"):
        compile_attention("a100", 4, 2, 128, "bfloat16")


@pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
def test_the_real_step_has_the_kernels_and_no_spills(gpu):
    text = (
        absent.step_builder(absent.gpus(gpu), memory__remat="none", kernels__attention="pallas")
        .step.compile(absent.NO_SPILLS)
        .as_text()
    )
    assert all(name in text for name in ATTENTION_KERNELS)


def compile_nf4(gpu, matrices, token_counts, dtype):
    fused = frozenset((tokens, *matrix) for tokens in token_counts for matrix in matrices)
    backend = TritonNf4(interpret=False, fused=fused)

    def products(codes, scales, x):
        outs = [backend.forward(x[:tokens], codes, scales) for tokens in token_counts]
        return outs, [backend.backward(out, codes, scales) for out in outs], backend.dequantise(codes, scales, x.dtype)

    shapes = [
        [jax.ShapeDtypeStruct(*array) for array in (((o, i // 2), "u1"), ((o, i // 64), "f4"), ((512, i), dtype))]
        for o, i in matrices
    ]
    compiled = absent.compile_function(gpu, lambda *each: [products(*one) for one in each], shapes, absent.NO_SPILLS)
    assert all(f"nf4_{name}" in compiled.as_text() for name in ("forward", "backward", "dequantise"))
    assert not re.search(r"__cublas| dot\(", compiled.as_text())  # every product is fused


@pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
@pytest.mark.parametrize("model", [support.QWEN_05B, support.QWEN_15B, support.QWEN_7B], ids=["0.5B", "1.5B", "7B"])
def test_nf4_spills_no_registers_at_any_matrix_shape(gpu, model):
    hidden, mlp = model["hidden_size"], model["intermediate_size"]
    kv = hidden // model["num_attention_heads"] * model["num_key_value_heads"]
    compile_nf4(gpu, [(hidden, hidden), (kv, hidden), (mlp, hidden), (hidden, mlp)], (1, 512), "bfloat16")


@pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
@pytest.mark.parametrize(("dtype", "token_counts"), [("float16", (30, 60, 120, 240)), ("float32", (240,))])
def test_nf4_spills_no_registers_at_any_block_of_tokens(gpu, dtype, token_counts):
    compile_nf4(gpu, [(4864, 896)], token_counts, dtype)


def test_the_real_step_fits_a_t4_without_them():
    compiled = absent.step_builder(absent.gpus("t4")).step.compile()
    assert not any(name in compiled.as_text() for name in ATTENTION_KERNELS)
    assert memory_use(compiled)[0] < 10 << 30
