import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jtrain.data.packing import NO_TARGET
from jtrain.models.layers import Head
from jtrain.objectives.chunked_head import ChunkedHead


def loss_and_gradients(hidden, head, targets, z_loss=0.0, chunk=8):
    d_head = jax.new_ref(jnp.zeros_like(head))
    losses, log_sums, d_hidden = ChunkedHead(Head(head), chunk, jnp.float32(0.5), d_head).cross_entropy(
        hidden, targets, z_loss
    )
    return jnp.stack([losses, log_sums]), d_hidden, d_head[...]


@pytest.mark.parametrize(("z_loss", "target_share"), [(0.0, 1.0), (0.1, 0.5), (0.1, 0.0)])
def test_loss_and_gradients_equal_autodiff_of_optax(z_loss, target_share):
    random = np.random.default_rng(0)
    hidden, head = (random.standard_normal((rows, 16), np.float32) for rows in (37, 50))
    targets = np.where(random.random(37) < target_share, random.integers(0, 50, 37), NO_TARGET)

    def plain(hidden, head):
        logits, counts = hidden @ head.T, targets != NO_TARGET
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(targets, 0)) * counts
        log_sums = jax.nn.logsumexp(logits, axis=1) * counts
        return 0.5 * jnp.sum(losses + z_loss * log_sums**2), jnp.stack([losses, log_sums])

    gradients, loss = jax.jit(jax.grad(plain, (0, 1), has_aux=True))(hidden, head)
    actual = jax.jit(loss_and_gradients, static_argnums=3)(hidden, head, targets, z_loss)
    for ours, theirs in zip(actual, (loss, *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_logits_are_never_whole_and_computed_once():
    tokens, vocabulary = 4096, 8192
    shapes = [jax.ShapeDtypeStruct(*x) for x in (((tokens, 16), "f4"), ((vocabulary, 16), "f4"), ((tokens,), "i4"))]
    traced = jax.jit(lambda *arrays: loss_and_gradients(*arrays, chunk=64)).trace(*shapes)
    assert str(traced.jaxpr).count("dot_general") == 3  # the logits, and the two gradients
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < tokens * vocabulary / 2


def test_a_loss_too_large_for_the_quick_sum_is_still_exact():
    hidden, head = np.ones((2, 1), np.float32), np.array([[0.0], [300.0], [299.0]], np.float32)
    (losses, _), d_hidden, _ = loss_and_gradients(hidden, head, np.array([0, 1]))
    np.testing.assert_allclose(losses, np.log1p(np.exp(-1)) + np.array([300, 0]), atol=1e-4)
    assert np.isfinite(d_hidden).all()


@pytest.mark.parametrize("head_trains", [False, True], ids=["in one pass", "in two"])
def test_any_function_of_log_probs_at_a_temperature_has_autodiffs_gradient(head_trains):
    random = np.random.default_rng(0)
    hidden, table = random.standard_normal((7, 8), np.float32), random.standard_normal((11, 8), np.float32)
    targets = np.array([3, -1, 0, 10, -1, 5, 5])

    def function(log_probs):
        return jnp.sin(jnp.cumsum(log_probs)).sum(), None

    def plain(hidden, table):
        log_probs = jax.nn.log_softmax(hidden @ table.T / 0.6)[np.arange(7), targets]
        return 3 * function(jnp.where(targets >= 0, log_probs, 0))[0]

    head_sum = jax.new_ref(jnp.zeros_like(table)) if head_trains else None
    head = ChunkedHead(Head(table), 2, jnp.float32(3), head_sum, temperature=0.6)
    d_hidden, d_table = jax.grad(plain, (0, 1))(hidden, table)
    np.testing.assert_allclose(head.from_log_probs(function, hidden, targets)[2], d_hidden, atol=1e-3)
    if head_trains:
        np.testing.assert_allclose(head_sum[...], d_table, atol=1e-3)
