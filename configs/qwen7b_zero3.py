"""A full fine-tune of Qwen2.5-Coder-7B with ZeRO stage 3 (FSDP) on eight large GPUs. Pass --config.data.train=FILE."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "Qwen/Qwen2.5-Coder-7B"
    config.data.train = "jtrain:sample"
    config.data.update(batch_size=8, seq_len=4096)
    config.optimizer.update(lr=1e-5, weight_decay=0.01)
    config.sharding.zero_stage = 3
    config.training.output_dir = "runs/qwen7b_zero3"
    return config
