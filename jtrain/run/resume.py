"""Resuming a run: the progress that a checkpoint holds, and whether it can be continued under a config."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from jtrain import messages
from jtrain.config.keys import KEYS, flatten
from jtrain.config.schema import DistributedSettings, Settings
from jtrain.data.dataset_folders import matches_on_disk
from jtrain.errors import UserError
from jtrain.files import input_digest
from jtrain.run.checkpoints import Checkpoint
from jtrain.stored import StoredAs, from_stored

LENGTH_KEYS = ("training.epochs", "training.max_steps")

_HOW_IT_RUNS = (
    *("tracking.", "sharding.", "kernels.", "memory.remat", "memory.offload", "training.deterministic"),
    *("training.distributed.", "training.output_dir", "training.allow_changed_inputs", "training.patience"),
    *("training.log_interval", "training.eval_interval", "training.profile_interval", "training.keep_interval"),
    *("training.save_interval", "training.save_minutes", "training.max_checkpoints", "generation.", "evaluation."),
)
_IN_THE_IDENTITY = (
    *("model.path", "model.revision", "model.config", "model.architecture.", "training.curriculum"),
    *("data.train", "data.mixture", "data.input_column", "data.output_column", "data.encoding", "data.max_records"),
    *("data.skip_bad_records", "data.train_on", "data.overlong"),
    *("lora.rank", "lora.alpha", "lora.use_rslora", "lora.target_modules", "lora.double_quantize"),
)
"""A checkpoint's identity has what these lead to, and that decides."""
_STEP_KEYS = ("data.batch_size", "training.gradient_accumulation")
# Paths may differ after a move; their contents are compared instead.
_QUIET_KEYS = ("training.output_dir", "training.allow_changed_inputs", "model.path", "model.revision", "data.train")
_ELSEWHERE = "or choose another training.output_dir."


