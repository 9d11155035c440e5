"""Whether a checkpoint can be continued under a config, and from where."""

import json
from typing import Any

from jtrain import messages
from jtrain.assemble.recipe import Recipe
from jtrain.config.keys import flatten
from jtrain.config.schema import Settings
from jtrain.data.feed import Feed
from jtrain.errors import UserError
from jtrain.train.checkpoints import Checkpoint
from jtrain.train.progress import Progress

# Paths may differ after a move; their contents are compared instead.
_QUIET_KEYS = ("training.output_dir", "training.allow_changed_inputs", "model.path", "model.revision", "data.train")


def run_identity(recipe: Recipe, feed: Feed, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """What a checkpoint's arrays and cursor mean."""
    training, own = recipe.settings.training, recipe.identity(checkpoint)
    common = {
        "base": recipe.fingerprints.model_weights,
        "data": recipe.fingerprints.training_data,
        "order": [*own["order"], training.shuffle, training.seed if training.shuffle else None],
        "rows": feed.epoch_length,
    }
    return json.loads(json.dumps(own | common))


def resumed_progress(checkpoint: Checkpoint, identity: dict[str, Any], settings: Settings) -> Progress:
    saved, progress = checkpoint.metadata["identity"], Progress(**checkpoint.metadata["progress"])
    elsewhere = "or choose another training.output_dir."
    if saved["shapes"] != identity["shapes"]:
        raise UserError(
            f"{checkpoint.folder} holds weights of other shapes: the model, data.add_tokens, lora.rank or "
            f"lora.target_modules has changed. Change it back, {elsewhere}"
        )
    if saved["moments"] != identity["moments"]:
        raise UserError(f"{checkpoint.folder} holds the state of another optimizer. Change it back, {elsewhere}")
    descriptions = {
        "base": "the base model's weights",
        "architecture": "the model's config",
        "lora_scale": "the scale of the adapters (lora.alpha or lora.use_rslora)",
        "quantisation": "the base's quantisation (lora.quantize_base or lora.double_quantize)",
        "data": "the training data (its file, tokenizer, chat template or targets)",
        "order": "the order of the rows (packing, length, shuffling, seed, split, mixture or curriculum)",
    }
    changed = [name for name in descriptions if saved.get(name) != identity.get(name)]
    if changed:
        news = f"Changed since step {progress.step} was saved: {'; '.join(descriptions[name] for name in changed)}."
        if "data" in changed and saved.get("reading", 1) < identity.get("reading", 1):
            news += (
                " The run was begun by an earlier jtrain, whose reading of some data has since been corrected, so "
                "the same files may now give other tokens or targets. `jtrain prepare` shows them."
            )
        if not settings.training.allow_changed_inputs:
            raise UserError(f"{news} To go on regardless, set training.allow_changed_inputs=true; {elsewhere}")
        messages.warn(f"{news} Going on, as training.allow_changed_inputs asks.")
    if ("data" in changed or "order" in changed) and settings.training.curriculum:
        progress.cursor = progress.step
    elif "data" in changed or "order" in changed:
        epochs_done = progress.cursor // saved["rows"] if saved["rows"] > 1 else 0
        progress.cursor = epochs_done * identity["rows"]
        messages.note(f"Epoch {epochs_done + 1} starts at the first of the new rows.")
    if changed:
        progress.changed_at = [progress.step, progress.cursor]
    return progress


def announce_changes(checkpoint: Checkpoint, config: dict[str, Any], total_steps: int) -> None:
    before = dict(flatten(checkpoint.metadata["config"]))
    for name, value in flatten(config):
        if name in before and before[name] != value and name not in _QUIET_KEYS:
            messages.note(f"{name} was {before[name]}, and is now {value}.")
    if (planned := checkpoint.metadata["total_steps"]) != total_steps:
        messages.note(
            f"The run had {planned} steps and now has {total_steps}; the learning rate follows the new total."
        )
