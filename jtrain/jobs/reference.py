"""Finding the model that an objective compares with: `objective.teacher` or `reference`, or the run's start."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jtrain.config.keys import flatten, with_values
from jtrain.config.schema import Settings
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError
from jtrain.files import digest
from jtrain.jobs.forward_pass import OtherModel
from jtrain.jobs.language_step import IN_NF4
from jtrain.jobs.model import Model
from jtrain.jobs.model_files import config_dtype, lora_spec, nf4_obstacle, read_outline, settle_lora
from jtrain.jobs.source import find_source, folder_settings
from jtrain.kernels.rounding import needs_rounding
from jtrain.models.architecture import Architecture
from jtrain.models.spec import spec_of
from jtrain.parameters import Weights
from jtrain.run.resume import adapter_digests

_HOW_IT_RUNS = ("training.mixed_precision", "training.deterministic", "kernels.")


@dataclass(frozen=True)
class ReferenceModel:
    """Its files are checked, but nothing large is read until `weights` is called."""

    model: Model
    other: OtherModel | None
    """None if it is the run's own model at step 0."""

    @classmethod
    def of(cls, settings: Settings, start: Model) -> "ReferenceModel":
        """`start` is the run's model before training."""
        if not (settings.objective.teacher or settings.objective.reference):
            return cls(start, None)
        with _naming_the_key(settings) as name:
            model = find_source(name).model(_how_it_runs(settings))
            _require_same_tokens(start.files.tokenizer, model.files.tokenizer)
            model = dataclasses.replace(model, settings=_as_held(settings, model.settings, model.files.arch))
            if model.base is None and model.settings.lora.quantize_base:  # a fault in its files shows here too
                raise UserError(f"a checkpoint cannot be quantised. Name the model's folder: {name}/final.")
        return cls(model, OtherModel(model.settings, model.spec, model.dtype))

    @property
    def fingerprint(self) -> str:
        model, lora = self.model, self.model.settings.lora
        saved = model.checkpoint.metadata if model.checkpoint else None
        base = model.base.files.fingerprint() if model.base else model.settings.training.seed
        trained = [saved["progress"], saved["identity"]] if saved else None
        adapter = adapter_digests(str(model.files.adapter.folder)) if model.files.adapter else None
        return digest(base, trained, adapter, lora.quantize_base, lora.quantize_base and lora.double_quantize)

    def weights(self, wanted: Weights, trained: Weights) -> Weights:
        """`trained` are the run's weights, or their shapes. A copy of those is rounded as the step rounds them."""
        if self.other:
            return self.model.weights(wanted)
        parameters = self.model.spec.parameters
        masters = [name for name, like in wanted.items() if needs_rounding(parameters[name], trained[name], like.dtype)]
        rest = self.model.weights({name: like for name, like in wanted.items() if name not in masters})
        return jax.block_until_ready(rest | {name: self.model.rounded(name, wanted[name]) for name in masters})


def outline_of_other(settings: Settings) -> OtherModel | None:
    """For `plan`. Of a model folder it needs only the `config.json`."""
    if not (settings.objective.teacher or settings.objective.reference):
        return None
    with _naming_the_key(settings) as name:
        source = find_source(name)
        if source.directory:
            model = source.model(_how_it_runs(settings))
            return OtherModel(
                _as_held(settings, model.settings, model.files.arch), model.spec, config_dtype(model.files.config)
            )
        own = folder_settings(name, _how_it_runs(settings))
        outline = read_outline(own)
        own = _as_held(settings, settle_lora(own, outline), outline.arch)
    token_ids = outline.adapter.spec.token_ids if outline.adapter else ()
    return OtherModel(
        own, spec_of(outline.arch, lora_spec(own.lora, outline.arch, token_ids)), config_dtype(outline.config)
    )


@contextlib.contextmanager
def _naming_the_key(settings: Settings) -> Iterator[str]:
    key = "teacher" if settings.objective.teacher else "reference"
    try:
        yield getattr(settings.objective, key)
    except UserError as error:
        raise UserError(f"objective.{key}: {error}") from None


def _how_it_runs(settings: Settings) -> dict[str, Any]:
    values = {name: value for name, value in flatten(dataclasses.asdict(settings)) if name.startswith(_HOW_IT_RUNS)}
    return values | ({"training.mixed_precision": "bf16"} if settings.training.mixed_precision == "fp8" else {})


def _as_held(settings: Settings, own: Settings, arch: Architecture) -> Settings:
    """The other model's `own` settings, for its part in the run that has these `settings`."""
    if settings.data.seq_len > arch.max_positions:
        raise UserError(
            f"it has {arch.max_positions} positions, and data.seq_len is {settings.data.seq_len}. Lower that."
        )
    if not settings.objective.quantize_teacher or own.lora.quantize_base:
        return own
    if nf4_obstacle(arch):
        raise UserError(f"{nf4_obstacle(arch)} Unset objective.quantize_teacher.")
    return with_values(own, IN_NF4)


def _require_same_tokens(ours: Tokenizer, theirs: Tokenizer) -> None:
    """It is given our ids, so each must mean the same to it. Its chat template does not matter."""
    own, other = (tokenizer.backend.get_vocab(with_added_tokens=True) for tokenizer in (ours, theirs))
    if own == other:
        return
    token, _ = min(own.items() ^ other.items(), key=lambda item: item[::-1])
    raise UserError(
        f"it has another tokenizer: {token!r} is token {other.get(token, 'none')} of its {len(other):,}, and token "
        f"{own.get(token, 'none')} of the model's {len(own):,}. Choose one of the same family, with no added tokens."
    )
