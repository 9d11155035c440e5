"""TensorBoard and Weights & Biases. Their libraries are slow to import, so that happens at the first event."""

import os
from pathlib import Path
from typing import Any, ClassVar

from jtrain import messages
from jtrain.events import ENDINGS, Event
from jtrain.files import write_text
from jtrain.trackers.log import is_logged
from jtrain.trackers.metrics import metrics_of, rewinds_to


class TensorBoard:
    def __init__(self, folder: Path, interval: int) -> None:
        self._folder, self._interval = folder, interval
        self._writer: Any = None

    def record(self, event: Event) -> None:
        if (step := rewinds_to(event)) is not None:
            from tensorboardX import SummaryWriter

            self.close()
            suffix = f".{event['timestamp']}"  # its own name is the same within a second
            self._writer = SummaryWriter(str(self._folder), purge_step=step and step + 1, filename_suffix=suffix)
        if is_logged(event, self._interval):
            for name, value in metrics_of(event).items():
                self._writer.add_scalar(name, value, event["step"], event["timestamp"] / 1000)
        if event["type"] == "sample":  # indented, so that Markdown leaves it as it is
            text = f"{event['prompt']}\n\n{event['text']}".replace("\n", "\n    ")
            self._writer.add_text("samples", f"    {text}", event["step"])

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    """Logs to the run that the user has open, and leaves it open. Without one, it starts and finishes its own."""

    _own_runs: ClassVar[list[Any]] = []
    """The open ones of all trainers in this process."""

    def __init__(self, folder: Path, interval: int) -> None:
        self._folder, self._interval = folder, interval
        self._run: Any = None
        self._has_failed = False
        self._metrics: set[str] = set()

    def record(self, event: Event) -> None:
        if event["type"] == "config":
            self._start(event["config"])
        if event["type"] in ENDINGS and self._run in self._own_runs:
            self._has_failed, self._run.summary["status"] = event["type"] == "failed", event["type"]
        if is_logged(event, self._interval) and (metrics := metrics_of(event)):
            for name in metrics.keys() - self._metrics:  # one by one, so that the user's metrics keep their axes
                self._run.define_metric(name, step_metric="step")  # W&B's own counter cannot go back after a rollback
            self._metrics.update(metrics)
            self._run.log(metrics | {"step": event["step"]})

    def _start(self, config: dict[str, Any]) -> None:
        import wandb

        if wandb.run is None or wandb.run in self._own_runs:
            self._run = self._new_run(config)
            self._own_runs.append(self._run)
        else:
            self._run = wandb.run
            self._run.config.update({"jtrain": config}, allow_val_change=True)
            messages.note(f"Logging to the Weights & Biases run that is already open, {self._run.id}.")

    def _new_run(self, config: dict[str, Any]) -> Any:
        """An argument of `wandb.init` would override its variable, so each is read here first."""
        import wandb

        id_file, tracking = self._folder / "wandb_id", config["tracking"]
        project = os.environ.get("WANDB_PROJECT") or tracking["wandb_project"]
        if project != tracking["wandb_project"]:
            messages.note(
                f"WANDB_PROJECT is set, so the run is logged to {project}, not to {tracking['wandb_project']}."
            )
        run_id, resume = _run_to_continue(id_file)
        run = wandb.init(
            project=project,
            group=os.environ.get("WANDB_RUN_GROUP") or tracking["experiment"],
            name=os.environ.get("WANDB_NAME") or self._folder.name,
            id=run_id,
            resume=resume,
            dir=os.environ.get("WANDB_DIR") or self._folder,
            config=config,
            # Alone, it becomes `wandb.run`, for hooks that call `wandb.log`. Beside another, it must leave that be.
            reinit="create_new" if wandb.setup().most_recent_active_run else None,
            settings=wandb.Settings(console=os.environ.get("WANDB_CONSOLE") or "off"),
        )
        if not run.disabled:
            write_text(id_file, run.id)
        return run

    def flush(self) -> None:
        """The library has its own thread."""

    def close(self) -> None:
        if self._run in self._own_runs:
            self._own_runs.remove(self._run)
            self._run.finish(int(self._has_failed))


def _run_to_continue(id_file: Path) -> tuple[str | None, str | None]:
    """The `id` and `resume` for `wandb.init`: the user's, or those that go on with this directory's run."""
    run_id, resume = os.environ.get("WANDB_RUN_ID") or None, os.environ.get("WANDB_RESUME") or None
    if resume == "never" or os.environ.get("WANDB_RESUME_FROM") or os.environ.get("WANDB_FORK_FROM"):
        return run_id, resume
    stored = id_file.read_text().strip() if id_file.exists() else None
    return run_id or stored or None, resume or "allow"
