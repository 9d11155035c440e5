"""The step that a config would run on cards that are not here, from the model's `config.json` alone."""

from collections import Counter
from typing import Any

from jtrain.assemble import speed
from jtrain.assemble.advice import advise
from jtrain.assemble.fitting import Workload, compile_step
from jtrain.assemble.host_memory import plan_host_memory
from jtrain.assemble.lora import require_trainable, settle_lora
from jtrain.assemble.machine import Machine
from jtrain.assemble.model import read_outline
from jtrain.assemble.program import require_positions
from jtrain.assemble.weights import export_dtype
from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.executable.footprint import collectives
from jtrain.executable.overlap import exposed_collective_share
from jtrain.kernels.cards import CARDS
from jtrain.parallel.plan import device_bytes

_SOME_STEPS = 10_000


def make_plan(settings: Settings, card: str, devices: int, hosts: int) -> dict[str, Any]:
    if settings.kernels.attention == "cudnn":
        raise UserError("cuDNN compiles only on a real card. Plan with --config.kernels.attention=auto.")
    outline = read_outline(settings)
    settings = settle_lora(settings, outline)
    require_trainable(settings, outline)
    require_positions(settings, outline.arch)
    machine = Machine.absent(CARDS[card], devices, hosts).sharded(settings.sharding)
    assumptions = [f"Rows are {settings.data.seq_len:,} tokens wide; training trims columns that no row uses."]
    own_rows = len(settings.data.add_tokens) + (len(outline.adapter.spec.token_ids) if outline.adapter else 0)
    token_ids = tuple(range(own_rows))  # only their number matters
    if settings.lora.rank:
        assumptions.append("No rows of the template's special tokens train. Training adds them if the base needs it.")
    if not (steps := settings.training.max_steps or 0):
        steps = _SOME_STEPS
        assumptions.append(f"The run has {steps:,} steps. That of a short one compiles sooner and runs slower.")
    dtype = export_dtype(outline.config, None)
    fitted = compile_step(Workload(settings, outline.arch, token_ids, machine, settings.data.seq_len, steps, dtype))
    fitted.workload.warn_of_whole_matrices()
    program, memory = fitted.program, fitted.workload.settings.memory
    if set(program.kernels.values()) != {"xla"}:
        assumptions.append("The kernels pass their start-up check on the card.")
        if settings.kernels.attention == "auto" and not settings.training.deterministic:
            assumptions.append(
                f"Attention is {program.kernels['attention']}. Training times the backends, and takes the fastest."
            )
    if program.kernels.get("nf4") == "pallas" and not settings.training.deterministic:
        assumptions.append("Training times NF4's products. One that is faster unfused holds its matrix in 16 bits.")
    assumptions.append("There is no autotuning here, so a real run may pick matmuls with other workspaces.")
    assumptions.append("The speeds leave out the time of traffic between devices, and to the host.")
    assumptions.append("Each host runs one process, and saves in groups. With memory to spare, it saves all at once.")
    host = plan_host_memory(fitted)
    weights, optimizer = device_bytes((program.state.weights, program.frozen)), device_bytes(program.state.optimizer)
    return {
        "peak_bytes": fitted.peak_bytes,
        "fits": fitted.fits,
        "kernels": program.kernels,
        "collectives": dict(Counter(collective.kind for collective in collectives(fitted.compiled))),
        "weights_bytes": weights,
        "optimizer_bytes": optimizer,
        "other_bytes": fitted.peak_bytes - weights - optimizer,
        "usable_bytes": fitted.workload.budget,
        "card_bytes": CARDS[card].memory_bytes,
        "card": machine.target.kind,
        "devices": devices,
        "hosts": hosts,
        "zero_stage": settings.sharding.zero_stage,
        "precision": program.task.precision,
        "remat": memory.remat,
        "offload": memory.offload,
        "offloaded_bytes": fitted.offloaded_bytes,
        "host_peak_bytes": host.peak,
        "host_bytes": host._asdict(),
        "exposed_collective_share": exposed_collective_share(fitted.compiled),
        "expected": speed.expected(fitted, CARDS[card]),
        "best_case": speed.best_case(fitted, CARDS[card]),
        "advice": None if fitted.fits else advise(fitted),
        "assumptions": assumptions,
    }
