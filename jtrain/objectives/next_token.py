"""Next-token prediction: the mean cross-entropy of a step's targets, for pretraining and supervised fine-tuning.

Axes: n tokens, d hidden size, k buckets of positions within a document.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jtrain.data.packing import NO_TARGET, Batch
from jtrain.events import POSITIONS_IN_A_BUCKET
from jtrain.objectives import Objective, Outputs, Statistics
from jtrain.objectives.chunked_head import ChunkedHead


@dataclass(frozen=True)
class NextToken(Objective):
    """Targets are the tokens that the loss is taken on; prompts and padding have none."""

    z_loss: float = 0.0
    """The weight of the logits' squared log-sum-exp. It adds to the gradient, but not to the loss that is logged."""

    identity = None

    def zero_statistics(self, seq_len: int) -> Statistics:
        zeros_k = jnp.zeros(_buckets(seq_len), jnp.float32)
        return Statistics(zeros_k, zeros_k.astype(jnp.int32), {"lse": jnp.float32(0)}, {"lse": jnp.float32(-jnp.inf)})

    def loss(
        self, hidden_nd: Array, head: ChunkedHead, batch: Batch, reference: Outputs | None = None
    ) -> tuple[Statistics, Array | None]:
        targets_n = batch.targets.ravel()
        loss_n, lse_n, d_hidden_nd = head.cross_entropy(hidden_nd, targets_n, self.z_loss)
        return token_statistics(loss_n, lse_n, targets_n, batch.positions), d_hidden_nd

    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        return {
            "lse_mean": statistics.sums["lse"] / statistics.count.sum(),
            "lse_max": statistics.maxima["lse"],
            "loss_by_position": statistics.loss / statistics.count,
        }

    def cross_entropy(self, statistics: Statistics) -> Any:
        return statistics.mean_loss


def token_statistics(loss_n: Array, lse_n: Array, targets_n: Array, positions_bt: Array) -> Statistics:
    """The targets' loss and number in each bucket of positions, and their logits' log-sum-exp."""
    buckets_k1 = jnp.arange(_buckets(positions_bt.shape[-1]))[:, None]
    counts_kn = (positions_bt.ravel() // POSITIONS_IN_A_BUCKET == buckets_k1) & (targets_n != NO_TARGET)
    largest = jnp.max(lse_n, where=targets_n != NO_TARGET, initial=-jnp.inf)
    return Statistics(jnp.where(counts_kn, loss_n, 0).sum(1), counts_kn.sum(1), {"lse": lse_n.sum()}, {"lse": largest})


def _buckets(seq_len: int) -> int:
    return math.ceil(seq_len / POSITIONS_IN_A_BUCKET)
