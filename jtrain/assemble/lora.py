"""What a config asks of LoRA, given the model and the adapter that it starts from."""

import dataclasses
from pathlib import Path

from jtrain import messages
from jtrain.assemble.model import ModelFiles, ModelOutline
from jtrain.config.schema import LoraSettings, Settings
from jtrain.data.rows import Rows
from jtrain.errors import UserError
from jtrain.hf.adapter import Adapter
from jtrain.hf.export import listed_stop_ids
from jtrain.hf.pretrained import Pretrained
from jtrain.hf.weights import TABLES
from jtrain.kernels.nf4.format import BLOCK
from jtrain.models.architecture import Architecture
from jtrain.models.blueprint import blueprint_of
from jtrain.nn.lora import LoraSpec, expand_targets
from jtrain.nn.untrained_rows import untrained_rows
from jtrain.train.stamps import read_stamp


def settle_lora(settings: Settings, model: ModelOutline) -> Settings:
    """Fills in the keys that an adapter, or a base that is stored quantised, decides."""
    lora = settings.lora
    expand_targets(lora.target_modules)
    if model.adapter:
        lora = _from_adapter(lora, model.adapter)
    if model.stored_double is not None:
        lora = dataclasses.replace(
            lora, quantize_base=True, double_quantize=lora.double_quantize or model.stored_double
        )
    if lora.quantize_base and (obstacle := nf4_obstacle(model.arch)):
        raise UserError(f"{obstacle} Unset lora.quantize_base.")
    return dataclasses.replace(settings, lora=lora)


def nf4_obstacle(arch: Architecture) -> str | None:
    for name, width, multiple in (
        ("hidden_size", arch.width, BLOCK),
        ("intermediate_size", arch.mlp_width, BLOCK),
        ("the width of all query heads", arch.heads * arch.head_dim, BLOCK),
        ("the width of all key heads", arch.kv_heads * arch.head_dim, 16),  # the smallest tile of a GPU's matmul
    ):
        if width % multiple:
            return f"NF4 needs {name} to be a multiple of {multiple}, not {width}."
    return None


def _from_adapter(lora: LoraSettings, adapter: Adapter) -> LoraSettings:
    spec = adapter.spec
    theirs = {
        "rank": spec.rank,
        "alpha": spec.alpha,
        "target_modules": spec.targets,
        "use_rslora": spec.rank_stabilised,
    }
    ours = dataclasses.asdict(lora) | {"target_modules": expand_targets(lora.target_modules)}
    for name, value in theirs.items():
        if getattr(lora, name) != getattr(LoraSettings, name) and ours[name] != value:
            raise UserError(f"lora.{name} is {ours[name]}, but {adapter.folder} has {value}. Set it so, or unset it.")
    return dataclasses.replace(lora, **theirs)  # type: ignore[arg-type]


def require_trainable(settings: Settings, model: ModelOutline) -> None:
    lora = settings.lora
    if lora.quantize_base and not lora.rank:
        cause = "lora.quantize_base is on" if model.stored_double is None else f"{settings.model.path} is quantised"
        raise UserError(f"{cause}, and 4-bit weights cannot train. Set lora.rank, for example to 16.")
    if lora.double_quantize and not lora.quantize_base:
        messages.warn("lora.double_quantize has no effect without lora.quantize_base.")
    elif not lora.rank and lora != LoraSettings():
        messages.warn("lora.rank is 0, so all weights train and the other lora keys have no effect.")


def lora_spec(lora: LoraSettings, token_ids: tuple[int, ...] = ()) -> LoraSpec | None:
    if not lora.rank:
        return None
    targets = expand_targets(lora.target_modules)
    return LoraSpec(lora.rank, lora.alpha or 2 * lora.rank, targets, lora.use_rslora, lora.dropout, token_ids)


def given_token_ids(settings: Settings, model: ModelFiles) -> tuple[int, ...]:
    """The rows that train whatever the weights are: the adapter's first, then those of `data.add_tokens`."""
    added = (model.tokenizer.encode(token)[0] for token in settings.data.add_tokens)
    return tuple(dict.fromkeys([*(model.adapter.spec.token_ids if model.adapter else ()), *added]))


def untrained_token_ids(model: ModelFiles, base: Pretrained, rows: Rows) -> list[int]:
    """The special tokens in the data that the base has not learnt. Frozen, they would leave it unable to stop."""
    used = rows.added_tokens
    stops = listed_stop_ids(model.generation_config) or [model.tokenizer.eos_id]
    if rows.is_chat and not set(model.tokenizer.end_of_turn_ids()) <= set(stops):
        return used  # a model that does not stop at the end of a turn was never tuned on this template
    tables = TABLES[:1] if model.arch.tied else TABLES
    return sorted({token for table in tables for token in untrained_rows(base.read(table), used)}) if used else []


def check_adapter(settings: Settings, adapter: Adapter, arch: Architecture, base: Pretrained) -> None:
    adapter.check(blueprint_of(arch, adapter.spec).trainable)
    trained_on = read_stamp(adapter.folder).get("base")
    if trained_on is None:  # made elsewhere, so there is only the name to go by
        if adapter.base and Path(adapter.base).name.lower() != Path(str(settings.model.path)).name.lower():
            messages.warn(f"{adapter.folder} names {adapter.base} as its base, but the model is {settings.model.path}.")
    elif trained_on != base.files.fingerprint() and not settings.training.allow_changed_inputs:
        raise UserError(
            f"The adapter in {adapter.folder} was trained on other weights than {settings.model.path}: it names "
            f"{adapter.base}. Set model.path to those, or set training.allow_changed_inputs=true."
        )
