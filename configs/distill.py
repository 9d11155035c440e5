"""Distilling a 360M chat model into a 135M one, with LoRA: minutes on two CPU cores."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.objective.update(name="distill", teacher="HuggingFaceTB/SmolLM2-360M-Instruct")
    config.data.train = "jtrain:sample"
    config.data.update(batch_size=1, seq_len=512)
    config.lora.rank = 16
    config.optimizer.lr = 1e-3
    config.training.output_dir = "runs/distill"
    return config
