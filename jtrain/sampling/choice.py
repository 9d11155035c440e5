"""Choosing each sequence's next token from its logits: greedily, or with temperature, top-k and top-p.

The filters apply in that order, as in transformers. Axes: s sequence, v vocabulary.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints

_COLDEST = 1e-6  # a lower temperature would overflow the logits, and would choose no other token


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Choice:
    """A new value of `temperature` or `top_p` needs no new compile, unless it turns one on or off."""

    temperature: Any = None
    """None is greedy."""
    top_p: Any = None
    top_k: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, temperature: float, top_p: float = 1.0, top_k: int = 0) -> "Choice":
        if not temperature:
            return cls()
        return cls(max(float(temperature), _COLDEST), float(top_p) if top_p < 1 else None, top_k)

    @jax.named_scope("choice")
    def __call__(self, logits_sv: Array, keys_s: Array, known_tokens: int) -> tuple[Array, Array]:
        """Each token, and its log-probability at the temperature, before any filter, as training would compute it.

        Ids from `known_tokens` on are never chosen: a table may have more rows than the tokenizer has tokens.
        """
        scaled_sv = logits_sv.astype(jnp.float32) / (1 if self.temperature is None else self.temperature)
        allowed_sv = jnp.where(jnp.arange(scaled_sv.shape[1]) < known_tokens, scaled_sv, -jnp.inf)
        tokens_s = allowed_sv.argmax(1) if self.temperature is None else self._draw(allowed_sv, keys_s)
        return tokens_s, _at(scaled_sv, tokens_s) - jax.nn.logsumexp(scaled_sv, 1)

    def _draw(self, logits_sv: Array, keys_s: Array) -> Array:
        """The largest logit after Gumbel noise is a sample of their softmax."""
        if 0 < self.top_k < logits_sv.shape[1]:
            logits_sv = jnp.where(logits_sv >= lax.top_k(logits_sv, self.top_k)[0][:, -1:], logits_sv, -jnp.inf)
        noisy_sv = logits_sv + jax.vmap(lambda key: jax.random.gumbel(key, logits_sv.shape[1:]))(keys_s)
        return noisy_sv.argmax(1) if self.top_p is None else _largest_in_nucleus(noisy_sv, logits_sv, self.top_p)


def _largest_in_nucleus(noisy_sv: Array, logits_sv: Array, top_p: Array) -> Array:
    """Top-p without sorting the vocabulary, which would take longer than the model.

    A token is in the nucleus if the likelier ones have less than `top_p` together. If the winner is not, neither is any
    token that is no likelier, so the next round is among the rest. Each round about halves their probability.
    """
    probabilities_sv = jax.nn.softmax(logits_sv)

    def likelier(tokens_s: Array) -> Array:
        return logits_sv > _at(logits_sv, tokens_s)[:, None]

    def is_outside(tokens_s: Array) -> Array:
        mass_s = jnp.sum(probabilities_sv, axis=1, where=likelier(tokens_s))
        return (mass_s >= top_p) & (mass_s > 0)

    def try_again(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens_s, outside_s = carry
        tokens_s = jnp.where(outside_s, jnp.where(likelier(tokens_s), noisy_sv, -jnp.inf).argmax(1), tokens_s)
        return tokens_s, is_outside(tokens_s)

    first_s = noisy_sv.argmax(1)
    with hints.trips(2):
        return lax.while_loop(lambda carry: carry[1].any(), try_again, (first_s, is_outside(first_s)))[0]


def _at(values_sv: Array, tokens_s: Array) -> Array:
    return jnp.take_along_axis(values_sv, tokens_s[:, None], axis=1)[:, 0]
