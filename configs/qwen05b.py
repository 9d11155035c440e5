"""A full fine-tune of Qwen2.5-Coder-0.5B. Pass --config.data.train=FILE to use your own data."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "Qwen/Qwen2.5-Coder-0.5B"
    config.data.train = "jtrain:sample"
    config.data.batch_size = 4
    config.data.seq_len = 1024
    config.optimizer.lr = 2e-5
    config.optimizer.weight_decay = 0.01
    config.training.output_dir = "runs/qwen05b"
    return config
