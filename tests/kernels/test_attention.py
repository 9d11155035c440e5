import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused
from support import paths_of, positions_of

from jtrain.errors import UserError
from jtrain.kernels.attention import cudnn, dispatch, reference
from jtrain.kernels.attention.dispatch import ONE_PASS, AttentionShape, attention_backends, load_attention
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.dispatch import KernelMismatch
from jtrain.kernels.gpus import Hardware

CPU, T4, L4 = Hardware("cpu", None), Hardware("Tesla T4", (7, 5)), Hardware("NVIDIA L4", (8, 9))
H100 = Hardware("NVIDIA H100", (9, 0))
BACKENDS = pytest.mark.parametrize("backend", ["xla", "pallas"])
SMALL = AttentionShape(1, 64, 2, 1, 16, jnp.dtype("float32"))


def inputs(positions, heads, kv_heads, head_dim, dtype):
    random = np.random.default_rng(0)
    shapes = [(*positions.shape, count, head_dim) for count in (heads, kv_heads, kv_heads, heads)]
    return [random.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]


@functools.partial(jax.jit, static_argnums=0, static_argnames="shares_prompts")
def differentiate(attention, positions, q, k, v, d_out, shares_prompts=False, window=None):
    segments = Segments.from_positions(positions, shares_prompts, window)
    out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, segments), q, k, v)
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
    ("sequences", "heads", "kv_heads", "head_dim", "dtype", "tolerance"),
    [
        ([[301], [7, 200, 1, 1, 92]], 6, 2, 24, "float32", 2e-5),
        ([[130, 290, 30]], 7, 1, 64, "bfloat16", 0.06),
        ([[3, 257]], 2, 2, 128, "float16", 0.008),
        ([[70, 60]], 2, 1, 256, "bfloat16", 0.06),
    ],
)
def test_values_and_gradients_match_the_reference(backend, sequences, heads, kv_heads, head_dim, dtype, tolerance):
    positions = positions_of(*sequences)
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


@pytest.mark.parametrize("seed", range(20))
def test_a_reply_sees_its_prompt_and_itself(seed):
    random = np.random.default_rng(seed)
    documents = [(random.integers(4), *random.integers(1, 4, random.integers(1, 4))) for _ in range(5)]
    owners = [(number, part) for number, sizes in enumerate(documents) for part in np.repeat(range(len(sizes)), sizes)]
    document, part = np.array(owners).T
    index = np.arange(len(owners))
    is_causal = index <= index[:, None]
    expected = is_causal & (document == document[:, None]) & ((part == 0) | (part == part[:, None]))
    segments = jax.jit(Segments.from_positions, static_argnums=1)(positions_of(documents), True)
    np.testing.assert_array_equal(segments.visible(0, len(index), index)[0], expected)
    np.testing.assert_array_equal(is_causal & (index[:, None] < segments.ends), expected)
    assert all((np.diff(bounds) >= 0).all() for bounds in segments.query_bounds)


SHARED_PROMPTS = [[(70, 100, 90, 3, 38)], [7, (150, 1, 60), (0, 20, 20), (2, 20, 20), 1]]


def cudnn_mask_in_xla(q, k, v, segments):
    with pytest.MonkeyPatch.context() as patch:
        attend = jax.nn.dot_product_attention
        patch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **named: attend(*x, **named))
        return cudnn.masked_attention(q, k, v, segments)


@pytest.mark.parametrize("backend", ["xla", "pallas", "cudnn"])
@pytest.mark.parametrize("sequences", [SHARED_PROMPTS, SHARED_PROMPTS[:1]], ids=["two sequences", "one"])
def test_shared_prompts_match_the_reference(backend, sequences):
    positions = positions_of(*sequences)
    arrays = inputs(positions, 4, 2, 16, "float32")
    attention = cudnn_mask_in_xla if backend == "cudnn" else load_attention(backend, CPU)
    actual, expected = (
        differentiate(each, positions, *arrays, shares_prompts=True) for each in (attention, reference.attention)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5)


@BACKENDS
def test_blocks_of_other_replies_are_never_read(backend):
    positions, attention = positions_of([(64, 64, 64)]), load_attention(backend, CPU)
    arrays = inputs(positions, 2, 1, 16, "float32")
    clean = differentiate(attention, positions, *arrays, shares_prompts=True)
    for array in arrays:
        array[:, 64:128] = np.nan
    for poisoned, expected in zip(
        differentiate(attention, positions, *arrays, shares_prompts=True), clean, strict=True
    ):
        np.testing.assert_array_equal(poisoned[:, 128:], expected[:, 128:])


