"""LoRA on Qwen3.5-0.8B, a hybrid of gated delta nets and attention. Pass --config.data.train=FILE for your own data.

With --config.model.path=Qwen/Qwen3.5-9B it fits a GPU of 24 GB.
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "Qwen/Qwen3.5-0.8B"
    config.data.train = "jtrain:sample"
    config.data.update(batch_size=1, seq_len=2048)
    config.lora.rank = 16
    config.optimizer.lr = 2e-4
    config.training.gradient_accumulation = 4
    config.training.output_dir = "runs/qwen35"
    return config
