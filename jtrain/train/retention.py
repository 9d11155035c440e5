"""Which checkpoints a run keeps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jtrain.config.schema import TrainingSettings

Saved = Mapping[int, Mapping[str, Any]]
"""The metadata of each checkpoint, by its step."""


class Retention(NamedTuple):
    newest: int
    """How many are kept. 0 means all."""
    interval: int

    def keeps(self, step: int, newer: int) -> bool:
        return not self.newest or newer < self.newest or bool(self.interval and step % self.interval == 0)

    def when_saved(self, metadata: Mapping[str, Any]) -> "Retention":
        """What still holds of the settings under which a checkpoint was saved."""
        training = metadata.get("config", {}).get("training", {})
        newest = training.get("max_checkpoints", self.newest)
        # A lower number is a request for space, unless it is the default: then a flag may have been forgotten.
        if newest and self.newest != TrainingSettings().max_checkpoints:
            newest = self.newest
        return Retention(newest, training.get("keep_interval", 0))


class Choice(NamedTuple):
    spare: list[int]
    kept_as_saved: list[int]
    """Those that only earlier settings keep."""


def choose(saved: Saved, retention: Retention, is_intact: Callable[[int], bool]) -> Choice:
    """A damaged checkpoint is neither spare nor the reason why another is. `is_intact` may read all of one."""
    choice = Choice([], [])
    if all(retention.keeps(step, newer) for newer, step in enumerate(sorted(saved, reverse=True))):
        return choice
    best, newer = _best_steps(saved, is_intact), 0
    for step in sorted(saved, reverse=True):
        if step in best or retention.keeps(step, newer):
            newer += newer >= retention.newest or is_intact(step)
        elif retention.when_saved(saved[step]).keeps(step, newer):
            choice.kept_as_saved.append(step)
            newer += 1
        elif is_intact(step):
            choice.spare.append(step)
    return choice


def _best_steps(saved: Saved, is_intact: Callable[[int], bool]) -> set[int]:
    """One for each validation set, since losses on different ones cannot be compared."""
    best: dict[str | None, int] = {}
    losses = {step: loss for step, metadata in saved.items() if (loss := metadata.get("val_loss")) is not None}
    for step in sorted(losses, key=lambda step: (losses[step], step)):
        val_data = saved[step].get("progress", {}).get("val_data")
        if val_data not in best and is_intact(step):
            best[val_data] = step
    return set(best.values())
