"""Actions at fixed intervals."""

from jtrain.events import Action, Event, Hook


def every(steps: int, action: Action) -> Hook:
    """0 steps means never."""

    def hook(event: Event) -> Action | None:
        return action if steps and event["type"] == "step" and event["step"] % steps == 0 else None

    return hook
