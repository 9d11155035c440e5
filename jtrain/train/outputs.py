"""What a run writes besides its events: checkpoints, `final/` and `best/`, which a later start checks and repairs."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.errors import UserError
from jtrain.events import Event, make_event
from jtrain.files import digest, unused_name
from jtrain.hf.load import file_tensors
from jtrain.messages import gib
from jtrain.parallel import processes
from jtrain.parameters import size_in_bytes
from jtrain.run import checkpoint_files, model_folders
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.directory import FORMAT_VERSION, RunDirectory
from jtrain.run.model_folders import describe_faults, describe_own_files, holds_model, manifest_or_empty
from jtrain.run.resume import LENGTH_KEYS, Progress, changed_training
from jtrain.stored import to_stored
from jtrain.train.job import Job
from jtrain.train.step import TrainState


@dataclass
class Outputs:
    """Writes the config, the assets, the checkpoints and the models of one run."""

    directory: RunDirectory
    checkpoints: Checkpoints
    job: Job
    identity: dict[str, Any]
    saves_in_background: bool
    """The host has room for a copy of the whole state, so that steps go on while it is written."""
    ended_as: dict[str, Any] | None = None
    """The header of the start that finished the run, as long as this one only reports on it."""
    awaits_final: bool = False
    """`final/` is of the last step, and yet is to be written again."""
    _assets: str | None = None

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def header(self) -> dict[str, Any]:
        """The fields of the log's `config` event, which are also a result's `facts`."""
        ended_as = self.ended_as or {}
        config = ended_as.get("config", self.job.resolved)
        own = {"format_version": FORMAT_VERSION, "config": config, "config_hash": digest(config)}
        return own | {"data_fingerprint": self.identity["data"]} | self.job.facts | ended_as

    def prepare(self) -> str | None:
        """Writes the config and the assets, and returns the version of those."""

        def write() -> str | None:
            self.directory.write_config(self.job.resolved)
            return self.job.write_assets(self.directory.assets_in_use())

        self._assets = processes.on_primary(write)
        return self._assets

    def begin(self, step: int) -> Event:
        """Makes the directory ready for training from `step`, and returns the `config` event."""

        def tidy() -> None:
            self.checkpoints.set_damaged_aside()
            if step == 0 and holds_model(self.directory.best):  # of a run that ended before its first checkpoint
                kept = self._keep_best("abandoned")
                messages.note(f"The run starts anew. An earlier start's best/ is kept as {kept}.")
                model_folders.remove_own_files(self.directory.best, are_copied=True)

        self.prepare()
        processes.on_primary(tidy)
        self.ended_as = None
        return make_event("config", step=step, **self.header)

    def require_space(self, kept_checkpoints: int, exports: int) -> None:
        """Refuses a run that could not finish, and warns of one that may fill the disk on its way."""
        one = size_in_bytes(self.job.step.state)
        free, least = shutil.disk_usage(self.path).free, one + self.job.export_bytes
        most = one * (kept_checkpoints + 1 - len(self.checkpoints.steps())) + exports * self.job.export_bytes
        remedy = "Free some space, or choose another training.output_dir"
        if free < least:
            raise UserError(
                f"{self.path} has {gib(free)} free, and a checkpoint and final/ need {gib(least)}. {remedy}."
            )
        if free < most:
            messages.warn(
                f"{self.path} has {gib(free)} free, and the run may need {gib(most)}. {remedy}, or keep fewer."
            )

    def start_saving(self, state: TrainState, progress: Progress, *, prune: bool) -> None:
        fixed = {
            "config": self.job.resolved,
            "identity": self.identity,
            "rounding": "stochastic",
            "assets": self._assets,
        }
        fixed |= {name: self.job.facts[name] for name in ("total_steps", "precision")}
        changing = {"progress": to_stored(progress), "val_loss": progress.val_loss_at(progress.step)}
        changing |= progress.ranking()
        self.checkpoints.start_saving(
            progress.step, to_stored(state), fixed | changing, prune, self.saves_in_background
        )

    def is_complete(self, step: int, is_over: bool) -> bool:
        """Whether the run has ended and `final/` is of this step. A hook's stop holds until the length changes."""
        manifest = processes.on_primary(lambda: manifest_or_empty(self.directory.final))
        has_ended = is_over or manifest.get("stopped_short_of") == self.job.total_steps
        return manifest.get("step") == step and has_ended and not self.awaits_final

    def write_final(self, state: TrainState, progress: Progress, by_hook: bool) -> None:
        facts = progress.facts() | {"val_data": progress.val_data, "train_loss": progress.loss}
        if progress.scoring:
            facts |= {"scoring": [progress.scoring, progress.scorers], "scored": progress.scored_at(progress.step)}
            facts["initial_metrics"] = progress.scored_at(0)["metrics"]
        facts |= {"stopped_short_of": self.job.total_steps} if by_hook else {}
        if processes.is_primary():
            self.directory.note_unsaved_end(self.job.resolved, self.identity)
        processes.failing_together(lambda: self.job.export(self.directory.final, state, facts))
        self.awaits_final = False

    def offer_best(self, state: TrainState, progress: Progress) -> None:
        """Writes `best/` if this step is the best so far, by what `evaluation.best` names."""
        if processes.on_primary(lambda: self._is_new_best(progress)):
            self.write_best(state, progress)

    def write_best(self, state: TrainState, progress: Progress) -> None:
        facts = progress.facts() | {"val_data": progress.val_data, "assets": self._assets} | progress.ranking()
        processes.failing_together(lambda: self.job.export(self.directory.best, state, facts))

    def _is_new_best(self, progress: Progress) -> bool:
        """Whether this step is to be `best/`. A model there that it has not beaten is first kept under another name."""
        # The record lives in `best/` itself, which may be newer than the checkpoint that a run resumes from.
        best = self.directory.best
        if not holds_model(best):
            return True
        manifest, faults = manifest_or_empty(best), model_folders.find_faults(best)
        if model_folders.is_broken(faults):
            kept = self._keep_best("damaged")
            messages.warn(
                f"In {best}, {describe_faults(faults)}. What is left is kept as {kept}, and best/ starts again from "
                f"step {progress.step}."
            )
        elif manifest.get("val_data") != progress.val_data or manifest.get("val_loss") is None:
            kept = self._keep_best("earlier")
            messages.note(
                f"best/ was chosen on other validation data, so its loss does not compare. It is kept as {kept}."
            )
        elif manifest.get("criterion") != progress.ranking().get("criterion"):
            kept = self._keep_best("earlier")
            messages.note(f"best/ was chosen by another measure, or on other answers. It is kept as {kept}.")
        else:
            cost, lowest = progress.cost_at(progress.step), checkpoint_files.cost_of(manifest)
            return cost is not None and (lowest is None or cost < lowest)
        return True

    def _keep_best(self, why: str) -> Path:
        """Copies `best/` to `best.WHY`. Unlike a rename, that never leaves it missing, or moves the user's files."""
        best = self.directory.best
        for kept in self.path.glob(f"best.{why}*/"):  # a crash may have followed the copy
            is_alike = manifest_or_empty(kept) == manifest_or_empty(best)
            if is_alike and describe_own_files(best).items() <= describe_own_files(kept).items():
                return kept
        kept = unused_name(self.path / f"best.{why}")
        model_folders.copy_own_files(best, kept)
        return kept

    def weights_reader(self, step: int) -> Callable[[], dict[str, np.ndarray]]:
        """The reader outlives the run, so it must not hold the job, and with it the device's memory."""
        path, folder, parameters = self.path, self.checkpoints.folder / str(step), self.job.parameters
        shapes = _model_arrays(self.job.step.state)

        def read() -> dict[str, np.ndarray]:
            if not folder.is_dir():
                raise UserError(f"Step {step} has no checkpoint in {path}. Call trainer.save() before leaving.")
            wanted = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
            on_host = Checkpoint(folder, {}).restore(wanted, alone=True)
            return dict(file_tensors(on_host["weights"] | on_host["variables"], parameters))

        return read


