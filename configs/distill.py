"""Distilling a 135M chat model into a new one of a tenth the size, with its tokenizer: minutes on two CPU cores.

For a pretrained student, set model.path to it, model.init=pretrained, and unset the keys of model.architecture.
"""

from ml_collections import ConfigDict

import jtrain

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_config() -> ConfigDict:
    config = jtrain.default_config()
    config.model.update(path=TEACHER, init="random")
    config.model.architecture.update(hidden_size=192, intermediate_size=512, num_hidden_layers=6)
    config.model.architecture.update(num_attention_heads=3, num_kv_heads=1)
    config.objective.update(name="distill", teacher=TEACHER)
    config.data.train = "jtrain:sample"
    config.data.update(batch_size=1, seq_len=512)
    config.optimizer.lr = 3e-3
    config.training.output_dir = "runs/distill"
    return config
