"""GRPO's rewards: from the scorers' scores to each completion's reward, and what the log and the user hear of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jtrain import messages
from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.objectives.grpo import differs
from jtrain.sampling.scorers import Scores
from jtrain.train.metrics import Evaluation, Scored

_WATCHED_ROLLOUTS = 10


class Rewards:
    def __init__(self, settings: Settings, names: Sequence[str]) -> None:
        weights = settings.objective.reward_weights or (1.0,) * len(names)
        if not names:
            raise UserError(
                "GRPO needs objective.rewards: built-in scorers such as final_number, or FILE.py:function. In Python, "
                "pass rewards=."
            )
        if len(weights) != len(names):
            raise UserError(
                f"objective.reward_weights has {len(weights)} weights, for {', '.join(names)}. Give one each."
            )
        self.weights = dict(zip(names, weights, strict=True))
        self._rollouts, self._without_signal, self._never_differed = 0, 0, list(names)

    def totals(self, scores: Mapping[str, Scores]) -> np.ndarray:
        """Each completion's weighted sum. It is NaN if no scorer gave it a score."""
        weighted = np.array([weight * np.array(scores[name], float) for name, weight in self.weights.items()])
        return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, axis=0))

    def scalars(self, scores: Mapping[str, Scores]) -> dict[str, float]:
        totals = np.ma.masked_invalid(self.totals(scores))
        figures = {"reward": totals.mean(), "reward_std": totals.std(ddof=1)}
        figures |= {
            f"rewards/{name}/mean": np.ma.masked_invalid(np.array(scores[name], float)).mean() for name in self.weights
        }
        return {name: float(np.ma.filled(value, np.nan)) for name, value in figures.items()}

    def evaluation(self, scored: Scored) -> Evaluation:
        """GRPO's own loss is noise around 0. Minus the mean reward takes its place, so that lower is still better."""
        scalars = self.scalars(scored.scores) | length_scalars(scored.answers)
        if np.isnan(scalars["reward"]):  # a loss of NaN would mean that training has diverged
            messages.warn(
                "Every reward returned None for every validation answer, so the validation loss is given as 0."
            )
        return Evaluation(
            0.0 - float(np.nan_to_num(scalars["reward"])), sum(len(ids) for ids, _ in scored.answers), None, scalars
        )

    def watch(self, scores: Mapping[str, Scores], generations: int, is_last: bool) -> None:
        """Takes each rollout, and warns of rewards that teach nothing."""

        def has_signal(values: Any) -> bool:
            return bool(differs(np.array(values, float).reshape(-1, generations)).any())

        self._rollouts += 1
        self._without_signal = 0 if has_signal(self.totals(scores)) else self._without_signal + 1
        self._never_differed = [name for name in self._never_differed if not has_signal(scores[name])]
        is_due = self._rollouts == _WATCHED_ROLLOUTS or (is_last and self._rollouts < _WATCHED_ROLLOUTS)
        if is_due and self._never_differed:
            messages.warn(
                f"The rewards of {', '.join(self._never_differed)} never differed within a group, in "
                f"{messages.counted(self._rollouts, 'rollout')}, so they teach nothing. Read the completions in the "
                "report. The task may be too hard or too easy, or generation.max_new_tokens too low."
            )
        elif self._without_signal == _WATCHED_ROLLOUTS:
            messages.warn(
                f"The rewards have not differed within any group for {_WATCHED_ROLLOUTS} rollouts, so they teach "
                "nothing more. The task may be solved, or the model may have collapsed to one answer."
            )


def length_scalars(answers: Sequence[Sequence[Any]]) -> dict[str, float]:
    """From each completion's ids and finish reason."""
    return {
        "completions/mean_length": float(np.mean([len(ids) for ids, _ in answers])),
        "completions/clipped_ratio": float(np.mean([reason == "length" for _, reason in answers])),
    }
