"""What vLLM's LoRA loader asks of an adapter."""

from collections.abc import Mapping
from typing import Any

from jtrain.nn.lora import LoraSpec

# The values that --max-lora-rank takes, from its default up.
_MAX_RANKS = (16, 32, 64, 128, 256, 320, 512)


def changes_base_config(config: Mapping[str, Any]) -> bool:
    """Whether a run's resolved config may have made another model of the base than its own `config.json` does."""
    model = config["model"]
    return bool(model["config"]) or any(value is not None for value in model["architecture"].values())


def obstacle(spec: LoraSpec, config: Mapping[str, Any]) -> str | None:
    """Why vLLM would refuse the adapter of a run, or compute another model with it."""
    if spec.token_ids:
        return "it has trained rows for special tokens (trainable_tokens_delta)"
    if spec.rank > _MAX_RANKS[-1]:
        return f"its rank is above {_MAX_RANKS[-1]}"
    if changes_base_config(config):
        return "it was trained under model.config or model.architecture, and vLLM reads the base's own config"
    return None


def rank_flag(rank: int) -> str | None:
    """None if the default will do."""
    allowed = next(limit for limit in _MAX_RANKS if limit >= rank)
    return None if allowed == _MAX_RANKS[0] else f"--max-lora-rank={allowed}"


def serve_command(rank: int) -> str:
    """To run in the adapter's folder. Unless told, vLLM takes the base's chat template and stop tokens."""
    command = "vllm serve BASE --enable-lora --lora-modules adapter=. --tokenizer=. --generation-config=."
    flag = rank_flag(rank)
    return f"{command} {flag}" if flag else command
