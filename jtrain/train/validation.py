"""The mean loss over a whole data set."""

from collections.abc import Callable

import jax

from jtrain.data.feed import Feed
from jtrain.data.rows import Rows
from jtrain.nn.names import Weights
from jtrain.parallel.plan import ShardingPlan
from jtrain.train.reports import Evaluation
from jtrain.train.step import Task, make_eval_step


def make_validator(
    task: Task, plan: ShardingPlan, frozen: Weights, rows: Rows, batch_size: int
) -> Callable[[Weights], Evaluation]:
    feed = Feed(rows, min(batch_size, len(rows)), 1, seed=None, devices=len(plan.devices), own=plan.own_devices())
    eval_step = make_eval_step(task, plan)

    def validate(trainable: Weights) -> Evaluation:
        results = [
            jax.device_get(eval_step(trainable | frozen, plan.put_rows(data.batch))) for data in feed.one_epoch()
        ]
        targets = sum(int(count) for _, count in results)
        return Evaluation(sum(float(loss) for loss, _ in results) / targets, targets)

    return validate
