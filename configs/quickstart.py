"""LoRA on a 135M chat model with the built-in sample: a few minutes on two CPU cores."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train = "jtrain:sample"
    config.data.batch_size = 1
    config.data.seq_len = 512
    config.lora.rank = 16
    config.optimizer.lr = 1e-3
    config.tracking.sample_prompts = ["How do I make a string upper case?"]
    config.training.output_dir = "runs/quickstart"
    return config
