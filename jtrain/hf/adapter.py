"""Reading and writing PEFT's LoRA adapters, and what vLLM asks of one."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.errors import UserError
from jtrain.files import read_json_object, write_json
from jtrain.hf import safetensors as tensors
from jtrain.models.lora import EXPERTS, FUSED_EXPERTS, TARGETS, LoraSpec
from jtrain.models.spec import PEFT_NAMES
from jtrain.parameters import Kind, Parameters, file_shapes

CONFIG_FILE = "adapter_config.json"

_TOKEN_ROWS = PEFT_NAMES[Kind.TOKEN_ROWS]
_GATE_UP_PATTERN = r".*\.gate_up_proj"
_READ = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "trainable_token_indices"),
    *("base_model_name_or_path", "revision"),
)
_HARMLESS = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "merge_weights", "lora_dtype"),
    *("lora_dropout", "lorap_lr_ratio", "lorap_emb_lr"),  # of its own training
    *("target_modules", "target_parameters", "exclude_modules", "layers_pattern"),  # the tensors show these
    *("fan_in_fan_out", "ensure_weight_tying"),  # PEFT overrules the first, and ties trainable tokens anyway
    # These act only together with a field that is checked.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
)
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),  # these leave the base
}
_MERGE_IT = "If PEFT can merge it, give the merged model as model.path."
_MAX_RANKS = (16, 32, 64, 128, 256, 320, 512)  # the values that vLLM's --max-lora-rank takes, from its default up


def write_adapter(
    folder: Path, trained: Mapping[str, np.ndarray], spec: LoraSpec, base: str, revision: str | None
) -> None:
    for name, tensor in trained.items():
        tensors.require_finite(name, tensor)
    tensors.write_file(folder / "adapter_model.safetensors", dict(trained))
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": spec.dropout,
        "use_rslora": spec.rank_stabilised,
        "target_modules": [name for name in spec.targets if not name.startswith("experts.")],
        "bias": "none",
        "inference_mode": True,
    }
    if spec.adapts_experts:
        config |= {"target_parameters": [f"mlp.{name}" for name in FUSED_EXPERTS]} | _patterns(spec)
    tables = [name.split(".")[-3] for name in trained if name.endswith(_TOKEN_ROWS)]
    if tables:
        config["trainable_token_indices"] = dict.fromkeys(tables, spec.token_ids)
    write_json(folder / CONFIG_FILE, config)


def _patterns(spec: LoraSpec) -> dict[str, dict[str, float]]:
    """Where the rank and alpha differ from the adapter's own."""
    gate_up = spec.of_experts("gate_up_proj")
    values = {"rank_pattern": gate_up.rank, "alpha_pattern": gate_up.alpha}
    return {name: {} if gate_up == spec else {_GATE_UP_PATTERN: value} for name, value in values.items()}


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / CONFIG_FILE).is_file():
            raise UserError(f"There is no {folder / CONFIG_FILE}. Give the folder of a PEFT adapter.")
        config = read_json_object(folder / CONFIG_FILE)
        _require_plain_lora(config, folder)
        self.files = tensors.TensorFiles(folder, "adapter_model", of_language_model=True)
        self.base: str | None = config.get("base_model_name_or_path")
        self.revision: str | None = config.get("revision")
        try:
            targets = _targets(self.files.entries, is_doubled=bool(config.get("rank_pattern")))
            rank, alpha, token_ids = int(config["r"]), float(config["lora_alpha"]), _token_ids(config)
            self.spec = LoraSpec(rank, alpha, targets, bool(config.get("use_rslora")), 0.0, token_ids)
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{folder} needs r and lora_alpha in its {CONFIG_FILE}, the same trainable tokens in each table, and "
                "LoRA weights for a layer's projections. Merge it with PEFT, and give the result as the model."
            ) from None
        for name, pattern in _patterns(self.spec).items():
            given = config.get(name) or {}
            is_for_gate_up = isinstance(given, dict) and all(key.endswith("gate_up_proj") for key in given)
            if not is_for_gate_up or list(given.values()) != list(pattern.values()):
                raise UserError(f"{folder} is not plain LoRA: it has {name}={given!r}. {_MERGE_IT}")

    def check(self, parameters: Parameters) -> None:
        """Refuses an adapter whose tensors are not exactly these."""
        found = {name: entry.shape for name, entry in self.files.entries.items()}
        # Rows may train in one table and not in the other.
        wanted = {name: x for name, x in file_shapes(parameters).items() if name in found or _TOKEN_ROWS not in name}
        differing = sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
        if differing:
            name = differing[0]
            raise UserError(
                f"The adapter in {self.folder} does not fit this model: its {name} is {found.get(name, 'missing')}, "
                f"where the model needs {wanted.get(name, 'none')}. It names {self.base} as its base: check model.path."
            )


