"""The mean loss over a whole data set."""

from collections.abc import Callable

import jax

from jtrain.data.feed import Feed
from jtrain.data.rows import Rows
from jtrain.models.blueprint import Weights
from jtrain.parallel.plan import ShardingPlan
from jtrain.train.reports import Evaluation
from jtrain.train.step import Task, make_eval_step


def make_validator(
    task: Task, plan: ShardingPlan, frozen: Weights, rows: Rows, batch_size: int
) -> Callable[[Weights], Evaluation]:
    feed = Feed(rows, min(batch_size, len(rows)), 1, seed=None, row_multiple=len(plan.devices))
    eval_step = make_eval_step(task, plan)

    def validate(trainable: Weights) -> Evaluation:
        results = [(eval_step(trainable, frozen, data.batch), data.work.targets) for data in feed.one_epoch()]
        losses, targets = zip(*jax.device_get(results), strict=True)
        return Evaluation(sum(map(float, losses)) / int(sum(targets)), int(sum(targets)))

    return validate
