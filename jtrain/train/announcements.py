"""The events that follow from a step's report: what the guards did, and where epochs begin and end."""

from jtrain.events import Event, make_event
from jtrain.optim.guards import Verdict
from jtrain.train.listeners import Listeners
from jtrain.train.progress import Progress
from jtrain.train.reports import StepReport, perplexity


def guard_event(report: StepReport, verdict: Verdict) -> Event | None:
    values = {"step": report.step, "loss": report.loss, "grad_norm": report.grad_norm}
    allowed_norm = float(verdict.factor) * report.grad_norm
    if not verdict.finite:
        return make_event("skip", **values, reason="the loss or the gradient is not finite")
    if verdict.outlier:
        loss_z, norm_z = verdict.outlier_z.tolist()
        scores = {"loss_z": loss_z, "grad_norm_z": norm_z, "relearning": bool(verdict.relearning)}
        return make_event("outlier", **values, **scores, damped_to=None if report.skipped else allowed_norm)
    if verdict.factor < 1:
        return make_event("zclip", **values, z=float(verdict.zclip_z), clipped_to=allowed_norm)
    return None


def count_guarded_step(progress: Progress, event: Event) -> None:
    name = "clipped" if event["type"] == "zclip" else "skipped" if event.get("damped_to") is None else "damped"
    progress.guarded_steps[name] = progress.guarded_steps.get(name, 0) + 1


class EpochTally:
    """The sums live in `Progress`, so that an epoch's mean survives a resume."""

    def __init__(self, listeners: Listeners, is_language: bool) -> None:
        self._listeners, self._is_language = listeners, is_language

    def enter(self, progress: Progress, epoch: int, now: float) -> None:
        if progress.epoch and progress.epoch["number"] != epoch:
            self.leave(progress, now, is_whole=False)
        if progress.epoch is None:
            progress.epoch = {"number": epoch, "loss": 0.0, "targets": 0, "began": now}
            self._listeners.emit("epoch_start", step=progress.step, epoch=epoch)

    def add(self, progress: Progress, report: StepReport, is_last: bool) -> None:
        if progress.epoch and not report.skipped:
            progress.epoch["loss"] += report.loss * report.targets
            progress.epoch["targets"] += report.targets
        if is_last:
            self.leave(progress, report.elapsed_s, is_whole=True)

    def leave(self, progress: Progress, now: float, is_whole: bool) -> None:
        sums, progress.epoch = progress.epoch, None
        if sums:
            mean = sums["loss"] / sums["targets"] if sums["targets"] else float("nan")
            fields = {"mean_loss": mean, "perplexity": perplexity(mean) if self._is_language else None}
            times = {"time_s": now - sums["began"], "whole": is_whole}
            self._listeners.emit("epoch_end", step=progress.step, epoch=sums["number"], **fields, **times)
