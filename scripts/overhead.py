"""What guards and tracking add to a step, in milliseconds and as a share of the quickstart's step.

The model is so small that the cost shows. Runs with and without take turns, and the medians are compared.
"""

import contextlib
import io
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from ml_collections import ConfigDict

import jtrain
from jtrain import api
from jtrain.train.guards import Guards, Verdict
from jtrain.train.hooks import Listeners

CONFIGS = Path(__file__).parents[1] / "configs"


def seconds_a_step(config: ConfigDict, steps: int, skipped: int) -> tuple[float, float]:
    """Wall time, and the processor time of all threads."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["JTRAIN_HOME"] = config.training.output_dir = folder
        config.training.update(max_steps=skipped + steps + 1, save_interval=0)
        with jtrain.build(config) as trainer:
            reports = trainer.steps()
            for _ in range(skipped):
                next(reports)
            wall, processor = time.perf_counter(), time.process_time()
            for _ in range(steps):
                next(reports)
            return (time.perf_counter() - wall) / steps, (time.process_time() - processor) / steps


def accept_all(self: Guards, state: object, *values: object) -> tuple[object, Verdict]:
    return state, Verdict(True, False, False, 0.0, False, 0.0, 1.0)


def main() -> None:
    tiny = jtrain.load_config(CONFIGS / "tiny.py")
    tiny.model.architecture.update(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    tiny.data.update(batch_size=1, seq_len=192)
    tiny.optimizer.lr = 1e-4
    extra = []
    for _ in range(3):
        usual = seconds_a_step(tiny, 3000, 1000)
        with (
            mock.patch.object(Guards, "judge", accept_all),
            mock.patch.object(api, "Listeners", lambda *_: Listeners([], [])),
        ):
            bare = seconds_a_step(tiny, 3000, 1000)
        extra.append((usual[0] - bare[0], usual[1] - bare[1]))
    wall, processor = map(statistics.median, zip(*extra, strict=True))
    quickstart = jtrain.load_config(CONFIGS / "quickstart.py")
    quickstart.tracking.sample_prompts = []
    step = seconds_a_step(quickstart, 4, 1)[0]
    print(f"Guards and tracking: {1e3 * wall:.2f} ms a step, and {1e3 * processor:.2f} ms of processor time.")
    print(f"That is {wall / step:.3%} of the quickstart's {step:.2f} s.")


if __name__ == "__main__":
    main()