@dataclass
class Progress:
    """What a checkpoint holds besides arrays."""

    step: Annotated[int, StoredAs("step")] = 0
    cursor: Annotated[int, StoredAs("cursor")] = 0
    tokens: Annotated[int, StoredAs("tokens")] = 0
    elapsed_s: Annotated[float, StoredAs("elapsed_s")] = 0.0
    loss: Annotated[float | None, StoredAs("loss")] = None
    val_data: Annotated[str | None, StoredAs("val_data")] = None
    """The fingerprint of what `validations` were measured on."""
    validations: Annotated[list[list], StoredAs("validations")] = field(default_factory=list)
    """Step, tokens and loss of each."""
    epoch: Annotated[dict[str, Any] | None, StoredAs("epoch")] = None
    """The sums of the epoch that is under way."""
    passed_over: Annotated[list[list[int]], StoredAs("passed_over")] = field(default_factory=list)
    """The first and last step of each stretch that a rollback has left out."""
    hooks: Annotated[dict[str, str], StoredAs("hooks")] = field(default_factory=dict)
    """Each one's state as JSON text, which unlike the manifest may hold an infinity."""
    changed_at: Annotated[list[int] | None, StoredAs("changed_at")] = None
    """The step and cursor from which the run went on with other inputs. No rollback goes behind it."""
    spike: Annotated[dict[str, Any] | None, StoredAs("spike")] = None
    """The fields of the `Spike` that the run has gone back from, until its cause is known."""
    gave_way: Annotated[list[int], StoredAs("gave_way")] = field(default_factory=list)
    """The first step of each spike that was harder data, and is trained on."""
    slowdowns: Annotated[list[dict[str, float]], StoredAs("slowdowns")] = field(default_factory=list)
    """After which `step` the rate is multiplied by which `factor`, and the `lr` that was too high."""
    guarded_steps: Annotated[dict[str, int], StoredAs("guarded_steps")] = field(default_factory=dict)
    """How many were `skipped`, `damped` and `clipped`."""
    scoring: Annotated[str | None, StoredAs("scoring")] = None
    """The fingerprint of the prompts and the generation settings that the metrics were taken on."""
    scored: Annotated[list[dict[str, Any]], StoredAs("scored")] = field(default_factory=list)
    """The `step`, `token_accuracy`, `metrics` and `difference` of each validation."""
    first_scores: Annotated[dict[str, list], StoredAs("first_scores")] = field(default_factory=dict)
    """Each scorer's for each record before training, to pair later ones with."""
    first_answers: Annotated[list[list], StoredAs("first_answers")] = field(default_factory=list)
    """The ids and the finish reason of each, for a scorer that is added or mended later."""
    scorers: Annotated[dict[str, str | None], StoredAs("scorers")] = field(default_factory=dict)
    """The version of each."""
    owes_validation: Annotated[bool, StoredAs("owes_validation")] = False
    """That of this step has failed."""
    best_by: Annotated[str, StoredAs("best_by")] = "loss"
    """`evaluation.best`."""
    rollout: Annotated[dict[str, Any] | None, StoredAs("rollout")] = None
    """The completions that the next step trains on again. The weights that sampled them are gone."""

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "Progress":
        """From a checkpoint's metadata."""
        return from_stored(cls, metadata["progress"])

    def is_just_changed(self) -> bool:
        return self.changed_at is not None and self.changed_at[0] == self.step

    def val_loss_at(self, step: int) -> float | None:
        return next((loss for at, _, loss in self.validations if at == step), None)

    def facts(self) -> dict[str, Any]:
        """What an exported model says about itself."""
        losses = {"initial_val_loss": self.val_loss_at(0), "val_loss": self.val_loss_at(self.step)}
        return {"step": self.step, "tokens": self.tokens, **losses}

    def scored_at(self, step: int) -> dict[str, Any]:
        nothing: dict[str, Any] = {"token_accuracy": None, "metrics": {}, "difference": {}}
        return next((entry for entry in self.scored if entry["step"] == step), nothing)

    def add_validation(self, loss: float | None, scored: Mapping[str, Any] | None) -> None:
        """Of the present step, in the place of an earlier one."""
        self.validations = [entry for entry in self.validations if entry[0] != self.step]
        self.validations.append([self.step, self.tokens, loss])
        self.owes_validation = False
        self.scored = [entry for entry in self.scored if entry["step"] != self.step]
        self.scored += [{**scored, "step": self.step}] if scored else []

    def keep_validations_of(self, later: "Progress") -> None:
        """For a run that goes back to this step."""
        self.val_data, self.scoring, self.best_by = later.val_data, later.scoring, later.best_by
        self.validations = [entry for entry in later.validations if entry[0] <= self.step]
        self.scored = [entry for entry in later.scored if entry["step"] <= self.step]
        self.first_scores, self.first_answers, self.scorers = later.first_scores, later.first_answers, later.scorers

    def forget_scores(self, names: Collection[str]) -> None:
        def without(by_name: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_name.items() if name not in names}

        self.first_scores = without(self.first_scores)
        self.scored = [each | {part: without(each[part]) for part in ("metrics", "difference")} for each in self.scored]

    def add_first_scores(self, scores: dict[str, list], metrics: dict[str, Any]) -> None:
        self.first_scores = self.first_scores | scores
        first = self.scored_at(0) | {"step": 0, "metrics": self.scored_at(0)["metrics"] | metrics}
        self.scored = [first, *(entry for entry in self.scored if entry["step"])]

    def cost_at(self, step: int) -> float | None:
        """What `evaluation.best` names, with the sign that makes lower better."""
        if self.best_by == "loss":
            return self.val_loss_at(step)
        scored = self.scored_at(step)
        value = scored.get(self.best_by) if self.best_by == "token_accuracy" else None
        value = scored["metrics"].get(self.best_by, {}).get("mean", value)
        return None if value is None else -value

    def ranking(self) -> dict[str, Any]:
        """For a checkpoint and for `best/`, unless the loss decides. Only costs of one `criterion` compare."""
        if self.best_by == "loss":
            return {}
        scoring = None if self.best_by == "token_accuracy" else [self.scoring, self.scorers.get(self.best_by)]
        return {"criterion": [self.best_by, scoring], "cost": self.cost_at(self.step)}

    def validations_since_best(self) -> int:
        costs = [self.cost_at(step) for step, _, _ in self.validations if step]
        if self.best_by != "loss" and all(cost is None for cost in costs):  # it was not measured then
            return 0
        return len(costs) - 1 - int(np.argmin([math.inf if cost is None else cost for cost in costs])) if costs else 0

    def why_over(self, total_steps: int, patience: int) -> str | None:
        """None while the run has steps left."""
        if self.step >= total_steps:
            return "the last step is done"
        if patience and self.validations_since_best() >= patience:
            return f"the validation {self.best_by} has not improved in {patience} validations"
        return None

    def predicted_final_loss(self, total_steps: int) -> float | None:
        """From the third validation: `floor + a * tokens**-exponent`, fitted and followed to the last step."""
        points = [(tokens, loss) for _, tokens, loss in self.validations if tokens and loss is not None and loss > 0]
        if len(self.validations) < 3 or len({tokens for tokens, _ in points}) < 2:
            return None
        tokens, losses = np.array(points).T
        x = np.log(tokens / (self.tokens / self.step * total_steps))  # 0 at the last step
        fits = []
        # Given the floor, the rest is a straight line in logarithms. Two points cannot tell a floor.
        for floor in losses.min() * (1 - np.geomspace(1, 1e-3, 100 if len(points) > 2 else 1)):
            line = np.polynomial.polynomial.polyfit(x, np.log(losses - floor), 1, w=losses - floor)
            fits.append((np.square(floor + np.exp(line[0] + line[1] * x) - losses).sum(), floor + np.exp(line[0])))
        return float(min(fits)[1])


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def resolved_config(settings: Settings) -> dict[str, Any]:
    """The config as a run stores it: JSON that means the same from any working directory."""
    config = json.loads(json.dumps(dataclasses.asdict(settings)))
    for name in (name for name, key in KEYS.items() if key.rules.is_path):
        section, leaf = name.split(".")
        value = config[section][leaf]
        is_list = isinstance(value, list)
        config[section][leaf] = (
            [item | {"data": _absolute(item["data"])} for item in value] if is_list else _absolute(value)
        )
    config["training"]["distributed"] = dataclasses.asdict(DistributedSettings())  # of the launch, not of the run
    return config


