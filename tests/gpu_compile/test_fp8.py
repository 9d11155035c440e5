import collections

import absent
import jax
import pytest

from jtrain.kernels import fp8
from jtrain.memory.hlo import Module

X, WEIGHT, OUT = (8192, 3584), (4608, 3584), (8192, 4608)
# On an H100, XLA chooses between cuBLASLt and its own Triton matmul by timing them. Here it can only be told.
CUBLAS = {"xla_gpu_enable_triton_gemm": False}


def compile_products(gpu, options):
    def differentiate(x, weight, d_out):
        out, pull_back = jax.vjp(fp8.project, x, weight)
        return out, pull_back(d_out)

    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (X, WEIGHT, OUT)]
    return Module.of(absent.compile_function(gpu, differentiate, shapes, options))


@pytest.mark.parametrize(
    ("gpu", "options", "opcode"), [("l4", None, "custom-call"), ("h100", CUBLAS, "custom-call"), ("h100", None, "dot")]
)
def test_products_take_eight_bits_and_gradients_get_the_slow_accumulator(gpu, options, opcode):
    module, products = compile_products(gpu, options), {}
    for computation in module.computations.values():
        for product in (instruction for instruction in computation.values() if instruction.opcode == opcode):
            inputs = sorted(computation[name].results[0].dtype for name in product.operands[:2])
            precision = product.attribute(r'operand_precision(?:=\{|":\[)([^}\]]*)').replace('"', "").lower()
            products[product.results[0].shape] = (*inputs, precision or "default,default")
    assert products == {
        OUT: ("f8e4m3fn", "f8e4m3fn", "default,default"),
        X: ("f8e4m3fn", "f8e5m2", "highest,highest"),
        WEIGHT: ("f8e4m3fn", "f8e5m2", "highest,highest"),
    }


@pytest.mark.parametrize(("gpu", "options"), [("l4", None), ("h100", CUBLAS), ("h100", None)])
def test_each_product_is_written_once_already_scaled_and_in_bf16(gpu, options):
    module = compile_products(gpu, options)
    kernels = (each for each in module.computations[module.entry].values() if each.opcode in ("fusion", "custom-call"))
    written = collections.Counter(
        (result.dtype, result.shape)
        for kernel in kernels
        for result in kernel.results
        if result.dtype in ("bf16", "f32") and result.size >= WEIGHT[0] * WEIGHT[1]
    )
    assert written == {("bf16", shape): 1 for shape in (OUT, X, WEIGHT)}