def final_manifest(directory: RunDirectory, progress: Progress) -> dict[str, Any]:
    """The manifest of `final/`. Empty unless that holds the model of this step."""
    manifest = processes.on_primary(lambda: manifest_or_empty(directory.final))
    return manifest if manifest.get("step") == progress.step else {}


def settle_validations(progress: Progress, job: Job, final: dict[str, Any]) -> None:
    """Forgets what was measured on other data or answers, and adds the validation that only `final/` has recorded."""
    val_data, progress.best_by = job.fingerprints.validation_data, job.best_by
    if progress.val_data != val_data:
        progress.val_data, progress.validations, progress.scored = val_data, [], []
    is_asked_anew = job.scoring not in (None, progress.scoring)
    outdated = [
        name for name, version in progress.scorers.items() if is_asked_anew or job.scorers.get(name, version) != version
    ]
    progress.forget_scores(outdated)
    progress.scorers = {name: progress.scorers[name] for name in progress.scorers if name not in outdated}
    progress.scorers.update(job.scorers)
    if is_asked_anew:
        progress.scoring, progress.first_answers = job.scoring, []
    is_in_final = job.scoring and final.get("scoring") == [progress.scoring, progress.scorers]
    if outdated and not is_in_final:
        cause = "The validation prompts or the generation keys have" if is_asked_anew else "A scorer's code has"
        also = " best/ and training.patience start anew." if job.best_by in outdated else ""
        messages.note(f"{cause} changed, so the earlier scores of {', '.join(outdated)} no longer count.{also}")
    if not val_data or final.get("val_data") != val_data:
        return
    if is_in_final:
        progress.add_validation(final.get("val_loss"), final["scored"])
        progress.add_first_scores({}, final["initial_metrics"])
    elif progress.val_loss_at(progress.step) is None:
        progress.add_validation(final.get("val_loss"), None)


