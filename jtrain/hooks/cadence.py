"""Actions at fixed intervals."""

import time

from jtrain.events import Action, Event, Hook


def every(steps: int, action: Action) -> Hook:
    """0 steps means never."""

    def hook(event: Event) -> Action | None:
        return action if steps and event["type"] == "step" and event["step"] % steps == 0 else None

    return hook


def save_after(minutes: float) -> Hook:
    """Saves when the last checkpoint is that old. 0 minutes means never."""
    last = time.monotonic()

    def hook(event: Event) -> Action | None:
        nonlocal last
        is_due = bool(minutes) and event["type"] == "step" and time.monotonic() - last >= 60 * minutes
        if is_due or event["type"] in ("config", "checkpoint"):
            last = time.monotonic()
        return Action.SAVE if is_due else None

    return hook
