"""Events in words, for the console, the monitor and the report."""

import datetime

from jtrain.events import Event


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def describe(event: Event) -> str | None:
    """None for an event that is routine."""
    match event["type"]:
        case "skip":
            return f"skipped, because {event['reason']}"
        case "zclip":
            return f"gradient norm clipped from {number(event['grad_norm'])} to {number(event['clipped_to'])}"
        case "outlier":
            scores = f"loss {number(event['loss'])} (z {number(event['loss_z'])}), "
            scores += f"gradient norm {number(event['grad_norm'])} (z {number(event['grad_norm_z'])})"
            after = ". So many in a row mean new data: the statistics start anew" if event["relearning"] else ""
            return f"skipped as an outlier: {scores}{after}"
        case "rollback":
            first, last = event["leaves_out"]
            return f"loss spike; rolled back to step {event['to_step']}, and steps {first} to {last} will be left out"
        case "pass_over":
            return f"left out the data from step {event['first']} on"
        case "curriculum_transition":
            return f"curriculum stage {event['stage']} begins: {event['data']}"
        case "profile":
            parts = {name.removesuffix("_s"): value for name, value in event.items() if name.endswith("_s")}
            return "time: " + ", ".join(f"{name} {value / sum(parts.values()):.0%}" for name, value in parts.items())
        case "resume":
            return "resumed"
        case "early_stop" | "complete" | "interrupted" | "failed":
            return f"{event['type'].replace('_', ' ')}: {event['reason']}"
    return None
