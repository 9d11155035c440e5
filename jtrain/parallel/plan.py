"""Where each array lives, and every collective."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_AXIS = "data"


class ShardingPlan:
    """Data parallelism: each device has all weights and a share of the rows. One device is a mesh of one."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self.mesh = Mesh(np.array(devices), (_AXIS,))
        self.replicated = NamedSharding(self.mesh, P())
        self.rows = NamedSharding(self.mesh, P(None, _AXIS))
        """Of a batch, whose first axis is the micro-step."""

    def placed(self, shapes: Any, dtype: Any = None) -> Any:
        """The shapes of weights or optimiser state, with their shardings."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype, sharding=self.replicated), shapes)

    def on_each_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Runs the same single-device code on every device."""
        return jax.shard_map(function, mesh=self.mesh, in_specs=P(), out_specs=P(), check_vma=False)

    def sum_over_rows(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Runs `function(shared, batch)` as single-device code on each device's rows, and adds up the results."""
        return jax.shard_map(
            lambda shared, batch: jax.lax.psum(function(shared, batch), _AXIS),
            mesh=self.mesh,
            in_specs=(P(), self.rows.spec),
            out_specs=P(),
            check_vma=False,
        )
