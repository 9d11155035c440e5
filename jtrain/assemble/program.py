"""How a config's arithmetic is done on given devices. Nothing here needs weights, data, or the devices themselves."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jtrain.assemble import savings
from jtrain.assemble.kernel_choice import KernelChooser, step_products
from jtrain.assemble.machine import Machine
from jtrain.config.schema import Settings
from jtrain.data.rows import Batch
from jtrain.errors import UserError
from jtrain.kernels.attention.dispatch import AttentionShape
from jtrain.kernels.nf4.dispatch import Product
from jtrain.kernels.nf4.format import quantise
from jtrain.kernels.target import Target
from jtrain.models.architecture import Architecture
from jtrain.models.blueprint import Blueprint
from jtrain.models.recompute import Recompute
from jtrain.nn.names import EMBEDDING, Weights, decays, is_projection
from jtrain.optim.guards import Guards
from jtrain.optim.optimizer import Link, make_optimizer
from jtrain.optim.schedule import Schedule
from jtrain.parallel.plan import ShardingPlan
from jtrain.parallel.scheduling import overlap_options
from jtrain.train.accumulation import differentiate
from jtrain.train.language_task import LanguageTask
from jtrain.train.step import TrainState, Updater

_WARMUP_SHARE = 0.03
# XLA's own recompute starts well before the card is full, and repeats matmuls where `memory.remat` chose not to.
_NO_XLA_RECOMPUTE = {"xla_disable_hlo_passes": "rematerialization"}
# No atomic sums, and no kernels chosen by timing. Untimed, XLA would give no matmul to cuBLAS unless told to.
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclass(frozen=True)
class Program:
    task: LanguageTask
    kernels: dict[str, str]
    """The backend of each operation."""
    schedule: Schedule
    updater: Updater
    state: TrainState
    """Shapes and shardings, like `frozen` and `batch`."""
    frozen: Weights
    """An embedding table that stays on the host is None."""
    batch: Batch
    compiler_options: dict[str, Any]

    @property
    def host_table_bytes(self) -> int:
        """Of an embedding table that stays on the host."""
        arch, rows = self.task.blueprint.arch, self.batch.looked_up
        return 0 if rows is None else arch.vocab_size * arch.width * rows.dtype.itemsize

    def compile(self, options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        plan = self.updater.plan
        step = self.updater.jit_step(functools.partial(differentiate, self.task, plan), self.state)
        count = jax.ShapeDtypeStruct((), jnp.int32, sharding=plan.replicated)
        platform = "cuda" if Target.of(plan.devices[0]).is_gpu else plan.devices[0].platform
        with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
            traced = step.trace(self.state, self.frozen, self.batch, count)
            return traced.lower(lowering_platforms=(platform,)).compile(self.compiler_options | (options or {}))


def compute_dtype(settings: Settings, target: Target) -> jnp.dtype:
    requested = settings.training.mixed_precision
    if requested == "bf16" and target.is_gpu and not target.has_bf16:
        raise UserError(f"A {target.kind} has no bf16 arithmetic. Set training.mixed_precision=auto.")
    if requested == "fp8" and target.is_gpu and not target.has_fp8:
        raise UserError(
            f"FP8 needs compute capability 8.9, which a {target.kind} lacks. Set training.mixed_precision=auto."
        )
    if requested == "auto":
        requested = "bf16" if target.has_bf16 else "fp16" if target.is_gpu else "fp32"
    return jnp.dtype({"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16, "fp8": jnp.bfloat16}[requested])


def require_positions(settings: Settings, arch: Architecture) -> None:
    if settings.data.seq_len <= arch.max_positions:
        return
    # A pretrained model has not learnt further positions, whatever its config is made to say.
    is_new = settings.model.init == "random"
    other = "raise model.architecture.max_position_embeddings" if is_new else "use a model with a longer context"
    raise UserError(
        f"data.seq_len ({settings.data.seq_len}) is more than the model's {arch.max_positions} positions. "
        f"Lower it, or {other}."
    )


def compiler_options(settings: Settings, machine: Machine) -> dict[str, Any]:
    """For all that a run compiles: its step, validation and samples."""
    if not machine.target.is_gpu:
        return {}
    options = _DETERMINISTIC if settings.training.deterministic else {}
    return options | (overlap_options() if len(machine.plan.devices) > 1 else {})


def make_updater(
    settings: Settings, links: list[Link], schedule: Schedule | None, plan: ShardingPlan, scales_loss: bool
) -> Updater:
    guards = Guards(settings.guards.zclip_z, settings.guards.outlier_z, settings.guards.skip_outliers)
    return Updater(optax.named_chain(*links), schedule, guards, settings.training.grad_clip, scales_loss, plan)


def make_schedule(settings: Settings, total_steps: int) -> Schedule:
    training = settings.training
    usual = 0 if training.lr_scheduler == "constant" else round(_WARMUP_SHARE * total_steps)
    warmup = usual if training.warmup_steps is None else training.warmup_steps
    return Schedule(training.lr_scheduler, settings.optimizer.lr, warmup, total_steps)


def held_shapes(
    settings: Settings,
    shapes: Weights,
    machine: Machine,
    stored_dtype: np.dtype,
    chooser: KernelChooser,
    products: Sequence[Product] = (),
) -> tuple[Weights, dict[str, str]]:
    """How weights that do not train are held, and the kernels that this needs. NF4 is timed on the `products`."""
    dtype, plan = compute_dtype(settings, machine.target), machine.plan
    # A matrix needs no more bits than its file has. But a CPU would widen it anew in every call, which is slow.
    saves_memory = machine.target.is_gpu or settings.lora.quantize_base
    matrix_dtype = stored_dtype if dtype == jnp.float32 and saves_memory else dtype
    held = {
        name: jax.ShapeDtypeStruct(x.shape, matrix_dtype if decays(name) else x.dtype) for name, x in shapes.items()
    }
    if not settings.lora.quantize_base:
        return plan.placed(held), {}
    projections = {name: shape for name, shape in shapes.items() if is_projection(name)}
    sizes = tuple(sorted({array.shape[1:] for array in projections.values()}))
    kernel, backend = chooser.nf4(settings, machine, sizes, dtype, products)
    quantise_layers = jax.vmap(functools.partial(quantise, double=settings.lora.double_quantize))
    for name, shape in projections.items():
        held[name] = dataclasses.replace(jax.eval_shape(quantise_layers, shape), backend=backend)
    return plan.placed(held), {"nf4": kernel}


def make_task(
    settings: Settings,
    blueprint: Blueprint,
    machine: Machine,
    batch_shape: tuple[int, int],
    recompute: Recompute,
    chooser: KernelChooser,
) -> tuple[LanguageTask, dict[str, str]]:
    """The task for micro-batches of so many rows of such a length, and the kernels that it uses."""
    arch, training, dtype = blueprint.arch, settings.training, compute_dtype(settings, machine.target)
    shape = AttentionShape(
        machine.share_of(batch_shape[0]), batch_shape[1], arch.heads, arch.kv_heads, arch.head_dim, dtype
    )
    name, attention = chooser.attention(settings, machine, shape, recompute)
    if name == "mosaic" and not machine.target.is_gpu:
        if recompute.remat != "none" or recompute.offload_inputs:
            raise UserError("Mosaic's interpreter cannot recompute. Set memory.remat=none and memory.offload=none.")
        recompute = dataclasses.replace(recompute, keeps_all=True)
    in_fp8, chunk = training.mixed_precision == "fp8", savings.loss_chunk(settings, machine.target, recompute.remat)
    task = LanguageTask(blueprint, attention, dtype, in_fp8, recompute, chunk, training.z_loss, training.seed)
    return task, {"attention": name}


def make_program(
    settings: Settings,
    blueprint: Blueprint,
    machine: Machine,
    width: int,
    total_steps: int,
    base_dtype: np.dtype,
    chooser: KernelChooser,
) -> Program:
    """`width` is the length of a row, and `base_dtype` the type of the stored weights. `memory` has no `auto`."""
    plan, arch = machine.plan, blueprint.arch
    schedule = make_schedule(settings, total_steps)
    decayed = {name: decays(name) for name in blueprint.trainable}
    links = make_optimizer(settings.optimizer, schedule, decayed, settings.lora.lora_plus_ratio)
    updater = make_updater(settings, links, schedule, plan, compute_dtype(settings, machine.target) == jnp.float16)
    updater = updater._replace(
        rounds_stochastically=settings.memory.state_dtype == "bf16", offloads=savings.offloads_optimizer(settings)
    )
    state = updater.shapes(savings.trained_shapes(settings, blueprint), {})
    recompute = savings.recompute_for(settings, arch, machine, width, total_steps)
    products = step_products(blueprint.frozen, machine.share_of(settings.data.batch_size) * width, recompute)
    frozen, frozen_kernels = held_shapes(settings, blueprint.frozen, machine, base_dtype, chooser, products)
    rows = (settings.training.gradient_accumulation, machine.share_of(settings.data.batch_size) * len(plan.devices))
    batch = Batch(*(jax.ShapeDtypeStruct(s, jnp.int32, sharding=plan.rows) for s in [(*rows, width)] * 3 + [rows]))
    if savings.offloads_table(settings, arch, machine, width):
        looked_up = jax.ShapeDtypeStruct((*rows, width, arch.width), frozen[EMBEDDING].dtype, sharding=plan.rows)
        batch, frozen = batch._replace(looked_up=looked_up), frozen | {EMBEDDING: None}
    task, kernels = make_task(settings, blueprint, machine, (settings.data.batch_size, width), recompute, chooser)
    options = compiler_options(settings, machine) | (_NO_XLA_RECOMPUTE if machine.target.is_gpu else {})
    return Program(task, kernels | frozen_kernels, schedule, updater, state, frozen, batch, options)
