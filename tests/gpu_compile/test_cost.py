import re
import types

import absent
import jax
import jax.numpy as jnp
import pytest
import support

import jtrain
from jtrain.commands.plan import best_case, expected
from jtrain.jobs.language_step import fastest_that_fits
from jtrain.kernels import gpus, hints
from jtrain.kernels.attention.dispatch import load_attention
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.gpus import GPUS
from jtrain.memory.cost import Rates, kernel_costs
from jtrain.parameters import count

RATES = Rates(lambda matmul: 1e14, 1e12, 0)
N = 2048


def costs(function, *shapes):
    compiled = absent.compile_function("h100", function, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    kernels = kernel_costs(compiled, RATES)
    return [sum(getattr(kernel, field) for kernel in kernels) for field in ("flops", "bytes", "seconds")]


def test_matmuls_in_loops_of_known_and_of_hinted_length():
    def powers(x, count):
        with hints.trips(5):
            return jax.lax.fori_loop(0, count, lambda _, y: jax.lax.fori_loop(0, 3, lambda _, z: z @ x, y), x)

    flops, _, seconds = costs(powers, ((N, N), "bfloat16"), ((), "int32"))
    assert flops == 15 * 2 * N**3 and 1 <= seconds / (flops / 1e14) < 1.2


def test_a_slice_of_a_stack_costs_only_its_own_bytes():
    flops, moved, seconds = costs(lambda stack, i: jnp.exp(stack[i]), ((10, N, N), "float32"), ((), "int32"))
    assert (flops, moved, seconds) == pytest.approx((0, 8 * N * N, 8 * N * N / 1e12), rel=1e-3)


def test_the_small_qwen_wastes_no_flops_and_meets_its_goal_on_an_h100():
    shape = {"data__batch_size": 32, "training__gradient_accumulation": 16, "memory__remat": "none"}
    built = fastest_that_fits(absent.step_builder(absent.gpus("h100"), steps=10_000, **shape))
    best = best_case(built, GPUS["h100"])
    assert 155_000 <= expected(built, GPUS["h100"])["tokens_per_second"] < best["tokens_per_second"]
    assert best["model_flops"] == pytest.approx(3.10e9 * 524_288, rel=2e-3)
    assert 1.005 < best["executed_flops"] / best["model_flops"] <= 1.02  # attention recomputes its scores
    assert 195_000 <= best["tokens_per_second"] < 258_000 and len(best["slowest_kernels"]) == 10


def test_the_7b_adds_its_gradients_in_the_matmuls_and_fetches_one_weights_moments_at_a_time():
    changes = {"memory__remat": "none", "memory__state_dtype": "bf16", "memory__offload": "optimizer"}
    changes |= {"training__gradient_accumulation": 128, "kernels__fused": "xla", "kernels__attention": "pallas"}
    built = absent.step_builder(absent.gpus("h100"), support.QWEN_7B | {"num_hidden_layers": 2}, 10_000, **changes)
    each_micro_batch = [kernel for kernel in kernel_costs(built.compiled, RATES) if kernel.runs >= 128]
    over_a_matrix = [kernel for kernel in each_micro_batch if re.search(r"(18944,3584|3584,18944)\]", kernel.name)]
    assert len(over_a_matrix) == 2 and all(kernel.flops and "f32" in kernel.name for kernel in over_a_matrix)
    parameters = count(built.spec.trainable)
    assert built.peak_bytes < (2 + 4 + 4) * parameters  # the weights, their gradient and both moments


def test_the_7b_under_qlora_keeps_an_a100_busy():
    changes = {"lora__rank": 16, "lora__quantize_base": True, "lora__double_quantize": True, "memory__remat": "none"}
    built = absent.step_builder(absent.gpus("a100-80gb"), support.QWEN_7B, data__seq_len=2048, **changes)
    estimate = expected(built, GPUS["a100-80gb"])
    assert built.fits and built.batch_shape == (1, 4, 2048)
    assert estimate["model_flops"] / estimate["step_seconds"] >= 0.55 * 312e12


def expected_seconds(gpu, function, *shapes, **kernels):
    """Of a function that stands in for the step."""
    built = absent.step_builder(absent.gpus(gpu))
    compiled = absent.compile_function(gpu, function, [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes])
    vars(built).update(step=types.SimpleNamespace(kernels=kernels), compiled=compiled)
    return expected(built, GPUS[gpu])["step_seconds"]


@pytest.mark.parametrize(
    ("gpu", "side", "teraflops"),
    [
        ("h100", 896, 660),
        ("h100", 2240, 705),
        ("h100", 3584, 750),
        ("h100", 8192, 750),
        ("a100", 896, 660 / 989.4 * 312),
    ],
)
def test_a_matmul_is_expected_at_the_rate_for_its_shortest_side(gpu, side, teraflops):
    for shapes in ((8192, side), (side, 8192)), ((8192, 8192), (8192, side)):
        seconds = expected_seconds(gpu, jnp.matmul, *shapes)
        assert seconds == pytest.approx(2 * 8192**2 * side / (teraflops * 1e12) + 2e-6)


def test_a_pass_over_memory_is_expected_at_its_rate():
    assert expected_seconds("h100", jnp.exp, (N, N)) == pytest.approx(4 * N * N / 2.65e12 + 2e-6)


@pytest.mark.parametrize(("ceiling", "teraflops"), [(1, 330), (0.1, 98.94)])
def test_attention_is_expected_at_its_rate_unless_its_instructions_allow_less(ceiling, teraflops, monkeypatch):
    def attend(q, k, v):
        segments = Segments.from_positions(jnp.arange(8192)[None])
        return load_attention("pallas", absent.gpus("h100").hardware)(q, k, v, segments)

    monkeypatch.setitem(gpus._SHARES, ("pallas attention_forward", 64), (ceiling,) * 3)
    seconds = expected_seconds("h100", attend, *[(1, 8192, 64, 64)] * 3, attention="pallas")
    assert seconds == pytest.approx(2 * 64 * 64 * 8192**2 / (teraflops * 1e12), rel=0.05)


def test_deterministic_matmuls_go_to_cublas():
    text = (
        absent.step_builder(absent.gpus("a100"), support.QWEN2, training__deterministic=True).step.compile().as_text()
    )
    assert "__cublas" in text and "gemm_fusion" not in text


def test_fp8_multiplies_in_eight_bits_where_the_card_can():
    def step(gpu):
        changes = {"training__mixed_precision": "fp8", "memory__remat": "none", "kernels__attention": "xla"}
        return absent.step_builder(absent.gpus(gpu), support.QWEN2 | {"hidden_size": 512}, **changes).step

    compiled = step("l4").compile()
    in_fp8 = sum(
        kernel.seconds for kernel in kernel_costs(compiled, Rates(lambda m: 1 if m.bits == 8 else 1e30, 1e30, 0))
    )
    assert in_fp8 == pytest.approx(6 * 4 * 1024 * step("l4").spec.arch.layer_matrix_parameters)
    with pytest.raises(jtrain.UserError, match=r"capability 8\.9"):
        step("a100")


def test_a_step_through_the_mosaic_interpreter_gives_xlas(make_config):
    common = {"training__mixed_precision": "bf16", "training__max_steps": 1, "data__batch_size": 1}
    for name in ("mosaic", "xla"):
        jtrain.fit(make_config(name, kernels__attention=name, **common))
    for field in ("loss", "grad_norm"):
        assert support.logged(make_config("mosaic"), field) == pytest.approx(
            support.logged(make_config("xla"), field), rel=0.01
        )
