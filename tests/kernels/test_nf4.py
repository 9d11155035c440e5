import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain.errors import UserError
from jtrain.kernels.gpus import Hardware
from jtrain.kernels.nf4 import dispatch
from jtrain.kernels.nf4.format import LEVELS, XlaNf4, dequantise, project, quantise
from jtrain.kernels.nf4.pallas_triton import TritonNf4
from jtrain.parameters import size_in_bytes

WEIGHT = np.random.default_rng(0).standard_normal((96, 192), np.float32) / 10


def test_each_value_gets_its_nearest_level():
    weight = WEIGHT.copy()
    weight[0, :64] = 0
    blocks = weight.reshape(-1, 64, 1)
    levels = np.abs(blocks).max(1, keepdims=True) * LEVELS
    expected = np.take_along_axis(levels, np.abs(blocks - levels).argmin(-1, keepdims=True), -1)
    np.testing.assert_array_equal(dequantise(quantise(weight, False)), expected.reshape(weight.shape))


def test_double_quantisation_takes_4_13_bits_and_adds_little_error():
    weight = np.random.default_rng(0).standard_normal((896, 896), np.float32)
    single, double = quantise(weight, False), quantise(weight, True)
    assert [8 * size_in_bytes(stored) / weight.size for stored in (single, double)] == pytest.approx(
        [4.5, 4.127], abs=1e-3
    )
    assert np.linalg.norm(dequantise(double) - weight) < 1.002 * np.linalg.norm(dequantise(single) - weight)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02), ("float16", 0.002)])
@pytest.mark.parametrize("tokens", [3, 40, 300, 201], ids=["few", "one block", "two blocks", "dequantised first"])
def test_pallas_matches_its_twin_and_the_dense_product(tokens, dtype, tolerance):
    random, weight = np.random.default_rng(1), quantise(WEIGHT, True)
    x, d_out = (random.standard_normal((tokens, size)).astype(jnp.dtype(dtype)) for size in (192, 96))

    @jax.jit
    def differentiate(weight):
        out, pull_back = jax.vjp(lambda x: project(x, weight), x)
        return out.astype(jnp.float32), pull_back(d_out)[0].astype(jnp.float32)

    dense = np.asarray(dequantise(weight))
    exact = x.astype(np.float32) @ dense.T, d_out.astype(np.float32) @ dense
    backends = TritonNf4(interpret=True, fused=frozenset({(40, 96, 192), (300, 96, 192)})), XlaNf4()
    for ours, twin, expected in zip(
        *(differentiate(dataclasses.replace(weight, backend=b)) for b in backends), exact, strict=True
    ):
        np.testing.assert_allclose(ours, twin, atol=tolerance)
        np.testing.assert_allclose(ours, expected, atol=2 * tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(64, 64), (48, 256)], ids=["one tile", "several tiles"])
def test_each_pallas_kernel_decodes_every_byte_exactly(shape, dtype):
    (outputs, inputs), dtype, random = shape, jnp.dtype(dtype), np.random.default_rng(2)
    codes = random.permutation(outputs * inputs // 2).astype(np.uint8).reshape(outputs, -1)
    scales = random.random((outputs, inputs // 64), np.float32)
    levels = LEVELS[np.stack([codes // 16, codes % 16], -1)].reshape(shape)
    expected = (levels * scales.repeat(64, 1)).astype(dtype)
    backend = TritonNf4(interpret=True, fused=frozenset({(inputs, *shape), (outputs, *shape)}))
    np.testing.assert_array_equal(backend.dequantise(codes, scales, dtype), expected)
    np.testing.assert_array_equal(backend.forward(np.eye(inputs, dtype=dtype), codes, scales).T, expected)
    np.testing.assert_array_equal(backend.backward(np.eye(outputs, dtype=dtype), codes, scales), expected)


def test_no_dense_weight_is_kept_for_the_backward_pass():
    weight = dataclasses.replace(quantise(WEIGHT, True), backend=XlaNf4())
    _, pull_back = jax.vjp(lambda x: project(x, weight), np.ones((2, 192), np.float32))
    assert 0 < size_in_bytes(pull_back) < WEIGHT.size


def test_a_faulty_kernel_is_replaced_aloud_or_refused(monkeypatch, capsys):
    class Faulty(XlaNf4):
        def backward(self, d, codes, scales):
            return super().backward(d, codes, scales[::-1])

    monkeypatch.setattr(dispatch, "load_nf4", lambda name, hardware: Faulty() if name == "pallas" else XlaNf4())
    arguments = Hardware("NVIDIA L4", (8, 9)), [(32, 128)], jnp.dtype("bfloat16")
    assert dispatch.nf4_backends(*arguments).choose("auto")[0] == "xla"
    assert "input gradient" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"kernels\.nf4=xla"):
        dispatch.nf4_backends(*arguments).choose("pallas")
