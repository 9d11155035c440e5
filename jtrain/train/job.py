"""What the loop knows of what it trains, and how it starts a step without waiting for it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import cast

import jax
import numpy as np

from jtrain.data.batches import BatchSource, StepData
from jtrain.data.packing import Work
from jtrain.parallel.layout import put
from jtrain.run.checkpoints import Checkpoint
from jtrain.train.metrics import Evaluation
from jtrain.train.step import Metrics, TrainState

Stepped = tuple[TrainState, Metrics]


@dataclass(frozen=True)
class Job:
    feed: BatchSource
    total_steps: int
    first_state: Callable[[], TrainState]
    step: Callable[[TrainState, StepData], Stepped]
    validate: Callable[[TrainState], Evaluation] | None
    is_language: bool = False
    sample: Callable[[TrainState], Iterator[tuple[str, str]]] = lambda state: iter(())
    """The sample prompts, each with its answer."""
    utilisation: Callable[[Work, int, float], float | None] = lambda work, targets, seconds: None
    """MFU, given a step's targets and seconds."""
    explaining_memory: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    """Turns running out of memory into advice."""
    step_down: Callable[[Exception], bool] = lambda error: False
    """Given the error of a step, makes `step` one that needs less memory, if that could help."""

    def state_at(self, checkpoint: Checkpoint | None, shapes: TrainState) -> TrainState:
        if checkpoint is None:
            return self.first_state()
        # Not every checkpoint holds the factor, and the loop sets it before a step.
        stored = checkpoint.restore(shapes._replace(rate_factor=cast(jax.Array, None)))
        return stored._replace(rate_factor=put(np.float32(1), shapes.rate_factor.sharding))

    def start_step(self, state: TrainState, data: StepData) -> Callable[[], Stepped]:
        """Gives the device a step, which takes over `state`. The result waits for it, and repeats it if asked."""

        def finish(state: TrainState, metrics: Metrics) -> Stepped:
            while (metrics := jax.device_get(metrics)).retry:
                state, metrics = self.step(state, data)
            return state, metrics

        if not self.is_language:  # a user's code is traced in the user's thread, under the JAX settings of that thread
            dispatched = self.step(state, data)
            return lambda: finish(*dispatched)
        # On a GPU, the call of a step returns only after its last loop of unknown length, which is near its end.
        return _in_thread(lambda: finish(*self.step(state, data))).result


def _in_thread(function: Callable[[], Stepped]) -> Future[Stepped]:
    """Unlike an executor's, this thread does not keep a process alive whose collectives wait for one that died."""
    future: Future[Stepped] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="step", daemon=True).start()
    return future
