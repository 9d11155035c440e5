"""Tokenising JSON Lines against bare `tokenizers`: speed, peak memory, and the time of a second start. Linux only."""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from jtrain.config.keys import to_settings
from jtrain.data.batches import StepShape
from jtrain.data.conversations import Conversation
from jtrain.jobs.dataset import DataSet
from jtrain.jobs.model_files import read_model


def data_set(model: str, template: str | None, path: Path) -> DataSet:
    data = {"train": path, "chat_template": template, "seq_len": 4096}
    settings = to_settings({"model": {"path": model}, "data": data})
    return DataSet(settings, read_model(settings))


def write_file(seed_file: Path, path: Path, megabytes: int, form: str, rounds: int) -> None:
    problems = itertools.cycle(json.loads(line) for line in seed_file.read_text(encoding="utf-8").splitlines())
    with path.open("w", encoding="utf-8") as file:
        size, number = 0, 0
        while size < megabytes * 10**6:
            turns = []
            for problem in itertools.islice(problems, rounds):
                turns.append({"role": "user", "content": f"{number}. {problem['question']}"})
                turns.append({"role": "assistant", "content": problem["answer"]})
            text = "\n".join(turn["content"] for turn in turns)
            size += file.write(json.dumps({"text": text} if form == "text" else {"messages": turns}) + "\n")
            number += 1


def bare_seconds(model: str, template: str | None, path: Path) -> float:
    """Seconds in `encode_batch` alone: reading, parsing and rendering are not counted."""
    tokenizer, seconds = data_set(model, template, path).model.tokenizer, 0.0
    with path.open(encoding="utf-8") as file:
        for lines in iter(lambda: list(itertools.islice(file, 2000)), []):
            records = map(json.loads, lines)
            texts = [r.get("text") or tokenizer.template.render(Conversation(r["messages"])) for r in records]
            started = time.perf_counter()
            tokenizer.backend.encode_batch(texts)
            seconds += time.perf_counter() - started
    return seconds


def first_batch(model: str, template: str | None, path: Path, step: int) -> tuple[float, float]:
    """Seconds from reading the tokenizer to that step's batch, and the process's peak gigabytes."""
    started = time.perf_counter()
    batches = data_set(model, template, path).batches(StepShape(8))
    epochs, steps = divmod(step, batches.steps_until(1))
    batches.at(epochs * batches.epoch_length + steps * batches.sequences_per_step)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def in_new_process(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or Hub id with a config and a tokenizer")
    parser.add_argument("gsm8k", type=Path, help="train.jsonl of openai/grade-school-math, which is repeated")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--form", choices=("text", "messages"), default="text")
    parser.add_argument("--rounds", type=int, default=1, help="questions and answers in a record")
    parser.add_argument("--template", help="as data.chat_template")
    arguments = parser.parse_args()
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JTRAIN_CACHE_DIR"], path = folder, Path(folder, "data.jsonl")
            job = arguments.model, arguments.template, path
            write_file(arguments.gsm8k, path, megabytes, arguments.form, arguments.rounds)
            bare, (ours, peak) = in_new_process(bare_seconds, *job), in_new_process(first_batch, *job, 0)
            early, late = (in_new_process(first_batch, *job, step)[0] for step in (10, 1_000_000))
        print(
            f"{megabytes} MB of {arguments.form}: {ours:.1f} s, {bare / ours:.0%} of bare speed, peak {peak:.2f} GB; "
            f"second start {early:.2f} s at step 10, {late:.2f} s at step 1,000,000",
            flush=True,
        )


if __name__ == "__main__":
    main()
