"""Knowledge distillation: the divergence from a teacher's next-token distribution, over the whole vocabulary.

It is the generalised Jensen-Shannon divergence of GKD (Agarwal et al. 2024), as a mean over the step's targets.

Axes: n tokens, c tokens of a chunk, d hidden size, v vocabulary.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn import log_softmax

from jtrain.config.schema import ObjectiveSettings
from jtrain.data.packing import Batch
from jtrain.kernels.fused.cross_entropy import at_targets
from jtrain.objectives import Objective, Outputs, Statistics
from jtrain.objectives.chunked_head import ChunkedHead, entropy

_CHUNK_SHARE = 4  # two models' distributions in fp32 take about so many times the memory of a cross-entropy's chunk


@dataclass(frozen=True)
class Distillation(Objective):
    beta: float
    """0 is KL(teacher || student), and 1 the reverse."""
    temperature: float = 1.0
    sft_weight: float = 0.0
    on_policy: bool = False
    vocabulary: int | None = None
    """The tokenizer's size. Two tables that differ in their unused rows are cut to it."""

    needs_reference = True

    @classmethod
    def of(cls, settings: ObjectiveSettings, vocabulary: int | None) -> "Distillation":
        given = {name: value for name, value in settings.given.items() if name not in ("teacher", "quantize_teacher")}
        return cls(**{"beta": float(bool(settings.on_policy))} | given, vocabulary=vocabulary)  # type: ignore[arg-type]

    @property
    def identity(self) -> str:
        name = "on-policy distillation" if self.on_policy else "distillation"
        sft = f", SFT weight {self.sft_weight:g}" if self.sft_weight else ""
        return f"{name}, beta {self.beta:g}, temperature {self.temperature:g}{sft}"

    def zero_statistics(self, seq_len: int) -> Statistics:
        return Statistics.zeros("divergence", "cross_entropy", "entropy")

    def loss(
        self, hidden_nd: Array, head: ChunkedHead, batch: Batch, reference: Outputs | None = None
    ) -> tuple[Statistics, Array | None]:
        assert reference is not None
        targets_n = batch.targets.ravel()

        def token_losses(logits_cv: Array, chosen_c: Array) -> tuple[Array, ...]:
            teachers_cv = reference.head.logits(reference.hidden_nd[chosen_c]).astype(jnp.float32)
            if logits_cv.shape != teachers_cv.shape:
                shared = self.vocabulary or min(logits_cv.shape[1], teachers_cv.shape[1])
                logits_cv, teachers_cv = logits_cv[:, :shared], teachers_cv[:, :shared]
            student_cv, teacher_cv = (log_softmax(x / self.temperature) for x in (logits_cv, teachers_cv))
            divergence_c = self._divergence(student_cv, teacher_cv)
            unscaled_cv = student_cv if self.temperature == 1 else log_softmax(logits_cv)
            cross_entropy_c = -at_targets(unscaled_cv, targets_n[chosen_c])
            loss_c = divergence_c + self.sft_weight * cross_entropy_c if self.sft_weight else divergence_c
            return loss_c, divergence_c, cross_entropy_c, entropy(student_cv)

        head = replace(head, chunk=math.ceil(head.chunk / _CHUNK_SHARE))
        values_kn, d_hidden_nd = head.from_logits(token_losses, 4, hidden_nd, targets_n)
        loss, *others = values_kn.sum(1)
        sums = dict(zip(("divergence", "cross_entropy", "entropy"), others, strict=True))
        return Statistics(loss, self.count(batch), sums, {}), d_hidden_nd

    def _divergence(self, student_cv: Array, teacher_cv: Array) -> Array:
        if self.beta == 0:
            return _kl(teacher_cv, student_cv)
        if self.beta == 1:
            return _kl(student_cv, teacher_cv)
        mixture_cv = jnp.logaddexp(student_cv + math.log1p(-self.beta), teacher_cv + math.log(self.beta))
        return self.beta * _kl(teacher_cv, mixture_cv) + (1 - self.beta) * _kl(student_cv, mixture_cv)

    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        return {name: total / statistics.count.clip(1) for name, total in statistics.sums.items()}


def _kl(log_p_cv: Array, log_q_cv: Array) -> Array:
    return jnp.sum(jnp.exp(log_p_cv) * (log_p_cv - log_q_cv), axis=1)