def _absolute(value: str | None) -> str | None:
    """A path or pattern that exists here. Anything else, such as a Hub id or a template, stays as it is."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = Path(value or "").expanduser()
        if value and (path.exists() or any(matches_on_disk(str(path)))):
            return str(path.absolute())
    return value


def changed_training(
    before: Mapping[str, Any], after: Mapping[str, Any], *, same_identity: bool
) -> dict[str, tuple[Any, Any]]:
    """The keys that bear on the weights, each with both values. One that `before` lacks is newer than it."""
    old, new = dict(flatten(before)), dict(flatten(after))
    has_same_step = len({values[_STEP_KEYS[0]] * values[_STEP_KEYS[1]] for values in (old, new)}) == 1

    samples = new.get("objective.name") == "grpo" or new.get("objective.on_policy")

    def is_harmless(name: str) -> bool:
        if samples and name.startswith("generation."):
            return name == "generation.batch_size"
        if name.startswith(_HOW_IT_RUNS) or name == "data.val" or (name in _STEP_KEYS and has_same_step):
            return True
        has_moved = KEYS[name].rules.is_path and all(str(values[name]).startswith("/") for values in (old, new))
        if has_moved and name == "lora.adapter":  # the identity does not have it
            first = adapter_digests(old[name])
            has_moved = not first or first == adapter_digests(new[name])
        return same_identity and (has_moved or name.startswith(_IN_THE_IDENTITY))

    differing = (name for name in new if name in old and old[name] != new[name])
    return {name: (old[name], new[name]) for name in differing if not is_harmless(name)}


def adapter_digests(folder: str) -> list[str]:
    return [input_digest(path) for path in sorted(Path(folder).glob("adapter_model*.safetensors"))]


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
        "objective": "the loss (the keys under objective, or whether Python gives one with loss=)",
        "reference": "the weights of the reference model or the teacher",
        "data": "the training data (its file, tokenizer, chat template or targets)",
        "order": "the order of the sequences (packing, length, shuffling, seed, split, mixture or curriculum)",
    }
    return {name: words for name, words in descriptions.items() if saved.get(name) != identity.get(name)}


def resumed_progress(
    checkpoint: Checkpoint, identity: dict[str, Any], changed: dict[str, str], settings: Settings
) -> Progress:
    saved, progress = checkpoint.metadata["identity"], Progress.of(checkpoint.metadata)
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
    """Refuses to go on with inputs that have changed, unless the config allows it."""
    news = f"Changed since step {progress.step} was saved: {'; '.join(changed.values())}."
    news += explain_reading(checkpoint, identity, changed)
    if not settings.training.allow_changed_inputs:
        raise UserError(f"{news} To go on regardless, set training.allow_changed_inputs=true; {_ELSEWHERE}")
    messages.warn(f"{news} Going on, as training.allow_changed_inputs asks.")
    if ("data" in changed or "order" in changed) and not settings.training.curriculum:
        messages.note(f"Epoch {progress.cursor // identity['rows'] + 1} starts at the first of the new sequences.")


def announce_changes(checkpoint: Checkpoint, config: dict[str, Any], total_steps: int) -> None:
    before = dict(flatten(checkpoint.metadata["config"]))
    for name, value in flatten(config):
        if name in before and before[name] != value and name not in _QUIET_KEYS:
            messages.note(f"{name} was {before[name]}, and is now {value}.")
    planned = checkpoint.metadata["total_steps"]
    if planned != total_steps:
        messages.note(
            f"The run had {planned} steps and now has {total_steps}; the learning rate follows the new total."
        )
