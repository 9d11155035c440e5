"""jtrain against transformers with PEFT on a CPU: SmolLM2-135M in fp32, in turns, on the same records.

The race `qwen3.5-lora` has Qwen3.5-0.8B instead, with random weights in the released layout and SmolLM2's tokenizer.
Both count real tokens, never padding. Needs the extra `peers`.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from peer import Record, make_step, random_records

import jtrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Race(NamedTuple):
    records: list[Record]
    lora_rank: int
    peer_rows: int
    our_rows: int
    seq_len: int
    model: str = MODEL
    packing: bool = True
    """Without it, jtrain takes the records in their order, so both sides have the same ones in each turn."""


def write_qwen3_5(folder: Path) -> str:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    vision = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "out_hidden_size": 1024}
    config = transformers.Qwen3_5Config(text_config=sizes, vision_config=vision, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def gsm8k_records(path: Path, count: int) -> list[Record]:
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(MODEL), []
    with path.open(encoding="utf-8") as lines:
        for row in map(json.loads, itertools.islice(lines, count)):
            turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
            ids = tokenizer.apply_chat_template(turns, return_dict=False)[:-1]
            prompt = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
            records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return records


def peer_steps(race: Race) -> Iterator[int]:
    """Yields each step's tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(race.model, dtype=torch.float32)
    if race.lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=race.lora_rank, target_modules="all-linear"))
    step = make_step(model)
    for first in itertools.cycle(range(0, len(race.records), race.peer_rows)):
        step([batch := race.records[first : first + race.peer_rows]])
        yield sum(len(record["input_ids"]) for record in batch)


def our_steps(race: Race, folder: Path) -> Iterator[int]:
    (data := folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in race.records))
    config = jtrain.default_config()
    config.model.path, config.lora.rank, config.optimizer.lr = race.model, race.lora_rank, 1e-5
    config.data.update(train=str(data), batch_size=race.our_rows, seq_len=race.seq_len, packing=race.packing)
    config.training.shuffle = race.packing
    config.training.update(output_dir=str(folder / "run"), max_steps=10_000, save_interval=0, save_minutes=0)
    with jtrain.build(config) as trainer:
        for report in trainer.steps():
            yield report.tokens


def speed(steps: Iterator[int]) -> float:
    started = time.perf_counter()
    return next(steps) / (time.perf_counter() - started)


def run(race: Race, turns: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["JTRAIN_HOME"] = folder
        with contextlib.closing(our_steps(race, Path(folder))) as ours:
            theirs = peer_steps(race)
            _, *pairs = [(speed(ours), speed(theirs)) for _ in range(1 + turns)]  # the first turn loads and compiles
    ratios = [our_speed / their_speed for our_speed, their_speed in pairs]
    our_speed, their_speed = map(statistics.median, zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{our_speed:.0f} against {their_speed:.0f} tokens/s; ratio {statistics.median(ratios):.2f} ({spread})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="train.jsonl of openai/grade-school-math")
    races: dict[str, Callable[[], Race]] = {
        "dense-lora": lambda: Race(random_records(64, 256, 49152), 16, 4, 4, 256),
        "dense-full": lambda: Race(random_records(64, 256, 49152), 0, 4, 4, 256),
        "gsm8k-lora": lambda: Race(gsm8k_records(arguments.gsm8k, 512), 16, 8, 2, 1024),
        "gsm8k-unpacked": lambda: Race(gsm8k_records(arguments.gsm8k, 512), 16, 4, 4, 1024, packing=False),
        "qwen3.5-lora": lambda: Race(gsm8k_records(arguments.gsm8k, 128), 16, 2, 1, 512, write_qwen3_5(Path(scratch))),
    }
    parser.add_argument("--turns", type=int, default=5, help="of one step each")
    parser.add_argument("--only", choices=races)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else races:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}: {run(races[name](), arguments.turns)}", flush=True)


if __name__ == "__main__":
    main()
