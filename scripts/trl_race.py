"""jtrain against TRL on a CPU: steps of DPO and of GRPO in turns, on SmolLM2-135M with LoRA in fp32.

Both get the same records, and the same number of them in a step on average. Needs the extra `peers`.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
import trl_peer
from ml_collections import ConfigDict
from trl_peer import MODEL, RANK

import jtrain

PAIRS, PAIRS_PER_STEP, PROMPTS_PER_STEP, GENERATIONS, NEW_TOKENS = 512, 8, 2, 8, 64


def our_config(folder: Path, objective: str) -> ConfigDict:
    config = jtrain.default_config()
    config.model.path, config.lora.rank, config.optimizer.lr, config.objective.name = MODEL, RANK, 1e-6, objective
    config.training.update(output_dir=str(folder / "run"), max_steps=10_000, save_interval=0, save_minutes=0)
    return config


def read_gsm8k(path: Path, count: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        return list(map(json.loads, itertools.islice(lines, count)))


def as_pairs(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
    """A worked example and a question make the prompt. The rejected reply is the answer to another question."""
    return [
        {
            "prompt": [{"role": "user", "content": f"{shown['question']}\n{shown['answer']}\n\n{row['question']}"}],
            "chosen": [{"role": "assistant", "content": row["answer"]}],
            "rejected": [{"role": "assistant", "content": other["answer"]}],
        }
        for shown, row, other in zip(rows[::3], rows[1::3], rows[2::3], strict=True)
    ]


def length_reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """It differs in every group, so that jtrain leaves none out."""
    return [float(len(reply[0]["content"])) for reply in completions]


class Turns(transformers.TrainerCallback):
    """Takes one of our steps after each of TRL's. A step's size is in records."""

    def __init__(self, our_sizes: Iterator[float], their_size: Callable[[dict[str, Any]], float]) -> None:
        self._our_sizes, self._their_size = our_sizes, their_size
        self.turns: list[tuple[float, float, float, float]] = []
        """Our step's size and seconds, and theirs."""
        self._started = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            ended = time.perf_counter()
            ours = next(self._our_sizes), time.perf_counter() - ended
            self.turns.append((*ours, self._their_size(logs), ended - self._started))
            self._started = time.perf_counter()


def race_dpo(gsm8k: Path, folder: Path, turns: int, their_batch: int) -> Turns:
    """Each draws its steps from the file, so their sizes are counted in pairs of the mean length."""
    records, config = as_pairs(read_gsm8k(gsm8k, 3 * PAIRS)), our_config(folder, "dpo")
    config.data.update(batch_size=1, seq_len=2048)
    config.training.gradient_accumulation = 2
    data = jtrain.prepare(config, train=records)["train"]
    print(f"Prompts are {1 - data['targets'] / data['tokens']:.0%} of {data['tokens'] / PAIRS:.0f} tokens a pair.")
    sizes = {"per_device_train_batch_size": their_batch, "gradient_accumulation_steps": PAIRS_PER_STEP // their_batch}
    theirs = trl_peer.dpo_trainer(records, folder, max_steps=turns, max_length=None, logging_steps=1, **sizes)
    their_mean = statistics.mean(
        2 * len(x["prompt_ids"]) + len(x["chosen_ids"] + x["rejected_ids"]) for x in theirs.train_dataset
    )
    totals = [0]

    def their_size(logs: dict[str, Any]) -> float:
        totals.append(logs["num_tokens"])
        return (totals[-1] - totals[-2]) / their_mean

    with jtrain.build(config, train=records) as trainer:
        our_sizes = (report.tokens * PAIRS / data["tokens"] for report in trainer.steps())
        theirs.add_callback(race := Turns(our_sizes, their_size))
        theirs.train()
    return race


def race_grpo(gsm8k: Path, folder: Path, turns: int, their_batch: int) -> Turns:
    rows, config = read_gsm8k(gsm8k, PROMPTS_PER_STEP * turns), our_config(folder, "grpo")
    records = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    config.objective.update(prompts_per_step=PROMPTS_PER_STEP, generations=GENERATIONS)
    config.generation.max_new_tokens, config.training.shuffle = NEW_TOKENS, False
    accumulation = PROMPTS_PER_STEP * GENERATIONS // their_batch
    options = {"per_device_train_batch_size": their_batch, "gradient_accumulation_steps": accumulation}
    options |= {"max_steps": turns, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False, "logging_steps": 1}
    theirs = trl_peer.grpo_trainer(records, folder, length_reward, **options)
    with jtrain.build(config, train=records, rewards=[length_reward]) as trainer:
        theirs.add_callback(race := Turns((PROMPTS_PER_STEP for _ in trainer.steps()), lambda _: PROMPTS_PER_STEP))
        theirs.train()
    return race


def main() -> None:
    races = {"dpo": (race_dpo, "pairs"), "grpo": (race_grpo, "prompts")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="train.jsonl of openai/grade-school-math")
    parser.add_argument("--turns", type=int, default=5, help="of one step each")
    parser.add_argument("--their-batch", type=int, default=2, choices=(1, 2, 4, 8), help="TRL's micro-batch")
    parser.add_argument("--only", choices=races)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else races:
        race, unit = races[name]
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            os.environ["JTRAIN_HOME"] = folder
            _, *turns = race(arguments.gsm8k, Path(folder), 1 + arguments.turns, arguments.their_batch).turns
        sizes, seconds = np.array(turns)[:, ::2], np.array(turns)[:, 1::2]
        (ours, theirs), ratios = sizes.sum(0) / seconds.sum(0), np.divide(*(sizes / seconds).T)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {ours:.3f} against {theirs:.3f} {unit}/s; ratio {ours / theirs:.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