@pytest.mark.parametrize("seed", range(20))
def test_a_window_counts_positions_along_a_prompt_and_its_reply(seed):
    random, shares_prompts = np.random.default_rng(seed), seed > 4
    documents = [random.integers(1, 6, random.integers(1, 5) if shares_prompts else 1) for _ in range(5)]
    positions, window = positions_of(documents), 1 + seed % 7
    index = np.arange(positions.size)
    expected = np.zeros((len(index), len(index)), bool)
    for path in paths_of(documents):
        for place, query in enumerate(path):
            expected[query, path[: place + 1][-window:]] = True
    segments = jax.jit(Segments.from_positions, static_argnums=1)(positions, shares_prompts, window)
    np.testing.assert_array_equal(segments.visible(0, len(index), index)[0], expected)
    by_ends = (index <= index[:, None]) & (index[:, None] < segments.ends)
    np.testing.assert_array_equal(by_ends & expected if shares_prompts else by_ends, expected)


@pytest.mark.parametrize("backend", ["xla", "pallas", "cudnn"])
@pytest.mark.parametrize("sequences", [[[301], [7, 200, 94]], SHARED_PROMPTS], ids=["documents", "shared prompts"])
def test_windows_match_the_reference(backend, sequences):
    positions = positions_of(*sequences)
    arrays = inputs(positions, 2, 1, 16, "float32")
    attention = cudnn_mask_in_xla if backend == "cudnn" else load_attention(backend, CPU)
    for window in (3, 100):
        options = {"shares_prompts": sequences is SHARED_PROMPTS, "window": window}
        actual, expected = (differentiate(x, positions, *arrays, **options) for x in (attention, reference.attention))
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5)


@BACKENDS
def test_blocks_outside_the_window_are_never_read(backend):
    positions, attention = positions_of([320]), load_attention(backend, CPU)
    arrays = inputs(positions, 2, 1, 16, "float32")
    clean = differentiate(attention, positions, *arrays, window=60)
    for array in arrays:
        array[:, :64] = array[:, 256:] = np.nan
    for poisoned, expected in zip(differentiate(attention, positions, *arrays, window=60), clean, strict=True):
        np.testing.assert_array_equal(poisoned[:, 128:192], expected[:, 128:192])


def test_backends_that_cannot_follow_a_window_are_not_offered_one(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    shape = AttentionShape(1, 8192, 2, 1, 64, jnp.dtype("bfloat16"), documents=1)
    assert attention_backends(H100, shape).names == [ONE_PASS, "mosaic", "pallas", "cudnn", "xla"]
    assert attention_backends(H100, shape._replace(window=9)).names == ["mosaic", ONE_PASS, "pallas", "xla"]
    backends = attention_backends(H100, shape._replace(window=9, shares_prompts=True), present=False)
    assert backends.names == ["pallas", "xla"]


def test_the_start_up_check_notices_a_kernel_that_ignores_shared_prompts():
    shape = SMALL._replace(shares_prompts=True)
    dispatch.check_attention(load_attention("xla", CPU), shape)
    with pytest.raises(KernelMismatch):
        dispatch.check_attention(lambda *x: reference.attention(*x[:3], x[3]._replace(prompts=None)), shape)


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
    monkeypatch.setattr(dispatch, "load_attention", lambda name, **_: kernels[name])
    assert attention_backends(L4, SMALL).choose("auto")[0] == "xla"
    assert cause in capsys.readouterr().err
    with pytest.raises(UserError, match=cause):
        attention_backends(L4, SMALL).choose("pallas")


def test_which_backends_suit_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))  # too old for one pass
    half = SMALL._replace(dtype=jnp.dtype("bfloat16"))
    assert [attention_backends(gpu, half).candidates for gpu in (CPU, T4, L4, H100)] == [
        *(["xla"], ["xla"], ["pallas", "cudnn", "xla"], ["mosaic", "pallas", "cudnn", "xla"])
    ]
    assert attention_backends(H100, SMALL).candidates == ["pallas", "xla"]
    assert "cudnn" not in attention_backends(L4, half, repeatable=True).candidates
    assert "cudnn" not in attention_backends(L4, half._replace(length=8192)).candidates
    for gpu, name, needed in ((T4, "pallas", "8.0"), (CPU, "cudnn", "8.0"), (L4, "mosaic", "9.0")):
        with pytest.raises(UserError, match=f"capability {needed}"):
            attention_backends(gpu, half).choose(name)


