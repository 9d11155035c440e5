"""Warnings of a run that will hardly change its model: too few steps, or a learning rate near zero."""

import dataclasses
import math

from jtrain import messages
from jtrain.config.schema import Settings
from jtrain.data.batches import BatchSource
from jtrain.data.packing import Sequences
from jtrain.jobs.model_files import untargeted_spec
from jtrain.messages import counted
from jtrain.run.resume import Progress
from jtrain.train.optimizer import Schedule

_FEWEST_STEPS = 10
_USUAL_LORA_RATE = 2e-4  # under Adam, with alpha at twice the rank
_LOW_LORA_RATE = _USUAL_LORA_RATE / 4
_ENOUGH_LORA_STEPS = 100  # at the usual rate; a long run makes up for a low one
_LEAST_WARMUP_SHARE = 0.5
_LEAST_DECAYED_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class Outlook:
    """What decides how much a run can learn."""

    settings: Settings
    batches: BatchSource
    sequences: Sequences | None
    """None for a task, a tabular model, or an objective that samples."""
    has_own_optimizer: bool
    progress: Progress
    total_steps: int
    planned_steps: int | None
    """The total under which its checkpoint was saved."""


def warn_of_too_little(outlook: Outlook) -> None:
    progress, patience = outlook.progress, outlook.settings.training.patience
    if progress.step >= outlook.total_steps or 0 < patience <= progress.validations_since_best():
        return  # the run is over
    problems = [_few_steps(outlook)]
    schedule = Schedule.of(outlook.settings.training, outlook.settings.optimizer.lr, outlook.total_steps)
    if not outlook.has_own_optimizer:
        problems += [_low_rate(outlook), _long_warmup(schedule), _decayed_rate(outlook, schedule)]
    if any(problems):
        lines = ["This run will learn very little.", *filter(None, problems)]
        if not progress.step:
            lines.append("If it has begun by the time you change these, choose another training.output_dir.")
        messages.warn("\n  ".join(lines))
    elif not outlook.has_own_optimizer and schedule.warmup_steps > schedule.total_steps:
        steps = counted(schedule.total_steps, "step")
        messages.note(f"The run ends after {steps}, inside its {schedule.warmup_steps} of warm-up.")


def _few_steps(outlook: Outlook) -> str | None:
    settings, batches, sequences, total = outlook.settings, outlook.batches, outlook.sequences, outlook.total_steps
    if total >= _FEWEST_STEPS or total == settings.training.max_steps:
        return None
    facts = f"It has only {counted(total, 'step')}, of up to {counted(batches.sequences_per_step, 'sequence')}"
    if sequences:
        facts += f"; {sequences.records:,} records fill {counted(len(sequences), 'sequence')}"
    remedies = [
        f"{change} ({counted(min(steps, settings.training.max_steps or steps), 'step')})"
        for change, steps in _ways_to_more_steps(outlook).items()
        if steps > total
    ]
    return f"{facts}. For more, set {', or '.join(remedies)}."


def _ways_to_more_steps(outlook: Outlook) -> dict[str, int]:
    """Changes to the config, with the steps that each gives on its own."""
    data, training, batches, sequences = (
        outlook.settings.data,
        outlook.settings.training,
        outlook.batches,
        outlook.sequences,
    )
    epochs = training.epochs or 1
    enough = next(count for count in range(1, _FEWEST_STEPS + 1) if batches.steps_until(count) >= _FEWEST_STEPS)
    more = max(enough, epochs + 1)
    ways = {f"training.epochs={more}": outlook.progress.step + batches.steps_until(more, outlook.progress.cursor)}
    # The others would not divide the rest of the run as counted here.
    if outlook.progress.step or training.curriculum or outlook.settings.objective.samples:
        return ways
    if sequences and data.packing and not data.mixture:
        unpacked = sum(len(source.lengths) for source in sequences.sources)
        ways["data.packing=false"] = epochs * math.ceil(unpacked / batches.sequences_per_step)
    batch_size = max(1, min(data.batch_size, epochs * batches.epoch_length // _FEWEST_STEPS))
    change = f"data.batch_size={batch_size}"
    if training.gradient_accumulation > 1:
        change += " with training.gradient_accumulation=1"
    ways[change] = epochs * math.ceil(batches.epoch_length / batch_size)
    return ways


def _low_rate(outlook: Outlook) -> str | None:
    optimizer, lora = outlook.settings.optimizer, outlook.settings.lora
    if optimizer.lr == 0:
        return "optimizer.lr is 0, so no weight will change. Set it above 0."
    is_supervised = outlook.sequences and not outlook.settings.objective.takes_pairs
    if not (lora.rank and is_supervised) or optimizer.name not in ("adam", "adamw"):
        return None
    # A larger alpha, rsLoRA and LoRA+ each move the model further at the same rate.
    rate = optimizer.lr * max(untargeted_spec(lora).scale / 2, 1) * max(lora.lora_plus_ratio, 1)
    if rate >= _LOW_LORA_RATE or rate * outlook.total_steps >= _USUAL_LORA_RATE * _ENOUGH_LORA_STEPS:
        return None
    usual = _USUAL_LORA_RATE * optimizer.lr / rate
    return (
        f"A learning rate of {optimizer.lr:g} is far too low for LoRA in {counted(outlook.total_steps, 'step')}. "
        f"Set optimizer.lr={usual:.2g}."
    )


def _long_warmup(schedule: Schedule) -> str | None:
    if schedule.total_steps >= _LEAST_WARMUP_SHARE * schedule.warmup_steps:
        return None
    highest = schedule.peak * schedule.total_steps / schedule.warmup_steps
    return (
        f"It ends after {counted(schedule.total_steps, 'step')} of the {schedule.warmup_steps:,} of warm-up, "
        f"at a learning rate of {highest:.2g} instead of {schedule.peak:g}. Lower or unset training.warmup_steps."
    )


def _decayed_rate(outlook: Outlook, schedule: Schedule) -> str | None:
    """A finished run that is made a little longer gets only the tail of the new schedule."""
    step = outlook.progress.step
    if step != outlook.planned_steps or step < schedule.warmup_steps:
        return None
    highest = float(schedule(step))
    if highest >= _LEAST_DECAYED_SHARE * schedule.peak:
        return None
    return (
        f"It goes on for {counted(outlook.total_steps - step, 'step')} at the end of the {schedule.kind} schedule, "
        f"at a learning rate of {highest:.2g} or less instead of {schedule.peak:g}. Add more steps, or set "
        "training.lr_scheduler=constant."
    )
