"""TensorBoard and Weights & Biases. Their libraries are slow to import, so that happens at the first event."""

import uuid
from pathlib import Path
from typing import Any

from jtrain.events import ENDINGS, Event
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
    def __init__(self, folder: Path, interval: int) -> None:
        self._folder, self._interval = folder, interval
        self._run: Any = None
        self._has_failed = False

    def record(self, event: Event) -> None:
        if event["type"] == "config":
            self._start(event["config"])
        if event["type"] in ENDINGS:
            self._has_failed, self._run.summary["status"] = event["type"] == "failed", event["type"]
        if is_logged(event, self._interval) and (metrics := metrics_of(event)):
            self._run.log(metrics | {"step": event["step"]})

    def _start(self, config: dict[str, Any]) -> None:
        import wandb

        id_file, tracking = self._folder / "wandb_id", config["tracking"]
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex)
        self._run = wandb.init(
            project=tracking["wandb_project"],
            group=tracking["experiment"],
            name=self._folder.name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=self._folder,
            config=config,
            settings=wandb.Settings(console="off"),
        )
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back after a rollback

    def flush(self) -> None:
        """The library has its own thread."""

    def close(self) -> None:
        self._run.finish(int(self._has_failed))
