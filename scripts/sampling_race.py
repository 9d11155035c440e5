"""jtrain's sampler against transformers' `generate` on a CPU: SmolLM2-135M in fp32, greedy, in turns.

Both count the tokens of the answers, up to each one's stop token, and both times include the prefill. A first call
that compiles is not timed. Needs the extra `peers`.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from peer import generate

from jtrain.jobs.answers import Loaded
from jtrain.jobs.source import folder_model
from jtrain.sampling.choice import Choice
from jtrain.sampling.scheduler import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 16


def timed(function: Callable[[], list[list[int]]]) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the answers."""
    started = time.perf_counter()
    answers = function()
    return sum(map(len, answers)) / (time.perf_counter() - started), answers


def race(name: str, ours: Loaded, peer: torch.nn.Module, requests: list[Request], turns: int) -> None:
    def by_jtrain(requests: list[Request]) -> list[list[int]]:
        completions = ours.answerer.sampler.generate(ours.weights, requests, Choice(), BATCH_SIZE)
        return [completion.ids for completion in sorted(completions, key=lambda completion: completion.number)]

    def by_peer() -> list[list[int]]:
        prompts, most, stop_ids = [each.prompt for each in requests], requests[0].max_new_tokens, requests[0].stop_ids
        batches = (prompts[first : first + BATCH_SIZE] for first in range(0, len(prompts), BATCH_SIZE))
        return [ids for batch in batches for ids in generate(peer, batch, most, stop_ids)]

    first_speed, _ = timed(lambda: by_jtrain(requests))
    generate(peer, [requests[0].prompt], 2, ())
    speeds = []
    for _ in range(turns):
        (their_speed, theirs), (our_speed, own) = timed(by_peer), timed(lambda: by_jtrain(requests))
        speeds.append((our_speed, their_speed, our_speed / their_speed))
    our_speed, their_speed, ratio = map(statistics.median, zip(*speeds, strict=True))
    ratios, same = ", ".join(f"{each[2]:.2f}" for each in speeds), sum(a == b for a, b in zip(own, theirs, strict=True))
    print(
        f"{name}: {ratio:.2f}x ({ratios}); jtrain {our_speed:.1f} tokens/s ({first_speed:.1f} with compiling), "
        f"transformers {their_speed:.1f}; {same} of {len(own)} answers are the same",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="test.jsonl of openai/grade-school-math")
    parser.add_argument("--turns", type=int, default=2)
    arguments = parser.parse_args()
    ours = Loaded(folder_model(MODEL, {}))
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    files = ours.model.files
    equal = [Request(ids, 64) for ids in np.random.default_rng(0).integers(100, 10_000, (BATCH_SIZE, 64)).tolist()]
    with arguments.gsm8k.open(encoding="utf-8") as lines:
        questions = [json.loads(line)["question"] for line in itertools.islice(lines, 64)]
    gsm8k = [Request(files.prompt_ids(question, chat=True), 256, files.stop_ids) for question in questions]
    race("one sequence", ours, peer, equal[:1], arguments.turns)
    race("16 of equal length", ours, peer, equal, arguments.turns)
    race("64 GSM8K questions", ours, peer, gsm8k, arguments.turns)


if __name__ == "__main__":
    main()