def require_unchanged(
    directory: RunDirectory,
    checkpoint: Checkpoint,
    config: dict[str, Any],
    inputs: list[str],
    is_shorter: bool,
    why: str,
) -> None:
    """Refuses changes that would have trained another model, for a run with no step left.

    `inputs` have changed, and `why` explains a change that the user did not make. `is_shorter`: it is past its new end.
    """
    changes = changed_training(checkpoint.metadata["config"], config, same_identity=not inputs)
    ended_with = changed_training(directory.read_config(), config, same_identity=True)
    for name in LENGTH_KEYS:  # a shorter length may end a run early, but cannot take steps back once it has ended
        if not (is_shorter and name in ended_with):
            changes.pop(name, None)
    news = [f"{name} (was {old}, is now {new})" for name, (old, new) in changes.items()] + inputs
    if news:
        raise UserError(
            f"The run in {directory.path} has no step left after step {checkpoint.metadata['progress']['step']}, so "
            f"its model would not show these changes: {'; '.join(news)}.{why} To train with them from the start, "
            "choose another training.output_dir; to go on with them, raise training.max_steps, epochs or patience"
            f"{', and set training.allow_changed_inputs=true' if inputs else ''}."
        )


def reopen(outputs: Outputs, checkpoint: Checkpoint, state: TrainState, progress: Progress, over: bool) -> None:
    """Checks a finished run's `final/`, config and assets, and repairs them. Unless it is `over`, a hook stopped it."""
    directory, final = outputs.directory, final_manifest(outputs.directory, progress)
    if not final:
        messages.note(f"{directory.final} does not hold the model of step {progress.step}, so it is written now.")
        return
    lacks_metrics = not progress.scored_at(progress.step)["metrics"].keys() >= set(outputs.job.scorers)
    if progress.val_data and (progress.val_loss_at(progress.step) is None or lacks_metrics):
        if over:
            how = "scored by these metrics" if lacks_metrics else "validated on this data"
            messages.note(f"The run is complete, but not {how}. That is done now.")
            outputs.awaits_final = True
            return
        messages.note(f"The run is not validated on this data. Use `jtrain eval {directory.path}` with data.val.")

    def find_faults() -> dict[str, str]:
        if final.get("train_loss", progress.loss) != progress.loss:  # the run went back, and came here another way
            return {model_folders.MANIFEST: "of other weights"}
        return model_folders.find_faults(directory.final)

    def is_stale() -> bool:
        was_tried_otherwise = changed_training(directory.read_config(), outputs.job.resolved, same_identity=True)
        has_bad_assets = "architecture" in outputs.identity and not directory.assets.are_intact()
        return has_bad_assets or bool(was_tried_otherwise.keys() - {*LENGTH_KEYS})

    if processes.on_primary(is_stale):
        messages.note(f"config.json or assets/ in {directory.path} is not the finished run's, and is written again.")
        outputs.prepare()
    faults = processes.on_primary(find_faults)
    if faults:
        messages.warn(f"In {directory.final}, {describe_faults(faults)}. It is written again from the checkpoint.")
        outputs.write_final(state, progress, by_hook=not over)
        processes.on_primary(directory.note_saved_end)
    saved = {name: checkpoint.metadata[name] for name in ("config", "total_steps", "precision")}
    outputs.ended_as = (
        processes.on_primary(lambda: directory.config_event_before("complete", step=progress.step)) or saved
    )


