"""Pretraining a small Qwen2 with a byte-level tokenizer. It needs no network."""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.init = "random"
    config.model.architecture.hidden_size = 128
    config.model.architecture.intermediate_size = 384
    config.model.architecture.num_hidden_layers = 2
    config.model.architecture.num_attention_heads = 2
    config.model.architecture.num_kv_heads = 1
    config.data.tokenizer = "jtrain:bytes"
    config.data.train = "jtrain:sample"
    config.data.batch_size = 4
    config.data.seq_len = 512
    config.optimizer.lr = 3e-3
    config.optimizer.beta2 = 0.95
    config.optimizer.weight_decay = 0.1
    config.training.max_steps = 60
    config.training.output_dir = "runs/tiny"
    return config
