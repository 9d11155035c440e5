"""TRL's trainers on a CPU, set up as jtrain's runs are: fp32, LoRA of rank 16, and no gradient checkpointing."""

from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from jtrain.sampling.builtin_scorers import built_in_scorer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16


def final_number(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float | None]:
    """jtrain's own, so that both trainers get the same reward."""
    return built_in_scorer("final_number")(
        completions=[reply[0]["content"] for reply in completions], references=answer
    )


def dpo_trainer(records: list[dict[str, Any]], folder: Path, **options: Any) -> trl.DPOTrainer:
    return trl.DPOTrainer(**_inputs(trl.DPOConfig, records, folder, options))


def grpo_trainer(records: list[dict[str, Any]], folder: Path, reward: Any, **options: Any) -> trl.GRPOTrainer:
    return trl.GRPOTrainer(reward_funcs=reward, **_inputs(trl.GRPOConfig, records, folder, options))


def _inputs(config: Any, records: list[dict[str, Any]], folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    on_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "lr_scheduler_type": "constant"}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    transformers.set_seed(options.get("seed", 0))  # the adapters are made before the trainer sets it
    return {
        "model": transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        "args": config(str(folder), **on_cpu | quiet | options),
        "train_dataset": datasets.Dataset.from_list(records),
        "peft_config": peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    }