def repair_best(outputs: Outputs, progress: Progress) -> None:
    """Writes a broken `best/` again, if its step still has a checkpoint that means the same under this config."""
    best = outputs.directory.best
    faults = processes.on_primary(lambda: model_folders.find_faults(best) if holds_model(best) else {})
    if not model_folders.is_broken(faults):
        return
    found = processes.on_primary(lambda: _best_checkpoint(outputs, progress))
    if found:
        checkpoint = Checkpoint(outputs.checkpoints.folder / str(found["progress"]["step"]), found)
        version = outputs.prepare()
        if found.get("assets", version) == version:
            messages.warn(f"In {best}, {describe_faults(faults)}. It is written again from {checkpoint.folder}.")
            arrays = checkpoint.restore(_model_arrays(outputs.job.step.state))
            state = outputs.job.step.state._replace(weights=arrays["weights"], variables=arrays["variables"])
            outputs.write_best(state, Progress.of(found))
            return
    messages.warn(f"In {best}, {describe_faults(faults)}, and no checkpoint has its weights. Do not use it.")


def _best_checkpoint(outputs: Outputs, progress: Progress) -> dict[str, Any] | None:
    """The metadata of the checkpoint that has the weights of `best/`, if there is one."""
    manifest = manifest_or_empty(outputs.directory.best)
    costs = [(progress.cost_at(step), step, loss) for step, _, loss in progress.validations if step]
    _, step, loss = min((entry for entry in costs if entry[0] is not None), default=(None, None, None))
    if "step" in manifest:
        step, loss = manifest["step"], manifest.get("val_loss")
    with contextlib.suppress(checkpoint_files.Damaged):
        saved = checkpoint_files.verify(outputs.checkpoints.folder / str(step))
        changes = changed_training(saved["config"], outputs.job.resolved, same_identity=True)
        has_same_inputs = all(outputs.identity.get(name) == value for name, value in saved["identity"].items())
        if saved["val_loss"] == loss and has_same_inputs and changes.keys() <= {*LENGTH_KEYS}:
            return saved
    return None


def _model_arrays(state: TrainState) -> dict[str, Any]:
    """The part of a state that makes the model, under its names in a checkpoint."""
    return {"weights": state.weights, "variables": state.variables}
