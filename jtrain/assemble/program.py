"""How a config's arithmetic is done on given devices. Nothing here needs weights, data, or the devices themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

from jtrain.config.schema import Settings
from jtrain.data.rows import Batch
from jtrain.errors import UserError
from jtrain.kernels.attention.dispatch import AttentionShape, choose_attention
from jtrain.kernels.target import Target
from jtrain.models.activations import activation_bytes
from jtrain.models.blueprint import Blueprint, Weights, decays, size_in_bytes
from jtrain.models.decoder import SAVED_ACTIVATIONS
from jtrain.optim.optimizer import make_optimizer
from jtrain.optim.schedule import Schedule
from jtrain.parallel.plan import ShardingPlan
from jtrain.train.language_task import LanguageTask
from jtrain.train.step import TrainState, make_train_step

_USABLE_SHARE = 0.85  # leaves room for fragmentation and for what the estimate misses
_WARMUP_SHARE = 0.03


@dataclass(frozen=True)
class Machine:
    plan: ShardingPlan
    target: Target
    device_bytes: int
    present: bool
    """False when compiling for cards that are not here."""

    @classmethod
    def local(cls) -> "Machine":
        return cls.of(jax.devices())

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Machine":
        limit = (devices[0].memory_stats() or {}).get("bytes_limit")
        host_share = psutil.virtual_memory().total * 2 // 3 // len(devices)
        return cls(ShardingPlan(devices), Target.of(devices[0]), limit or host_share, present=True)


@dataclass(frozen=True)
class Program:
    task: LanguageTask
    attention: str
    schedule: Schedule
    optimizer: optax.GradientTransformation
    plan: ShardingPlan
    state: TrainState
    """Shapes and shardings, like `frozen` and `batch`."""
    frozen: Weights
    batch: Batch

    def compile(self, options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        step = make_train_step(self.task, self.optimizer, self.schedule, self.plan)
        count = jax.ShapeDtypeStruct((), jnp.int32, sharding=self.plan.replicated)
        platform = "cuda" if Target.of(self.plan.devices[0]).is_gpu else self.plan.devices[0].platform
        with jax.sharding.use_abstract_mesh(self.plan.mesh.abstract_mesh):
            traced = step.trace(self.state, self.frozen, self.batch, count, count)
            return traced.lower(lowering_platforms=(platform,)).compile(options)


def compute_dtype(settings: Settings, target: Target) -> jnp.dtype:
    requested = settings.training.mixed_precision
    if requested == "bf16" and target.is_gpu and not target.has_bf16:
        raise UserError(f"A {target.kind} has no bf16 arithmetic. Set training.mixed_precision=auto.")
    return jnp.dtype(jnp.bfloat16 if requested == "bf16" or (requested == "auto" and target.has_bf16) else jnp.float32)


def make_schedule(settings: Settings, total_steps: int) -> Schedule:
    training = settings.training
    usual = 0 if training.lr_scheduler == "constant" else round(_WARMUP_SHARE * total_steps)
    warmup = usual if training.warmup_steps is None else training.warmup_steps
    return Schedule(training.lr_scheduler, settings.optimizer.lr, warmup, total_steps)


def make_program(
    settings: Settings, blueprint: Blueprint, machine: Machine, width: int, total_steps: int, base_dtype: np.dtype
) -> Program:
    """`width` is the length of a row, and `base_dtype` the type in which pretrained weights are stored."""
    arch, plan, training = blueprint.arch, machine.plan, settings.training
    dtype = compute_dtype(settings, machine.target)
    device_rows = -(-settings.data.batch_size // len(plan.devices))
    shape = AttentionShape(device_rows, width, arch.heads, arch.kv_heads, arch.head_dim, dtype)
    name, attention = choose_attention(settings.kernels.attention, machine.target, shape if machine.present else None)

    schedule = make_schedule(settings, total_steps)
    decayed = {name: decays(name) for name in blueprint.trainable}
    optimizer = make_optimizer(settings.optimizer, schedule, training.grad_clip, decayed)
    state = plan.placed(TrainState(blueprint.trainable, jax.eval_shape(optimizer.init, blueprint.trainable)))
    # Frozen weights need no more bits than their file has, nor than the arithmetic uses.
    frozen = plan.placed(blueprint.frozen, base_dtype if dtype == jnp.float32 else dtype)
    batch_shape = (training.gradient_accumulation, device_rows * len(plan.devices), width)
    batch = Batch(*[jax.ShapeDtypeStruct(batch_shape, jnp.int32, sharding=plan.rows)] * len(Batch._fields))

    def loss_chunk(remat: str) -> int:
        """Each chunk reads the whole head, so larger ones are faster where there is room."""
        return 256 if not machine.target.is_gpu else 512 if remat == "full" else 2048

    def fits(remat: str) -> bool:
        activations = activation_bytes(arch, device_rows * width, dtype.itemsize, remat, loss_chunk(remat))
        return size_in_bytes((state, state.weights, frozen)) + activations <= _USABLE_SHARE * machine.device_bytes

    remat = settings.memory.remat
    if remat == "auto":
        remat = next(filter(fits, SAVED_ACTIVATIONS), "full")
    task = LanguageTask(blueprint, attention, dtype, remat, loss_chunk(remat), training.z_loss)
    return Program(task, name, schedule, optimizer, plan, state, frozen, batch)
