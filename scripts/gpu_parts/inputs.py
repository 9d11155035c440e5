"""Writes what the main job trains on: chats, and a Qwen2.5-0.5B with random weights unless one was downloaded."""

import argparse
import itertools
import json
import string
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers

from gpu_parts.part import model_sizes
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer
from jtrain.errors import UserError
from jtrain.files import write_json
from jtrain.hf.hub import find_model
from jtrain.hf.safetensors import write_sharded
from jtrain.models.architecture import parse_architecture
from jtrain.models.spec import spec_of
from jtrain.parameters import file_shapes

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_SPACE = "Ġ"  # as a byte-level tokenizer spells it
_TRAIN_RECORDS, _VAL_RECORDS = 1500, 4
_ZIPF_EXPONENT = 1.3


def make_tokenizer(size: int) -> tuple[Tokenizer, list[str]]:
    """A byte-level BPE like Qwen's, and the words that are one token each after a space: a, b, ..., aa, ab, ..."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    count = size - len(alphabet) - len(_SPECIAL_TOKENS)
    words = ["".join(letters) for letters in itertools.islice(itertools.chain.from_iterable(spellings), count)]
    vocabulary = {token: number for number, token in enumerate([*alphabet, *(_SPACE + word for word in words)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(_SPACE + w[:-1], w[-1]) for w in words]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    return Tokenizer(backend.to_str(), config, "the generated tokenizer", byte_tokenizer().templates), words


def random_tensors(config: dict[str, Any], random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    shapes = spec_of(parse_architecture(config, "the generated config"), None).base
    for name, shape in file_shapes(shapes).items():
        is_norm = name.endswith("norm.weight")
        tensor = np.ones(shape) if is_norm else config["initializer_range"] * random.standard_normal(shape, np.float32)
        yield name, tensor.astype(ml_dtypes.bfloat16)


def write_chats(path: Path, count: int, most_words: int, words: Sequence[str], random: np.random.Generator) -> None:
    """The words follow Zipf's law, so that there is something to learn in a few steps."""

    def text(most: int) -> str:
        ranks = random.zipf(_ZIPF_EXPONENT, random.integers(most // 4, most)) % len(words)
        return " ".join(words[rank] for rank in ranks)

    with path.open("w") as file:
        for _ in range(count):
            turns = {"user": text(most_words // 4), "assistant": text(most_words)}
            print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}), file=file)


def write_random_model(model: Path, sizes: dict[str, Any], tokenizer: Tokenizer, random: np.random.Generator) -> None:
    model.mkdir()
    tokenizer.save(model)
    config = sizes | {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "use_sliding_window": False,
        "torch_dtype": "bfloat16",
        "eos_token_id": tokenizer.eos_id,
    }
    write_json(model / "config.json", config)
    write_sharded(model, random_tensors(config, random))


def link_hub_model(folder: Path, name: str) -> None:
    """`model/` appears only when the download is whole."""
    downloaded = find_model(name).fetch_weights()
    (folder / "origin.txt").write_text(name)
    (folder / "model").symlink_to(downloaded)


def write_inputs(folder: Path, small: bool) -> None:
    """`train.jsonl`, `val.jsonl`, and `model/` if there is none."""
    sizes, random = model_sizes(small), np.random.default_rng(0)
    tokenizer, words = make_tokenizer(sizes["vocab_size"])
    write_chats(folder / "train.jsonl", _TRAIN_RECORDS, 32 if small else 320, words, random)
    write_chats(folder / "val.jsonl", _VAL_RECORDS, 32 if small else 96, words, random)
    if not (folder / "model").exists():
        write_random_model(folder / "model", sizes, tokenizer, random)
        (folder / "origin.txt").write_text("random")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="a tiny model")
    parser.add_argument("--download", metavar="HUB_ID", help="only fetch this model")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if not arguments.download:
        write_inputs(arguments.folder, arguments.small)
    else:
        try:
            link_hub_model(arguments.folder, arguments.download)
        except UserError as error:
            sys.exit(str(error))
