"""Ending a run that no longer learns."""

from jtrain.errors import TrainingError
from jtrain.events import Event

_SKIPS_IN_A_ROW = 10


class EndWhenDiverged:
    def __init__(self) -> None:
        self._skips = 0

    def __call__(self, event: Event) -> None:
        if event["type"] != "step":
            return
        self._skips = self._skips + 1 if event["skipped"] else 0
        if self._skips >= min(_SKIPS_IN_A_ROW, event["total_steps"]):
            raise TrainingError(
                f"The loss or the gradient was not finite in the {self._skips} steps up to step {event['step']}. "
                "Lower optimizer.lr, and check the model's weights."
            )
