"""How a config's arithmetic is done on given devices. Nothing here needs weights, data, or the devices themselves.

Compiling the step so that it fits its devices.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jtrain import messages
from jtrain.config.keys import with_values
from jtrain.config.schema import Settings
from jtrain.data.packing import Batch
from jtrain.errors import UserError
from jtrain.jobs.kernel_choice import KernelChooser, step_products
from jtrain.jobs.model import lora_spec
from jtrain.kernels.attention.dispatch import AttentionShape
from jtrain.kernels.gpus import Target
from jtrain.kernels.nf4.dispatch import Product
from jtrain.kernels.nf4.format import quantise
from jtrain.memory import policy
from jtrain.memory.hlo import memory_use
from jtrain.memory.policy import activation_bytes
from jtrain.models.architecture import Architecture
from jtrain.models.remat import SAVED_ACTIVATIONS, Remat
from jtrain.models.spec import Blueprint, blueprint_of
from jtrain.objectives.next_token import LanguageTask
from jtrain.parallel import processes
from jtrain.parallel.devices import overlap_options
from jtrain.parallel.layout import Machine, Role, ShardingPlan, device_bytes
from jtrain.parameters import EMBEDDING, Weights, decays, is_projection
from jtrain.train.gradients import differentiate
from jtrain.train.guards import Guards
from jtrain.train.optimizer import Link, Schedule, make_optimizer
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
        return 0 if rows is None else arch.vocab_size * arch.hidden_size * rows.dtype.itemsize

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
    recompute: Remat,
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
    in_fp8, chunk = training.mixed_precision == "fp8", policy.loss_chunk(settings, machine.target, recompute.remat)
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
        rounds_stochastically=settings.memory.state_dtype == "bf16", offloads=policy.offloads_optimizer(settings)
    )
    state = updater.shapes(policy.trained_shapes(settings, blueprint), {})
    recompute = policy.recompute_for(settings, arch, machine, width, total_steps)
    products = step_products(blueprint.frozen, machine.share_of(settings.data.batch_size) * width, recompute)
    frozen, frozen_kernels = held_shapes(settings, blueprint.frozen, machine, base_dtype, chooser, products)
    rows = (settings.training.gradient_accumulation, machine.share_of(settings.data.batch_size) * len(plan.devices))
    batch = Batch(*(jax.ShapeDtypeStruct(s, jnp.int32, sharding=plan.rows) for s in [(*rows, width)] * 3 + [rows]))
    if policy.offloads_table(settings, arch, machine, width):
        looked_up = jax.ShapeDtypeStruct((*rows, width, arch.hidden_size), frozen[EMBEDDING].dtype, sharding=plan.rows)
        batch, frozen = batch._replace(looked_up=looked_up), frozen | {EMBEDDING: None}
    task, kernels = make_task(settings, blueprint, machine, (settings.data.batch_size, width), recompute, chooser)
    options = compiler_options(settings, machine) | (_NO_XLA_RECOMPUTE if machine.target.is_gpu else {})
    return Program(task, kernels | frozen_kernels, schedule, updater, state, frozen, batch, options)


Changes = dict[str, Any]

_UNFRAGMENTED = 0.98


@dataclass(frozen=True)
class Workload:
    """All that decides a step's memory."""

    settings: Settings
    arch: Architecture
    token_ids: tuple[int, ...]
    machine: Machine
    width: int
    total_steps: int
    base_dtype: np.dtype
    chooser: KernelChooser = dataclasses.field(default_factory=KernelChooser, compare=False)
    """Shared with the workloads that `changed` makes."""

    @property
    def budget(self) -> int:
        return int(_UNFRAGMENTED * self.machine.device_bytes)

    @property
    def blueprint(self) -> Blueprint:
        return blueprint_of(self.arch, lora_spec(self.settings.lora, self.token_ids))

    def changed(self, changes: Changes) -> "Workload":
        settings = with_values(self.settings, changes)
        machine, width = self.machine.sharded(settings.sharding), min(self.width, settings.data.seq_len)
        return dataclasses.replace(self, settings=settings, machine=machine, width=width)

    def warn_of_whole_matrices(self) -> None:
        plan, shapes = self.machine.plan, self.blueprint.base
        whole = [n for n, x in shapes.items() if decays(n) and plan.split_axis(n, x.shape, Role.OPTIMIZER) is None]
        if whole and plan.stage and plan.shards > 1:
            messages.warn(
                f"{plan.shards} devices divide neither side of {', '.join(whole)}, so these are not sharded. "
                "A number of devices that does would save more memory."
            )

    def program(self) -> Program:
        return make_program(
            self.settings, self.blueprint, self.machine, self.width, self.total_steps, self.base_dtype, self.chooser
        )

    def estimate(self) -> int:
        """Bytes on a device, without compiling. It errs low, so that it never rules out what would fit."""
        settings, plan, blueprint = self.settings, self.machine.plan, self.blueprint
        itemsize = compute_dtype(settings, self.machine.target).itemsize

        def elements(weights: dict, role: Role) -> int:
            return device_bytes(plan.placed(weights, role)) // 4

        moments = 0 if policy.offloads_optimizer(settings) else settings.optimizer.moments
        trained = policy.trained_shapes(settings, blueprint)
        state = sum(device_bytes(plan.placed(trained, role)) for role in [Role.WEIGHT, *[Role.OPTIMIZER] * moments])
        state += 4 * elements(blueprint.trainable, Role.ACCUMULATOR)
        quantised = {
            name: x for name, x in blueprint.frozen.items() if settings.lora.quantize_base and is_projection(name)
        }
        elsewhere = [*quantised, *[EMBEDDING] * policy.offloads_table(settings, self.arch, self.machine, self.width)]
        dense = {name: x for name, x in blueprint.frozen.items() if name not in elsewhere}
        state += int(elements(quantised, Role.WEIGHT) * (4.127 if settings.lora.double_quantize else 4.5) / 8)
        state += elements(dense, Role.WEIGHT) * min(itemsize, self.base_dtype.itemsize)
        tokens = self.machine.share_of(settings.data.batch_size) * self.width
        recompute = policy.recompute_for(settings, self.arch, self.machine, self.width, self.total_steps)
        chunk = policy.loss_chunk(settings, self.machine.target, recompute.remat)
        return state + activation_bytes(self.arch, tokens, itemsize, recompute, chunk)


