"""A language model's loss and token accuracy over a whole data set."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jtrain.data.batches import EachOnce, EpochBatches, SequenceSource, StepShape
from jtrain.data.packing import Batch
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.decoder import ForwardPass
from jtrain.models.spec import HostEmbedding, ModelSpec
from jtrain.objectives import Objective, Statistics
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.layout import Layout, Role
from jtrain.parallel.zero import deferred, sum_over_devices
from jtrain.parameters import Weights
from jtrain.train.metrics import Evaluation, perplexity
from jtrain.train.reference import Reference


def validation_batches(sequences: SequenceSource, layout: Layout, batch_size: int) -> EpochBatches:
    shape = StepShape(min(batch_size, len(sequences)), 1, layout.data_size, layout.own_devices())
    return EpochBatches(sequences, EachOnce(len(sequences), None), shape)


class Validator:
    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        forward: ForwardPass,
        objective: Objective,
        options: dict[str, Any],
        reference: Reference | None = None,
    ) -> None:
        """`options` are the compiler's."""
        self._layout, self._objective = layout, objective
        forward, reference = forward.for_validation(), reference and reference.for_validation()

        def eval_step(weights: Weights, batch: Batch, theirs: Weights | None = None) -> tuple[Statistics, jax.Array]:
            """Also the number of targets that the model predicts, and of all. `theirs` are the reference's weights."""

            def on_device(own: Weights, batch: Batch, theirs: Weights) -> tuple[Statistics, jax.Array]:
                own, batch = deferred(layout, weights, own, forward.dtype), objective.prepared(batch)
                model, batch, outputs = spec.model(own), jax.tree.map(lambda x: x[0], batch), None
                with matmul_precision(forward.dtype):
                    if reference:
                        outputs, batch = reference.run_first(theirs, own, batch)
                    hidden_nd = forward.hidden_states(model, batch)
                    right_count = jax.new_ref(jnp.zeros(2, jnp.int32))
                    head = ChunkedHead(model.head(forward.dtype), forward.head_chunk, right_count=right_count)
                    statistics = objective.loss(hidden_nd, head, batch, outputs)[0]
                return statistics.over_devices(), sum_over_devices(right_count[...])

            specs = layout.specs(weights, Role.WEIGHT), layout.batch_sharding.spec, reference.specs if reference else {}
            return layout.per_device(on_device, specs, P())(weights, batch, theirs or {})

        self.eval_step = jax.jit(eval_step, compiler_options=options)

    def evaluate(self, weights: Weights, batches: Iterable[Batch], reference: Weights | None = None) -> Evaluation:
        """Each of the `batches` is a stack of one micro-batch."""
        table, objective = HostEmbedding(weights), self._objective
        placed = (self._layout.put_batch(table.added_to(batch)) for batch in batches)
        each = (jax.device_get(self.eval_step(table.on_device, batch, reference)) for batch in placed)
        statistics, counts = zip(*jax.tree.map(np.float64, list(each)), strict=True)
        total, (right, targets) = functools.reduce(Statistics.plus, statistics), np.sum(counts, axis=0)
        with np.errstate(invalid="ignore"):  # a bucket of positions may have no target
            scalars = {name: value.tolist() for name, value in objective.scalars(total).items()}
        scalars["token_accuracy"] = float(right / max(targets, 1))
        loss, cross_entropy = float(objective.mean_loss(total)), objective.cross_entropy(total)
        return Evaluation(loss, int(total.count.sum()), perplexity(cross_entropy), scalars)
