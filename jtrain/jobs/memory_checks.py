"""Whether a run fits the memory of its devices and hosts, and what to change when it does not."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.hf.safetensors import SHARD_BYTES
from jtrain.jobs.language_step import Changes, StepBuilder, fastest_that_fits
from jtrain.jobs.model_files import nf4_obstacle
from jtrain.messages import gib
from jtrain.models.remat import SAVED_ACTIVATIONS
from jtrain.parallel import devices as gpu_memory
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout, host_memory, is_offloaded
from jtrain.parameters import Parameters, count, file_shapes, size_in_bytes
from jtrain.run import arrays as array_files
from jtrain.train.step import TrainState

_MOST_TRIALS = 4
_AFTER_FAILURE = 0.9  # of the peak that ran out of memory
_SHORTEST_SEQUENCE = 256
_RUNTIME_BYTES = 3 << 30
"""Of a process: Python, JAX, CUDA's libraries and what compiling leaves behind."""
# By a phrase in XLA's error: memory outside its pool on the device, which a smaller step would not free.
_OTHER_MEMORIES = {
    "command buffer": "CUDA graphs need memory outside XLA's pool. Set {smaller_share}, or less on a shared GPU.",
    "pinned host": "The host could not pin more memory. Offload less, with memory.offload, or use a larger host.",
}


def require_fit(built: StepBuilder) -> None:
    layout = built.layout
    if built.peak_bytes <= layout.device_bytes:
        return
    need = f"The step needs {gib(built.peak_bytes)} on each device, and {gib(layout.device_bytes)} are usable."
    if layout.hardware.is_gpu:
        raise UserError(f"{need} What other programs hold is not: see nvidia-smi.\n{advise(built)}")
    messages.warn(f"{need} {advise(built, budget=layout.device_bytes)}")  # a host can swap


def exhausted_the_pool(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) and not any(phrase in str(error).lower() for phrase in _OTHER_MEMORIES)


@contextlib.contextmanager
def explaining_memory(current: Callable[[], StepBuilder]) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        for phrase, remedy in _OTHER_MEMORIES.items():
            if phrase in str(error).lower():
                advice = remedy.format(smaller_share=gpu_memory.smaller_share())
                raise TrainingError(f"Memory ran out: {first_line(error)}\n{advice}") from error
        built = current()
        # Compiling may itself need the memory that has just run out, so the advice is estimated.
        raise TrainingError(
            f"The device ran out of memory in a step of {gib(built.peak_bytes)}: {first_line(error)}\n"
            f"Check that nothing else is using it. {advise(built, budget=int(_AFTER_FAILURE * built.peak_bytes))}"
        ) from error


def advise(built: StepBuilder, *, budget: int | None = None, may_offload: bool = True) -> str:
    """The smallest change that fits, proven by compiling it. With a `budget` of one's own, it is only estimated."""
    builder = dataclasses.replace(built, devices=dataclasses.replace(built.devices, present=False))
    too_large, trials = builder.estimate(), 0
    missed = 0 if budget is None else built.peak_bytes - too_large
    for changes in _changes_by_cost(builder, may_offload):
        candidate = builder.changed(changes)
        estimate = candidate.estimate()
        if estimate >= too_large or estimate + missed > (budget or builder.budget):
            continue
        flags = " ".join(f"--config.{name}={str(value).lower()}" for name, value in changes.items())
        if budget is not None or trials == _MOST_TRIALS:
            return f"{_side_effects(changes)}Try {flags}, which is estimated at {gib(estimate + missed)}."
        trial, trials = fastest_that_fits(candidate), trials + 1
        if trial.fits:
            if "memory.offload" in changes and built.layout.present and not fits_this_host(trial):
                return advise(built, may_offload=False)
            return f"{_side_effects(changes)}It fits, in {gib(trial.peak_bytes)}, with {flags}"
        too_large, missed = estimate, (trial.peak_bytes - estimate) * trials // _MOST_TRIALS
    return "No setting makes it fit. Use a smaller model, larger GPUs, or more of them with sharding.zero_stage=3."


