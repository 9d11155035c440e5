import runpy
import types

import pytest
from support import ROOT

from jtrain.kernels.attention import pallas_triton
from jtrain.kernels.gpus import GPUS, ceiling

script = types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "machine_code.py")))

ATTENTION = [(gpu, backend) for gpu in script.CLOCKS for backend in script.attention_backends(gpu)]


def check(loop):
    assert loop.share >= 0.5, loop
    assert loop.matrix_flops == loop.useful_flops and not loop.spilled_bytes, loop
    assert ceiling(loop.kernel, GPUS[loop.gpu].capability, loop.head_dim) == pytest.approx(loop.share, abs=0.04), loop


def code_of(*lines):
    """As `nvdisasm` lists it."""
    listed = (line if line.endswith(":") else f"  /*{16 * i:04x}*/  {line} ;" for i, line in enumerate(lines))
    return script.MachineCode(script.parse("\n".join(listed)), 0)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("gpu", "backend"), ATTENTION)
def test_attention_can_reach_half_the_peak_and_the_table_says_how_much(gpu, backend, head_dim):
    for loop in script.attention_loops(gpu, backend, head_dim):
        check(loop)


@pytest.mark.parametrize("gpu", script.CLOCKS)
def test_dequantising_is_bound_by_memory_and_fused_products_can_reach_half_the_peak(gpu):
    dequantise, products = script.nf4_kernels(gpu)
    assert dequantise.issue_cycles < dequantise.memory_cycles and not dequantise.spilled_bytes
    for loop in products:
        check(loop)


def test_the_matmuls_with_swiglu_can_reach_half_the_peak():
    for loop in script.swiglu_loops("h100"):
        check(loop)


def test_warps_that_repeat_each_others_products_would_be_noticed(monkeypatch):
    monkeypatch.setattr(pallas_triton, "_tilings", lambda *_: [pallas_triton.Tiling(64, 32, 8, 2)] * 3)
    *_, dkv = script.attention_loops("a100", "pallas", 128)
    assert (dkv.matrix_instructions, dkv.share) == (96, pytest.approx(64 / 96))


@pytest.mark.parametrize(("gpu", "cycles_each"), [("a100", 8), ("l4", 16), ("h100", 4)])
def test_the_share_counts_the_loop_without_what_it_may_skip(gpu, cycles_each):
    product, other = "HMMA.16816.F32.BF16 R0, R4, R8, R0", "FADD R1, R2, R3"
    code = code_of(
        *(product, ".L_x_0:", product, product),
        *("@P0 BRA `(.L_x_1)", *[other] * 50, ".L_x_1:"),
        *[other] * 96,
        *("@!P1 BRA `(.L_x_0)", "EXIT", ".L_x_2:", "BRA `(.L_x_2)"),
    )
    loop = script.MatrixLoop.of(gpu, "by hand", None, code, useful_flops=2 * (2 * 16 * 8 * 16))
    assert (loop.instructions, loop.matrix_instructions, loop.share) == (100, 2, 2 * cycles_each / 100)
    with pytest.raises(ValueError, match="that it must"):
        script.MatrixLoop.of(gpu, "by hand", None, code, useful_flops=3 * (2 * 16 * 8 * 16))
    with pytest.raises(ValueError, match="has a loop"):
        script.Stream.of(gpu, "by hand", code, moved_bytes=1)


def test_a_ceiling_takes_the_nearest_head_size_and_is_one_without_figures():
    kernel = "pallas attention_forward"
    assert ceiling(kernel, (9, 0), 40) == ceiling(kernel, (9, 0), 64) < 1
    assert ceiling(kernel, (10, 0), 64) == ceiling(kernel, (9, 0), 256) == ceiling("dot_general", (9, 0), 64) == 1
