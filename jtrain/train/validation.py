"""A language model's mean loss over a whole data set."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtrain.data.batches import EachOnce, EpochBatches, SequenceSource, StepShape
from jtrain.data.packing import Sequences
from jtrain.models.spec import HostTable
from jtrain.objectives.next_token import LanguageTask, Tally
from jtrain.parallel.layout import ShardingPlan
from jtrain.parameters import Weights
from jtrain.train.gradients import make_eval_step
from jtrain.train.metrics import Evaluation, perplexity


def validation_feed(rows: SequenceSource, plan: ShardingPlan, batch_size: int) -> EpochBatches:
    shape = StepShape(min(batch_size, len(rows)), 1, len(plan.devices), plan.own_devices())
    return EpochBatches(rows, EachOnce(len(rows), None), shape)


def make_validator(
    task: LanguageTask, plan: ShardingPlan, rows: Sequences, batch_size: int, compiler_options: dict[str, Any]
) -> Callable[[Weights], Evaluation]:
    feed, eval_step = validation_feed(rows, plan, batch_size), make_eval_step(task, plan, compiler_options)

    def validate(weights: Weights) -> Evaluation:
        table = HostTable(weights)
        batches = (plan.put_batch(table.added_to(data.batch)) for data in feed.one_epoch())
        tallies = (jax.device_get(eval_step(table.on_device, batch)) for batch in batches)
        total = functools.reduce(Tally.plus, (Tally(*map(np.float64, tally)) for tally in tallies))
        with np.errstate(invalid="ignore"):  # a bucket of positions may have no target
            scalars = {name: value.tolist() for name, value in total.scalars().items()}
        return Evaluation(float(total.mean_loss), int(total.targets.sum()), perplexity(total.mean_loss), scalars)

    return validate
