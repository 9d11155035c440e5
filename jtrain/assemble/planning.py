"""The step that a config would run on cards that are not here, from the model's `config.json` alone."""

from collections import Counter
from typing import Any

from jtrain.assemble.advice import advise
from jtrain.assemble.fitting import Workload, compile_step
from jtrain.assemble.lora import require_trainable, settle_lora
from jtrain.assemble.machine import Machine
from jtrain.assemble.model import read_outline
from jtrain.assemble.program import require_positions
from jtrain.assemble.weights import export_dtype
from jtrain.config.schema import Settings
from jtrain.parallel.cards import CARDS
from jtrain.parallel.executable import collectives
from jtrain.parallel.plan import device_bytes

_SOME_STEPS = 1000  # the schedule's length changes no memory


def make_plan(settings: Settings, card: str, devices: int, hosts: int) -> dict[str, Any]:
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
    dtype = export_dtype(outline.config, None)
    fitted = compile_step(
        Workload(settings, outline.arch, token_ids, machine, settings.data.seq_len, _SOME_STEPS, dtype)
    )
    fitted.workload.warn_of_whole_matrices()
    program = fitted.program
    if "pallas" in program.kernels.values():
        assumptions.append("The Pallas kernels pass their start-up check on the card.")
    assumptions.append("There is no autotuning here, so a real run may pick matmuls with other workspaces.")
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
        "precision": program.task.dtype.name,
        "remat": program.task.remat,
        "advice": None if fitted.fits else advise(fitted),
        "assumptions": assumptions,
    }
