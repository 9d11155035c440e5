"""GRPO (Shao et al. 2024): the policy gradient on groups of completions, each judged against the rest of its group.

The host turns rewards into each token's advantage and weight. The device has the clipped loss.

Axes: g groups, s completions of a group, n tokens, d hidden size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jtrain.config.schema import ObjectiveSettings
from jtrain.data.packing import NO_TARGET, Batch
from jtrain.objectives import Objective, Outputs, Statistics, reply_numbers, sum_by_reply
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.zero import sum_over_devices

_LEAST_DEVIATION = 1e-4


@dataclass(frozen=True)
class Grpo(Objective):
    temperature: float
    """Of the sampler, and so of the log-probabilities."""
    max_new_tokens: int
    divisor: str = "dapo"
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    scale_rewards: str = "group"
    ratio: str = "token"

    extras = ("advantages", "weights", "old_log_probs")
    """The old log-probabilities are NaN while the weights are still those that sampled."""

    @classmethod
    def of(cls, settings: ObjectiveSettings, temperature: float, max_new_tokens: int) -> "Grpo":
        own = ("beta", "epsilon", "epsilon_high", "scale_rewards", "ratio")
        given = {name: value for name, value in settings.given.items() if name in own}
        return cls(temperature, max_new_tokens, settings.loss or "dapo", **given)

    @property
    def identity(self) -> str:
        clip = f"clip {self.epsilon:g} and {self.epsilon_high or self.epsilon:g}"
        return f"GRPO ({self.divisor}), beta {self.beta:g}, {self.ratio} ratios, {clip}, scale {self.scale_rewards}"

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    def advantages(self, rewards_gs: np.ndarray) -> np.ndarray:
        """A reward is NaN if no scorer gave one. Such a completion has no advantage, and leaves its group alone."""
        rewards = np.ma.masked_invalid(rewards_gs)
        advantages_gs = rewards - rewards.mean(1, keepdims=True)
        if self.scale_rewards != "none":
            axis = 1 if self.scale_rewards == "group" else None
            advantages_gs /= rewards.std(axis, ddof=1, keepdims=True) + _LEAST_DEVIATION
        return advantages_gs.filled(0) * differs(rewards_gs)[:, None]  # the mean of equal numbers may be rounded

    def token_weights(self, lengths_gs: np.ndarray) -> np.ndarray:
        """Each completion's, for the loss as a sum over all tokens."""
        if self.divisor == "grpo":
            return 1 / (lengths_gs * lengths_gs.size)
        total = lengths_gs.sum() if self.divisor == "dapo" else lengths_gs.size * self.max_new_tokens
        return np.full(lengths_gs.shape, 1 / total)

    def prepared(self, batch: Batch) -> Batch:
        """The weights hold the divisor already, so the step's own is undone."""
        weights = batch.extras["weights"] * sum_over_devices(self.count(batch))
        return batch._replace(extras=batch.extras | {"weights": weights})

    def zero_statistics(self, seq_len: int) -> Statistics:
        return Statistics.zeros("entropy", "kl", "clipped")

    def loss(
        self, hidden_nd: Array, head: ChunkedHead, batch: Batch, reference: Outputs | None = None
    ) -> tuple[Statistics, Array | None]:
        targets_n, numbers_n = batch.targets.ravel(), reply_numbers(batch)
        is_target_n = targets_n != NO_TARGET
        advantages_n, weights_n, old_n = (batch.extras[name].ravel() for name in self.extras)
        lengths_n = jnp.maximum(sum_by_reply(is_target_n.astype(jnp.float32), numbers_n)[numbers_n], 1)
        low, high = 1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon)
        reference_n = None
        if reference:
            reference_n = replace(reference.head, temperature=self.temperature).log_probs(
                reference.hidden_nd, targets_n
            )

        def summed_loss(log_probs_n: Array) -> tuple[Array, Any]:
            log_ratio_n = log_probs_n - jnp.where(jnp.isnan(old_n), lax.stop_gradient(log_probs_n), old_n)
            ratio_n = token_ratio_n = jnp.exp(log_ratio_n)
            if self.ratio == "sequence":
                ratio_n = jnp.exp(sum_by_reply(log_ratio_n, numbers_n)[numbers_n] / lengths_n)
            loss_n = -jnp.minimum(ratio_n * advantages_n, jnp.clip(ratio_n, low, high) * advantages_n)
            kl_n = jnp.zeros_like(loss_n)
            if reference_n is not None:
                kl_n = (jnp.expm1(reference_n - log_probs_n) - (reference_n - log_probs_n)) * token_ratio_n
            is_clipped_n = is_target_n & jnp.where(
                advantages_n < 0, ratio_n < low, (advantages_n > 0) & (ratio_n > high)
            )
            clipped_n = is_clipped_n / (lengths_n if self.ratio == "sequence" else 1)
            loss = jnp.sum(weights_n * (loss_n + self.beta * kl_n))
            return loss, (loss, {"kl": kl_n.sum(), "clipped": clipped_n.sum()})

        head = replace(head, temperature=self.temperature)
        (loss, sums), entropy_n, d_hidden_nd = head.from_log_probs(summed_loss, hidden_nd, targets_n, with_entropy=True)
        return Statistics(loss, self.count(batch), sums | {"entropy": entropy_n.sum()}, {}), d_hidden_nd

    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        """Sums, for `means`. The device does not know of the groups that were left out."""
        return statistics.sums

    def means(self, sums: Mapping[str, float], lengths_gs: np.ndarray, left_out: Sequence[float]) -> dict[str, float]:
        """`left_out` are the sampler's log-probabilities of the tokens that took no step. They estimate the entropy."""
        tokens = int(lengths_gs.sum())
        clipped = sums["clipped"] / (lengths_gs.size if self.ratio == "sequence" else tokens)
        means = {"entropy": (sums["entropy"] - sum(left_out)) / tokens, "clip_ratio/region_mean": clipped}
        return means | ({"kl": sums["kl"] / tokens} if self.beta else {})


def differs(rewards_gs: np.ndarray) -> np.ndarray:
    """Whether each group has two different rewards, and so a signal."""
    return np.fmax.reduce(rewards_gs, axis=1) > np.fmin.reduce(rewards_gs, axis=1)
