"""A language model's mean loss over a whole data set."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jtrain.data.feed import EpochFeed, StepShape
from jtrain.data.order import EachOnce
from jtrain.data.rows import Rows
from jtrain.nn.names import Weights
from jtrain.parallel.plan import ShardingPlan
from jtrain.train.accumulation import make_eval_step
from jtrain.train.language_task import LanguageTask, Tally
from jtrain.train.reports import Evaluation, perplexity


def make_validator(
    task: LanguageTask, plan: ShardingPlan, rows: Rows, batch_size: int
) -> Callable[[Weights], Evaluation]:
    shape = StepShape(min(batch_size, len(rows)), 1, len(plan.devices), plan.own_devices())
    feed = EpochFeed(rows, EachOnce(len(rows), None), shape)
    eval_step = make_eval_step(task, plan)

    def validate(weights: Weights) -> Evaluation:
        tallies = (jax.device_get(eval_step(weights, plan.put_rows(data.batch))) for data in feed.one_epoch())
        total = functools.reduce(Tally.plus, (Tally(*map(np.float64, tally)) for tally in tallies))
        with np.errstate(invalid="ignore"):  # a bucket of positions may have no target
            scalars = {name: value.tolist() for name, value in total.scalars().items()}
        return Evaluation(float(total.mean_loss), int(total.targets.sum()), perplexity(total.mean_loss), scalars)

    return validate
