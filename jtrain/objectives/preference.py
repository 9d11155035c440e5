"""Learning from pairs of a chosen and a rejected reply: DPO (Rafailov et al. 2023), SimPO and ORPO.

The loss is a mean over the step's pairs. Its SFT term is a mean over the step's chosen tokens.

Axes: n tokens, d hidden size, p pairs, and 2 for the chosen and the rejected.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, relu

from jtrain.config.schema import ObjectiveSettings
from jtrain.data.packing import NO_TARGET, SHARED_PROMPT, Batch
from jtrain.objectives import Objective, Outputs, Statistics, reply_numbers, sum_by_reply
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.zero import sum_over_devices

_LOGGED = (
    *("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"),
    *("logps/chosen", "logps/rejected"),
)
_NEAREST_TO_CERTAIN = -1e-7  # a mean log-probability of 0 has infinite odds


@dataclass(frozen=True)
class Preference(Objective):
    variant: str
    """One of DPO's losses, `simpo` or `orpo`."""
    beta: float = 0.1
    label_smoothing: float = 0.0
    gamma: float = 0.5
    sft_weight: float = 0.0

    @classmethod
    def of(cls, settings: ObjectiveSettings) -> "Preference":
        given = {name: value for name, value in settings.given.items() if name not in ("loss", "reference")}
        if settings.name == "dpo":
            return cls(settings.loss or "sigmoid", **given)
        return cls(settings.name, **{"sft_weight": float(settings.name == "orpo")} | given)

    @property
    def identity(self) -> str:
        name = f"DPO ({self.variant})" if self.needs_reference else {"simpo": "SimPO", "orpo": "ORPO"}[self.variant]
        gamma = self.gamma if self.variant == "simpo" else 0
        values = {"beta": self.beta, "gamma": gamma, "smoothing": self.label_smoothing, "SFT weight": self.sft_weight}
        return ", ".join([name, *(f"{key} {value:g}" for key, value in values.items() if value)])

    @property
    def needs_reference(self) -> bool:
        return self.variant not in ("simpo", "orpo")

    def prepared(self, batch: Batch) -> Batch:
        if self.variant == "orpo":  # its SFT term covers the prompt too, as in TRL and its authors' code
            following = jnp.roll(batch.tokens, -1, axis=-1)
            batch = batch._replace(targets=jnp.where(batch.replies == SHARED_PROMPT, following, batch.targets))
        # The step divides by its pairs, so this makes the SFT term a mean over its tokens.
        is_supervised = _is_supervised(batch)
        pairs, tokens = sum_over_devices((self.count(batch), is_supervised.sum()))
        return batch._replace(extras={"sft_weights": is_supervised * self.sft_weight * pairs / jnp.maximum(tokens, 1)})

    def count(self, batch: Batch) -> Array:
        return jnp.sum((batch.replies.max(-1) + 1) // 2)

    def zero_statistics(self, seq_len: int) -> Statistics:
        return Statistics.zeros(*_LOGGED, "cross_entropy", "supervised")

    def loss(
        self, hidden_nd: Array, head: ChunkedHead, batch: Batch, reference: Outputs | None = None
    ) -> tuple[Statistics, Array | None]:
        targets_n, numbers_n = batch.targets.ravel(), reply_numbers(batch)
        is_supervised_n = _is_supervised(batch).ravel()
        reference_n = reference.head.log_probs(reference.hidden_nd, targets_n) if reference else 0

        def by_reply(values_n: Array) -> Array:
            return sum_by_reply(values_n.astype(jnp.float32), numbers_n).reshape(-1, 2)

        lengths_p2 = by_reply(targets_n != NO_TARGET)
        is_pair_p, lengths_p2 = lengths_p2[:, 0] > 0, jnp.maximum(lengths_p2, 1)

        def summed_loss(log_probs_n: Array) -> tuple[Array, Statistics]:
            logps_p2, scores_p2 = by_reply(log_probs_n), by_reply(log_probs_n - reference_n)
            if not self.needs_reference:
                logps_p2 = scores_p2 = logps_p2 / lengths_p2
            loss = jnp.sum(self._pair_loss(scores_p2, lengths_p2), where=is_pair_p)
            chosen_p, rejected_p = self.beta * scores_p2.T
            logged = chosen_p, rejected_p, chosen_p - rejected_p, chosen_p > rejected_p, *logps_p2.T
            sums = dict(zip(_LOGGED, jnp.stack(logged).sum(1, where=is_pair_p), strict=True))
            sums["cross_entropy"] = -jnp.sum(log_probs_n, where=is_supervised_n)
            sums["supervised"] = is_supervised_n.sum(dtype=jnp.float32)
            sft_term = -jnp.sum(batch.extras["sft_weights"].ravel() * log_probs_n)
            return loss + sft_term, Statistics(loss, self.count(batch), sums, {})

        head = replace(head, counted_n=is_supervised_n & (numbers_n >= 0))
        statistics, _, d_hidden_nd = head.from_log_probs(summed_loss, hidden_nd, targets_n)
        return statistics, d_hidden_nd

    def _pair_loss(self, scores_p2: Array, lengths_p2: Array) -> Array:
        """A score is a reply's log-ratio to the reference, or without one its mean log-probability."""
        beta, smoothing = self.beta, self.label_smoothing
        if self.variant == "ipo":
            scores_p2 = scores_p2 / lengths_p2
        if self.variant == "orpo":
            scores_p2 = scores_p2 - jnp.log(-jnp.expm1(jnp.minimum(scores_p2, _NEAREST_TO_CERTAIN)))
        margin_p = scores_p2[:, 0] - scores_p2[:, 1]
        match self.variant:
            case "sigmoid":
                return -log_sigmoid(beta * margin_p)
            case "hinge":
                return relu(1 - beta * margin_p)
            case "ipo":
                return jnp.square(margin_p - 1 / (2 * beta))
            case "robust":
                right_p, flipped_p = -log_sigmoid(beta * margin_p), -log_sigmoid(-beta * margin_p)
                return ((1 - smoothing) * right_p - smoothing * flipped_p) / (1 - 2 * smoothing)
            case "simpo":
                logit_p = beta * margin_p - self.gamma
                return -(1 - smoothing) * log_sigmoid(logit_p) - smoothing * log_sigmoid(-logit_p)
        assert self.variant == "orpo", self.variant
        return -beta * log_sigmoid(margin_p)

    def mean_loss(self, statistics: Statistics) -> Any:
        return statistics.mean_loss + self.sft_weight * self.cross_entropy(statistics)

    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        means = {name: statistics.sums[name] / statistics.count for name in _LOGGED}
        return means | ({"nll_loss": self.cross_entropy(statistics)} if self.sft_weight else {})

    def cross_entropy(self, statistics: Statistics) -> Any:
        return statistics.sums["cross_entropy"] / statistics.sums["supervised"].clip(1)


def _is_supervised(batch: Batch) -> Array:
    is_rejected = (batch.replies >= 0) & (batch.replies % 2 == 1)
    return (batch.targets != NO_TARGET) & ~is_rejected
