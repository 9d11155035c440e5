"""What to change when a step does not fit."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import jax

from jtrain import messages
from jtrain.assemble.fitting import Changes, Fitted, Workload, compile_step
from jtrain.assemble.host_memory import fits_this_host
from jtrain.assemble.lora import nf4_obstacle
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.messages import gib
from jtrain.models.recompute import SAVED_ACTIVATIONS
from jtrain.parallel import gpu_memory

_MOST_TRIALS = 4
_AFTER_FAILURE = 0.9  # of the peak that ran out of memory
_SHORTEST_ROW = 256
# By a phrase in XLA's error: memory outside its pool on the device, which a smaller step would not free.
_OTHER_MEMORIES = {
    "command buffer": "CUDA graphs need memory outside XLA's pool. Set {smaller_share}, or less on a shared GPU.",
    "pinned host": "The host could not pin more memory. Offload less, with memory.offload, or use a larger host.",
}


def require_fit(fitted: Fitted) -> None:
    machine = fitted.workload.machine
    if fitted.peak_bytes <= machine.device_bytes:
        return
    need = f"The step needs {gib(fitted.peak_bytes)} on each device, and {gib(machine.device_bytes)} are usable."
    if machine.target.is_gpu:
        raise UserError(f"{need} What other programs hold is not: see nvidia-smi.\n{advise(fitted)}")
    messages.warn(f"{need} {advise(fitted, budget=machine.device_bytes)}")  # a host can swap


def exhausted_the_pool(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) and not any(phrase in str(error).lower() for phrase in _OTHER_MEMORIES)


@contextlib.contextmanager
def explaining_memory(current: Callable[[], Fitted]) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        for phrase, remedy in _OTHER_MEMORIES.items():
            if phrase in str(error).lower():
                advice = remedy.format(smaller_share=gpu_memory.smaller_share())
                raise TrainingError(f"Memory ran out: {first_line(error)}\n{advice}") from error
        fitted = current()
        # Compiling may itself need the memory that has just run out, so the advice is estimated.
        raise TrainingError(
            f"The device ran out of memory in a step of {gib(fitted.peak_bytes)}: {first_line(error)}\n"
            f"Check that nothing else is using it. {advise(fitted, budget=int(_AFTER_FAILURE * fitted.peak_bytes))}"
        ) from error


def advise(fitted: Fitted, *, budget: int | None = None, may_offload: bool = True) -> str:
    """The smallest change that fits, proven by compiling it. With a `budget` of one's own, it is only estimated."""
    workload = dataclasses.replace(fitted.workload, machine=dataclasses.replace(fitted.workload.machine, present=False))
    too_large, trials = workload.estimate(), 0
    missed = 0 if budget is None else fitted.peak_bytes - too_large
    for changes in _changes_by_cost(workload, may_offload):
        candidate = workload.changed(changes)
        estimate = candidate.estimate()
        if estimate >= too_large or estimate + missed > (budget or workload.budget):
            continue
        flags = " ".join(f"--config.{name}={str(value).lower()}" for name, value in changes.items())
        if budget is not None or trials == _MOST_TRIALS:
            return f"{_side_effects(changes)}Try {flags}, which is estimated at {gib(estimate + missed)}."
        trial, trials = compile_step(candidate), trials + 1
        if trial.fits:
            if "memory.offload" in changes and fitted.workload.machine.present and not fits_this_host(trial):
                return advise(fitted, may_offload=False)
            return f"{_side_effects(changes)}It fits, in {gib(trial.peak_bytes)}, with {flags}"
        too_large, missed = estimate, (trial.peak_bytes - estimate) * trials // _MOST_TRIALS
    return "No setting makes it fit. Use a smaller model, larger cards, or more of them with sharding.zero_stage=3."


def _side_effects(changes: Changes) -> str:
    """What a change does besides saving memory, as a line that goes before it."""
    effects = {
        "lora.rank": "LoRA trains only adapters, and needs about ten times the optimizer.lr.",
        "lora.quantize_base": "NF4 rounds the base model's weights to 4 bits.",
        "lora.double_quantize": "Double quantisation rounds NF4's scales to 8 bits.",
        "data.seq_len": "Shorter rows drop or cut the records that no longer fit.",
    }
    said = [effect for name, effect in effects.items() if name in changes]
    return f"What follows trains another model. {' '.join(said)}\n" if said else ""


def _changes_by_cost(workload: Workload, may_offload: bool) -> Iterator[Changes]:
    """First those that leave the run's meaning alone, offloading last; then other methods, then shorter rows."""
    lengths: list[Changes] = [{}]
    while (width := workload.width >> len(lengths)) >= _SHORTEST_ROW:
        lengths.append({"data.seq_len": width})
    options = _harmless_changes(workload, may_offload and workload.machine.target.is_gpu)
    most_frugal = functools.reduce(dict.__or__, (changes[-1] for changes in options))
    harmless = sorted(itertools.product(*options), key=lambda parts: (bool(parts[0]), sum(map(bool, parts))))
    for length, method in itertools.product(lengths, _cheaper_methods(workload)):
        if workload.changed(most_frugal | method | length).estimate() <= workload.budget:
            yield from (functools.reduce(dict.__or__, parts) | method | length for parts in harmless)


def _harmless_changes(workload: Workload, may_offload: bool) -> list[list[Changes]]:
    """For each of four settings, no change and then ever larger ones. Changing the last is tried first."""
    settings, devices = workload.settings, len(workload.machine.plan.devices)
    rows, batch_size = settings.data.batch_size * settings.training.gradient_accumulation, settings.data.batch_size
    sizes = {workload.machine.share_of(size): size for size in range(1, batch_size) if rows % size == 0}
    smaller = [sizes[n] for n in sorted(sizes, reverse=True) if n < workload.machine.share_of(batch_size)]
    batches = [{"data.batch_size": size, "training.gradient_accumulation": rows // size} for size in smaller]
    names = list(SAVED_ACTIVATIONS)
    remats = [{"memory.remat": name} for name in names[names.index(settings.memory.remat) + 1 :]]
    further = {"none": ("activations", "all"), "activations": ("all",), "optimizer": ("all",), "all": ()}
    offloads = [{"memory.offload": name} for name in further[settings.memory.offload] if may_offload]
    stages: list[Changes] = [
        {"sharding.zero_stage": n} for n in range(settings.sharding.zero_stage + 1, 4) if devices > 1
    ]
    if settings.sharding.within_host and workload.machine.hosts > 1:
        stages.append((stages[-1] if stages else {}) | {"sharding.within_host": False})
    return [[{}, *options] for options in (offloads, remats, batches, stages)]


def _cheaper_methods(workload: Workload) -> list[Changes]:
    settings, lora = workload.settings, workload.settings.lora
    if settings.model.init == "random":
        return [{}]
    adapters: Changes = {} if lora.rank else {"lora.rank": 16}
    if adapters and settings.memory.state_dtype == "bf16":  # adapters are kept in fp32
        adapters["memory.state_dtype"] = "fp32"
    wanted = ("quantize_base", "double_quantize") if nf4_obstacle(workload.arch) is None else ()
    quantised: Changes = {f"lora.{name}": True for name in wanted if not getattr(lora, name)}
    if quantised and settings.training.mixed_precision == "fp8":  # FP8 needs dense weights
        quantised["training.mixed_precision"] = "auto"
    return [{}, *([adapters] if adapters else []), *([adapters | quantised] if quantised else [])]
