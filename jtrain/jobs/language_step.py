"""From a config to a language model's compiled step, under the fastest memory policy that fits."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrain import messages
from jtrain.config.keys import with_values
from jtrain.config.schema import LoraSettings, Settings
from jtrain.data.batches import Shape
from jtrain.data.packing import Batch
from jtrain.jobs.forward_pass import (
    MicroBatch,
    OtherModel,
    compute_dtype,
    frozen_shapes,
    make_forward,
    make_reference,
    make_sampler,
)
from jtrain.jobs.kernel_choice import KernelChooser, step_products
from jtrain.jobs.model_files import lora_spec
from jtrain.jobs.objective import guards_in_use, make_balance
from jtrain.memory.hlo import memory_use
from jtrain.memory.policy import MemoryPolicy
from jtrain.models.architecture import Architecture
from jtrain.models.remat import SAVED_ACTIVATIONS
from jtrain.models.spec import EMBEDDING, ModelSpec, spec_of
from jtrain.objectives import Objective
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout, Role, device_bytes
from jtrain.parameters import Kind, Parameters
from jtrain.sampling.rollouts import RolloutShape
from jtrain.train.guards import Guards
from jtrain.train.job import compiler_options
from jtrain.train.optimizer import Optimizer, Schedule, make_chain
from jtrain.train.step import LanguageStep

Changes = dict[str, Any]

IN_NF4: Changes = {"lora.quantize_base": True, "lora.double_quantize": True}
_UNFRAGMENTED = 0.98
# XLA's own rematerialisation starts well before the GPU is full, and repeats matmuls that `memory.remat` chose to keep.
_NO_XLA_REMAT = {"xla_disable_hlo_passes": "rematerialization"}
# Without this analysis, XLA copies the optimiser's moments on a CPU before it updates them.
_UPDATE_IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}


@dataclass(frozen=True, eq=False)
class StepBuilder:
    """All that decides a step and its memory. Once `memory` has no `auto`, it can estimate, make and compile one."""

    settings: Settings
    arch: Architecture
    token_ids: tuple[int, ...]
    objective: Objective
    devices: Layout
    seq_len: int
    total_steps: int
    base_dtype: np.dtype
    """That of the stored weights."""
    chooser: KernelChooser = dataclasses.field(default_factory=KernelChooser)
    """Shared with the builders that `changed` makes."""
    other: OtherModel | None = None
    longest_prompt: int | None = None
    """Of an objective that samples. None: the longest that leaves room for a whole completion."""
    fitted: Shape | None = None
    """A smaller shape for the step to take. Its memory policy, and so its state, stay those of `batch_shape`."""
    may_unroll: bool = True
    """An unrolled step holds a second copy of the layers' weights."""

    def changed(self, changes: Changes) -> "StepBuilder":
        settings, other = with_values(self.settings, changes), self.other
        if other and "objective.quantize_teacher" in changes:
            other = other._replace(settings=with_values(other.settings, IN_NF4))
        return dataclasses.replace(
            self, settings=settings, other=other, seq_len=min(self.seq_len, settings.data.seq_len)
        )

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.arch, lora_spec(self.settings.lora, self.arch, self.token_ids))

    @functools.cached_property
    def layout(self) -> Layout:
        return self.devices.sharded(self.settings.sharding, self.spec.parameters)

    @property
    def rollouts(self) -> RolloutShape | None:
        settings = self.settings
        if not settings.objective.samples:
            return None
        longest = self.longest_prompt or max(settings.data.seq_len - settings.max_new_tokens, 1)
        return RolloutShape(settings, min(longest, settings.data.seq_len - 1), self.layout)

    @property
    def batch_shape(self) -> tuple[int, int, int]:
        """Of a step: its most micro-batches, their sequences on all devices, and the length of those."""
        if self.rollouts:
            return self.rollouts.micro_batches, self.rollouts.batch_size, self.rollouts.seq_len
        return self.settings.training.gradient_accumulation, self.settings.data.batch_size, self.seq_len

    @functools.cached_property
    def policy(self) -> MemoryPolicy:
        settings, (micro_batches, batch_size, seq_len) = self.settings, self.batch_shape
        tokens, steps = self.layout.share_of(batch_size) * seq_len, (micro_batches, self.total_steps, self.may_unroll)
        return MemoryPolicy(settings.memory, self.spec, settings.lora.quantize_base, self.layout, tokens, *steps)

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.settings.training, self.settings.optimizer.lr, self.total_steps)

    @functools.cached_property
    def step(self) -> LanguageStep:
        settings, spec, layout, policy, chooser = self.settings, self.spec, self.layout, self.policy, self.chooser
        _, batch_size, seq_len = self.batch_shape
        if self.fitted:
            batch_size, seq_len = self.fitted.sequences * layout.data_size, self.fitted.seq_len
        shape = MicroBatch(batch_size, seq_len, settings.objective.takes_pairs or settings.objective.name == "grpo")
        forward, kernels = make_forward(settings, spec, layout, shape, policy.remat, chooser)
        products = step_products(spec.frozen, layout.share_of(batch_size) * seq_len, forward)
        frozen, frozen_kernels = frozen_shapes(settings, spec.frozen, layout, self.base_dtype, chooser, products)
        reference, own = None, OtherModel(settings, spec, self.base_dtype)
        if self.objective.needs_reference:
            reference = make_reference(own, self.other, layout, forward, shape, chooser)

        def in_batch(*axes: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
            sequences = layout.share_of(batch_size) * layout.data_size
            return jax.ShapeDtypeStruct((policy.micro_batches, sequences, *axes), dtype, sharding=layout.batch_sharding)

        batch = Batch(in_batch(seq_len), in_batch(seq_len), in_batch(seq_len), in_batch())
        if shape.shares_prompts:
            batch = batch._replace(replies=in_batch(seq_len))
        if self.rollouts:
            batch = batch._replace(extras=dict.fromkeys(self.objective.extras, in_batch(seq_len, dtype=jnp.float32)))
        if policy.offloads_embedding:
            batch = batch._replace(looked_up=in_batch(seq_len, spec.arch.hidden_size, dtype=frozen[EMBEDDING].dtype))
            frozen[EMBEDDING] = None
        chain = make_chain(settings.optimizer, self.schedule, spec.trainable, layout, settings.lora.lora_plus_ratio)
        step_options = _NO_XLA_REMAT if layout.hardware.is_gpu else _UPDATE_IN_PLACE
        return LanguageStep(
            layout=layout,
            weights=policy.trained_shapes,
            optimizer=Optimizer(chain, self.schedule, settings.memory.state_dtype == "bf16", policy.offloads_optimizer),
            guards=Guards.of(guards_in_use(settings)),
            grad_clip=settings.training.grad_clip,
            scales_loss=forward.dtype == jnp.float16,
            spec=spec,
            forward=forward,
            objective=self.objective,
            frozen=frozen,
            batch=batch,
            kernels=kernels | frozen_kernels,
            compiler_options=compiler_options(settings, layout) | step_options,
            reference=reference,
            balance=make_balance(settings, self.arch),
            measures_noise=not settings.objective.samples,
        )

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        if self.layout.present:
            remedy = "Its kernel failed the check: name the xla backend under kernels."
            processes.require_same(self.step.kernels, remedy)
        return self.step.compile()

    @functools.cached_property
    def peak_bytes(self) -> int:
        """Of the compiled step, on the fullest device."""
        peak, _ = memory_use(self.compiled)
        return max(processes.gather(peak)) if self.layout.present else peak

    @functools.cached_property
    def offloaded_bytes(self) -> int:
        """On the host, for each device."""
        return memory_use(self.compiled)[1] + self.host_embedding_bytes

    @property
    def host_embedding_bytes(self) -> int:
        rows = self.step.batch.looked_up
        return 0 if rows is None else self.spec.base[EMBEDDING].size * rows.dtype.itemsize

    @property
    def resident_bytes(self) -> int:
        """What a device holds between steps."""
        step = self.step
        return device_bytes((step.state, step.frozen, step.reference and step.reference.weights))

    @functools.cached_property
    def free_for_sampling(self) -> int:
        """Counted and not measured, so that a resumed run samples with the same programs."""
        return self.budget - self.resident_bytes

    @functools.cached_property
    def sampling(self) -> tuple[int, int]:
        """Of a rollout on one device: the sequences that it decodes at once, and its peak bytes."""
        rollouts, step, spec = self.rollouts, self.step, self.spec
        assert rollouts is not None
        shapes = step.state.weights | step.frozen
        if step.batch.looked_up is not None:
            table = jax.ShapeDtypeStruct(spec.base[EMBEDDING].shape, step.batch.looked_up.dtype)
            shapes |= self.layout.placed({EMBEDDING: table})
        sampler = make_sampler(self.settings, spec, self.layout, spec.arch.vocab_size)
        bounds, batch_size = rollouts.bounds(self.free_for_sampling), self.settings.generation.batch_size
        slots, added = sampler.compile_largest(shapes, self.host_embedding_bytes, rollouts.choice, batch_size, bounds)
        return slots, self.resident_bytes + added

    @property
    def budget(self) -> int:
        return int(_UNFRAGMENTED * self.devices.device_bytes)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget

    def estimate(self) -> int:
        """Bytes on a device, without compiling. It errs low, so that it never rules out what would fit."""
        settings, layout, policy, lora = self.settings, self.layout, self.policy, self.settings.lora
        itemsize = compute_dtype(settings, layout.hardware).itemsize

        def size(weights: Any, role: Role) -> int:
            return device_bytes(layout.placed(weights, role))

        def frozen_size(parameters: Parameters, lora: LoraSettings, stored: np.dtype) -> int:
            quantised = {name: x for name, x in parameters.items() if lora.quantize_base and x.is_projection}
            dense = {name: x for name, x in parameters.items() if name not in quantised}
            bits = 4.127 if lora.double_quantize else 4.5
            return int(size(quantised, Role.WEIGHT) * bits / 32) + size(dense, Role.WEIGHT) // 4 * min(
                itemsize, stored.itemsize
            )

        moments = 0 if policy.offloads_optimizer else settings.optimizer.moments
        state = size(policy.trained_shapes, Role.WEIGHT) + moments * size(policy.trained_shapes, Role.OPTIMIZER)
        state += size(self.spec.trainable, Role.ACCUMULATOR)
        frozen = {name: x for name, x in self.spec.frozen.items() if name != EMBEDDING or not policy.offloads_embedding}
        state += frozen_size(frozen, lora, self.base_dtype)
        if self.other:
            state += frozen_size(self.other.spec.base, self.other.settings.lora, self.other.base_dtype)
        elif self.objective.needs_reference and not lora.rank:
            state += frozen_size(self.spec.base, lora, self.base_dtype)
        return state + policy.activation_bytes(itemsize)

    def warn_of_whole_matrices(self) -> None:
        layout = self.layout
        matrices = {name: x for name, x in self.spec.base.items() if x.is_projection or x.kind == Kind.EMBEDDING}
        whole = [name for name, x in matrices.items() if layout.split_axis(name, x.shape, Role.OPTIMIZER) is None]
        if whole and layout.stage and layout.shards > 1:
            messages.warn(
                f"{layout.shards} devices divide neither side of {', '.join(whole)}, so these are not sharded. "
                "A number of devices that does would save more memory."
            )


