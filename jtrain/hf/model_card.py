"""The README of an exported model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jtrain.config.schema import SAMPLE_DATA


def write_model_card(folder: Path, config: Mapping[str, Any], facts: Mapping[str, Any], is_adapter: bool) -> None:
    """From a run's resolved `config`, and `facts` by their labels. Cards get published, so paths are cut to names."""
    model, data, lora, training = (config[section] for section in ("model", "data", "lora", "training"))
    from_scratch, on_hub = model["init"] == "random", model["revision"] is not None
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["jtrain"],
    }
    if on_hub and not from_scratch:
        header["base_model"] = model["path"]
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
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n# {_cell(Path(training['output_dir']).name)}\n\n"
        f"Trained with jtrain. Load this folder with `{loader}.from_pretrained`.\n\n| | |\n|---|---|\n{table}",
        encoding="utf-8",
    )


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
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(value.split()))
