"""A language model's loss and token accuracy over a whole data set."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jtrain.data.batches import EachOnce, EpochBatches, SequenceSource, StepShape
from jtrain.data.packing import NO_TARGET, Batch
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.decoder import ForwardPass
from jtrain.models.spec import HostEmbedding, ModelSpec
from jtrain.objectives import Objective, Statistics
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.layout import Layout, Role
from jtrain.parallel.zero import deferred, sum_over_devices
from jtrain.parameters import Weights
from jtrain.train.metrics import Evaluation, perplexity


def validation_batches(sequences: SequenceSource, layout: Layout, batch_size: int) -> EpochBatches:
    shape = StepShape(min(batch_size, len(sequences)), 1, layout.data_size, layout.own_devices())
    return EpochBatches(sequences, EachOnce(len(sequences), None), shape)


class Validator:
    def __init__(
        self, spec: ModelSpec, layout: Layout, forward: ForwardPass, objective: Objective, options: dict[str, Any]
    ) -> None:
        """`options` are the compiler's."""
        self._layout, self._objective = layout, objective

        def eval_step(weights: Weights, batch: Batch) -> tuple[Statistics, jax.Array]:
            """Also the number of targets that the model predicts, and of all."""

            def on_device(own: Weights, batch: Batch) -> tuple[Statistics, jax.Array]:
                model = spec.model(deferred(layout, weights, own, forward.dtype))
                batch = jax.tree.map(lambda x: x[0], batch)
                with matmul_precision(forward.dtype):
                    hidden_nd = forward.hidden_states(model, batch)
                    right_count = jax.new_ref(jnp.int32(0))
                    head = ChunkedHead(model.head(forward.dtype), forward.head_chunk, right_count=right_count)
                    statistics = objective.loss(hidden_nd, head, batch)[0]
                counts = jnp.stack([right_count[...], jnp.sum(batch.targets != NO_TARGET)])
                return statistics.over_devices(), sum_over_devices(counts)

            in_specs = layout.specs(weights, Role.WEIGHT), layout.batch_sharding.spec
            return layout.per_device(on_device, in_specs, P())(weights, batch)

        self.eval_step = jax.jit(eval_step, compiler_options=options)

    def evaluate(self, weights: Weights, batches: EpochBatches) -> Evaluation:
        table = HostEmbedding(weights)
        placed = (self._layout.put_batch(table.added_to(data.batch)) for data in batches.one_epoch())
        each = (jax.tree.map(np.float64, jax.device_get(self.eval_step(table.on_device, batch))) for batch in placed)
        statistics, counts = zip(*each, strict=True)
        total, (right, targets) = functools.reduce(Statistics.plus, statistics), np.sum(counts, axis=0)
        with np.errstate(invalid="ignore"):  # a bucket of positions may have no target
            scalars = {name: value.tolist() for name, value in self._objective.scalars(total).items()}
        scalars["token_accuracy"] = float(right / max(targets, 1))
        cross_entropy = self._objective.cross_entropy(total)
        return Evaluation(float(total.mean_loss), int(total.count.sum()), perplexity(cross_entropy), scalars)
