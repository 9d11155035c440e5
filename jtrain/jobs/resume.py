"""Whether a checkpoint can be continued under a config, and from where."""

import json
from typing import Any

from jtrain import messages
from jtrain.config.keys import flatten
from jtrain.config.schema import Settings
from jtrain.data.batches import BatchSource
from jtrain.errors import UserError
from jtrain.jobs.recipe import Recipe
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.resume import Progress

# Paths may differ after a move; their contents are compared instead.
_QUIET_KEYS = ("training.output_dir", "training.allow_changed_inputs", "model.path", "model.revision", "data.train")
_ELSEWHERE = "or choose another training.output_dir."


def run_identity(recipe: Recipe, feed: BatchSource, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """What a checkpoint's arrays and cursor mean."""
    training, own = recipe.settings.training, recipe.identity(checkpoint)
    common = {
        "base": recipe.fingerprints.model_weights,
        "data": recipe.fingerprints.training_data,
        "order": [*own["order"], training.shuffle, training.seed if training.shuffle else None],
        "rows": feed.epoch_length,
    }
    return json.loads(json.dumps(own | common))


def changed_inputs(checkpoint: Checkpoint, identity: dict[str, Any]) -> dict[str, str]:
    """Those that have changed since the checkpoint, each in words. Refuses what it cannot be continued with at all."""
    saved = checkpoint.metadata["identity"]
    if saved["shapes"] != identity["shapes"]:
        raise UserError(
            f"{checkpoint.folder} holds weights of other shapes: the model, data.add_tokens, lora.rank or "
            f"lora.target_modules has changed. Change it back, {_ELSEWHERE}"
        )
    if saved["moments"] != identity["moments"]:
        raise UserError(f"{checkpoint.folder} holds the state of another optimizer. Change it back, {_ELSEWHERE}")
    descriptions = {
        "base": "the base model's weights",
        "architecture": "the model's config",
        "lora_scale": "the scale of the adapters (lora.alpha or lora.use_rslora)",
        "quantisation": "the base's quantisation (lora.quantize_base or lora.double_quantize)",
        "data": "the training data (its file, tokenizer, chat template or targets)",
        "order": "the order of the rows (packing, length, shuffling, seed, split, mixture or curriculum)",
    }
    return {name: words for name, words in descriptions.items() if saved.get(name) != identity.get(name)}


def resumed_progress(
    checkpoint: Checkpoint, identity: dict[str, Any], changed: dict[str, str], settings: Settings
) -> Progress:
    saved, progress = checkpoint.metadata["identity"], Progress(**checkpoint.metadata["progress"])
    if ("data" in changed or "order" in changed) and settings.training.curriculum:
        progress.cursor = progress.step
    elif "data" in changed or "order" in changed:
        epochs_done = progress.cursor // saved["rows"] if saved["rows"] > 1 else 0
        progress.cursor = epochs_done * identity["rows"]
    if changed:
        progress.changed_at = [progress.step, progress.cursor]
        progress.spike = None  # its losses were measured on the old inputs
    return progress


def explain_reading(checkpoint: Checkpoint, identity: dict[str, Any], changed: dict[str, str]) -> str:
    if "data" not in changed or checkpoint.metadata["identity"].get("reading", 1) >= identity.get("reading", 1):
        return ""
    return (
        " The run was begun by an earlier jtrain, whose reading of some data has since been corrected, so "
        "the same files may now give other tokens or targets. `jtrain prepare` shows them."
    )


def require_consent(
    checkpoint: Checkpoint, identity: dict[str, Any], changed: dict[str, str], settings: Settings, progress: Progress
) -> None:
    """To go on with inputs that have changed."""
    news = f"Changed since step {progress.step} was saved: {'; '.join(changed.values())}."
    news += explain_reading(checkpoint, identity, changed)
    if not settings.training.allow_changed_inputs:
        raise UserError(f"{news} To go on regardless, set training.allow_changed_inputs=true; {_ELSEWHERE}")
    messages.warn(f"{news} Going on, as training.allow_changed_inputs asks.")
    if ("data" in changed or "order" in changed) and not settings.training.curriculum:
        messages.note(f"Epoch {progress.cursor // identity['rows'] + 1} starts at the first of the new rows.")


def announce_changes(checkpoint: Checkpoint, config: dict[str, Any], total_steps: int) -> None:
    before = dict(flatten(checkpoint.metadata["config"]))
    for name, value in flatten(config):
        if name in before and before[name] != value and name not in _QUIET_KEYS:
            messages.note(f"{name} was {before[name]}, and is now {value}.")
    if (planned := checkpoint.metadata["total_steps"]) != total_steps:
        messages.note(
            f"The run had {planned} steps and now has {total_steps}; the learning rate follows the new total."
        )
