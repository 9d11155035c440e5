"""The smaller shapes in which a run on unpacked records takes its steps: which are worth compiling, and their steps."""

import dataclasses
import math
import statistics

import jax
import numpy as np

from jtrain import messages
from jtrain.data.batches import BatchSource, Shape, StepShape
from jtrain.data.fitting import Fitter
from jtrain.data.packing import Work
from jtrain.events import POSITIONS_IN_A_BUCKET
from jtrain.jobs.dataset import DataSet
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.jobs.language_step import StepBuilder
from jtrain.kernels.attention.cudnn import LONGEST_MASKED_SEQUENCE
from jtrain.objectives.token_loss import TokenLoss
from jtrain.train.step import Metrics

_SAMPLED_RECORDS, _FEWEST_SAMPLED_STEPS, _MOST_SAMPLED_STEPS = 16384, 16, 512
_HORIZON = 1_000_000  # steps; training.max_steps may be a number that no run will reach
# Rough figures, and never measured ones: a resumed run must come to the same shapes.
_CPU_FLOPS, _CPU_SECONDS_A_POSITION, _SHARE_OF_PEAK, _OLD_GPU_FLOPS = 1e11, 2e-5, 0.4, 5e12
_COMPILE_SECONDS = {"cpu": 5, "gpu": 30, "unrolled": 90}


class FittedSteps:
    """The shapes follow from the data and the config alone. All are compiled here, so no step waits for one."""

    def __init__(self, built: StepBuilder, data: DataSet, step: StepShape) -> None:
        """`built` is the padded step, which takes whatever no other shape is cheaper for."""
        self.fitter = Fitter(step, built.seq_len, _joins_up_to(built))
        self._lengths_only = data.batches(step._replace(own=range(0)))
        self.builders: dict[Shape, StepBuilder] = {}
        # The run's own chooser knows only padded sequences, and would tell cuDNN that each is one document.
        chooser = KernelChooser()
        for shape in self._worth_compiling(built):
            builder = dataclasses.replace(built, fitted=shape, chooser=chooser)
            if builder.peak_bytes <= built.peak_bytes:
                self.builders[shape] = builder
            else:
                messages.note(f"The shape {shape} needs more memory than the padded one, so it is not used.")

    def mean_positions(self, steps: range) -> float:
        """What a device computes in one of these steps of the run, which are numbered from 0."""
        sample = _sample(self._lengths_only, steps)
        return statistics.mean(self.fitter.cheapest(work, list(self.builders))[1] for work in sample)

    def _worth_compiling(self, built: StepBuilder) -> list[Shape]:
        least_saving = _positions_in_a_compile(built) / built.total_steps
        if least_saving >= self.fitter.padded.positions * self.fitter.step.accumulation:
            return []
        shapes = self.fitter.best_shapes(_sample(self._lengths_only, range(built.total_steps)), least_saving)
        if shapes:
            messages.note(
                f"To spare most steps the padding of {self.fitter.padded} positions on a device, the step is also "
                f"compiled for {', '.join(map(str, shapes))}."
            )
        return shapes


def as_if_padded(metrics: Metrics, seq_len: int) -> Metrics:
    """`loss_by_position` has an entry for each bucket of a sequence, and the log keeps to the padded one's."""
    if "loss_by_position" not in metrics.scalars:
        return metrics
    buckets, scalars = math.ceil(seq_len / POSITIONS_IN_A_BUCKET), jax.device_get(metrics.scalars)
    losses = scalars["loss_by_position"][:buckets]
    scalars["loss_by_position"] = np.pad(losses, (0, buckets - len(losses)), constant_values=np.nan)
    return metrics._replace(scalars=scalars)


def _joins_up_to(built: StepBuilder) -> int | None:
    """None where sequences matter: to dropout's masks, to a user's loss, and to cuDNN, which computes all it masks."""
    settings, lora = built.settings, built.spec.lora
    if (lora and lora.dropout) or isinstance(built.objective, TokenLoss) or settings.kernels.attention == "cudnn":
        return None
    # No backend that takes the padded sequences may be ruled out by a length, or by a window that begins to matter.
    return max(built.seq_len, min(LONGEST_MASKED_SEQUENCE, built.arch.window or LONGEST_MASKED_SEQUENCE))


def _positions_in_a_compile(built: StepBuilder) -> float:
    """How many positions of padding a device computes in the time that one more shape takes to compile."""
    hardware = built.layout.hardware
    flops = built.arch.training_flops(1, 0, lambda window: 0, weights_train=not built.spec.lora)
    if not hardware.is_gpu:
        return _COMPILE_SECONDS["cpu"] / (flops / _CPU_FLOPS + _CPU_SECONDS_A_POSITION)
    rate = _SHARE_OF_PEAK * hardware.peak_flops if hardware.peak_flops else _OLD_GPU_FLOPS
    return _COMPILE_SECONDS["unrolled" if built.policy.remat.unroll else "gpu"] * rate / flops


def _sample(batches: BatchSource, steps: range) -> list[Work]:
    """Of some of the steps, drawn at random, since even strides could fall in with the epochs."""
    count = np.clip(_SAMPLED_RECORDS // batches.sequences_per_step, _FEWEST_SAMPLED_STEPS, _MOST_SAMPLED_STEPS)
    steps = steps[:_HORIZON]
    drawn = set((steps.start + np.random.RandomState(0).permutation(len(steps))[:count]).tolist())
    sample, cursor = [], 0
    for step in range(steps.stop):
        if step in drawn:
            sample.append(batches.at(cursor).work)
        cursor = batches.after(cursor)
    return sample
