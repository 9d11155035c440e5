import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import paths_of, positions_of

from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.delta_rule import chunked, reference
from jtrain.kernels.delta_rule.convolution import convolve
from jtrain.kernels.delta_rule.reference import Inputs

LENGTH = 300


def inputs_for(positions, dtype=np.float32):
    """One head hardly decays, and the other at once."""
    random = np.random.default_rng(0)
    q, k = random.standard_normal((2, *positions.shape, 2, 8), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = random.standard_normal((*positions.shape, 2, 4), np.float32)
    log_decay, beta = random.random((2, *positions.shape, 2), np.float32)
    return Inputs(q.astype(dtype), k.astype(dtype), v.astype(dtype), log_decay * np.float32([-0.02, -9]), beta)


def random_row(seed):
    """Documents with up to three replies. Half the rows end many parts on the edge of a chunk."""
    random, row, left = np.random.default_rng(seed), [], LENGTH
    while left:
        sizes = random.choice([1, 2, 31, 32, 64, 100] if seed % 2 else [32, 64], random.integers(1, 5))
        row.append(sizes if sizes.sum() <= left else [left])
        left -= sum(row[-1])
    return row


def each_path_alone(function, rows):
    """`function` of arrays `[b, t, ...]` and their positions, run on each reply with its own copy of its prompt."""
    paths = [np.concatenate(list(paths_of(row))) for row in rows]
    longest = max(map(len, paths))
    sources = np.array([np.pad(path, (0, longest - len(path))) for path in paths])
    positions = np.take_along_axis(positions_of(*rows), sources, 1)
    places, batch = np.array([np.unique(path, return_index=True)[1] for path in paths]), np.arange(len(rows))[:, None]
    return lambda inputs: function(jax.tree.map(lambda x: x[batch, sources], inputs), positions)[batch, places]


def assert_same_with_gradients(actual, expected, inputs, tolerance):
    def differentiate(function):
        out, pull_back = jax.vjp(function, inputs)
        return out, pull_back(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    for ours, theirs in zip(
        *jax.jit(lambda: [jax.tree.leaves(differentiate(f)) for f in (actual, expected)])(), strict=True
    ):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=tolerance, rtol=tolerance)


def test_the_reference_recalls_a_value_by_its_key_until_a_document_begins():
    keys = np.eye(2, dtype=np.float32)[[0, 1, 0, 0]]
    values, beta = np.float32([[3], [5], [7], [7]]), np.float32([1, 1, 0, 0])
    inputs = Inputs(*(x[None, :, None] for x in (keys, keys, values, np.log(np.float32([1, 0.5, 1, 1])), beta)))
    np.testing.assert_allclose(reference.delta_rule(inputs, positions_of([3, 1])).ravel(), [3, 5, 1.5, 0])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.08)])
def test_chunks_match_the_reference_across_documents_and_spans(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_CHUNKS_IN_A_SPAN", 2)
    positions = positions_of([LENGTH], [7, 57, 1, 1, 200, 34])
    assert_same_with_gradients(
        lambda inputs: chunked.delta_rule(inputs, Segments.from_positions(positions)),
        lambda inputs: reference.delta_rule(inputs, positions),
        inputs_for(positions, jnp.dtype(dtype)),
        tolerance,
    )


def test_replies_that_share_a_prompt_get_what_each_gets_with_a_copy(monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_CHUNKS_IN_A_SPAN", 2)
    rows = [random_row(seed) for seed in range(16)]
    positions = positions_of(*rows)
    assert_same_with_gradients(
        lambda inputs: chunked.delta_rule(inputs, Segments.from_positions(positions, shares_prompts=True)),
        each_path_alone(reference.delta_rule, rows),
        inputs_for(positions),
        1e-4,
    )


@pytest.mark.parametrize("shares_prompts", [False, True])
def test_the_convolution_restarts_at_a_document_and_goes_on_from_a_prompt(shares_prompts):
    rows = [random_row(seed) for seed in range(1, 16, 2)] if shares_prompts else [[1, 2, 3, 4, 290]]
    positions, random = positions_of(*rows), np.random.default_rng(0)
    x, weight = random.standard_normal((*positions.shape, 1), np.float32), np.float32([[2, 3, 5, 7]])
    actual = convolve(x, weight, positions, Segments.from_positions(positions, shares_prompts))
    for number, row in enumerate(rows):
        for path in paths_of(row):
            expected = np.convolve(x[number, path, 0], weight[0, ::-1])[: len(path)]
            np.testing.assert_allclose(actual[number, path, 0], expected, atol=1e-5)


def test_the_backward_pass_keeps_a_state_for_each_span_and_not_for_each_chunk():
    def saved(inputs, positions):
        return jax.vjp(lambda inputs: chunked.delta_rule(inputs, Segments.from_positions(positions)), inputs)[1]

    vectors, numbers = (
        jax.ShapeDtypeStruct((1, 65536, 16, 128), "float32"),
        jax.ShapeDtypeStruct((1, 65536, 16), "float32"),
    )
    shapes = jax.eval_shape(saved, Inputs(*[vectors] * 3, numbers, numbers), jax.ShapeDtypeStruct((1, 65536), "int32"))
    assert sum(x.size for x in jax.tree.leaves(shapes)) < 3.25 * vectors.size
