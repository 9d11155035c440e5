"""What every part of `gpu_check.py` is given, and how it answers. This file imports only the standard library."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
GIB = 2**30

Results = Iterator[tuple[str, Any]]
"""Labels with their values. A list of dicts is a table."""

_QWEN_05B = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_QWEN_15B = _QWEN_05B | {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
}
TINY = _QWEN_05B | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_LARGE_GPU_GIB = 64


class Skipped(Exception):
    """The part does not apply to this machine."""


class Failed(Exception):
    """A check did not hold. The message says all, so there is no traceback."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def model_sizes(small: bool) -> dict[str, Any]:
    return TINY if small else _QWEN_05B


def attention_sizes(small: bool) -> dict[str, tuple[int, int, int, int, int]]:
    """Sequences, their length, query heads, key heads and the head size."""
    return {"tiny": (1, 32, 2, 1, 16)} if small else {"0.5B": (16, 1024, 14, 2, 64), "7B": (2, 4096, 28, 4, 128)}


def step_shape(small: bool, gpu_gib: float) -> tuple[int, int, int]:
    """Micro-batches, sequences in each, and their length: the step that jtrain and its peer are both timed on."""
    if small:
        return 2, 2, 32
    return 16, 32 if gpu_gib > _LARGE_GPU_GIB else 4, 1024


def generation_work(small: bool) -> tuple[dict[str, Any], list[list[int]], int]:
    """The model's sizes, the prompts and the new tokens that jtrain's sampler and its peer are both timed on."""
    sizes, count, length, new_tokens = (TINY, 2, 8, 8) if small else (_QWEN_15B, 64, 256, 256)
    draw = random.Random(0)
    return sizes, [draw.choices(range(256), k=length) for _ in range(count)], new_tokens


@dataclass(frozen=True)
class Setup:
    small: bool
    scratch: Path
    """Shared by all parts."""
    folder: Path
    """This part's own, deleted after it."""

    def results_of(self, part: str) -> dict[str, Any]:
        """Empty if the part has not run."""
        return read_results(results_file(self.scratch, part))


def results_file(scratch: Path, part: str) -> Path:
    """A part adds a line for each result as it gets it, so one that is cut off keeps those."""
    return scratch / f"{part}.jsonl"


def read_results(path: Path) -> dict[str, Any]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return dict(json.loads(line) for line in lines if line.endswith("\n"))
