"""DPO with LoRA on a 135M chat model, which learns to prefer replies that give code: minutes on two CPU cores."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.objective.name = "dpo"
    config.data.train = "jtrain:sample"
    config.data.update(batch_size=1, seq_len=512)
    config.lora.rank = 16
    config.optimizer.lr = 5e-5
    config.training.output_dir = "runs/dpo"
    return config
