"""The model that an objective compares with, and that does not train: a reference, or in distillation the teacher."""

from dataclasses import dataclass, replace
from typing import Any

from jax import lax

from jtrain.data.packing import Batch
from jtrain.models.decoder import ForwardPass
from jtrain.models.spec import EMBEDDING, ModelSpec
from jtrain.objectives import Outputs
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.layout import Layout, Role
from jtrain.parallel.zero import deferred
from jtrain.parameters import Weights


@dataclass(frozen=True, eq=False)
class Reference:
    """It runs on each micro-batch just before the model that trains, and leaves only its last hidden states."""

    spec: ModelSpec
    layout: Layout
    forward: ForwardPass
    weights: Weights
    """The shapes of its own. Under LoRA it borrows the frozen base, and so may have none."""

    @property
    def specs(self) -> Any:
        return self.layout.specs(self.weights, Role.WEIGHT)

    def for_validation(self) -> "Reference":
        return replace(self, forward=self.forward.for_validation())

    def run_first(self, own: Weights, policy: Weights, batch: Batch) -> tuple[Outputs, Batch]:
        """On one device. Whatever takes the batch that it returns waits for it, so their activations never add up."""
        forward, borrowed = self.forward, {name: policy[name] for name in self.spec.parameters if name not in own}
        model = self.spec.model(borrowed | deferred(self.layout, self.weights, own, forward.dtype))
        hidden_nd = forward.hidden_states(model, batch._replace(looked_up=None) if EMBEDDING in own else batch)
        hidden_nd, batch = lax.optimization_barrier((hidden_nd, batch))
        return Outputs(hidden_nd, ChunkedHead(model.head(forward.dtype), forward.head_chunk)), batch
