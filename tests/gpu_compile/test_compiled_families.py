"""Heads of 256, windows, delta nets and experts, compiled for GPUs that are not here."""

import absent
import jax
import jax.numpy as jnp
import pytest
import support
from test_kernels import ATTENTION_KERNELS, compile_attention
from test_sampling import Compiler

from jtrain.commands.plan import expected
from jtrain.kernels.experts.dispatch import load_experts
from jtrain.kernels.experts.groups import Groups, tiling
from jtrain.kernels.experts.matmul import grouped_matmul
from jtrain.kernels.gpus import GPUS
from jtrain.kernels.nf4.format import Nf4
from jtrain.parameters import size_in_bytes
from jtrain.sampling.choice import Choice

EACH_GPU = pytest.mark.parametrize("gpu", ["h100", "a100", "l4"])
Shape, GIB = jax.ShapeDtypeStruct, 2**30
LORA = {"lora__rank": 16, "data__batch_size": 1, "data__seq_len": 2048, "memory__offload": "none"}
QLORA = LORA | {"lora__quantize_base": True, "lora__double_quantize": True, "memory__offload": "all"}
SHORT_35B = support.QWEN3_5_9B | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_key_value_heads": 2}
SHORT_35B |= {"num_hidden_layers": 8, "full_attention_interval": 2}


@EACH_GPU
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((16, 4, 256), {}),
        ((24, 4, 256), {"shares_prompts": True}),
        ((32, 8, 128), {"shares_prompts": True, "window": 300}),
    ],
    ids=["heads of 256", "shared prompts", "a window over shared prompts"],
)
def test_attention_spills_no_registers(gpu, shape, options):
    text = compile_attention(gpu, *shape, "bfloat16", **options).as_text()
    assert all(name in text for name in ATTENTION_KERNELS)


@EACH_GPU
@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(64, "bfloat16"), (1024, "float16"), (2048, "bfloat16"), (16384, "bfloat16"), (2048, "float32")],
)
def test_the_grouped_matmul_spills_no_registers(gpu, tokens, dtype):
    backend, (tiles, rows) = load_experts("pallas", absent.gpus(gpu).hardware), tiling(tokens, 8, 128)

    def differentiate(groups, x, dense, rank, codes, scales):
        def products(x, dense, rank):
            return [grouped_matmul(backend, x, weight, groups) for weight in (dense, rank, Nf4(codes, scales))]

        out, pull_back = jax.vjp(products, x, dense, rank)
        return out, pull_back(out)

    groups = Groups(*(Shape(shape, "int32") for shape in ((tokens, 8), (tiles * rows,), (tiles,), (128,))))
    dense = [Shape(shape, dtype) for shape in ((tiles * rows, 2048), (128, 1536, 2048), (128, 8, 2048))]
    shapes = [groups, *dense, Shape((128, 1536, 1024), "uint8"), Shape((128, 1536, 32), "float32")]
    text = absent.compile_function(gpu, differentiate, shapes, absent.NO_SPILLS).as_text()
    assert all(f"experts_{name}" in text for name in ("forward", "backward", "weights"))


@pytest.mark.parametrize(
    ("model", "changes", "gib"),
    [(support.QWEN3_5_9B, LORA, 19), (support.QWEN3_5_27B, QLORA, 20), (support.QWEN3_30B, QLORA, 17)],
    ids=["Qwen3.5-9B", "Qwen3.5-27B", "Qwen3-30B-A3B"],
)
def test_memory_budgets_on_an_l4(model, changes, gib):
    assert absent.step_builder(absent.gpus("l4"), model, **changes).peak_bytes <= gib * GIB


def test_the_30b_executes_little_more_than_the_flops_of_its_active_weights():
    changes = LORA | {"data__batch_size": 8, "memory__remat": "none"}
    figures = expected(absent.step_builder(absent.gpus("h200"), support.QWEN3_30B, **changes), GPUS["h200"])
    assert 1 < figures["executed_flops"] / figures["model_flops"] < 1.3


def test_the_cost_of_attention_follows_the_window():
    def attention_flops(window):
        model = support.QWEN_05B | {"model_type": "mistral", "sliding_window": window, "vocab_size": 512}
        built = absent.step_builder(
            absent.gpus("a100"), model, **LORA | {"data__seq_len": 16384, "memory__remat": "none"}
        )
        figures = expected(built, GPUS["a100"])
        return figures["executed_flops"] - built.arch.training_flops(16384, 16384, lambda window: 0, False)

    assert 0.12 < attention_flops(1024) / attention_flops(None) < 0.18


def test_a_hybrid_with_experts_trains_in_fp16_on_a_t4():
    built = absent.step_builder(
        absent.gpus("t4"), SHORT_35B, **QLORA | {"lora__target_modules": "all_linear,experts", "lora__rank": 4}
    )
    assert built.fits and built.step.forward.dtype == jnp.float16 and set(built.step.kernels.values()) == {"xla"}


def test_decoding_copies_neither_the_experts_nor_the_recurrent_state():
    compiler = Compiler("h100", model=SHORT_35B)
    memory, state = compiler.decode(Choice()).memory_analysis(), size_in_bytes(compiler.cache.states)
    assert memory.alias_size_in_bytes >= size_in_bytes(compiler.cache)
    assert memory.temp_size_in_bytes < min(
        state, size_in_bytes(compiler.weights["layers.0.mlp.experts.down_proj.weight"]) / 4
    )