def _side_effects(changes: Changes) -> str:
    """What a change does besides saving memory, as a line that goes before it."""
    effects = {
        "lora.rank": "LoRA trains only adapters, and needs about ten times the optimizer.lr.",
        "lora.quantize_base": "NF4 rounds the base model's weights to 4 bits.",
        "lora.double_quantize": "Double quantisation rounds NF4's scales to 8 bits.",
        "objective.quantize_teacher": "NF4 rounds the teacher's weights to 4 bits.",
        "data.seq_len": "Shorter sequences drop or cut the records that no longer fit.",
    }
    said = [effect for name, effect in effects.items() if name in changes]
    return f"What follows trains another model. {' '.join(said)}\n" if said else ""


def _changes_by_cost(builder: StepBuilder, may_offload: bool) -> Iterator[Changes]:
    """First those that leave the run's meaning alone, offloading last; then other methods, then shorter sequences."""
    lengths: list[Changes] = [{}]
    while builder.seq_len >> len(lengths) >= _SHORTEST_SEQUENCE:
        lengths.append({"data.seq_len": builder.seq_len >> len(lengths)})
    options = _harmless_changes(builder, may_offload and builder.layout.hardware.is_gpu)
    most_frugal = functools.reduce(dict.__or__, (changes[-1] for changes in options))
    harmless = sorted(itertools.product(*options), key=lambda parts: (bool(parts[0]), sum(map(bool, parts))))
    for length, method in itertools.product(lengths, _cheaper_methods(builder)):
        if builder.changed(most_frugal | method | length).estimate() <= builder.budget:
            yield from (functools.reduce(dict.__or__, parts) | method | length for parts in harmless)


