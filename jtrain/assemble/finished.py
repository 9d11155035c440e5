"""Starting a run that has no step left, or whose `final/` or `best/` is damaged."""

import contextlib
from typing import Any

from jtrain import messages
from jtrain.config.changes import LENGTH_KEYS, changed_training
from jtrain.errors import UserError
from jtrain.parallel import processes
from jtrain.train import manifest, stamps
from jtrain.train.checkpoints import Checkpoint
from jtrain.train.outputs import Outputs
from jtrain.train.progress import Progress
from jtrain.train.run_directory import RunDirectory
from jtrain.train.step import TrainState


def final_stamp(directory: RunDirectory, progress: Progress) -> dict[str, Any]:
    """Empty unless `final/` is of this step."""
    stamp = processes.on_primary(lambda: stamps.readable_stamp(directory.final))
    return stamp if stamp.get("step") == progress.step else {}


def settle_validations(progress: Progress, val_data: str | None, final: dict[str, Any]) -> None:
    """Losses on other data are forgotten. Only `final/` has the one that was measured after the last checkpoint."""
    if progress.val_data != val_data:
        progress.val_data, progress.validations = val_data, []
    if val_data and final.get("val_data") == val_data and progress.val_loss_at(progress.step) is None:
        progress.validations.append([progress.step, progress.tokens, final.get("val_loss")])


def require_unchanged(
    directory: RunDirectory,
    checkpoint: Checkpoint,
    config: dict[str, Any],
    inputs: list[str],
    is_shorter: bool,
    why: str,
) -> None:
    """For a run with no step left. `inputs` are those that have changed; `is_shorter`, it is past its new end.

    `why` explains a change that the user did not make.
    """
    changes = changed_training(checkpoint.metadata["config"], config, same_identity=not inputs)
    ended_with = changed_training(directory.read_config(), config, same_identity=True)
    for name in LENGTH_KEYS:  # a shorter length may end a run early, but cannot take steps back once it has ended
        if not (is_shorter and name in ended_with):
            changes.pop(name, None)
    if news := [*(f"{name} (was {old}, is now {new})" for name, (old, new) in changes.items()), *inputs]:
        raise UserError(
            f"The run in {directory.path} has no step left after step {checkpoint.metadata['progress']['step']}, so "
            f"its model would not show these changes: {'; '.join(news)}.{why} To train with them from the start, "
            "choose another training.output_dir; to go on with them, raise training.max_steps, epochs or patience"
            f"{', and set training.allow_changed_inputs=true' if inputs else ''}."
        )


def reopen(outputs: Outputs, checkpoint: Checkpoint, state: TrainState, progress: Progress, over: bool) -> None:
    """Sees to it that what a finished run reports is on disk, and true. Unless it is `over`, a hook has stopped it."""
    directory, final = outputs.directory, final_stamp(outputs.directory, progress)
    if not final:
        messages.note(f"{directory.final} does not hold the model of step {progress.step}, so it is written now.")
        return
    if progress.val_data and progress.val_loss_at(progress.step) is None:
        if over:
            messages.note("The run is complete, but not validated on this data. That is done now.")
            outputs.awaits_final = True
            return
        messages.note(f"The run is not validated on this data. Use `jtrain eval {directory.path}` with data.val.")

    def find_faults() -> dict[str, str]:
        if final.get("train_loss", progress.loss) != progress.loss:  # the run went back, and came here another way
            return {stamps.STAMP: "of other weights"}
        return stamps.find_faults(directory.final)

    def is_stale() -> bool:
        was_tried_otherwise = changed_training(directory.read_config(), outputs.config, same_identity=True)
        has_bad_assets = "architecture" in outputs.identity and not directory.assets.are_intact()
        return has_bad_assets or bool(was_tried_otherwise.keys() - {*LENGTH_KEYS})

    if processes.on_primary(is_stale):
        messages.note(f"config.json or assets/ in {directory.path} is not the finished run's, and is written again.")
        outputs.prepare()
    if faults := processes.on_primary(find_faults):
        messages.warn(f"In {directory.final}, {stamps.in_words(faults)}. It is written again from the checkpoint.")
        outputs.write_final(state, progress, by_hook=not over)
        processes.on_primary(directory.note_saved_end)
    saved = {name: checkpoint.metadata[name] for name in ("config", "total_steps", "precision")}
    outputs.ended_as = processes.on_primary(lambda: directory.start_before("complete", step=progress.step)) or saved


def mend_best(outputs: Outputs, progress: Progress) -> None:
    """Writes a broken `best/` again, if its step still has a checkpoint that means the same under this config."""
    best = outputs.directory.best
    faults = processes.on_primary(lambda: stamps.find_faults(best) if stamps.holds_model(best) else {})
    if not stamps.is_broken(faults):
        return
    if found := processes.on_primary(lambda: _best_checkpoint(outputs, progress)):
        checkpoint = Checkpoint(outputs.checkpoints.folder / str(found["progress"]["step"]), found)
        version = outputs.prepare()
        if found.get("assets", version) == version:
            messages.warn(f"In {best}, {stamps.in_words(faults)}. It is written again from {checkpoint.folder}.")
            arrays = checkpoint.restore({"weights": outputs.shapes.weights, "variables": outputs.shapes.variables})
            outputs.write_best(outputs.shapes._replace(**arrays), Progress(**found["progress"]))
            return
    messages.warn(f"In {best}, {stamps.in_words(faults)}, and no checkpoint has its weights. Do not use it.")


def _best_checkpoint(outputs: Outputs, progress: Progress) -> dict[str, Any] | None:
    """The metadata of the one with the weights of `best/`."""
    stamp = stamps.readable_stamp(outputs.directory.best)
    seen = [(loss, step) for step, _, loss in progress.validations if step and loss is not None]
    loss, step = (stamp.get("val_loss"), stamp["step"]) if "step" in stamp else min(seen, default=(None, None))
    with contextlib.suppress(manifest.Damaged):
        saved = manifest.verify(outputs.checkpoints.folder / str(step))
        changes = changed_training(saved["config"], outputs.config, same_identity=True)
        has_same_inputs = all(outputs.identity.get(name) == value for name, value in saved["identity"].items())
        if saved["val_loss"] == loss and has_same_inputs and changes.keys() <= {*LENGTH_KEYS}:
            return saved
    return None