@dataclass(frozen=True)
class Fitted:
    workload: Workload
    """With no `auto` under `memory`."""
    program: Program
    compiled: jax.stages.Compiled
    peak_bytes: int
    offloaded_bytes: int
    """Like `peak_bytes`, for each device."""

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.workload.budget


def compile_step(workload: Workload) -> Fitted:
    """Settles what is `auto` under `memory` with the fastest choice that fits; if none does, with the most frugal."""
    *faster, last = _fastest_first(workload)
    for candidate in faster:
        if candidate.estimate() <= workload.budget and (fitted := _compile(candidate)).fits:
            return fitted
    return _compile(last)


def compile_smaller_step(workload: Workload, failed: Fitted) -> Fitted | None:
    """The fastest of `auto`'s choices that needs less memory than one that ran out of it, and takes the same state."""
    candidates = _fastest_first(workload)
    place = [candidate.settings for candidate in candidates].index(failed.workload.settings)
    for candidate in candidates[place + 1 :]:
        if policy.offloads_optimizer(candidate.settings) != policy.offloads_optimizer(failed.workload.settings):
            break
        if (fitted := _compile(candidate)).peak_bytes < failed.peak_bytes:
            return fitted
    return None


def _fastest_first(workload: Workload) -> list[Workload]:
    memory = workload.settings.memory
    remats = [name for name in SAVED_ACTIVATIONS if memory.remat in ("auto", name)]
    choices = [(remat, "none" if memory.offload == "auto" else memory.offload) for remat in remats]
    if memory.offload == "auto" and workload.machine.target.is_gpu:
        choices += [(remats[-1], "activations"), (remats[-1], "all")]
    return [workload.changed({"memory.remat": remat, "memory.offload": offload}) for remat, offload in choices]


def _compile(workload: Workload) -> Fitted:
    program, machine = workload.program(), workload.machine
    if machine.present:
        processes.require_same(program.kernels, "Its kernel failed the check: name the xla backend under kernels.")
    compiled = program.compile()
    peak, on_host = memory_use(compiled)
    on_host += program.host_table_bytes
    return Fitted(workload, program, compiled, max(processes.gather(peak)) if machine.present else peak, on_host)
