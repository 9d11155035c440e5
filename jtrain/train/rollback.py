"""Going back to before a loss spike, and around the data that led to it."""

import numpy as np

from jtrain.data.feed import Feed
from jtrain.errors import TrainingError
from jtrain.events import Event, make_event
from jtrain.hooks.divergence import SPIKE_STEPS, SpikeGuard
from jtrain.parallel.plan import put
from jtrain.train.checkpoints import Checkpoint, Checkpoints
from jtrain.train.progress import Progress
from jtrain.train.step import TrainState


class Rollbacks:
    def __init__(self, most: int, guard: SpikeGuard) -> None:
        self._most, self._guard = most, guard

    def is_suspect(self) -> bool:
        """A checkpoint of such weights could push out the last good one."""
        return self._guard.state["high_steps"] > 0

    def wary(self, state: TrainState) -> TrainState:
        """For the steps after those left out: the bad data may go on for longer than it took to notice."""
        ceiling = put(np.float32(self._guard.limit), state.guards.ceiling.sharding)
        return state._replace(guards=state.guards._replace(ceiling=ceiling))

    def go_back(self, progress: Progress, checkpoints: Checkpoints) -> tuple[Checkpoint | None, Progress, Event]:
        """The checkpoint to restore, if there is one, and its progress. Later checkpoints are deleted."""
        done = len(progress.passed_over)
        if done >= self._most:
            raise TrainingError(
                f"The loss has spiked at step {progress.step}, after {done} rollbacks. Lower optimizer.lr or mend the "
                "data. If the data really gets that much harder there, set guards.spike_factor=0."
            )
        # The cause comes before the spike. If leaving it out did not help last time, leave out more.
        first = max(progress.step - SPIKE_STEPS * (1 + 2**done) + 1, 1)
        checkpoint = checkpoints.rewind(before=first)
        if checkpoint:
            earlier = Progress(**checkpoint.metadata["progress"])
        else:
            earlier = Progress(val_data=progress.val_data, validations=[v for v in progress.validations if v[0] == 0])
        first = max(first, earlier.step + 1)
        earlier.passed_over = [*progress.passed_over, [first, progress.step]]
        fields = {"to_step": earlier.step, "leaves_out": [first, progress.step], "count": done + 1}
        return checkpoint, earlier, make_event("rollback", step=progress.step, **fields)

    def pass_over(self, progress: Progress, feed: Feed, total_steps: int) -> Event | None:
        """Moves `progress` past steps that are left out. They keep their numbers, so the run keeps its length."""
        start = progress.step
        while progress.step < total_steps and any(a <= progress.step + 1 <= b for a, b in progress.passed_over):
            progress.step, progress.cursor = progress.step + 1, feed.after(progress.cursor)
        return make_event("pass_over", step=progress.step, first=start + 1) if progress.step > start else None
