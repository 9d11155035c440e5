"""Compiling the step so that it fits its devices."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.assemble import savings
from jtrain.assemble.kernel_choice import KernelChooser
from jtrain.assemble.lora import lora_spec
from jtrain.assemble.machine import Machine
from jtrain.assemble.program import Program, compute_dtype, make_program
from jtrain.config.keys import with_values
from jtrain.config.schema import Settings
from jtrain.executable.footprint import memory_use
from jtrain.models.activations import activation_bytes
from jtrain.models.architecture import Architecture
from jtrain.models.blueprint import Blueprint, blueprint_of
from jtrain.models.recompute import SAVED_ACTIVATIONS
from jtrain.nn.names import EMBEDDING, decays, is_projection
from jtrain.parallel import processes
from jtrain.parallel.plan import Role, device_bytes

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

        moments = 0 if savings.offloads_optimizer(settings) else settings.optimizer.moments
        trained = savings.trained_shapes(settings, blueprint)
        state = sum(device_bytes(plan.placed(trained, role)) for role in [Role.WEIGHT, *[Role.OPTIMIZER] * moments])
        state += 4 * elements(blueprint.trainable, Role.ACCUMULATOR)
        quantised = {
            name: x for name, x in blueprint.frozen.items() if settings.lora.quantize_base and is_projection(name)
        }
        elsewhere = [*quantised, *[EMBEDDING] * savings.offloads_table(settings, self.arch, self.machine, self.width)]
        dense = {name: x for name, x in blueprint.frozen.items() if name not in elsewhere}
        state += int(elements(quantised, Role.WEIGHT) * (4.127 if settings.lora.double_quantize else 4.5) / 8)
        state += elements(dense, Role.WEIGHT) * min(itemsize, self.base_dtype.itemsize)
        tokens = self.machine.share_of(settings.data.batch_size) * self.width
        recompute = savings.recompute_for(settings, self.arch, self.machine, self.width, self.total_steps)
        chunk = savings.loss_chunk(settings, self.machine.target, recompute.remat)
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
        if savings.offloads_optimizer(candidate.settings) != savings.offloads_optimizer(failed.workload.settings):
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
