"""What entrenar's training specs have beyond our schema."""

from typing import Any

from jtrain import messages
from jtrain.errors import UserError

_OTHER_JOBS = {
    "quantize": "To train on a 4-bit base, set lora.quantize_base.",
    "merge": "To merge an adapter, run `jtrain export RUN_DIR OUT_DIR --merge`.",
    "publish": "Run `jtrain export`, and upload the folder with `hf upload`.",
    "entrenar": "A training spec has only the sections model, data, optimizer, training and lora.",
}
_MODES = {"causal_lm": "transformer", "regression": "tabular"}


def translate(written: dict[str, Any]) -> dict[str, Any]:
    """From dotted keys to ours. A key with no value keeps its default."""
    for name in written:
        if (section := name.partition(".")[0]) in _OTHER_JOBS:
            raise UserError(f"{section} is not a job of the training config. Remove it. {_OTHER_JOBS[section]}")
    values = dict(written)
    if "training.grad_clip" in values and values["training.grad_clip"] is None:
        values["training.grad_clip"] = 0
    if (mode := values.pop("training.mode", None)) is not None:
        wanted = _MODES.get(str(mode).strip().lower())
        if wanted is None:
            raise UserError(f"training.mode cannot be {mode!r}. Choose from: {', '.join(_MODES)}.")
        if wanted != str(values.get("model.mode") or "transformer").strip().lower():
            raise UserError(f"training.mode is {mode}, which needs model.mode: {wanted}. Make them agree.")
    if (segments := values.pop("training.checkpoints", None)) is not None:
        if not str(segments).isdecimal():
            raise UserError(f"training.checkpoints is a number of recompute segments, not {segments!r}.")
        if int(segments) and values.setdefault("memory.remat", "full") != "full":
            raise UserError("training.checkpoints means memory.remat: full, and that is set otherwise. Keep one.")
    if idle := [
        name for name in ("training.distributed.role", "training.distributed.backend") if values.pop(name, None)
    ]:
        messages.note(f"{' and '.join(idle)}: no meaning here. Rank 0 coordinates, and JAX chooses the backend.")
    return values
