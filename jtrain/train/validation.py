"""A language model's mean loss over a whole data set."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtrain.data.feed import EpochFeed, RowSource, StepShape
from jtrain.data.order import EachOnce
from jtrain.data.rows import Rows
from jtrain.nn.host_table import HostTable
from jtrain.nn.names import Weights
from jtrain.parallel.plan import ShardingPlan
from jtrain.train.accumulation import make_eval_step
from jtrain.train.language_task import LanguageTask, Tally
from jtrain.train.reports import Evaluation, perplexity


def validation_feed(rows: RowSource, plan: ShardingPlan, batch_size: int) -> EpochFeed:
    shape = StepShape(min(batch_size, len(rows)), 1, len(plan.devices), plan.own_devices())
    return EpochFeed(rows, EachOnce(len(rows), None), shape)


def make_validator(
    task: LanguageTask, plan: ShardingPlan, rows: Rows, batch_size: int, compiler_options: dict[str, Any]
) -> Callable[[Weights], Evaluation]:
    feed, eval_step = validation_feed(rows, plan, batch_size), make_eval_step(task, plan, compiler_options)

    def validate(weights: Weights) -> Evaluation:
        table = HostTable(weights)
        batches = (plan.put_rows(table.added_to(data.batch)) for data in feed.one_epoch())
        tallies = (jax.device_get(eval_step(table.on_device, batch)) for batch in batches)
        total = functools.reduce(Tally.plus, (Tally(*map(np.float64, tally)) for tally in tallies))
        with np.errstate(invalid="ignore"):  # a bucket of positions may have no target
            scalars = {name: value.tolist() for name, value in total.scalars().items()}
        return Evaluation(float(total.mean_loss), int(total.targets.sum()), perplexity(total.mean_loss), scalars)

    return validate
