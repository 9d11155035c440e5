"""The config keys that have an effect on a model once training is over, by command."""

from collections.abc import Mapping, Sequence
from typing import Any

from jtrain.config.keys import KEYS, TEMPLATE_VARS
from jtrain.errors import UserError

_BASE = ("model.path", "model.revision")  # where an adapter's base is now
_RECORDS = ("data.input_column", "data.output_column", "data.encoding", "data.skip_bad_records")
_VALIDATION = ("data.val", *_RECORDS, "data.seq_len", "data.train_on", "data.overlong")
_RUNNING = (
    *(*_BASE, "data.chat_template", TEMPLATE_VARS, "data.system"),
    *("training.mixed_precision", "kernels.attention", "kernels.nf4", "kernels.experts", "sharding.zero_stage"),
    *(name for name in KEYS if name.startswith("generation.")),
)
_BY_USE = {
    "eval": (
        *_RUNNING,
        *_VALIDATION,
        "data.batch_size",
        "evaluation.metrics",
        "evaluation.max_records",
        "training.seed",
    ),
    "generate": _RUNNING,
    "generate from a file": (*_RUNNING, *_RECORDS),
    "export": _BASE,
    "merge": (*_BASE, *_VALIDATION),
}
_OF_A_FOLDER = ("lora.quantize_base", "lora.double_quantize", "training.allow_changed_inputs")
"""A run has settled these."""
_OF_THE_LOSS = tuple(f"objective.{name}" for name in ("name", "reference", "teacher", "rewards", "reward_weights"))


def keys_for(use: str, is_run: bool) -> tuple[str, ...]:
    if not is_run:
        return (*_BY_USE[use], *_OF_A_FOLDER)
    return (*_BY_USE[use], *_OF_THE_LOSS) if use == "eval" else _BY_USE[use]


def require_only(overrides: Mapping[str, Any], allowed: Sequence[str], purpose: str) -> None:
    """Refuses an override that would have no effect on the command."""
    for name in overrides:
        if name not in allowed:
            remedy = f"These do: {', '.join(allowed)}." if allowed else "Leave it out."
            raise UserError(f"{name} has no effect on {purpose}. {remedy}")
