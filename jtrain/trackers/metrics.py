"""The numbers in an event that are worth a curve."""

import math

from jtrain.events import Event

_FIELDS = {
    "step": ("loss", "lr", "grad_norm", "tok_s", "mfu"),
    "eval": ("val_loss", "val_ppl", "predicted_final_loss"),
    "epoch_end": ("mean_loss",),
    "noise_scale": ("noise_scale",),
}
_RAW_ESTIMATES = ("gradient_signal", "gradient_variance")  # their smoothed ratio is `noise_scale`


def metrics_of(event: Event) -> dict[str, float]:
    values = {name: event.get(name) for name in _FIELDS.get(event["type"], ())}
    for name, value in (event.get("scalars") or {}).items():
        if name not in _RAW_ESTIMATES:
            values.setdefault(f"val_{name}" if event["type"] == "eval" else name, value)
    return {name: value for name, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}


def rewinds_to(event: Event) -> int | None:
    """The step after which all that was recorded no longer counts, if the event starts or rolls back a run."""
    return (
        event.get("step", 0) if event["type"] == "config" else event["to_step"] if event["type"] == "rollback" else None
    )
