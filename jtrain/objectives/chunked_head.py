"""The head and its cross-entropy, fused so that the logits of only one chunk of tokens exist at a time.

Targets are sorted to the front, so that prompts and padding cost no logits. The gradient is taken in the same pass:
autodiff would have to keep every chunk's logits, or compute the head twice.

Axes: n tokens, c tokens of a chunk, d hidden size, v vocabulary, k scores of a token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.data.packing import NO_TARGET
from jtrain.kernels import hints
from jtrain.kernels.fused import cross_entropy
from jtrain.kernels.fused.cross_entropy import Unscaled
from jtrain.models.layers import Head

_Score = Callable[[Array, Array, Array], tuple[Array, Array | Unscaled | None]]
"""From a chunk's logits, its tokens' indices and its targets to `[c, k]` scores, and the gradient of the logits."""


@dataclass(frozen=True)
class ChunkedHead:
    """An objective's tools. In a training step each also returns the hidden states' gradient, and adds the head's."""

    head: Head
    chunk: int
    scale: Array | None = None
    """The factor on the gradient, for all tokens or for each. None if no gradient is wanted."""
    gradient_sum: Any = None
    """A `jax.Ref` that the head's gradient is added to. None if the head is frozen."""
    right_count: Any = None
    """A `jax.Ref` that counts the targets which have the largest logit, and all targets, in a validation."""
    counted_n: Array | None = None
    """The tokens whose targets it counts, if not all."""
    temperature: float = 1.0
    """Divides the logits."""
    kernel: cross_entropy.Backend | None = None
    """Turns the logits into the cross-entropy's gradient in place. It is not for fp16."""

    def log_probs(self, hidden_nd: Array, targets_n: Array) -> Array:
        """Of the targets, and 0 where there is none."""
        return -replace(self, scale=None).cross_entropy(hidden_nd, targets_n)[0]

    def from_log_probs(
        self,
        function: Callable[[Array], tuple[Array, Any]],
        hidden_nd: Array,
        targets_n: Array,
        with_entropy: bool = False,
    ) -> tuple[Any, Array, Array | None]:
        """For a loss that is any `function` of the targets' log-probabilities, which are 0 where there is no target.

        `function` returns the summed loss and anything else. This returns that other result, each token's log-sum-exp
        or entropy, and the gradient.

        A token's weight in the gradient may depend on all tokens. The hidden states' gradient can be weighted
        afterwards. But the head's own cannot, and fp16 has too little range, so then the logits are computed twice.
        """
        is_one_pass = self.gradient_sum is None and hidden_nd.dtype != jnp.float16
        first = self if is_one_pass else replace(self, scale=None)

        def score(logits_cv: Array, _: Array, targets_c: Array) -> tuple[Array, Array | Unscaled]:
            loss_c, lse_c, d_logits_cv = first._cross_entropy(logits_cv, targets_c, 0.0, keeps_logits=with_entropy)
            other_c = entropy(logits_cv.astype(jnp.float32) - lse_c[:, None]) if with_entropy else lse_c
            return jnp.stack([-loss_c, other_c], 1), d_logits_cv

        (log_probs_n, other_n), d_hidden_nd = first._in_chunks(score, 2, hidden_nd, targets_n)
        if self.scale is None:
            return function(log_probs_n)[1], other_n, None
        d_log_probs_n, result = jax.grad(function, has_aux=True)(log_probs_n)
        weights_n = jnp.where(targets_n != NO_TARGET, -d_log_probs_n, 0)
        if d_hidden_nd is not None:
            return result, other_n, (d_hidden_nd * weights_n[:, None]).astype(hidden_nd.dtype)
        return result, other_n, replace(self, scale=weights_n * self.scale).cross_entropy(hidden_nd, targets_n)[2]

    def from_logits(
        self, function: Callable[[Array, Array], Sequence[Array]], count: int, hidden_nd: Array, targets_n: Array
    ) -> tuple[Array, Array | None]:
        """For a loss that is any `function` of each token's logits, which it gets in fp32, with the tokens' indices.

        `function` returns `count` values for each token, of which the first is the loss. This returns them as
        `[count, n]`, with 0 where there is no target, and the gradient.
        """

        def score(logits_cv: Array, chosen_c: Array, _: Array) -> tuple[Array, Array | None]:
            def summed_loss(logits_cv: Array) -> tuple[Array, Array]:
                values = function(logits_cv, chosen_c)
                return values[0].sum(), jnp.stack(values, 1)

            if self.scale is None:
                return summed_loss(logits_cv.astype(jnp.float32))[1], None
            d_logits_cv, scores_ck = jax.grad(summed_loss, has_aux=True)(logits_cv.astype(jnp.float32))
            return scores_ck, d_logits_cv

        return self._in_chunks(score, count, hidden_nd, targets_n)

    def cross_entropy(
        self, hidden_nd: Array, targets_n: Array, z_loss: float = 0.0
    ) -> tuple[Array, Array, Array | None]:
        """Each token's cross-entropy and log-sum-exp, which are 0 where there is no target, and the gradient.

        That is the gradient of `sum(scale * (cross_entropy + z_loss * log_sum_exp**2))`, whatever the caller
        makes of the losses. To weigh them, use `from_log_probs`.
        """

        def score(logits_cv: Array, _: Array, targets_c: Array) -> tuple[Array, Array | Unscaled]:
            loss_c, lse_c, d_logits_cv = self._cross_entropy(logits_cv, targets_c, z_loss)
            return jnp.stack([loss_c, lse_c], 1), d_logits_cv

        (loss_n, lse_n), d_hidden_nd = self._in_chunks(score, 2, hidden_nd, targets_n)
        return loss_n, lse_n, d_hidden_nd

    def logits(self, hidden_cd: Array) -> Array:
        logits_cv = self.head.logits(hidden_cd)
        return logits_cv if self.temperature == 1 else logits_cv.astype(jnp.float32) / self.temperature

    def _cross_entropy(
        self, logits_cv: Array, targets_c: Array, z_loss: float, keeps_logits: bool = False
    ) -> tuple[Array, Array, Array | Unscaled]:
        if self.kernel and self.scale is not None and not keeps_logits:
            return cross_entropy.in_place(self.kernel, logits_cv, targets_c, z_loss)
        return cross_entropy.reference(logits_cv, targets_c, z_loss)

    def _backward(self, d_logits: Array | Unscaled, scale_c: Array, hidden_cd: Array) -> Array:
        """Adds to the head's gradient, and returns that of the hidden states."""
        dtype, factor_c1 = hidden_cd.dtype, None
        if isinstance(d_logits, Unscaled):
            d_logits_cv, factor_c1 = d_logits.values_cv.astype(dtype), (d_logits.factor_c * scale_c)[:, None]
            hidden_cd = (hidden_cd * factor_c1).astype(dtype)
        else:
            d_logits_cv = (d_logits * scale_c[:, None]).astype(dtype)
        if self.gradient_sum is not None:
            self.gradient_sum[...] += self.head.weight_gradient(d_logits_cv, hidden_cd)
        d_hidden_cd = self.head.hidden_gradient(d_logits_cv)
        return d_hidden_cd if factor_c1 is None else (d_hidden_cd * factor_c1).astype(dtype)

    @jax.named_scope("loss")
    def _in_chunks(self, score: _Score, count: int, hidden_nd: Array, targets_n: Array) -> tuple[Array, Array | None]:
        """The `count` scores as `[count, n]`, and the hidden states' gradient."""
        scale, tokens = self.scale, len(targets_n)
        chunk = min(self.chunk, tokens)
        padding = -tokens % chunk
        targets_n = jnp.pad(targets_n, (0, padding), constant_values=NO_TARGET)
        hidden_nd = jnp.pad(hidden_nd, ((0, padding), (0, 0)))
        is_target = targets_n != NO_TARGET
        targets = is_target.sum()
        rank_n = jnp.where(is_target, jnp.cumsum(is_target), targets + jnp.cumsum(~is_target)) - 1
        order_n = jnp.zeros_like(rank_n).at[rank_n].set(jnp.arange(len(rank_n)), unique_indices=True)

        def add_chunk(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            sorted_nk, d_sorted_nd = carry
            chosen_c = lax.dynamic_slice_in_dim(order_n, index * chunk, chunk)
            hidden_cd, targets_c = hidden_nd[chosen_c], targets_n[chosen_c]
            counts_c = targets_c != NO_TARGET
            logits_cv = self.logits(hidden_cd)
            scores_ck, d_logits_cv = score(logits_cv, chosen_c, targets_c)
            scores_ck = jnp.where(counts_c[:, None], scores_ck, 0)
            sorted_nk = lax.dynamic_update_slice_in_dim(sorted_nk, scores_ck, index * chunk, 0)
            if self.right_count is not None:
                counted_c = counts_c if self.counted_n is None else counts_c & self.counted_n[chosen_c]
                self.right_count[...] += jnp.stack([counted_c & (logits_cv.argmax(1) == targets_c), counted_c]).sum(1)
            if scale is None or d_logits_cv is None:
                return sorted_nk, None

            scale_c = scale.at[chosen_c].get(mode="fill", fill_value=0) if scale.ndim else scale
            d_hidden_cd = self._backward(d_logits_cv, counts_c * scale_c / self.temperature, hidden_cd)
            return sorted_nk, lax.dynamic_update_slice_in_dim(d_sorted_nd, d_hidden_cd, index * chunk, 0)

        start = (jnp.zeros((len(order_n), count), jnp.float32), None if scale is None else jnp.zeros_like(hidden_nd))
        with hints.trips(len(order_n) // chunk):
            sorted_nk, d_sorted_nd = lax.fori_loop(0, (targets + chunk - 1) // chunk, add_chunk, start)
        return sorted_nk[rank_n[:tokens]].T, None if d_sorted_nd is None else d_sorted_nd[rank_n[:tokens]]


def entropy(log_probs_cv: Array) -> Array:
    return -jnp.sum(jnp.exp(log_probs_cv) * log_probs_cv, axis=1)
