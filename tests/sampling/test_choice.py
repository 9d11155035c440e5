import jax
import numpy as np
import pytest
import scipy.stats

from jtrain.sampling.choice import Choice

DRAWS = 20_000
LOGITS = np.random.default_rng(0).normal(size=24).astype(np.float32)


def exact(logits, temperature, top_p, top_k):
    """By sorting, as transformers does."""
    probabilities = np.exp(logits.astype(np.float64) / temperature)
    order = np.argsort(-probabilities)[: top_k or None]
    shares = probabilities[order] / probabilities[order].sum()
    kept = order[np.cumsum(shares) - shares < top_p]
    return np.bincount(kept, probabilities[kept], len(logits)) / probabilities[kept].sum()


@pytest.mark.parametrize(
    "settings", [(1, 1, 0), (0.5, 1, 0), (2, 0.6, 0), (1, 1, 5), (0.7, 0.8, 6), (3, 0.2, 0), (1, 0.95, 1000)], ids=str
)
def test_frequencies_follow_the_exact_distribution(settings):
    keys, logits = jax.random.split(jax.random.key(1), DRAWS), np.tile(LOGITS, (DRAWS, 1))
    tokens, log_probs = jax.jit(Choice.__call__, static_argnums=3)(Choice.of(*settings), logits, keys, 20)
    counts, expected = np.bincount(tokens, minlength=20), exact(LOGITS[:20], *settings)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    assert scipy.stats.chisquare(counts[counts > 0], DRAWS * expected[counts > 0]).pvalue > 1e-3
    np.testing.assert_allclose(log_probs, np.log(exact(LOGITS, settings[0], 1, 0))[tokens], atol=1e-5)


@pytest.mark.parametrize("settings", [(0, 0.5, 3), (1e-45, 1, 0), (5, 1e-45, 0), (5, 1, 1)], ids=str)
def test_each_limit_is_greedy(settings):
    tokens, log_probs = Choice.of(*settings)(np.tile(LOGITS, (50, 1)), jax.random.split(jax.random.key(0), 50), 24)
    assert set(tokens.tolist()) == {LOGITS.argmax()} and np.isfinite(log_probs).all()