def _harmless_changes(builder: StepBuilder, may_offload: bool) -> list[list[Changes]]:
    """For each of four settings, no change and then ever larger ones. Changing the last is tried first."""
    settings, devices = builder.settings, len(builder.layout.devices)
    sequences, batch_size = settings.data.batch_size * settings.training.gradient_accumulation, settings.data.batch_size
    sizes = {builder.layout.share_of(size): size for size in range(1, batch_size) if sequences % size == 0}
    smaller = [sizes[n] for n in sorted(sizes, reverse=True) if n < builder.layout.share_of(batch_size)]
    batches = [{"data.batch_size": size, "training.gradient_accumulation": sequences // size} for size in smaller]
    if settings.objective.prompts_per_step:  # that decides the step, whatever the micro-batches are
        batches = [{"data.batch_size": size} for size in smaller]
    names = list(SAVED_ACTIVATIONS)
    remats = [{"memory.remat": name} for name in names[names.index(settings.memory.remat) + 1 :]]
    further = {"none": ("activations", "all"), "activations": ("all",), "optimizer": ("all",), "all": ()}
    offloads = [{"memory.offload": name} for name in further[settings.memory.offload] if may_offload]
    stages: list[Changes] = [
        {"sharding.zero_stage": n} for n in range(settings.sharding.zero_stage + 1, 4) if devices > 1
    ]
    if settings.sharding.within_host and builder.layout.hosts > 1:
        stages.append((stages[-1] if stages else {}) | {"sharding.within_host": False})
    return [[{}, *options] for options in (offloads, remats, batches, stages)]


def _cheaper_methods(builder: StepBuilder) -> list[Changes]:
    methods, teacher = _cheaper_students(builder), builder.other if builder.settings.objective.teacher else None
    if teacher is None or teacher.settings.lora.quantize_base or nf4_obstacle(teacher.spec.arch):
        return methods
    return [{}, *(method | {"objective.quantize_teacher": True} for method in methods)]


def _cheaper_students(builder: StepBuilder) -> list[Changes]:
    settings, lora = builder.settings, builder.settings.lora
    if settings.model.init == "random":
        return [{}]
    adapters: Changes = {} if lora.rank else {"lora.rank": 16}
    if adapters and settings.memory.state_dtype == "bf16":  # adapters are kept in fp32
        adapters["memory.state_dtype"] = "fp32"
    wanted = ("quantize_base", "double_quantize") if nf4_obstacle(builder.arch) is None else ()
    quantised: Changes = {f"lora.{name}": True for name in wanted if not getattr(lora, name)}
    if quantised and settings.training.mixed_precision == "fp8":  # FP8 needs dense weights
        quantised["training.mixed_precision"] = "auto"
    return [{}, *([adapters] if adapters else []), *([adapters | quantised] if quantised else [])]


class HostMemory(NamedTuple):
    """Bytes on one host."""

    runtime: int
    """With the unused end of the pinned pools, and on a CPU with the step itself."""
    offloaded: int
    loading: int
    saving: int
    """A checkpoint, in groups. Reading one takes as much."""
    exporting: int

    @property
    def arrays(self) -> int:
        """Loading, saving and exporting take turns."""
        return self.offloaded + max(self.loading, self.saving, self.exporting)

    @property
    def peak(self) -> int:
        return self.runtime + self.arrays


def export_bytes(built: StepBuilder) -> int:
    """At most. An adapter is in fp32, with two names for each tensor if the model is multimodal."""
    spec = built.spec
    names = 2 if spec.arch.may_be_multimodal else 1
    return count(spec.trainable) * (4 * names if spec.lora else built.base_dtype.itemsize)


def host_memory_needed(built: StepBuilder) -> HostMemory:
    layout, spec, base_dtype = built.layout, built.spec, built.base_dtype
    devices = len(layout.devices) // layout.hosts
    process_count = jax.process_count() // layout.hosts if layout.present else 1

    pinned = built.offloaded_bytes - built.host_embedding_bytes
    pool = 1 << (pinned - 1).bit_length() if pinned else 0  # each GPU's grows by doubling
    step = 0 if layout.hardware.is_gpu else built.peak_bytes
    # A tensor at a time: the file's pages, the tensor, and a copy in fp32.
    loading = _largest_tensor(spec.base) * (2 * base_dtype.itemsize + 4)
    # A file's tensors are held twice while it is written, and rounding one takes three copies in fp32.
    # An adapter is one file.
    exported = export_bytes(built)
    exporting = 2 * (exported if spec.lora else min(exported, SHARD_BYTES)) + 12 * _largest_tensor(spec.trainable)
    return HostMemory(
        runtime=process_count * _RUNTIME_BYTES + devices * (pool - pinned + step),
        offloaded=devices * pinned + process_count * built.host_embedding_bytes,
        loading=0 if built.settings.model.init == "random" else process_count * loading,
        saving=_saving_bytes(built.step.state, layout),
        exporting=exporting,
    )


def fits_this_host(built: StepBuilder) -> bool:
    return host_memory_needed(built).arrays <= host_memory()


def require_host_memory(built: StepBuilder) -> None:
    """Refuses a run whose arrays alone are too many. The runtime's share is less certain, and gets a warning."""
    need, layout, settings = host_memory_needed(built), built.layout, built.settings
    room = min(processes.gather(host_memory())) if layout.present else host_memory()
    if need.peak <= room:
        return
    problem = f"The run needs about {gib(need.peak)} of the host's memory, and the host has {gib(room)}."
    if need.offloaded:
        problem += f" The step fits by offloading {gib(need.offloaded)}."
        remedy = "Set memory.offload=none, to be told what fits without it."
    elif settings.lora.rank or settings.model.init == "random":
        remedy = "Use a larger host."
    else:
        remedy = "Use a larger host, or train only adapters, with lora.rank."
    if layout.hardware.is_gpu and need.arrays > room:  # a CPU run is often on a laptop, which can swap
        raise UserError(f"{problem} {remedy}")
    messages.warn(f"{problem} It may be killed at its first checkpoint. {remedy}")


def saves_in_background(state: TrainState, layout: Layout, facts: dict[str, Any]) -> bool:
    """Whether every host has room to spare for a copy of its share of the state."""
    host_peak_bytes = facts.get("host_peak_bytes", _RUNTIME_BYTES)
    if any(map(is_offloaded, jax.tree.leaves(state))):
        return False
    size = size_in_bytes(state)
    # A CPU's memory already holds the state and the step.
    is_roomy = layout.hardware.is_gpu and host_peak_bytes + size // layout.hosts <= host_memory() // 2
    return all(processes.gather(is_roomy or size <= array_files.SMALLEST_GROUP_BYTES))


def _saving_bytes(state: TrainState, layout: Layout) -> int:
    """A group is copied from the devices, and once more by the writer."""
    return 2 * min(array_files.group_bytes(state), size_in_bytes(state)) // layout.hosts


def _largest_tensor(parameters: Parameters) -> int:
    """Elements."""
    return max(map(math.prod, file_shapes(parameters).values()))