def fastest_that_fits(builder: StepBuilder) -> StepBuilder:
    """Settles what is `auto` under `memory`, and compiles the step. If no choice fits, it takes the smallest."""
    choices = _fastest_first(builder)
    while True:
        choice = choices.pop(0)  # so that a rejected step is freed
        is_worth_compiling = not choices or choice.estimate() <= builder.budget
        if is_worth_compiling and (choice.fits or not choices):
            return choice


def next_smaller(builder: StepBuilder, failed: StepBuilder) -> StepBuilder | None:
    """The fastest of `auto`'s choices that needs less memory than one that ran out of it, and takes the same state."""
    choices = _fastest_first(builder)
    place = [(choice.settings, choice.may_unroll) for choice in choices].index((failed.settings, failed.may_unroll))
    for choice in choices[place + 1 :]:
        if choice.policy.offloads_optimizer != failed.policy.offloads_optimizer:
            break
        if choice.peak_bytes < failed.peak_bytes:
            return choice
    return None


def _fastest_first(builder: StepBuilder) -> list[StepBuilder]:
    memory = builder.settings.memory
    remats = [name for name in SAVED_ACTIVATIONS if memory.remat in ("auto", name)]
    choices = [(remat, "none" if memory.offload == "auto" else memory.offload) for remat in remats]
    if memory.offload == "auto" and builder.devices.hardware.is_gpu:
        choices += [(remats[-1], "activations"), (remats[-1], "all")]
    builders = []
    for remat, offload in choices:
        choice = builder.changed({"memory.remat": remat, "memory.offload": offload})
        builders += [choice, dataclasses.replace(choice, may_unroll=False)] if choice.policy.remat.unroll else [choice]
    return builders
