import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain.errors import UserError
from jtrain.kernels.attention import dispatch, reference
from jtrain.kernels.attention.dispatch import AttentionShape, choose_attention, load_attention
from jtrain.kernels.attention.segments import Segments
from jtrain.kernels.target import Target

CPU, T4, L4 = Target("cpu", None), Target("Tesla T4", (7, 5)), Target("NVIDIA L4", (8, 9))
BACKENDS = pytest.mark.parametrize("backend", ["xla", "pallas"])
SMALL = AttentionShape(1, 64, 2, 1, 16, jnp.dtype("float32"))


def positions_of(*rows):
    return np.array([np.concatenate([np.arange(length) for length in row]) for row in rows], np.int32)


def inputs(positions, heads, kv_heads, head_dim, dtype):
    random = np.random.default_rng(0)
    shapes = [(*positions.shape, count, head_dim) for count in (heads, kv_heads, kv_heads, heads)]
    return [random.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]


@functools.partial(jax.jit, static_argnums=0)
def differentiate(attention, positions, q, k, v, d_out):
    out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, Segments.from_positions(positions)), q, k, v)
    return [x.astype(jnp.float32) for x in (out, *pull_back(d_out.astype(out.dtype)))]


def test_the_reference_is_jaxs_attention_on_each_document():
    positions = positions_of([5, 11])
    q, k, v, _ = inputs(positions, 4, 2, 8, "float32")
    parts = [slice(0, 5), slice(5, 16)]
    expected = [jax.nn.dot_product_attention(q[:, part], k[:, part], v[:, part], is_causal=True) for part in parts]
    actual = reference.attention(q, k, v, Segments.from_positions(positions))
    np.testing.assert_allclose(actual, np.concatenate(expected, 1), atol=1e-5)


@BACKENDS
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "head_dim", "dtype", "tolerance"),
    [
        ([[301], [7, 200, 1, 1, 92]], 6, 2, 24, "float32", 2e-5),
        ([[130, 290, 30]], 7, 1, 64, "bfloat16", 0.06),
        ([[3, 257]], 2, 2, 128, "float16", 0.008),
    ],
)
def test_values_and_gradients_match_the_reference(backend, rows, heads, kv_heads, head_dim, dtype, tolerance):
    positions = positions_of(*rows)
    arrays = inputs(positions, heads, kv_heads, head_dim, dtype)
    actual = differentiate(load_attention(backend, CPU), positions, *arrays)
    expected = differentiate(reference.attention, positions, *(x.astype(np.float32) for x in arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)


@BACKENDS
def test_blocks_of_other_documents_are_never_read(backend):
    """A block that was read and masked would spread its NaN."""
    positions = positions_of([128, 128])
    arrays = inputs(positions, 2, 1, 16, "float32")
    attention = load_attention(backend, CPU)
    clean = differentiate(attention, positions, *arrays)
    for array in arrays:
        array[:, :128] = np.nan
    for poisoned, expected in zip(differentiate(attention, positions, *arrays), clean, strict=True):
        np.testing.assert_array_equal(poisoned[:, 128:], expected[:, 128:])


@BACKENDS
def test_scores_beyond_fp16_stay_finite(backend):
    q = np.full((1, 8, 1, 64), 100, np.float16)
    out = jax.jit(load_attention(backend, CPU))(q, q, q / 100, Segments.from_positions(positions_of([8])))
    np.testing.assert_allclose(out, 1, atol=1e-3)


def test_xla_memory_is_linear_in_length():
    def temporary_bytes(length):
        positions = positions_of([length])
        lowered = differentiate.lower(load_attention("xla", CPU), positions, *inputs(positions, 2, 1, 16, "float32"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4096) < 4.2 * temporary_bytes(1024)


def wrong_gradient(q, k, v, segments):
    return reference.attention(q, jax.lax.stop_gradient(k), v, segments)


def blind_to_documents(q, k, v, segments):
    return reference.attention(q, k, v, segments._replace(starts=0 * segments.starts))


def does_not_compile(*arguments):
    raise RuntimeError("ptxas gave up")


@pytest.mark.parametrize(
    ("kernel", "cause"), [(wrong_gradient, "key gradient"), (blind_to_documents, "output"), (does_not_compile, "ptxas")]
)
def test_a_faulty_kernel_is_replaced_aloud_or_refused(kernel, cause, monkeypatch, capsys):
    kernels = {"pallas": kernel, "xla": reference.attention}
    monkeypatch.setattr(dispatch, "load_attention", lambda name, target: kernels[name])
    assert choose_attention("auto", L4, SMALL)[0] == "xla"
    assert cause in capsys.readouterr().err
    with pytest.raises(UserError, match=cause):
        choose_attention("pallas", L4, SMALL)


def test_auto_takes_pallas_from_capability_8():
    assert [choose_attention("auto", target, None)[0] for target in (CPU, T4, L4)] == ["xla", "xla", "pallas"]
    with pytest.raises(UserError, match=r"capability 8\.0"):
        choose_attention("pallas", T4, None)
