"""A loss of the user's own, written on per-token log-probabilities: `jtrain.fit(config, loss=function)`.

Axes: b sequences, t position, n tokens, d hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.data.packing import NO_TARGET, Batch
from jtrain.errors import UserError
from jtrain.objectives import Objective, Outputs, Statistics
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.objectives.next_token import NextToken, token_statistics

LossFunction = Callable[[Array, dict[str, Array]], Any]
"""From `log_probs` and a batch to each token's loss, or to that and a dict of other values for each token."""

_TAKEN_NAMES = {"cross_entropy", "lse", "lse_mean", "lse_max", "loss_by_position"}
_TAKEN_NAMES |= {"gradient_signal", "gradient_variance", "token_accuracy"}


@dataclass(frozen=True)
class TokenLoss(Objective):
    """Only targets count, and the mean is over those of the whole step, as for `NextToken`."""

    function: LossFunction

    identity = "a loss given in Python"

    def zero_statistics(self, seq_len: int) -> Statistics:
        ids_bt = jax.ShapeDtypeStruct((1, seq_len), jnp.int32)
        log_probs_bt = jax.ShapeDtypeStruct((1, seq_len), jnp.float32)
        _, values = jax.eval_shape(self._call, log_probs_bt, Batch(ids_bt, ids_bt, ids_bt, None))
        zeros = NextToken().zero_statistics(seq_len)
        return zeros._replace(sums=zeros.sums | dict.fromkeys(values, jnp.float32(0)))

    def loss(
        self, hidden_nd: Array, head: ChunkedHead, batch: Batch, reference: Outputs | None = None
    ) -> tuple[Statistics, Array | None]:
        def summed_loss(log_probs_n: Array) -> tuple[Array, Any]:
            loss_bt, values = self._call(log_probs_n.reshape(batch.targets.shape), batch)
            return loss_bt.sum(), (loss_bt, values)

        targets_n = batch.targets.ravel()
        (loss_bt, values), lse_n, d_hidden_nd = head.from_log_probs(summed_loss, hidden_nd, targets_n)
        statistics = token_statistics(loss_bt.ravel(), lse_n, targets_n, batch.positions)
        return statistics._replace(sums=statistics.sums | jax.tree.map(jnp.sum, values)), d_hidden_nd

    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        means = {name: total / statistics.count.sum() for name, total in statistics.sums.items() if name != "lse"}
        return NextToken().scalars(statistics) | means

    def _call(self, log_probs_bt: Array, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Each token's loss and logged values, in fp32, and 0 where there is no target."""
        mask_bt = batch.targets != NO_TARGET
        shown = {"tokens": batch.tokens, "positions": batch.positions, "mask": mask_bt}
        result = self.function(log_probs_bt, shown | {"targets": jnp.where(mask_bt, batch.targets, 0)})
        loss_bt, values = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        _require_one_value_a_token(loss_bt, values, log_probs_bt.shape)
        values = values | {"cross_entropy": -log_probs_bt}
        return jax.tree.map(lambda x: jnp.where(mask_bt, x, 0).astype(jnp.float32), (loss_bt, values))


def _require_one_value_a_token(loss: Any, values: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(values, dict) or not all(isinstance(name, str) for name in values):
        raise UserError("loss must return each token's loss, or that and a dict of named values for each token.")
    for name, value in [("its loss", loss), *values.items()]:
        if getattr(value, "shape", None) != shape:
            found = f"the shape {value.shape}" if hasattr(value, "shape") else f"the type {type(value).__name__}"
            raise UserError(
                f"loss must return one value for each token, shaped like log_probs, but {name} has {found}. "
                "Do not sum or average: jtrain takes the mean over the targets of the whole step."
            )
        if name in _TAKEN_NAMES:
            raise UserError(f"loss returns a value named {name}, and jtrain logs one of that name itself. Rename it.")
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise UserError(f"loss returns {loss.dtype} values, which have no gradient. Return floats.")
