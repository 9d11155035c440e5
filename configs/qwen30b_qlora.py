"""QLoRA on the attention of Qwen3-30B-A3B, for a GPU of 24 GB. Pass --config.data.train=FILE to use your own data."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.path = "Qwen/Qwen3-30B-A3B-Instruct-2507"
    config.data.train = "jtrain:sample"
    config.data.update(batch_size=1, seq_len=2048)
    config.lora.update(rank=16, quantize_base=True, double_quantize=True)
    config.optimizer.lr = 2e-4
    config.training.gradient_accumulation = 4
    config.training.output_dir = "runs/qwen30b_qlora"
    return config
