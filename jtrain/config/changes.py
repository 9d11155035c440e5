"""Which differences between two resolved configs would give another model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jtrain.config.keys import KEYS, flatten
from jtrain.files import input_digest

LENGTH_KEYS = ("training.epochs", "training.max_steps")

_HOW_IT_RUNS = (
    *("tracking.", "sharding.", "kernels.", "memory.remat", "memory.offload", "training.deterministic"),
    *("training.distributed.", "training.output_dir", "training.allow_changed_inputs", "training.patience"),
    *("training.log_interval", "training.eval_interval", "training.profile_interval", "training.keep_interval"),
    *("training.save_interval", "training.save_minutes", "training.max_checkpoints"),
)
_IN_THE_IDENTITY = (
    *("model.path", "model.revision", "model.config", "model.architecture.", "training.curriculum"),
    *("data.train", "data.mixture", "data.input_column", "data.output_column", "data.encoding", "data.max_records"),
    *("data.skip_bad_records", "data.train_on", "data.overlong"),
    *("lora.rank", "lora.alpha", "lora.use_rslora", "lora.target_modules", "lora.double_quantize"),
)
"""A checkpoint's identity has what these lead to, and that decides."""
_STEP_KEYS = ("data.batch_size", "training.gradient_accumulation")


def changed_training(
    before: Mapping[str, Any], after: Mapping[str, Any], *, same_identity: bool
) -> dict[str, tuple[Any, Any]]:
    """The keys that bear on the weights, each with both values. One that `before` lacks is newer than it."""
    old, new = dict(flatten(before)), dict(flatten(after))
    has_same_step = len({values[_STEP_KEYS[0]] * values[_STEP_KEYS[1]] for values in (old, new)}) == 1

    def is_harmless(name: str) -> bool:
        if name.startswith(_HOW_IT_RUNS) or name == "data.val" or (name in _STEP_KEYS and has_same_step):
            return True
        has_moved = KEYS[name].rules.is_path and all(str(values[name]).startswith("/") for values in (old, new))
        if has_moved and name == "lora.adapter" and (first := _adapter_digests(old[name])):
            has_moved = first == _adapter_digests(new[name])  # the identity does not have it
        return same_identity and (has_moved or name.startswith(_IN_THE_IDENTITY))

    differing = (name for name in new if name in old and old[name] != new[name])
    return {name: (old[name], new[name]) for name in differing if not is_harmless(name)}


def _adapter_digests(folder: str) -> list[str]:
    return [input_digest(path) for path in sorted(Path(folder).glob("adapter_model*.safetensors"))]
