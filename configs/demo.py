"""`make demo`: the quickstart, with a metric that says whether the model has learnt the sample's style of answer."""

import re

from ml_collections import ConfigDict

import jtrain


def follows_format(completions: list[list[dict[str, str]]]) -> list[bool]:
    """Three lines: the code to use, why, and what to mind."""
    return [bool(re.fullmatch(r"Use: `.+`\nWhy: .+\nMind: .+", reply[0]["content"])) for reply in completions]


def get_config() -> ConfigDict:
    config = jtrain.load_config("quickstart")
    config.evaluation.metrics = [f"{__file__}:follows_format"]
    config.generation.max_new_tokens = 64
    config.training.output_dir = "runs/demo"
    return config