def _require_plain_lora(config: dict[str, Any], folder: Path) -> None:
    """A field that is not known must be off, as each of PEFT's variants is by default."""
    for name, value in ({"peft_type": None} | config).items():
        if name in _ALLOWED_VALUES:
            is_plain = value in _ALLOWED_VALUES[name]
        else:
            is_off = value is None or value is False or value in ({}, [])
            is_plain = is_off or name in _READ or name in _HARMLESS or name.startswith("unsloth")
        if is_plain:
            continue
        remedy = _MERGE_IT
        if name == "init_lora_weights":  # merged into the base as it is stored, it would be another model
            remedy = (
                "It may have been trained on a changed base. Where it was trained, merge it and give the result as "
                "model.path, or save it with PEFT's path_initial_model_for_weight_conversion."
            )
        raise UserError(f"{folder} is not plain LoRA: it has {name}={value!r}. {remedy}")


def _targets(names: Iterable[str], is_doubled: bool) -> tuple[str, ...]:
    """From the tensors' names, because the config may give a pattern."""
    owners = {name.removesuffix(".lora_A.weight") for name in names if name.endswith(".lora_A.weight")}
    found = {owner.rpartition(".")[2] for owner in owners}
    if any(re.search(r"\.experts\.\d+\.", owner) for owner in owners) or "gate" in found:
        raise UserError(
            f"The adapter is for routers, or for experts one by one, as transformers 4 had them. {_MERGE_IT}"
        )
    if "experts" in found:
        found |= {*(EXPERTS if is_doubled else FUSED_EXPERTS)}
    if found.isdisjoint(TARGETS):
        raise ValueError("no projection")
    return tuple(name for name in TARGETS if name in found)


def _token_ids(config: dict[str, Any]) -> tuple[int, ...]:
    indices = config.get("trainable_token_indices") or []
    (ids,) = {tuple(map(int, ids)) for ids in (indices.values() if isinstance(indices, dict) else [indices])}
    return ids


def changes_base_config(config: Mapping[str, Any]) -> bool:
    """Whether a run's resolved config may have made another model of the base than its own `config.json` does."""
    model = config["model"]
    return bool(model["config"]) or any(value is not None for value in model["architecture"].values())


def vllm_obstacle(spec: LoraSpec, config: Mapping[str, Any]) -> str | None:
    """Why vLLM would refuse the adapter of a run, or compute another model with it."""
    if spec.token_ids:
        return "it has trained rows for special tokens (trainable_tokens_delta)"
    if spec.adapts_experts and spec.of_experts("gate_up_proj") != spec:
        return "its experts' gate_up_proj has a rank of its own (rank_pattern)"
    if spec.rank > _MAX_RANKS[-1]:
        return f"its rank is above {_MAX_RANKS[-1]}"
    if changes_base_config(config):
        return "it was trained under model.config or model.architecture, and vLLM reads the base's own config"
    return None


def vllm_rank_flag(rank: int) -> str | None:
    """None if the default will do."""
    allowed = next(limit for limit in _MAX_RANKS if limit >= rank)
    return None if allowed == _MAX_RANKS[0] else f"--max-lora-rank={allowed}"


def vllm_command(rank: int) -> str:
    """To run in the adapter's folder. Unless told, vLLM takes the base's chat template and stop tokens."""
    command = "vllm serve BASE --enable-lora --lora-modules adapter=. --tokenizer=. --generation-config=."
    flag = vllm_rank_flag(rank)
    return f"{command} {flag}" if flag else command
