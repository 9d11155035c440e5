"""Going back to before a loss spike, and around the data that led to it."""

import jax
import numpy as np

from jtrain.data.feed import Feed
from jtrain.errors import TrainingError
from jtrain.events import Event, make_event
from jtrain.hooks.divergence import SPIKE_STEPS, EndWhenNotFinite, SpikeGuard
from jtrain.optim.guards import GuardState
from jtrain.parallel.plan import put
from jtrain.train.checkpoints import Checkpoint, Checkpoints
from jtrain.train.progress import Progress
from jtrain.train.step import TrainState


class Rollbacks:
    def __init__(self, most: int, guard: SpikeGuard, non_finite: EndWhenNotFinite) -> None:
        self._most, self._guard, self._non_finite = most, guard, non_finite

    def is_suspect(self) -> bool:
        """A checkpoint of such weights could push out the last good one."""
        return self._guard.state["high_steps"] > 0 or self._non_finite.state["in_a_row"] > 0

    def forget(self, state: TrainState) -> TrainState:
        """For new data, about which the old data's statistics say nothing."""
        self._guard.forget()
        first = jax.tree.map(lambda new, old: put(new, old.sharding), GuardState.first(), state.guards)
        return state._replace(guards=first)

    def require_sound_end(self, progress: Progress, is_validated: bool) -> None:
        """A short run can diverge and end before `guards.max_non_finite` is reached."""
        streak = self._non_finite.state["in_a_row"]
        if progress.val_loss_at(progress.step) is None if is_validated else streak > 1:
            raise TrainingError(
                "The loss is not finite at the end of the run, so final/ is not written. Lower optimizer.lr, and "
                "check the data and the model's weights."
            )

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
        checkpoint = checkpoints.rewind(before=first, not_before=progress.changed_at[0] if progress.changed_at else 0)
        earlier = Progress(**checkpoint.metadata["progress"]) if checkpoint else Progress()
        earlier.val_data, earlier.changed_at = progress.val_data, progress.changed_at
        earlier.validations = [entry for entry in progress.validations if entry[0] <= earlier.step]
        if earlier.changed_at and earlier.is_just_changed():
            earlier.cursor = earlier.changed_at[1]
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
