"""The README of an exported model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jtrain.config.schema import SAMPLE_DATA
from jtrain.hf import vllm
from jtrain.messages import one_line
from jtrain.models.architecture import parse_architecture, rope_fields
from jtrain.nn.lora import LoraSpec


def write_model_card(
    folder: Path, config: Mapping[str, Any], facts: Mapping[str, Any], usage: str, is_adapter: bool
) -> None:
    """From a run's resolved `config`, and `facts` by their labels. Cards get published, so paths are cut to names."""
    model, data, lora, training = (config[section] for section in ("model", "data", "lora", "training"))
    from_scratch, on_hub = model["init"] == "random", model["revision"] is not None
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["jtrain"],
    }
    if on_hub and not from_scratch:
        header["base_model"] = one_line(model["path"])
    method = "from scratch" if from_scratch else "full fine-tune"
    if lora["rank"]:
        method = f"{'QLoRA (NF4)' if lora['quantize_base'] else 'LoRA'}, rank {lora['rank']}"
    sources = [part["data"] for part in training["curriculum"] or data["mixture"]] or [data["train"]]
    rows = {
        "Base model": None if from_scratch else model["path"] if on_hub else Path(model["path"]).name,
        "Revision": model["revision"],
        "Method": method,
        "Data": ", ".join(_data_name(name) for name in sources),
        "Rows in a step": data["batch_size"] * training["gradient_accumulation"],
        "Longest row": data["seq_len"],
        "Optimiser": f"{config['optimizer']['name']}, rate {config['optimizer']['lr']:g}, {training['lr_scheduler']}",
        **facts,
    }
    table = "".join(f"| {label} | {_cell(value)} |\n" for label, value in rows.items() if value is not None)
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n# {_cell(Path(training['output_dir']).name)}\n\n"
        f"Trained with jtrain.\n\n| | |\n|---|---|\n{table}\n{usage}",
        encoding="utf-8",
    )


def model_usage() -> str:
    return _loading(
        ["transformers"], ['model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")']
    )


def adapter_usage(spec: LoraSpec, config: Mapping[str, Any], model_config: Mapping[str, Any], precision: str) -> str:
    """How to load and serve an adapter. PEFT alone would take the base's config, precision and stop tokens.

    Only numbers go into the code, and no text of the user's.
    """
    arch = parse_architecture(model_config, "config.json")
    fields = rope_fields(arch)
    if vllm.changes_base_config(config):
        fields |= {
            "num_hidden_layers": arch.layers,
            "num_attention_heads": arch.heads,
            "num_key_value_heads": arch.kv_heads,
            "head_dim": arch.head_dim,
            "max_position_embeddings": arch.max_positions,
            "rms_norm_eps": arch.norm_eps,
            "tie_word_embeddings": arch.tied,
        }
        if arch.family != "llama":
            fields |= {"layer_types": ["full_attention"] * arch.layers}
    elif arch.rope_scaling is None:
        del fields["rope_scaling"]  # transformers 5 warns of the name
    lines = [
        "adapter = peft.PeftConfig.from_pretrained(folder)",
        "name, revision = adapter.base_model_name_or_path, adapter.revision",
        "config = transformers.AutoConfig.from_pretrained(name, revision=revision)",
        "config.update({  # as in training, whichever version of transformers saved the base",
        *(f"    {name!r}: {value!r}," for name, value in fields.items()),
        "})",
    ]
    options = 'revision=revision, config=config, dtype="auto"'
    if config["lora"]["quantize_base"]:
        compute = precision if precision in ("float32", "float16") else "bfloat16"
        lines += [
            "nf4 = transformers.BitsAndBytesConfig(",
            f'    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{compute}",',
            f"    bnb_4bit_use_double_quant={bool(config['lora']['double_quantize'])},",
            ")",
        ]
        options += ", quantization_config=nf4"
    lines.append(f"base = transformers.AutoModelForCausalLM.from_pretrained(name, {options})")
    if spec.token_ids:
        lines.append(f"base.resize_token_embeddings({arch.vocab_size}, mean_resizing=False)")
    lines += [
        "base.generation_config = transformers.GenerationConfig.from_pretrained(folder)  # it has the stop tokens",
        "model = peft.PeftModel.from_pretrained(base, folder)",
    ]
    return f"{_loading(['peft', 'transformers'], lines)}\n## vLLM\n\n{_serving(spec, config)}"


def _loading(packages: list[str], lines: list[str]) -> str:
    code = [
        *(f"import {package}" for package in packages),
        "",
        'folder = "."  # this folder, or its Hub id',
        "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)",
        *lines,
    ]
    return "## Loading\n\n```python\n" + "\n".join(code) + "\n```\n"


def _serving(spec: LoraSpec, config: Mapping[str, Any]) -> str:
    merge = "`jtrain export RUN_DIR OUT_DIR --merge`"
    if obstacle := vllm.obstacle(spec, config):
        return f"vLLM cannot serve this adapter, because {obstacle}. Serve the result of {merge} instead.\n"
    text = f"In this folder, with the base model for `BASE`:\n\n```sh\n{vllm.serve_command(spec.rank)}\n```\n"
    if config["lora"]["quantize_base"]:
        text += f"\nThe adapter was trained on the base in NF4. For exactly that model, serve the result of {merge}.\n"
    return text


def _data_name(name: str) -> str:
    return (
        "jtrain's model-written sample"
        if name == SAMPLE_DATA
        else name
        if name.startswith("hf://")
        else Path(name).name
    )


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", one_line(value))
