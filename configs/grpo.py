"""GRPO with LoRA on a 135M chat model, which learns to answer sums in a few tokens: minutes on two CPU cores."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.objective.update(name="grpo", rewards=["final_number"], prompts_per_step=2)
    config.data.train = "jtrain:sample"
    config.generation.update(max_new_tokens=16, temperature=1.0)
    config.lora.rank = 16
    config.optimizer.lr = 2e-4
    config.training.update(max_steps=30, lr_scheduler="constant", output_dir="runs/grpo")
    return config