def test_the_mask_given_to_cudnn_is_right(monkeypatch):
    """cuDNN needs a GPU, so XLA stands in for it behind the same call."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **options: real(*x, **options))
    dispatch.check_attention(cudnn.masked_attention, SMALL)


def test_cudnn_gets_offsets_from_hopper_on_while_their_scratch_is_small():
    def cudnn_for(hardware, **changes):
        backends = attention_backends(
            hardware, AttentionShape(16, 1024, 14, 2, 64, jnp.dtype("bfloat16"))._replace(**changes)
        )
        kernel = backends.load("cudnn")
        return getattr(kernel, "func", kernel) if "cudnn" in backends.candidates else None

    assert cudnn_for(H100, documents=12) is cudnn_for(H100, documents=1, batch=2, length=8192) is cudnn.packed_attention
    assert cudnn_for(L4, documents=12) is cudnn_for(H100) is cudnn_for(H100, documents=500) is cudnn.masked_attention
    assert cudnn_for(H100, documents=500, length=8192) is None


@pytest.mark.parametrize("seed", range(3))
def test_offsets_are_those_of_the_documents_and_then_of_the_padding(seed):
    random, length, count = np.random.default_rng(seed), 40, 6
    sequences = [[], [length], [length - 1], [2] * 5, *(random.integers(2, 9, n).tolist() for n in (1, 3, 5))]
    positions = positions_of(*(sequence + [1] * (length - sum(sequence)) for sequence in sequences))
    firsts, lengths = np.full((2, len(sequences), count), -1)
    for index, sequence in enumerate(sequences):
        parts = sequence if sum(sequence) == length else [*sequence, length - sum(sequence)]
        firsts[index, : len(parts)], lengths[index, : len(parts)] = np.cumsum([0, *parts[:-1]]), parts
    actual = Segments.from_positions(positions).offsets(count)
    np.testing.assert_array_equal(actual, (firsts, lengths))
    assert [x.dtype for x in actual] == [np.int32] * 2


def ragged_stand_in(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, scale, mask_type):
    """Reads memory where cuDNN would, by the lengths and offsets that this JAX makes of its arguments."""
    assert mask_type == fused.MaskType.PADDING_CAUSAL
    lengths, _, q_firsts, kv_firsts = fused._fix_seqlen_offsets(q_seqlen, kv_seqlen, q_offsets, kv_offsets, q, k)
    position = jnp.arange(q.shape[1])
    exists = position < lengths.reshape(-1, 1)

    def tokens(x, firsts):
        first = firsts.ravel()[: lengths.size, None] // (x.shape[2] * x.shape[3])
        return jnp.where(exists, first + position, x.shape[0] * x.shape[1])

    def read(x, firsts):
        return x.reshape(-1, *x.shape[2:]).at[tokens(x, firsts)].get(mode="fill", fill_value=0)

    sequences = read(q, q_firsts), read(k, kv_firsts), read(v, kv_firsts)
    out = jax.nn.dot_product_attention(*sequences, scale=scale, is_causal=True)
    unwritten = jnp.full_like(q, jnp.nan).reshape(-1, *q.shape[2:])
    return unwritten.at[tokens(q, q_firsts)].set(out, mode="drop").reshape(q.shape)


def test_the_offsets_given_to_cudnn_are_right(monkeypatch):
    monkeypatch.setattr(fused, "dot_product_attention", ragged_stand_in)
    dispatch.check_attention(load_attention("cudnn", H100, documents=3), SMALL._replace(batch=2))
    with pytest.raises(KernelMismatch):
        dispatch.check_attention(load_attention("cudnn", H100, documents=2), SMALL._replace(batch=2))


@pytest.mark.slow
def test_the_timed_passes_repeat_the_forward_kernel_as_the_step_does():
    positions = positions_of([128])
    *qkv, d_out = inputs(positions, 2, 1, 16, "float32")

    def forward_operations(passes):
        run = functools.partial(dispatch.run_passes, load_attention("pallas", CPU), passes)
        return jax.jit(run).lower(positions, d_out, *qkv).compile().as_text().count("attention_forward")

    once = forward_operations("forward")
    assert [round(forward_operations(passes) / once) for passes in ("saved", "recomputed")] == [1, 2]
